"""What a beam search asks of a language model, a word bonus or a list of phrases."""

from typing import Any, Protocol


class Scorer(Protocol):
    """Adds to the score of a token sequence, one token at a time, in natural-log units.

    The sum over `step` and `finish` is the sequence's score. A step may pay in advance for what it expects, as long
    as later steps settle the difference. A state may be continued many times, and threads share a scorer.
    """

    def start(self) -> Any:
        """The state before the first token."""

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        """The state after `token`, which is never the blank, and what it adds to the score."""

    def finish(self, state: Any) -> float:
        """What ending the utterance here adds to the score."""
