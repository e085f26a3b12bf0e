"""Saving all of a run's state, and picking it up again."""

import contextlib
import itertools
import logging
import math
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tfasr import storage
from tfasr.errors import ModelError, TfasrError
from tfasr.keras_private import seed_states
from tfasr.models import BaseModel, weights, workers
from tfasr.models.intervals import StepWatch
from tfasr.training import checkpoint_files as files
from tfasr.training.stopping import Monitor

logger = logging.getLogger(__name__)


class Interrupted(TfasrError):
    """SIGTERM or Ctrl-C ended the run, after a checkpoint was saved."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Interrupted, and saved at step {step}. The same command resumes.")
        self.exit_status = 128 + signal_number


@dataclass
class Position:
    """How far a run has come in its data."""

    epoch: int = 0  # those completed
    batches_in_epoch: int = 0
    batches: int = 0
    closed: bool = False  # whether an epoch's end, with its validation, has run since the last batch


class Checkpoints(Monitor):
    """Writes `checkpoints/step-N.keras`, `last.keras` and, by `monitor`, `best.keras` under `run_dir`. List it last.

    The newest `keep` and the best `keep_best` checkpoints stay; of equal scores the later wins. The state of each of
    `parts`, which have `get_state` and `set_state`, is stored too. `best.keras` is written inside the context `using`.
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
        parts: Iterable[Any] = (),
        using: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        scored_on: str = "",
    ) -> None:
        super().__init__(monitor, direction, scored_on)
        self.best_path = storage.join(run_dir, "best.keras")
        self.run_dir, self.folder = run_dir, storage.join(run_dir, "checkpoints")
        self.every_epochs, self.every_steps, self.every_minutes = every_epochs, every_steps, every_minutes
        self.keep, self.keep_best, self.using = max(keep, 1), max(keep_best, 1), using
        self.parts = {type(part).__name__: part for part in parts}
        self.position = Position()
        self.scores: dict[int, float] = {}  # by step
        self._due = False
        self._epoch_metrics: dict[str, list[Any]] = {}
        self._signal = 0
        self._source: str | None = None  # the folder just restored from
        self._scores_dropped = False

    @property
    def best_steps(self) -> list[int]:
        return sorted(self.scores, key=lambda step: (self.sign * self.scores[step], -step))[: self.keep_best]

    @property
    def best_score(self) -> float | None:
        return self.scores[self.best_steps[0]] if self.scores else None

    def restore(self, model: BaseModel, path: storage.PathLike | None = None) -> Position:
        """Loads `path`, or the newest whole checkpoint if there is one, into the compiled model and the parts."""
        self.set_model(model)
        path = path or newest_whole(self.folder)
        if path:
            state, _ = files.read_state(path)
            if model.load_weights(path).other_optimizer:
                raise ModelError(
                    f"The optimizer's state in {path} does not fit this optimizer: its type, its use of momentum and "
                    "the frozen layers cannot change. Undo that, or start a new run from these weights."
                )
            _set_passing_state(model, state)
            self.position, self._epoch_metrics = Position(**state["position"]), state["metrics"]
            self.scores = {int(step): score for step, score in state["scores"].items() if self.is_comparable(state)}
            self._source = storage.parent(storage.absolute(path))
            self._scores_dropped = bool(state["scores"]) and not self.scores
            if self._scores_dropped:
                logger.warning("The monitor or its data has changed, so the best score and the patience start anew.")
            self._set_parts(state["parts"])
            logger.info("Resuming from step %d (%s).", model.step, path)
        return self.position

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved_time, self._watch, self._signal = time.monotonic(), StepWatch(self.model.step), 0
        if workers.is_chief(self.model.distribute_strategy):
            self._tidy_folder()
        self.scores = dict(workers.gather(self.model.distribute_strategy, list(self.scores.items()))[0])
        self._source, self._scores_dropped = None, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch != self.position.epoch:
            self.position.epoch, self.position.batches_in_epoch = epoch, 0
        self._seen_batches = 0
        for metric in self.model.metrics if self.position.batches_in_epoch else ():
            for variable, value in zip(metric.variables, self._epoch_metrics.pop(metric.name, ()), strict=False):
                variable.assign(value)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.position.batches += batch + 1 - self._seen_batches
        self.position.batches_in_epoch += batch + 1 - self._seen_batches
        self._seen_batches, self.position.closed = batch + 1, False
        super().on_train_batch_end(batch, logs)
        self._save_if(self._watch.passed_multiple(self.model.step, of=self.every_steps))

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
        self.model.save(storage.join(self.run_dir, "last.keras"))

    def on_score(self, score: float) -> None:
        if math.isfinite(score):
            step = self.model.step
            self.scores[step] = score
            self._due = step in self.best_steps
            if step == self.best_steps[0]:
                # Before the checkpoint: a run killed between the two comes here again.
                self._save_best()

    def _save_best(self) -> None:
        with self.using():
            self.model.save(self.best_path, include_optimizer=False)

    def _part_states(self) -> dict[str, Any]:
        return {name: part.get_state() for name, part in self.parts.items()}

    def _set_parts(self, states: dict[str, Any]) -> None:
        for name in self.parts.keys() & states.keys():
            self.parts[name].set_state(states[name])

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Inside, SIGTERM or Ctrl-C saves after the current batch and raises `Interrupted`. A second acts at once."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

        def note(number: int, frame: Any) -> None:
            self._signal = number
            signal.signal(number, previous[signal.Signals(number)])

        try:
            for number in numbers:
                signal.signal(number, note)
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _save_if(self, due: bool) -> None:
        late = bool(self.every_minutes and time.monotonic() - self._saved_time >= 60 * self.every_minutes)
        late, signalled = workers.on_any_worker(self.model.distribute_strategy, late, bool(self._signal))
        if due or self._due or late or signalled:
            self.save()
        if signalled:
            raise Interrupted(self.model.step, self._signal or signal.SIGTERM)

    def save(self) -> None:
        """Writes a checkpoint now. With several workers, all must call it together."""
        model, step = self.model, self.model.step
        state = {
            "position": asdict(self.position),
            **self.measure,
            "scores": self.scores,
            "metrics": {metric.name: [each.numpy() for each in metric.variables] for metric in model.metrics},
            "parts": self._part_states(),
            **_passing_state(model),
        }
        self._due, self._saved_time = False, time.monotonic()
        if not workers.is_chief(model.distribute_strategy):
            return
        path = files.path_of(self.folder, step)
        with storage.staged(path) as staged:
            model.save(staged)
            files.append_state(staged, state)
            with storage.staged(storage.join(self.run_dir, "last.keras")) as last:
                shutil.copyfile(staged, last)
        logger.debug("Saved %s.", path)
        saved = files.by_step(self.folder)
        for old in set(list(saved)[: -self.keep]) - set(self.best_steps):
            storage.remove(saved[old])

    def _tidy_folder(self) -> None:
        """Sets aside checkpoints beyond this step, which are damaged or were given up, and a best model of theirs."""
        later = [path for step, path in files.by_step(self.folder).items() if step > self.model.step]
        if later and not self.position.batches:
            raise ModelError(
                f"{self.folder} holds checkpoints of an earlier run. Call restore(), or use another folder."
            )
        from_elsewhere = self._source not in (None, storage.absolute(self.folder))
        best_is_lost = bool(self.scores) and not storage.exists(self.best_path)
        if not (later or from_elsewhere or best_is_lost or self._scores_dropped):
            return
        aside = stamp = storage.join(self.run_dir, "set_aside", time.strftime("%Y%m%d-%H%M%S"))
        attempts = itertools.count(2)
        while storage.exists(aside):
            aside = f"{stamp}-{next(attempts)}"
        # The best model goes first: a run killed after that finds it missing, and comes here again.
        for path in filter(storage.exists, [self.best_path, *later]):
            _copy(path, storage.join(aside, storage.name(path)))
            storage.remove(path)
            logger.info("Moved %s to %s.", storage.name(path), aside)
        self._recover_best()

    def _recover_best(self) -> None:
        """Writes `best.keras` from the best checkpoint still to be had. Scores whose weights are gone are forgotten."""
        saved = {**files.by_step(self.folder), **files.by_step(self._source or self.folder)}
        self.scores = {step: score for step, score in self.scores.items() if step in saved and _is_whole(saved[step])}
        for step in self.best_steps:
            if not storage.exists(own := files.path_of(self.folder, step)):
                _copy(saved[step], own)
        if self.scores:
            best, live, parts = saved[self.best_steps[0]], self.model.get_weights(), self._part_states()
            weights.assign_groups(self.model, weights.read_groups(best), source=best, strict=True)
            self._set_parts(files.read_state(best)[0]["parts"])  # `using` may need one, such as the moving average
            self._save_best()
            self.model.set_weights(live)
            self._set_parts(parts)


