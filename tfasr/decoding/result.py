"""What decoders return."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf


class Emissions(NamedTuple):
    """A batch decoded inside the graph. Entries are [B,U], packed to the left and zero after a row's last token."""

    tokens: tf.Tensor  # int32
    frames: tf.Tensor  # int32, the frame at which each token starts
    end_frames: tf.Tensor  # int32, one past its last frame
    scores: tf.Tensor  # float32, its acoustic log-probability


@dataclass(frozen=True)
class Hypothesis:
    """One path found by a search, in frames. The first four fields are those of `Emissions`."""

    tokens: tuple[int, ...]
    frames: tuple[int, ...]
    end_frames: tuple[int, ...]
    scores: tuple[float, ...]
    score: float  # what the search ranked by, in natural-log units


@dataclass(frozen=True)
class Decoded:
    """One utterance's result, from any head and any decoder."""

    text: str
    tokens: tuple[int, ...]
    times: tuple[float, ...]  # each token's start, in seconds
    end_times: tuple[float, ...]
    scores: tuple[float, ...]  # each token's acoustic log-probability
    score: float
    n_best: tuple["Decoded", ...] = ()  # best first, this result included; their own `n_best` is empty
