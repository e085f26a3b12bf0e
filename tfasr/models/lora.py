"""Low-rank adapters (Hu et al., 2021): a kernel W stays frozen, and the layer uses W + scale * A @ B.

Keras' own `enable_lora` makes the factors. It would also multiply them out at every step, and lose them in a file.
"""

import contextlib
import fnmatch
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfasr import keras_private
from tfasr.config.lora import LoraSettings
from tfasr.errors import ConfigError, suggest

_DENSE = (keras.layers.Dense, keras.layers.EinsumDense)
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D)
_REPLACED_METHODS = ("call", "save_own_variables", "load_own_variables")


def choose_layers(model: keras.Model, settings: LoraSettings, also_train: Sequence[str] = ()) -> dict[str, Any]:
    """The keywords of `Adapters`, with the settings' patterns turned into the keys of layers."""
    layers = {key: layer for key, layer in keras_private.layers_by_key(model).items() if layer.trainable}
    trained = {*_matching(layers, settings.train, "train"), *also_train}
    chosen = _matching(layers, settings.layers, "layers") if settings.layers else list(layers)
    kinds = _DENSE + _CONVOLUTIONS if settings.layers else _DENSE
    adapted = [key for key in chosen if key not in trained and _can_adapt(layers[key], kinds)]
    if not adapted:
        raise ConfigError(
            "LoRA finds no layer to adapt. Name a dense or convolutional one that is not frozen in `layers`. "
            "`tfasr inspect MODEL --weights` lists the names."
        )
    alpha = settings.alpha or settings.rank
    return {"rank": settings.rank, "alpha": alpha, "adapted": adapted, "trained": sorted(trained)}


def _can_adapt(layer: Any, kinds: Any) -> bool:
    return isinstance(layer, kinds) and layer.built and not (layer.kernel_constraint or layer.lora_enabled)


def _matching(layers: Mapping[str, Any], patterns: Sequence[str], setting: str) -> list[str]:
    """The keys with a run of whole parts that fits a pattern: "attention" fits "encoder/attention/query"."""
    found: set[str] = set()
    for pattern in patterns:
        if not (keys := [key for key in layers if fnmatch.fnmatchcase(f"/{key}/", f"*/{pattern.strip('/')}/*")]):
            names = sorted({part for key in layers for part in key.split("/") if part})
            raise ConfigError(f"lora.{setting}: no trainable layer is named '{pattern}'. {suggest(pattern, names)}")
        found.update(keys)
    return [key for key in layers if key in found]


class Adapters:
    """Adapts the layers with the keys `adapted`, and freezes all other weights but those of the layers `trained`.

    Attributes:
        config: the keywords that make the same adapters again.
        frozen: the weights that were trainable before.
        frozen_norms: the layers whose moving statistics no longer move.
        saves_merged: whether a file gets the merged kernels in place of the factors.
    """

    def __init__(
        self, model: keras.Model, *, rank: int, alpha: float, adapted: Sequence[str], trained: Sequence[str]
    ) -> None:
        self.config = {"rank": rank, "alpha": alpha, "adapted": list(adapted), "trained": list(trained)}
        self.saves_merged = False
        layers = keras_private.layers_by_key(model)
        others = [layer for key, layer in layers.items() if key not in trained and layer.trainable]
        self.frozen = [weight for layer in others for weight in keras_private.own_weights(layer) if weight.trainable]
        leaves = [layer for layer in others if len(keras_private.sublayers(layer)) == 1]
        self.frozen_norms = [layer for layer in leaves if layer.non_trainable_weights]
        for part in (*self.frozen, *self.frozen_norms):
            part.trainable = False
        self._layers = [layers[key] for key in adapted]
        for layer in self._layers:
            keras_private.add_lora_factors(layer, rank, alpha)
            keras_private.set_untracked(
                layer,
                save_own_variables=functools.partial(self._save_layer, layer),
                load_own_variables=functools.partial(_load_layer, layer),
            )
            if type(layer) is keras.layers.Dense:
                keras_private.set_untracked(layer, call=functools.partial(_factored_dense, layer))

    def merge(self) -> None:
        """Adds the adapters to their kernels, removes them, and unfreezes what they froze."""
        for layer in self._layers:
            keras_private.base_kernel(layer).assign(_merged_kernel(layer))
            keras_private.remove_lora_factors(layer)
            keras_private.delete_untracked(layer, *_REPLACED_METHODS)
        for part in (*self.frozen_norms, *self.frozen):
            part.trainable = True

    @contextlib.contextmanager
    def saving_merged(self) -> Iterator[None]:
        self.saves_merged = True
        try:
            yield
        finally:
            self.saves_merged = False

    def _save_layer(self, layer: Any, store: Any) -> None:
        values = _weights_in_order(layer)
        for index, value in enumerate([_merged_kernel(layer), *values[1:-2]] if self.saves_merged else values):
            store[str(index)] = value


def _weights_in_order(layer: Any) -> list[keras.Variable]:
    """An ordinary layer's weights as Keras stores them, and then the factors."""
    bias = [] if layer.bias is None else [layer.bias]
    return [keras_private.base_kernel(layer), *bias, layer.lora_kernel_a, layer.lora_kernel_b]


def _load_layer(layer: Any, store: Any) -> None:
    for index, weight in enumerate(_weights_in_order(layer)):
        weight.assign(store[str(index)])


def _merged_kernel(layer: Any) -> tf.Tensor:
    """In float32. Keras' `layer.kernel` is rounded to the precision that the layer computes in."""
    kernel, down, up = keras_private.base_kernel(layer), layer.lora_kernel_a, layer.lora_kernel_b
    return kernel.value + layer.lora_alpha / layer.lora_rank * tf.tensordot(down.value, up.value, 1)


def _factored_dense(layer: Any, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """x @ W + (x @ A) @ B, so that no gradient of W's size is computed."""
    low_rank = keras.ops.matmul(inputs, layer.lora_kernel_a) * (layer.lora_alpha / layer.lora_rank)
    outputs = keras.ops.matmul(inputs, keras_private.base_kernel(layer))
    outputs = tf.add_n([outputs, keras.ops.matmul(low_rank, layer.lora_kernel_b)])
    return layer.activation(outputs if layer.bias is None else outputs + layer.bias)


def changing_weights(model: Any) -> list[keras.Variable]:
    """The weights that a copy of a run's state must hold: with adapters only those that training changes."""
    if not model._adapters:
        return model.weights
    changing = set(map(id, [*model.trainable_weights, *model._step_runner.statistics()]))
    return [weight for weight in model.weights if id(weight) in changing]
