"""The scorer behind the word bonus."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer


class WordCounter:
    """Scores 1 for each word, as it begins. The state says whether a word is in progress."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._steps = {
            state: [_count_words(state, piece) for piece in tokenizer.piece_bytes] for state in (False, True)
        }

    def start(self) -> bool:
        return False

    def step(self, state: bool, token: int) -> tuple[bool, float]:
        return self._steps[state][token]

    def finish(self, state: bool) -> float:
        return 0.0


def _count_words(in_word: bool, piece: bytes) -> tuple[bool, float]:
    if not piece:
        return in_word, 0.0
    continues = in_word and not piece.startswith(b" ")
    return not piece.endswith(b" "), float(len(piece.split()) - continues)
