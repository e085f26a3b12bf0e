"""From losses for each output and each row to the one number that is minimized."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfasr.errors import ConfigError, suggest
from tfasr.losses.ctc import CTC

Tensors = Mapping[str, Any]


class Objective:
    """`loss` is one loss or a dict of them, and `weights` a number or a dict to match."""

    def __init__(self, loss: Any, weights: Any = None) -> None:
        self.loss, self.weights = loss, weights
        self.by_name = dict(loss) if isinstance(loss, Mapping) else {"": loss}
        if isinstance(weights, Sequence):
            raise ConfigError("`loss_weights` must be a dict with the keys of `loss`, not a list.")
        self.factors = dict(weights) if isinstance(weights, Mapping) else dict.fromkeys(self.by_name, weights)
        for name in self.factors.keys() - self.by_name.keys():
            raise ConfigError(f"`loss_weights` names '{name}', which is not in `loss`. {suggest(name, self.by_name)}")
        for name, each in self.by_name.items():
            self.by_name[name] = keras.losses.get(each) if name and isinstance(each, str) else each
            if not callable(self.by_name[name]) or isinstance(each, type):
                raise ConfigError(f"A loss must be an object like tfasr.losses.CTC(), or a dict of them, not {each!r}.")

    @property
    def log_names(self) -> list[str]:
        return ["loss", *(f"{name}_loss" for name in self.by_name if name)]

    def read_by_ctc(self, y_pred: Tensors) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """The logits and lengths that tfasr's own CTC losses take from `y_pred`."""
        found = [_ctc_outputs(name, y_pred) for name, loss in self.by_name.items() if type(loss) is CTC]
        return [(each["logits"], each["logits_length"]) for each in found if each.keys() >= {"logits", "logits_length"}]

    def __call__(self, y_true: Tensors, y_pred: Tensors) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The mean loss of the rows that count, and new entries for `y_pred`: each output's loss, and `counted`.

        Filler rows (weight 0) and rows that cannot be aligned (loss +inf) do not count.
        """
        rows = {name: _row_losses(name, loss, y_true, y_pred) for name, loss in self.by_name.items()}
        counted = y_true["weight"] > 0
        for losses in rows.values():
            counted &= losses != float("inf")
        total = 0.0
        for name, losses in rows.items():
            factor = 1 if self.factors.get(name) is None else self.factors[name]
            total += tf.reduce_sum(tf.where(counted, losses, 0.0) * y_true["weight"]) * factor
        mean = total / tf.maximum(tf.reduce_sum(tf.cast(counted, tf.float32)), 1.0)
        return mean, {"counted": counted, **{f"{name}_loss": losses for name, losses in rows.items() if name}}


def _ctc_outputs(name: str, y_pred: Tensors) -> Tensors:
    output = y_pred.get(name, y_pred)
    if isinstance(output, Mapping):
        return output
    return {"logits": output, "logits_length": y_pred.get(f"{name}_length", y_pred.get("logits_length"))}


def _row_losses(name: str, loss: Callable[..., Any], y_true: Tensors, y_pred: Tensors) -> tf.Tensor:
    """Calls a loss on the two dicts or, where its name picks out an output, on that."""
    output = y_pred.get(name)
    if isinstance(loss, CTC):
        losses = loss(y_true, _ctc_outputs(name, y_pred))
    elif isinstance(output, Mapping):
        losses = loss(y_true, output)
    elif getattr(loss, "__module__", "").startswith("keras."):
        if output is None or name not in y_true:
            raise ConfigError(
                f"Keras' own losses compare two tensors, so both y_true and the model's outputs need the key "
                f"'{name or '<name>'}', and `loss` must be a dict that names it. For CTC use tfasr.losses.CTC()."
            )
        losses = getattr(loss, "call", loss)(y_true[name], output)
    else:
        # A subclass of Keras' loss would cast the dicts and reduce over rows; its `call` does neither.
        plain = isinstance(loss, keras.losses.Loss) and type(loss).__call__ is keras.losses.Loss.__call__
        losses = (loss.call if plain else loss)(y_true, y_pred)  # type: ignore[attr-defined]
    losses = tf.cast(losses, tf.float32)
    if losses.shape.rank not in (1, None):
        raise ConfigError(f"The loss {name or loss!r} must give one value an utterance, [B], but gives {losses.shape}.")
    return losses