def _copy(source: str, target: str) -> None:
    with storage.local_copy(source) as local, storage.staged(target) as copy:
        shutil.copyfile(local, copy)


def _is_whole(path: str) -> bool:
    with contextlib.suppress(files.DamagedCheckpoint):
        return bool(files.read_state(path))
    return False


def newest_whole(folder: storage.PathLike) -> str | None:
    """The newest checkpoint that passes its checksums, or None if the folder has none at all."""
    saved = list(files.by_step(folder).values())
    for path in reversed(saved):
        try:
            files.read_state(path)
        except files.DamagedCheckpoint as error:
            logger.warning("%s. Falling back to the checkpoint before it.", error)
        else:
            return path
    if saved:
        raise ModelError(f"Every checkpoint in {folder} is damaged. Remove the folder to start again.")
    return None


def _passing_state(model: BaseModel) -> dict[str, Any]:
    """What no Keras format keeps: the state of random layers, and gradients that await their update."""
    updater = model.updater
    pending = int(updater.pending_batches.numpy())
    return {
        "seeds": [variable.numpy() for variable in seed_states(model)],
        "pending_batches": pending,
        "sums": [total.numpy() for total in updater.sums] if pending else [],
        "statistics": [kept.numpy() for kept in updater.remembered] if pending else [],
    }


def _set_passing_state(model: BaseModel, state: dict[str, Any]) -> None:
    updater = model.updater
    for variable, value in zip(seed_states(model), state["seeds"], strict=True):
        variable.assign(value)
    updater.build(model.trainable_weights)
    if updater.sums and state["sums"]:
        updater.pending_batches.assign(state["pending_batches"])
        for total, value in zip(updater.sums, state["sums"], strict=True):
            total.assign(value)
        for kept, value in zip(updater.remembered, state["statistics"], strict=True):
            kept.assign(value)
