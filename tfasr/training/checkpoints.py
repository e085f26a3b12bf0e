"""The callback that saves a run and restores it."""

import contextlib
import itertools
import logging
import math
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tfasr import storage
from tfasr.errors import ConfigError, ModelError, TfasrError
from tfasr.models import BaseModel, frozen_files, weights, workers
from tfasr.models.callbacks import StepWatch
from tfasr.training import checkpoint_files as files
from tfasr.training.state import Position, RunState
from tfasr.training.stopping import Monitor

logger = logging.getLogger(__name__)


class Interrupted(TfasrError):
    """SIGTERM or Ctrl-C ended the run, after a checkpoint was saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Interrupted, and saved at step {step}. The same command resumes.")
        self.exit_status = 128 + signal_number


class Checkpoints(Monitor):
    """Writes `checkpoints/step-N.keras`, `last.keras` and, by `monitor`, `best.keras` under `run_dir`. List it last.

    With adapters, `best.keras` is merged, and the others hold only the weights that change. The rest are written once,
    to `frozen-CHECKSUM.weights.h5`.

    Args:
        run_dir: A folder or URL.
        monitor, direction, scored_on: The score that ranks checkpoints, as in `EarlyStopping`. Ties go to the later.
        every_epochs, every_steps, every_minutes: When to save. A new best score and the run's end always do.
        keep, keep_best: How many of the newest and of the best checkpoints stay.
        parts: Objects with `get_state()` and `set_state(state)`, by name. In a list, they are named by their class.
        using: The context in which `best.keras` is written, such as `MovingAverage.swapped_in`.
    """

    def __init__(
        self,
        run_dir: storage.PathLike,
        *,
        monitor: str | None = None,
        direction: str = "min",
        every_epochs: int | None = 1,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        keep: int = 3,
        keep_best: int = 1,
        parts: Mapping[str, Any] | Iterable[Any] = (),
        using: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        scored_on: str = "",
    ) -> None:
        super().__init__(monitor, direction, scored_on)
        self.best_path = storage.join(run_dir, "best.keras")
        self.run_dir, self.folder = run_dir, storage.join(run_dir, "checkpoints")
        self.every_epochs, self.every_steps, self.every_minutes = every_epochs, every_steps, every_minutes
        self.keep, self.keep_best, self.using = max(keep, 1), max(keep_best, 1), using
        self.state = RunState(parts)
        self._has_new_best = self._scores_dropped = False
        self._signal = 0
        self._restored_folder: str | None = None
        self._frozen_checksum: int | None = None

    @property
    def position(self) -> Position:
        return self.state.position

    @property
    def scores(self) -> dict[int, float]:
        return self.state.scores

    @property
    def best_steps(self) -> list[int]:
        return sorted(self.scores, key=lambda step: (self.sign * self.scores[step], -step))[: self.keep_best]

    @property
    def best_score(self) -> float | None:
        return self.scores[self.best_steps[0]] if self.scores else None

    def restore(self, model: BaseModel, path: storage.PathLike | None = None) -> Position:
        """Loads a checkpoint into the model and the parts.

        Args:
            model: A compiled model.
            path: The checkpoint. By default it is the newest whole one, if there is any.

        Returns:
            How far the run had come. Its `epoch` is Keras' `initial_epoch`.
        """
        self.set_model(model)
        path = path or files.newest_whole(self.folder)
        if path:
            state, _ = files.read_state(path)
            if model.load_weights(path).other_optimizer:
                raise ModelError(
                    f"The optimizer's state in {path} does not fit this optimizer: its type, its use of momentum and "
                    "the frozen layers cannot change. Undo that, or start a new run from these weights."
                )
            self.state.restore(model, state)
            self._restored_folder = storage.parent(storage.absolute(path))
            self._scores_dropped = bool(self.scores) and not self.is_comparable(state)
            if self._scores_dropped:
                self.scores.clear()
                logger.warning("The monitor or its data has changed, so the best score and the patience start anew.")
            logger.info("Resuming from step %d (%s).", model.step, path)
        return self.position

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved_time, self._watch, self._signal = time.monotonic(), StepWatch(self.model, self.every_steps), 0
        self._frozen_checksum = None
        for name, state in self.state.part_states().items():
            try:
                files.encode(state)
            except (TypeError, ValueError) as error:
                raise ConfigError(
                    f"The state of '{name}' cannot be saved: {error}. "
                    "get_state() may return numbers, text, arrays, and lists and dicts of those."
                ) from None
        if workers.is_chief(self.model.distribute_strategy):
            self._tidy_folder()
        self.state.scores = dict(workers.gather(self.model.distribute_strategy, list(self.scores.items()))[0])
        self._restored_folder, self._scores_dropped = None, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch != self.position.epoch:
            self.position.epoch, self.position.batches_in_epoch = epoch, 0
        self._seen_batches = 0
        if self.position.batches_in_epoch:
            self.state.restore_metrics(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.position.batches += batch + 1 - self._seen_batches
        self.position.batches_in_epoch += batch + 1 - self._seen_batches
        self._seen_batches, self.position.closed = batch + 1, False
        super().on_train_batch_end(batch, logs)
        self._save_if(self._watch.is_due())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        cut_short = self.model.stop_training and self._seen_batches < (self.params["steps"] or 0)
        if not cut_short:
            self.position.epoch, self.position.batches_in_epoch = epoch + 1, 0
        self.position.closed = True
        super().on_epoch_end(epoch, logs)
        is_last = self.model.stop_training or epoch + 1 == self.params["epochs"]
        self._save_if(is_last or bool(self.every_epochs and (epoch + 1) % self.every_epochs == 0))

    def on_train_end(self, logs: Any = None) -> None:
        # Early stopping may just have put back the best weights.
        self._save_model(storage.join(self.run_dir, "last.keras"))

    def set_baseline(self, score: float) -> None:
        """Makes the model `best.keras` before its first step, with no checkpoint, since it has nothing to resume."""
        self.on_score(score)
        self._has_new_best = False

    def _save_model(self, path: str) -> None:
        model = self.model
        if not (model._adapters and workers.is_chief(model.distribute_strategy)):
            return model.save(path)
        self._frozen_checksum = self._frozen_checksum or frozen_files.save_frozen(model, self.run_dir)
        with frozen_files.without_frozen(model, self._frozen_checksum):
            return model.save(path)

    def on_score(self, score: float) -> None:
        if math.isfinite(score):
            step = self.model.step
            self.scores[step] = score
            self._has_new_best = step in self.best_steps
            if step == self.best_steps[0]:
                # Written before the checkpoint, so that a run killed between the two writes it again.
                self._save_best()

    def _save_best(self) -> None:
        with self.using():
            self.model.save(self.best_path, include_optimizer=False)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Inside, SIGTERM or Ctrl-C saves after the current batch and raises `Interrupted`. A second acts at once."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

        def handle(number: int, frame: Any) -> None:
            self._signal = number
            signal.signal(number, previous[signal.Signals(number)])

        try:
            for number in numbers:
                signal.signal(number, handle)
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _save_if(self, due: bool) -> None:
        late = bool(self.every_minutes and time.monotonic() - self._saved_time >= 60 * self.every_minutes)
        late, signalled = workers.on_any_worker(self.model.distribute_strategy, late, bool(self._signal))
        if due or self._has_new_best or late or signalled:
            self.save()
        if signalled:
            raise Interrupted(self.model.step, self._signal or signal.SIGTERM)

    def save(self) -> None:
        """Writes a checkpoint now. With several workers, all must call it together."""
        model, step = self.model, self.model.step
        state = {**self.measure, **self.state.capture(model)}
        self._has_new_best, self._saved_time = False, time.monotonic()
        if not workers.is_chief(model.distribute_strategy):
            return
        path = files.path_of(self.folder, step)
        with storage.staged(path) as staged:
            self._save_model(staged)
            files.append_state(staged, state)
            with storage.staged(storage.join(self.run_dir, "last.keras")) as last:
                shutil.copyfile(staged, last)
        logger.debug("Saved %s.", path)
        saved = files.by_step(self.folder)
        for old in set(list(saved)[: -self.keep]) - set(self.best_steps):
            storage.remove(saved[old])

    def _tidy_folder(self) -> None:
        """Moves checkpoints later than this step, which are damaged or abandoned, and `best.keras` to `set_aside/`."""
        later = [path for step, path in files.by_step(self.folder).items() if step > self.model.step]
        if later and not self.position.batches:
            raise ModelError(
                f"{self.folder} holds checkpoints of an earlier run. Call restore(), or use another folder."
            )
        from_elsewhere = self._restored_folder not in (None, storage.absolute(self.folder))
        best_is_lost = bool(self.scores) and not storage.exists(self.best_path)
        if not (later or from_elsewhere or best_is_lost or self._scores_dropped):
            return
        aside = stamp = storage.join(self.run_dir, "set_aside", time.strftime("%Y%m%d-%H%M%S"))
        attempts = itertools.count(2)
        while storage.exists(aside):
            aside = f"{stamp}-{next(attempts)}"
        # The best model goes first: a run killed after that finds it missing, and tidies again.
        for path in filter(storage.exists, [self.best_path, *later]):
            _copy(path, storage.join(aside, storage.name(path)))
            storage.remove(path)
            logger.info("Moved %s to %s.", storage.name(path), aside)
        self._recover_best()

    def _recover_best(self) -> None:
        """Writes `best.keras` from the best checkpoint still to be had. Scores whose weights are gone are forgotten."""
        saved = {**files.by_step(self.folder), **files.by_step(self._restored_folder or self.folder)}
        whole = [step for step in self.scores if step in saved and files.is_whole(saved[step])]
        self.state.scores = {step: self.scores[step] for step in whole}
        for step in self.best_steps:
            if not storage.exists(own := files.path_of(self.folder, step)):
                _copy(saved[step], own)
        if self.scores:
            best, live, parts = saved[self.best_steps[0]], self.model.get_weights(), self.state.part_states()
            weights.assign_groups(self.model, weights.read_groups(best), source=best, strict=True)
            stored, _ = files.read_state(best)  # `using` may need a part, such as the moving average
            self.state.set_part_states(stored["parts"], format_version=stored["format_version"])
            self._save_best()
            self.model.set_weights(live)
            self.state.set_part_states(parts, format_version=files.FORMAT_VERSION)


def _copy(source: str, target: str) -> None:
    with storage.local_copy(source) as local, storage.staged(target) as copy:
        shutil.copyfile(local, copy)
