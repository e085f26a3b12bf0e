"""TensorBoard pages whose horizontal axis is always the optimizer's step."""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfasr.models import workers
from tfasr.models.intervals import StepWatch
from tfasr.optimization import learning_rates
from tfasr.training.reporting import validation_scores

SAMPLE_COUNT = 8


class TensorBoard(keras.callbacks.Callback):
    """Writes to a local folder. `best_score` gives the best so far, and `profile_steps` is a first and last step."""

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
        self._watch = StepWatch(self.model.step)
        if workers.is_chief(self.model.distribute_strategy):
            self._writer = tf.summary.create_file_writer(self.folder)
        else:
            self.profile_steps = None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        wanted = bool(self.profile_steps and self.profile_steps[0] <= self._watch.step + 1 <= self.profile_steps[1])
        self._profile(wanted)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._watch.passed_multiple(self.model.step, of=self.every_steps):
            self._write_training(logs)
        self._write_validation(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._write_training(logs)
        self._write_validation(logs)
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

    def _write_validation(self, logs: dict[str, Any]) -> None:
        if not (scores := validation_scores(logs)):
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
