"""What would otherwise go wrong hours into a run, or go unnoticed: refused before step 1, or said plainly."""

import logging
from typing import Any

import keras

from tfasr.errors import ConfigError, suggest
from tfasr.keras_private import rate_of
from tfasr.metrics.ratios import Ratio
from tfasr.models.validation import Validation
from tfasr.optimization.optimizers import members
from tfasr.optimization.schedules import FrozenAtFirst

logger = logging.getLogger(__name__)

_SET_THE_RATE = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


def check_callbacks(model: Any, callbacks: list[keras.callbacks.Callback], *, validates: bool) -> None:
    optimizers = members(model.updater.optimizer)
    evaluated = [metric.name for metric in model.metrics]
    names = [name for name in evaluated if name not in model.evaluation_only_metrics]
    names += [f"val_{name}" for name in evaluated if validates]
    ratios = (f"_{metric.name}" for metric in model.metrics if isinstance(metric, Ratio))
    lower_is_better = ("_wer", "_cer", "_loss", *ratios)
    for callback in callbacks:
        if isinstance(callback, Validation):
            names += callback.log_names(evaluated)
        monitor = getattr(callback, "monitor", None)
        # `ModelCheckpoint` has a default monitor, which it reads only to save the best.
        if isinstance(monitor, str) and monitor not in names and getattr(callback, "save_best_only", True):
            fault = f"{type(callback).__name__} monitors '{monitor}', which is not logged"
            if getattr(callback, "checks_monitor", False) or not _may_log_more(model, callbacks):
                raise ConfigError(f"{fault}. {suggest(monitor, names)}")
            logger.warning("%s, unless by your own code. %s", fault, suggest(monitor, names))
        # Keras looks for a direction only among the metrics that it has compiled itself.
        if getattr(callback, "mode", None) == "auto" and f"_{monitor}".endswith(lower_is_better):
            callback.mode = "min"
        if isinstance(callback, _SET_THE_RATE) and (len(optimizers) > 1 or callable(rate_of(optimizers[0]))):
            raise ConfigError(
                f"{type(callback).__name__} sets the learning rate, but this optimizer follows a schedule. "
                "Compile with a constant rate, such as tfasr.optimization.AdamW(1e-3), or drop the callback."
            )


def _may_log_more(model: Any, callbacks: list[keras.callbacks.Callback]) -> bool:
    """Whether a user's own step, metric or callback could add names to the logs."""
    return any(
        isinstance(each, keras.callbacks.LambdaCallback) or not each.__module__.startswith(("keras.", "tfasr."))
        for each in (model.train_step, model.test_step, *model.metrics, *callbacks)
    )


def check_schedules(model: Any, last_step: int | None) -> None:
    for optimizer in members(model.optimizer):
        schedule = rate_of(optimizer)
        schedule = schedule.rate if isinstance(schedule, FrozenAtFirst) else schedule
        if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            continue
        warm_up = getattr(schedule, "warmup_steps", 0)
        if last_step is not None and warm_up > last_step:
            remedy = "Train for longer, use smaller batches, or lower the schedule's warmup_steps"
            logger.warning(
                "The warm-up of %d steps outlasts this run, which ends at step %d. %s.", warm_up, last_step, remedy
            )
        end = getattr(schedule, "end_step", None)
        if isinstance(schedule, keras.optimizers.schedules.CosineDecay | keras.optimizers.schedules.PolynomialDecay):
            end = None if getattr(schedule, "cycle", False) else schedule.decay_steps + warm_up
        if end is not None and end <= model.step and model.step != last_step:
            logger.warning("The learning-rate schedule was exhausted at step %d, and this is step %d.", end, model.step)


class Health(keras.callbacks.Callback):
    """Warns of an ill-fitting schedule, of skipped steps, and of a model that says nothing or always the same."""

    PATIENCE = 5  # validations: every model starts out saying nothing

    def __init__(self, last_step: int | None = None) -> None:
        super().__init__()
        self.last_step = last_step

    def on_train_begin(self, logs: Any = None) -> None:
        self._skipped, self._streak, self._complaint, self._first_epoch = self.model.skipped_steps, 0, None, True
        if self.last_step is not None:
            check_schedules(self.model, self.last_step)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._first_epoch and self.last_step is None:
            batches = (self.params["steps"] or 0) * (self.params["epochs"] - epoch)
            steps = batches // self.model.updater.accumulate_steps
            check_schedules(self.model, self.model.step + steps if batches else None)
        self._first_epoch = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if any(name.startswith("val_") for name in logs):
            self._listen()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if any(name.endswith(("wer", "cer")) for name in logs):
            self._listen()
        self._report_skipped()

    def on_train_end(self, logs: Any = None) -> None:
        if self._complaint and self._streak != self.PATIENCE:
            self._complain()

    def _listen(self) -> None:
        heard = [metric.samples for metric in self.model.metrics if hasattr(metric, "samples")]
        self._complaint = heard[0].complaint() if heard else None
        self._streak = self._streak + 1 if self._complaint else 0
        if self._streak == self.PATIENCE:
            self._complain()

    def _complain(self) -> None:
        logger.warning("%s Train for longer, or check the learning rate and the transcripts.", self._complaint)

    def _report_skipped(self) -> None:
        before, self._skipped = self._skipped, self.model.skipped_steps
        if self._skipped > before:
            logger.warning(
                "Steps skipped in this epoch for a loss or gradient that was not finite: %d.", self._skipped - before
            )
