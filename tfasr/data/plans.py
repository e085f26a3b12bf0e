"""Which clips share a batch. A plan knows only durations, and is a pure function of them, the seed and the epoch."""

import functools

import numpy as np

BUCKET_GROWTH = 1.25
SHORTEST_BUCKET_SECONDS = 0.25


class OrderedPlan:
    """The clips in their order, each batch as many as fit."""

    def __init__(self, seconds: np.ndarray, batch_seconds: float | None, batch_size: int | None) -> None:
        starts, longest = [0], 0.0
        for index, duration in enumerate(seconds):
            longest, rows = max(longest, duration), index - starts[-1] + 1
            if rows > 1 and rows > _capacity(longest, batch_seconds, batch_size):
                starts.append(index)
                longest = duration
        self._batches = np.split(np.arange(len(seconds)), starts[1:])

    def __len__(self) -> int:
        return len(self._batches)

    def epoch(self, number: int) -> list[np.ndarray]:
        return self._batches


class ShuffledPlan:
    """Clips of like duration together, mixed anew each epoch. Every epoch has each clip once, in as many batches."""

    def __init__(self, seconds: np.ndarray, batch_seconds: float | None, batch_size: int | None, seed: int) -> None:
        self._seed = seed
        self._buckets: list[tuple[np.ndarray, int]] = []  # the clips, and how many batches they make
        order = np.argsort(-seconds, kind="stable")
        descending, start = -seconds[order], 0
        while start < len(order):
            longest = max(-descending[start], SHORTEST_BUCKET_SECONDS)
            rows = _capacity(longest, batch_seconds, batch_size)
            alike = np.searchsorted(descending, -longest / BUCKET_GROWTH) - start
            if longest <= SHORTEST_BUCKET_SECONDS:
                alike = len(order) - start
            # A bucket takes shorter clips to fill its last batch, so rare durations do not make tiny batches.
            clips = order[start : start + max(-(-alike // rows), 1) * rows]
            self._buckets.append((clips, -(-len(clips) // rows)))
            start += len(clips)
        self.epoch = functools.lru_cache(2)(self._epoch)

    def __len__(self) -> int:
        return sum(count for _, count in self._buckets)

    def _epoch(self, number: int) -> list[np.ndarray]:
        random = np.random.default_rng([self._seed, number])
        batches = [part for clips, count in self._buckets for part in np.array_split(random.permutation(clips), count)]
        return [batches[index] for index in random.permutation(len(batches))]


def _capacity(longest: float, batch_seconds: float | None, batch_size: int | None) -> int:
    """How many rows fit, padding included. A clip longer than a batch gets one of its own."""
    limits = [] if batch_seconds is None else [int(batch_seconds / max(longest, 0.01) + 1e-9)]
    return max(min(limits + ([] if batch_size is None else [batch_size])), 1)
