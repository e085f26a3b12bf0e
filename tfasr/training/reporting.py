"""A run's progress, as log lines and as a file."""

import json
import logging
import math
import time
from typing import Any

import keras

from tfasr import storage
from tfasr.models import workers
from tfasr.models.intervals import StepWatch
from tfasr.optimization import learning_rates

logger = logging.getLogger(__name__)


def validation_scores(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if name.startswith("val_")}


class Progress(keras.callbacks.Callback):
    """Logs a line every `every_steps` steps, and one for each epoch and validation.

    The loss is an exponential average of `step_loss`, where the model has that metric, with this `smoothing`.
    """

    def __init__(self, *, every_steps: int = 100, smoothing: float = 0.9) -> None:
        super().__init__()
        self.every_steps, self.smoothing = every_steps, smoothing
        self._loss = math.nan

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch = StepWatch(self.model.step)
        self._busy_seconds, self._reading_seconds, self._samples = 0.0, 0.0, 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        runner = self.model.runner("train")
        self._before = time.perf_counter(), runner.reading_seconds, runner.audio_samples

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        runner = self.model.runner("train")
        self._busy_seconds += runner.finished_at - self._before[0]
        self._reading_seconds += runner.reading_seconds - self._before[1]
        self._samples += runner.audio_samples - self._before[2]
        if math.isfinite(loss := float(logs.get("step_loss", logs["loss"]))):
            self._loss = loss if math.isnan(self._loss) else loss + self.smoothing * (self._loss - loss)
        if self._watch.passed_multiple(self.model.step, of=self.every_steps):
            self._log_speed()
        if scores := validation_scores(logs):
            logger.info("step %d: %s", self._watch.step, _listed(scores))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        shown = {name: value for name, value in logs.items() if not name.endswith("step_loss")}
        logger.info("epoch %d, step %d: %s", epoch + 1, self.model.step, _listed(shown))

    def _log_speed(self) -> None:
        audio = self._samples / self.model.sample_rate * workers.worker_count(self.model.distribute_strategy)
        reading = 100 * self._reading_seconds / self._busy_seconds
        logger.info(
            "step %d: %s, %.0f s of audio a second, %.0f%% reading, %.0f%% computing",
            self._watch.step,
            _listed({"loss": self._loss, **learning_rates(self.model.optimizer)}),
            audio / self._busy_seconds,
            reading,
            100 - reading,
        )
        self._busy_seconds = self._reading_seconds = self._samples = 0.0


class History(keras.callbacks.Callback):
    """Keeps a row for each epoch and each validation between epochs, rates included, and writes them as JSON Lines."""

    def __init__(self, path: storage.PathLike) -> None:
        super().__init__()
        self.path = path
        self.rows: list[dict[str, Any]] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if validation_scores(logs):
            self._add(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._add(logs)

    def _add(self, logs: dict[str, Any]) -> None:
        numbers = {**logs, **learning_rates(self.model.optimizer)}
        row = {name: float(value) if math.isfinite(value) else None for name, value in numbers.items()}
        self.rows.append(
            {"epoch": self._epoch, "step": self.model.step, **row, "skipped_steps": self.model.skipped_steps}
        )
        if workers.is_chief(self.model.distribute_strategy):
            storage.write_text(self.path, "".join(json.dumps(each) + "\n" for each in self.rows))

    def get_state(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]


def _listed(numbers: dict[str, Any]) -> str:
    return ", ".join(f"{name} {float(value):.4g}" for name, value in numbers.items())
