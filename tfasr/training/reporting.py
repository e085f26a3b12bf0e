"""A run's progress, as log lines, as a file and in TensorBoard."""

import json
import logging
import math
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr import storage
from tfasr.models import workers
from tfasr.models.callbacks import StepWatch, fill_logs
from tfasr.optimization import learning_rates

logger = logging.getLogger(__name__)

SAMPLE_COUNT = 8  # transcripts shown in TensorBoard


def _validation_scores(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if name.startswith("val_")}


class Progress(keras.callbacks.Callback):
    """Logs a line every `every_steps` steps, and one for each epoch and validation.

    Args:
        every_steps: The steps between lines.
        smoothing: The decay of the logged loss, an exponential average of `step_loss` where the model has that metric.
    """

    def __init__(self, *, every_steps: int = 100, smoothing: float = 0.9) -> None:
        super().__init__()
        self.every_steps, self.smoothing = every_steps, smoothing
        self._loss = math.nan

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch = StepWatch(self.model, self.every_steps)
        self._unread_losses: list[list[tf.Tensor]] = []  # of each step, for each local replica
        self._busy_seconds, self._reading_seconds, self._samples = 0.0, 0.0, 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._runner = self.model.runner("train")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before = time.perf_counter(), self._runner.reading_seconds, self._runner.audio_samples

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        runner = self._runner
        self._busy_seconds += runner.finished_at - self._before[0]
        self._reading_seconds += runner.reading_seconds - self._before[1]
        self._samples += runner.audio_samples - self._before[2]
        results = [result or {} for result in runner.latest_results]
        self._unread_losses.append([result.get("step_loss", result.get("loss", math.nan)) for result in results])
        if self._watch.is_due():
            self._log_speed()
        if scores := _validation_scores(logs):
            logger.info("step %d: %s", self.model.step, format_scores(scores))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        shown = {name: value for name, value in logs.items() if not name.endswith("step_loss")}
        logger.info("epoch %d, step %d: %s", epoch + 1, self.model.step, format_scores(shown))

    def _log_speed(self) -> None:
        for losses in tf.convert_to_tensor(self._unread_losses, tf.float32).numpy():
            if (finite := np.isfinite(losses)).any():
                loss = float(losses[finite].mean())
                self._loss = loss if math.isnan(self._loss) else loss + self.smoothing * (self._loss - loss)
        self._unread_losses = []
        audio = self._samples / self.model.sample_rate * workers.worker_count(self.model.distribute_strategy)
        reading = 100 * self._reading_seconds / self._busy_seconds
        logger.info(
            "step %d: %s, %.0f s of audio a second, %.0f%% reading, %.0f%% computing",
            self.model.step,
            format_scores({"loss": self._loss, **learning_rates(self.model.optimizer)}),
            audio / self._busy_seconds,
            reading,
            100 - reading,
        )
        self._busy_seconds = self._reading_seconds = self._samples = 0.0


class History(keras.callbacks.Callback):
    """Keeps a row for each epoch and each validation between epochs, learning rates included.

    Args:
        path: Where the rows are written, as JSON Lines.
    """

    def __init__(self, path: storage.PathLike) -> None:
        super().__init__()
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self._epoch = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if _validation_scores(logs):
            self.add_row(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.add_row(logs)

    def add_row(self, logs: dict[str, Any]) -> None:
        """Adds these scores at the current step."""
        numbers = {**logs, **learning_rates(self.model.optimizer)}
        row = {name: float(value) if math.isfinite(value) else None for name, value in numbers.items()}
        self.rows.append(
            {"epoch": self._epoch, "step": self.model.step, **row, "skipped_steps": self.model.skipped_steps}
        )
        if workers.is_chief(self.model.distribute_strategy):
            storage.write_text(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))

    def get_state(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]


class TensorBoard(keras.callbacks.Callback):
    """Writes TensorBoard's pages, whose horizontal axis is always the optimizer's step.

    Args:
        folder: A local folder.
        every_steps: The steps between training summaries.
        profile_steps: The first and last step to profile.
        best_score: Returns the best validation score so far.
    """

    def __init__(
        self,
        folder: str,
        *,
        every_steps: int = 100,
        profile_steps: tuple[int, int] | None = None,
        best_score: Callable[[], float | None] = lambda: None,
    ) -> None:
        super().__init__()
        self.folder, self.every_steps, self.profile_steps = str(folder), every_steps, profile_steps
        self.best_score = best_score
        self._writer = tf.summary.create_noop_writer()
        self._profiling = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch = StepWatch(self.model, self.every_steps)
        if workers.is_chief(self.model.distribute_strategy):
            self._writer = tf.summary.create_file_writer(self.folder)
        else:
            self.profile_steps = None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.profile_steps:
            self._profile(self.profile_steps[0] <= self.model.step + 1 <= self.profile_steps[1])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watch.is_due():
            fill_logs(self.model, logs)
            self._write_training(logs)
        self.write_validation(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._write_training(logs)
        self.write_validation(logs)
        self._writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        self._profile(False)
        self._writer.close()
        self._writer = tf.summary.create_noop_writer()

    def write_text(self, tag: str, text: str) -> None:
        # Indented, it is a code block, and so never read as Markdown or HTML.
        with self._writer.as_default(self.model.step):
            tf.summary.text(tag, textwrap.indent(text, "    ", lambda line: True))
        self._writer.flush()

    def _write_training(self, logs: Mapping[str, Any]) -> None:
        updater = self.model.updater
        numbers = {
            **{name: value for name, value in logs.items() if not name.startswith("val_")},
            **learning_rates(updater.optimizer),
            "gradient_norm": updater.gradient_norm.numpy(),
            "loss_scale": updater.scale.numpy(),
            "skipped_steps": self.model.skipped_steps,
        }
        self._write_numbers({f"train/{name}": value for name, value in numbers.items()})

    def write_validation(self, logs: dict[str, Any]) -> None:
        """Writes the validation scores among `logs`, and sample transcripts."""
        if not (scores := _validation_scores(logs)):
            return
        numbers = {f"validation/{name.removeprefix('val_')}": score for name, score in scores.items()}
        self._write_numbers({**numbers, "validation/best_score": self.best_score()})
        for metric in self.model.metrics:
            if pairs := list(getattr(getattr(metric, "samples", None), "pairs", ()))[:SAMPLE_COUNT]:
                self.write_text("samples", "\n\n".join(f"truth: {truth}\nheard: {heard}" for truth, heard in pairs))
                break

    def _write_numbers(self, numbers: Mapping[str, Any]) -> None:
        with self._writer.as_default(self.model.step):
            for tag, value in numbers.items():
                if value is not None and math.isfinite(value):
                    tf.summary.scalar(tag, float(value))

    def _profile(self, wanted: bool) -> None:
        if wanted and not self._profiling:
            tf.profiler.experimental.start(self.folder)
        elif self._profiling and not wanted:
            tf.profiler.experimental.stop()
        self._profiling = wanted


def format_scores(numbers: dict[str, Any]) -> str:
    return ", ".join(f"{name} {float(value):.4g}" for name, value in numbers.items())
