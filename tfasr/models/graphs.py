"""Keeping and calling the traced functions with which a model recognizes."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tfasr.cores import usable_cores
from tfasr.models.batches import Tensors


class Graphs:
    """Each is traced once, however many threads ask for it. A plain object, out of sight of Keras' tracking."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.by_key: dict[Hashable, Any] = {}

    def get(self, key: Hashable, trace: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self.by_key:
                self.by_key[key] = trace()
            return self.by_key[key]


def in_halves(graph: Callable[[Tensors], Any], inputs: Tensors, *, least_samples: int) -> list[Any]:
    """The graph's results for the whole batch or, where that is faster, for its first and its second half.

    An encoder is one chain of ops, and many are too small for several cores. Two chains fill each other's gaps.
    """
    rows, samples = inputs["audio"].shape
    if rows < 4 or rows * samples < least_samples or has_accelerator() or not _has_several_threads():
        return [graph(inputs)]
    first, second = (
        {name: x[part] for name, x in inputs.items()} for part in (slice(rows // 2), slice(rows // 2, None))
    )
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(graph, second)
        return [graph(first), later.result()]


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def _has_several_threads() -> bool:
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
    return str(chosen) != "1" and usable_cores() > 1
