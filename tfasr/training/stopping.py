"""Callbacks that end a run. Unlike Keras' own, they work between epochs too, and carry on from a checkpoint."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import keras

from tfasr.errors import ConfigError
from tfasr.models.lora import changing_weights
from tfasr.models.workers import on_any_worker
from tfasr.training.state import assign, values_of

logger = logging.getLogger(__name__)


class Monitor(keras.callbacks.Callback):
    """Calls `on_score` with each new value of one logged name. `fit` refuses a name that is never logged."""

    checks_monitor = True

    def __init__(self, monitor: str | None, direction: str, scored_on: str = "") -> None:
        super().__init__()
        if direction not in ("min", "max"):
            raise ConfigError(f"direction must be 'min' or 'max', not {direction!r}.")
        self.monitor, self.sign = monitor, 1 if direction == "min" else -1
        self.measure = {"monitor": monitor, "direction": direction, "scored_on": scored_on}

    def is_comparable(self, state: dict[str, Any]) -> bool:
        return all(state[key] == value for key, value in self.measure.items())

    def on_score(self, score: float) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.monitor in logs and str(self.monitor).startswith("val_"):
            self.on_score(float(logs[self.monitor]))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.monitor in logs:
            self.on_score(float(logs[self.monitor]))


class EarlyStopping(Monitor):
    """Stops when a score no longer improves.

    Args:
        monitor, direction: The logged name to watch, and whether "min" or "max" is best.
        patience: How many scores in a row may fail to beat the best one.
        min_delta, baseline: A score improves only if it beats the best, and `baseline`, by more than `min_delta`.
        restore_best_weights: Whether the run ends with the weights that scored best.
        using: The context in which those weights are read. Give it the one that `Validation` scores in.
        scored_on: Any name for the validation data. Stored scores are dropped if it, `monitor` or `direction` changes.
    """

    def __init__(
        self,
        monitor: str = "val_wer",
        *,
        direction: str = "min",
        patience: int = 10,
        min_delta: float = 0.0,
        baseline: float | None = None,
        restore_best_weights: bool = False,
        using: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        scored_on: str = "",
    ) -> None:
        super().__init__(monitor, direction, scored_on)
        self.patience, self.min_delta, self.baseline = patience, min_delta, baseline
        self.restore_best_weights, self.using = restore_best_weights, using
        self.best: float | None = None
        self.waited = 0
        self.best_weights: list[Any] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._stop_if_due()

    def on_score(self, score: float) -> None:
        self.waited += 1
        if math.isfinite(score) and self._beats(score, self.best):
            self.best, self.best_weights = score, []
            if self.restore_best_weights:
                with self.using():
                    self.best_weights = values_of(changing_weights(self.model))
            if self._beats(score, self.baseline):
                self.waited = 0
        self._stop_if_due()

    def on_train_end(self, logs: Any = None) -> None:
        if self.restore_best_weights and self.best_weights:
            logger.info("Restoring the weights that scored %s %.4g.", self.monitor, self.best)
            assign(changing_weights(self.model), self.best_weights)

    def _beats(self, score: float, other: float | None) -> bool:
        return other is None or self.sign * (other - score) > self.min_delta

    def _stop_if_due(self) -> None:
        if self.waited >= max(self.patience, 1):
            logger.info("Stopping early: %s has not improved in %d scores.", self.monitor, self.waited)
            self.model.stop_training = True

    def get_state(self) -> dict[str, Any]:
        return {**self.measure, "best": self.best, "waited": self.waited, "best_weights": self.best_weights}

    def set_state(self, state: dict[str, Any]) -> None:
        if self.is_comparable(state):
            self.best, self.waited, self.best_weights = state["best"], state["waited"], state["best_weights"]


class Limits(keras.callbacks.Callback):
    """Stops a run at a limit, counted over all its restarts.

    Args:
        steps, minutes: The most optimizer updates, and the most time spent training.
    """

    def __init__(self, *, steps: int | None = None, minutes: float | None = None) -> None:
        super().__init__()
        self.steps, self.minutes = steps, minutes
        self._earlier_seconds, self._started = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def on_train_begin(self, logs: Any = None) -> None:
        self._started = time.monotonic()
        self.model.updater.read_step()  # a checkpoint may have been loaded since
        self.on_train_batch_end(0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.steps and self.model.updater.has_reached(self.steps):
            self.model.stop_training = True
        elif self.minutes:
            (late,) = on_any_worker(self.model.distribute_strategy, self.seconds >= 60 * self.minutes)
            if late:
                logger.info("Stopping at the limit of %g minutes.", self.minutes)
                self.model.stop_training = True

    def get_state(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def set_state(self, state: dict[str, Any]) -> None:
        self._earlier_seconds = state["seconds"]
