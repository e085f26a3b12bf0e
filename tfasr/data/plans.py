"""Which clips share a batch. A plan knows only durations, and is a pure function of them, the seed and the epoch."""

import functools

import numpy as np

BUCKET_GROWTH = 1.25
SHORTEST_BUCKET_SECONDS = 0.25


class Plan:
    def __len__(self) -> int:
        raise NotImplementedError

    def epoch(self, number: int) -> list[np.ndarray]:
        """The rows of each batch."""
        raise NotImplementedError

    def part(self, epoch: int, position: int, part: int, parts: int) -> np.ndarray:
        """One replica's rows of one batch."""
        return np.array_split(self.epoch(epoch)[position], parts)[part]


class OrderedPlan(Plan):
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


class ShuffledPlan(Plan):
    """Clips of like duration together, mixed anew each epoch. Every epoch has as many batches.

    It has each clip once, or with `repeats` that many times on average. Those that it lacks come in the next epochs.
    """

    def __init__(
        self,
        seconds: np.ndarray,
        batch_seconds: float | None,
        batch_size: int | None,
        seed: int,
        repeats: np.ndarray | None = None,
    ) -> None:
        self._seed, self._repeats = seed, repeats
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
            drawn = len(clips) if repeats is None else sum(quota for _, quota in _quotas(clips, repeats))
            self._buckets.append((clips, -(-drawn // rows)))
            start += len(clips)
        self._cached = functools.lru_cache(2)(self.shuffle)

    def __len__(self) -> int:
        return sum(count for _, count in self._buckets)

    def epoch(self, number: int) -> list[np.ndarray]:
        return self._cached(number)

    def shuffle(self, number: int, shard: int = 0) -> list[np.ndarray]:
        random = np.random.default_rng([self._seed, number, 0, shard])
        buckets = [(self._drawn(clips, number), count) for clips, count in self._buckets]
        batches = [part for clips, count in buckets for part in np.array_split(random.permutation(clips), count)]
        return [batches[index] for index in random.permutation(len(batches))]

    def _drawn(self, clips: np.ndarray, epoch: int) -> np.ndarray:
        """An epoch takes the next clips of each corpus, from a cycle in a random order."""
        if self._repeats is None:
            return clips
        random = np.random.default_rng([self._seed, 4, clips[0]])
        cycles = [(random.permutation(own), quota) for own, quota in _quotas(clips, self._repeats)]
        return np.concatenate([cycle[(epoch * quota + np.arange(quota)) % len(cycle)] for cycle, quota in cycles])


class ShardedPlan(Plan):
    """Shard after shard in a new order each epoch, each shuffled within. Every replica takes its own run of them."""

    def __init__(
        self,
        seconds: np.ndarray,
        batch_seconds: float | None,
        batch_size: int | None,
        seed: int,
        repeats: np.ndarray | None = None,
        *,
        shard_of: np.ndarray,
        replicas: int,
    ) -> None:
        self._seed, self._replicas = seed, replicas
        limits = batch_seconds and batch_seconds / replicas, batch_size and max(batch_size // replicas, 1)
        members = np.split(np.argsort(shard_of, kind="stable"), np.cumsum(np.bincount(shard_of))[:-1])
        self._shards = [
            (rows, ShuffledPlan(seconds[rows], *limits, seed, None if repeats is None else repeats[rows]))
            for rows in members
        ]
        self._length = -(-sum(len(plan) for _, plan in self._shards) // replicas)
        self._cached = functools.lru_cache(2)(self._all_parts)

    def __len__(self) -> int:
        return self._length

    def epoch(self, number: int) -> list[np.ndarray]:
        parts = self._cached(number)
        return [np.concatenate(parts[position :: len(self)]) for position in range(len(self))]

    def part(self, epoch: int, position: int, part: int, parts: int) -> np.ndarray:
        own = self._cached(epoch)[position :: len(self)]
        if parts != self._replicas:
            return np.array_split(np.concatenate(own), parts)[part]
        return own[part] if part < len(own) else np.zeros(0, int)

    def _all_parts(self, epoch: int) -> list[np.ndarray]:
        order = np.random.default_rng([self._seed, 3, epoch]).permutation(len(self._shards)).tolist()
        return [self._shards[at][0][rows] for at in order for rows in self._shards[at][1].shuffle(epoch, at)]


def _quotas(clips: np.ndarray, repeats: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """A bucket's clips of each corpus, and how many of them an epoch takes: at least one, so that all come in time."""
    corpora = [(clips[repeats[clips] == times], times) for times in np.unique(repeats[clips])]
    return [(own, max(round(len(own) * times), 1)) for own, times in corpora]


def _capacity(longest: float, batch_seconds: float | None, batch_size: int | None) -> int:
    """How many rows fit, padding included. A clip longer than a batch gets one of its own."""
    limits = [] if batch_seconds is None else [int(batch_seconds / max(longest, 0.01) + 1e-9)]
    return max(min(limits + ([] if batch_size is None else [batch_size])), 1)
