"""What decoders return."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfasr.tokenizers import Tokenizer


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


def unbatch(emissions: Emissions) -> list[Hypothesis]:
    """Each row of an eager batch. A greedy path's score is the sum of its tokens' scores."""
    paths = []
    for row in zip(*map(np.asarray, emissions), strict=True):
        tokens, frames, end_frames, scores = (tuple(field[row[0] != 0].tolist()) for field in row)
        paths.append(Hypothesis(tokens, frames, end_frames, scores, sum(scores)))
    return paths


def describe(hypotheses: Sequence[Hypothesis], tokenizer: Tokenizer, frame_seconds: float) -> Decoded:
    """Paths in frames, best first, as one result in text and seconds."""

    def seconds(frames: Sequence[int]) -> tuple[float, ...]:
        return tuple(round(frame * frame_seconds, 6) for frame in frames)

    n_best = tuple(
        Decoded(
            tokenizer.decode(each.tokens),
            each.tokens,
            seconds(each.frames),
            seconds(each.end_frames),
            each.scores,
            each.score,
        )
        for each in hypotheses
    )
    return replace(n_best[0], n_best=n_best)
