"""The token sequences that a beam search has tried, with what the scorer made of each."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tfasr.decoding.result import Hypothesis
from tfasr.decoding.scorer import Scorer

# A path's tokens as a linked list: (the trail before its last token, that token, first frame, end frame, its score).
Trail = tuple[Any, int, int, int, float] | None


class Prefix:
    """A token sequence. Each is built once, so equal sequences are one object and the scorer sees each once."""

    __slots__ = ("factor", "gain", "parent", "state", "token")

    def __init__(self, parent: Any, token: int, state: Any, gain: float) -> None:
        self.parent = parent
        self.token = token
        self.state = state  # the scorer's
        self.gain = gain  # what the scorer added for `token`
        # The same as a multiplier, kept within the range of a float.
        self.factor = math.exp(200.0 if gain > 200.0 else -200.0 if gain < -200.0 else gain)


class PrefixTree:
    """The prefixes of one search. They do not hold their own children, as cycles are slow to collect."""

    def __init__(self, scorer: Scorer | None) -> None:
        self.scorer = scorer or _NoScorer()
        self.root = Prefix(None, 0, self.scorer.start(), 0.0)
        self.children: defaultdict[int, dict[Prefix, Prefix]] = defaultdict(dict)  # by token, then by parent

    def child(self, parent: Prefix, token: int) -> Prefix:
        children = self.children[token]
        if parent not in children:
            children[parent] = Prefix(parent, token, *self.scorer.step(parent.state, token))
        return children[parent]

    def best_first(self, paths: Iterable[tuple[Prefix, float, Trail]]) -> list[Hypothesis]:
        """Ends each path of (prefix, score, trail) and ranks them."""
        hypotheses = []
        for prefix, score, trail in paths:
            links = []
            while trail:
                links.append(trail)
                trail = trail[0]
            _, tokens, frames, end_frames, scores = zip(*reversed(links), strict=True) if links else [()] * 5
            hypotheses.append(Hypothesis(tokens, frames, end_frames, scores, score + self.scorer.finish(prefix.state)))
        return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


class _NoScorer:
    def start(self) -> None:
        return None

    def step(self, state: None, token: int) -> tuple[None, float]:
        return None, 0.0

    def finish(self, state: None) -> float:
        return 0.0
