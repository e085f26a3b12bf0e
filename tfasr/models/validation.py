"""Validation on several named sets, by epochs or by steps."""

import contextlib
import logging
from collections.abc import Callable, Container, Mapping
from typing import Any

import keras

from tfasr.errors import ConfigError
from tfasr.models.intervals import StepWatch

logger = logging.getLogger(__name__)


class Validation(keras.callbacks.Callback):
    """Adds `val_<name>_<metric>` to the logs for the callbacks after it. The set named "" gives `val_<metric>`.

    It runs every `every_epochs` epochs or, if `every_steps` is given, every that many steps, from `start_step` on.
    `using` is a context for the weights to validate, such as `MovingAverage.swapped_in`.
    """

    def __init__(
        self,
        sets: Mapping[str, Any],
        *,
        every_epochs: int | Container[int] = 1,
        every_steps: int | None = None,
        start_step: int = 0,
        max_batches: int | None = None,
        using: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        super().__init__()
        if "audio" in sets and "audio_length" in sets:
            raise ConfigError("`validation_data` must be a dataset, an (inputs, y_true) pair, or a dict of those.")
        self.sets = dict(sets)
        self.every_epochs, self.every_steps, self.start_step = every_epochs, every_steps, start_step
        self.max_batches, self.using = max_batches, using

    def log_names(self, metric_names: list[str]) -> list[str]:
        return [_log_name(name, metric) for name in self.sets for metric in metric_names if metric != "step_loss"]

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch = StepWatch(self.model.step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.every_steps and self._watch.passed_multiple(self.model.step, of=self.every_steps):
            self._validate(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        every = self.every_epochs
        if not self.every_steps and ((epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every):
            self._validate(logs)

    def _validate(self, logs: dict[str, Any]) -> None:
        if self.model.step >= self.start_step:
            logs.update(self.run())

    def run(self) -> dict[str, float]:
        """Scores every set now. The training metrics, which `evaluate` resets, come back afterwards."""
        variables = [variable for metric in self.model.metrics for variable in metric.variables]
        training_state, logs = [variable.numpy() for variable in variables], {}
        with self.using():
            for name, data in list(self.sets.items()):
                if self.max_batches and hasattr(data, "take"):
                    data = data.take(self.max_batches)
                pair = data if isinstance(data, tuple | list) else (data,)
                scores = self.model.evaluate(*pair, verbose=0, return_dict=True)
                if not scores:
                    logger.warning("The validation set '%s' is empty, and is skipped.", name)
                    del self.sets[name]
                logs.update(
                    {_log_name(name, metric): score for metric, score in scores.items() if metric != "step_loss"}
                )
        for variable, value in zip(variables, training_state, strict=True):
            variable.assign(value)
        return logs


def _log_name(set_name: str, metric: str) -> str:
    return f"val_{set_name}_{metric}" if set_name else f"val_{metric}"
