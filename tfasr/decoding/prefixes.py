"""What the beam searches share: the tree of token sequences, the choice of tokens to try, and the final ranking."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding.result import Hypothesis
from tfasr.decoding.scorer import Scorer
from tfasr.errors import ModelError

# A path's timing as a linked list: (the trail before its last token, first frame, end frame, acoustic score).
Trail = tuple[Any, int, int, float] | None

_FEWEST_CANDIDATES = 16


class Prefix:
    """A token sequence. Each is built once, so equal sequences are one object and the scorer sees each once."""

    __slots__ = ("_children", "gain", "parent", "state", "token")

    def __init__(self, parent: Any, token: int, state: Any, gain: float) -> None:
        self.parent = parent
        self.token = token
        self.state = state  # the scorer's
        self.gain = gain  # what the scorer added for `token`
        self._children: dict[int, Prefix] = {}

    @classmethod
    def empty(cls, scorer: Scorer | None) -> Self:
        return cls(None, 0, scorer.start() if scorer else None, 0.0)

    def child(self, token: int, scorer: Scorer | None) -> "Prefix":
        child = self._children.get(token)
        if child is None:
            state, gain = scorer.step(self.state, token) if scorer else (None, 0.0)
            child = self._children[token] = Prefix(self, token, state, gain)
        return child


def soften(log_probs: np.ndarray, temperature: float) -> np.ndarray:
    """Log-probabilities [K,V] at a temperature."""
    if not np.isfinite(log_probs.max(axis=1)).all():
        raise ModelError("The model's outputs are not finite, so nothing can be decoded. Check its weights for NaN.")
    if temperature == 1.0:
        return log_probs
    scaled = (log_probs - log_probs.max(axis=1, keepdims=True)) / temperature
    return scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True))


def candidates(log_probs: np.ndarray, settings: DecodingSettings) -> tuple[np.ndarray, np.ndarray]:
    """The rows and tokens of `log_probs` [K,V] that are worth trying, by row and then best first, blanks excepted.

    The model alone decides this, so no weight or boost can bring in a token that was clearly not spoken.
    """
    floor = log_probs.max(axis=1, keepdims=True) - settings.token_margin
    rows, tokens = np.nonzero(log_probs[:, 1:] >= floor)
    order = np.lexsort((-log_probs[rows, tokens + 1], rows))
    rank_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = order[rank_in_row < max(settings.beam_size, _FEWEST_CANDIDATES)]
    return rows[kept], tokens[kept] + 1


def best_first(paths: Iterable[tuple[Prefix, float, Trail]], scorer: Scorer | None) -> list[Hypothesis]:
    """Ends each path of (prefix, score, trail) and ranks them."""
    hypotheses = []
    for prefix, score, trail in paths:
        ending = scorer.finish(prefix.state) if scorer else 0.0
        emitted = []
        while trail:
            trail, start, end, token_score = trail
            emitted.append((prefix.token, start, end, token_score))
            prefix = prefix.parent
        tokens, frames, end_frames, scores = zip(*reversed(emitted), strict=True) if emitted else ((), (), (), ())
        hypotheses.append(Hypothesis(tokens, frames, end_frames, scores, score + ending))
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
