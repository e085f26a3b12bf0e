"""Measuring one part of a model's work, batch by batch."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfasr.corpora import Utterance

Batch = Sequence[Utterance]
# Does what must precede the timing of a batch, such as reading it, and returns the call to time.
Prepare = Callable[[Batch], Callable[[], Any]]

_WARM_UP_CALLS = 2  # the first traces, and the second still fills the runtime's caches


@dataclasses.dataclass(frozen=True)
class Timing:
    """One part's times. `peak_memory` is the most bytes that the process had held when the part ended."""

    batch_seconds: tuple[float, ...]
    warm_up_seconds: float
    peak_memory: int | None


class NoSuchPart(Exception):
    """Says why a model cannot be timed in some way."""


def time_part(prepare: Prepare, first: Batch, batches: Iterable[Batch]) -> Timing:
    warm_up = sum(_seconds(prepare(first)) for _ in range(_WARM_UP_CALLS))
    return Timing(tuple(_seconds(prepare(batch)) for batch in batches), warm_up, peak_memory())


def _seconds(call: Callable[[], Any]) -> float:
    """Every call ends by reading its results, so an accelerator has finished too."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def profile_part(prepare: Prepare, batches: Sequence[Batch], name: str, folder: str) -> None:
    calls = [prepare(batch) for batch in batches]
    with tf.profiler.experimental.Profile(folder):
        for step, call in enumerate(calls):
            with tf.profiler.experimental.Trace(name, step_num=step, _r=1):
                call()


def peak_memory() -> int | None:
    """The most bytes that this process has held. Windows does not say."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def samples_of(batch: Batch, model: Any) -> list[np.ndarray]:
    return [each.load(model.sample_rate) for each in batch]
