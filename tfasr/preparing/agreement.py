"""Where a written text and a model's transcript of the same speech agree."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from tfasr.inference.matching import pair_words
from tfasr.inference.transcript import UNSPACED
from tfasr.text import normalize

_NEAR_MISS = 0.4  # of a stretch's letters may differ; between unrelated texts, about three quarters do
_SYLLABLE_LETTERS = 3  # what a Chinese or Thai character counts for
_MOST_RESPELLED_WORDS, _MOST_RESPELLED_LETTERS = 12, 200


class Stretch(NamedTuple):
    """One word that both sides have, or all the words between two such."""

    written: range
    heard: range
    agrees: bool


def letters(word: str) -> str:
    """A word without case and punctuation."""
    return "".join(c * (_SYLLABLE_LETTERS if UNSPACED.match(c) else 1) for c in word.casefold() if c.isalnum())


def compare(
    written: Sequence[str],
    heard: Sequence[str],
    tolerance: int,
    breaks: tuple[np.ndarray, np.ndarray] | None = None,
) -> list[Stretch]:
    """Divides both sides into stretches. `tolerance` letters of one may differ. `breaks` are `pair_words`' own."""
    text, speech = list(map(letters, written)), list(map(letters, heard))
    pairs = pair_words(text, speech, *(breaks or (np.zeros(len(text) + 1), np.zeros(len(speech) + 1))))
    equal = [(row, column) for row, column in pairs if text[row] == speech[column]]
    stretches = []
    for (row, column), (next_row, next_column) in itertools.pairwise([(-1, -1), *equal, (len(text), len(speech))]):
        rows, columns = range(row + 1, next_row), range(column + 1, next_column)
        if rows or columns:
            agrees = _sound_alike(written[row + 1 : next_row], heard[column + 1 : next_column], tolerance)
            stretches.append(Stretch(rows, columns, agrees))
        if next_row < len(text):
            stretches.append(Stretch(range(next_row, next_row + 1), range(next_column, next_column + 1), True))
    return stretches


def _sound_alike(written: Sequence[str], heard: Sequence[str], tolerance: int) -> bool:
    text, speech = ("".join(map(letters, words)) for words in (written, heard))
    if text == speech or not (text and speech):
        return text == speech
    longer, numbers = max(len(text), len(speech)), [_digits(text), _digits(speech)]
    if len(written) + len(heard) <= _MOST_RESPELLED_WORDS and longer <= _MOST_RESPELLED_LETTERS:
        one, other = (normalize(" ".join(words), "english") for words in (written, heard))  # "Mr." and "20" are spoken
        if one and one == other:
            return True
        numbers = [_digits(one), _digits(other)]
    if all(numbers) and numbers[0] != numbers[1]:  # "sixteen" and "sixty"
        return False
    # "yes" is no spelling of "no", but one Chinese character often sounds like another.
    few = tolerance if UNSPACED.match(text) else min(tolerance, longer // 2)
    return Levenshtein.distance(text, speech) <= max(few, _NEAR_MISS * longer if tolerance else 0)


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))
