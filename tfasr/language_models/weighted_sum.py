"""Several scorers as one."""

from typing import Any


class WeightedSum:
    """A `tfasr.decoding.Scorer` made of others. Each scorer and weight is keyed by the name of the weight's setting."""

    def __init__(self, scorers: dict[str, Any], weights: dict[str, float]) -> None:
        self._scorers = scorers
        self._weights = weights
        names = [name for name in scorers if weights[name]] or list(scorers)  # a chain needs a term, if only a zero
        # A search takes thousands of steps, and a chain of terms takes them faster than a loop over a list.
        chain: _Term | _Plus = _Term(scorers[names[0]], weights[names[0]])
        for name in names[1:]:
            chain = _Plus(chain, scorers[name], weights[name])
        self.start, self.step, self.finish = chain.start, chain.step, chain.finish

    def reweighted(self, **weights: float) -> "WeightedSum":
        """The same scorers, which are costly to load, under other weights."""
        return WeightedSum(self._scorers, self._weights | weights)


class _Term:
    def __init__(self, scorer: Any, weight: float) -> None:
        self._scorer, self._weight = scorer, weight

    def start(self) -> Any:
        return self._scorer.start()

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        state, gain = self._scorer.step(state, token)
        return state, self._weight * gain

    def finish(self, state: Any) -> float:
        return self._weight * self._scorer.finish(state)


class _Plus:
    """The terms so far and one more. The state is the pair of theirs."""

    def __init__(self, others: "_Term | _Plus", scorer: Any, weight: float) -> None:
        self._others, self._scorer, self._weight = others, scorer, weight

    def start(self) -> Any:
        return self._others.start(), self._scorer.start()

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        others, total = self._others.step(state[0], token)
        own, gain = self._scorer.step(state[1], token)
        return (others, own), total + self._weight * gain

    def finish(self, state: Any) -> float:
        return self._others.finish(state[0]) + self._weight * self._scorer.finish(state[1])
