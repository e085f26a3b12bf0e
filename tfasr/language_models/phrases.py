"""Contextual biasing: a reward for the phrases that a user expects."""

import codecs
import logging
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tfasr import text
from tfasr.errors import excerpt
from tfasr.text.unspaced import is_unspaced

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# The most that an unfinished or repeated phrase can earn. It is less than the default beam margin, so that a false
# start cannot push the right path out of the beam, and a large boost cannot be collected over and over.
LIMITED_REWARD = 6.0
# A few letters lie close to much that is said, so a phrase's first letters earn nothing: a short one only settles
# close calls. A character of Chinese or Japanese is a whole syllable.
FREE_LETTERS, LETTERS_IN_A_SYLLABLE = 3, 3
# A word that has a token of its own is common. The model knows it well, so it earns only this share.
COMMON_WORD_SHARE = 1 / 3
UNPAID_LETTERS = 2  # of an unfinished phrase: in a long list most words begin one, and they would crowd the beam
MAX_PHRASE_CHARACTERS = 1000  # every prefix of a phrase is kept, so its memory grows with the square of its length
MAX_PHRASES = 1000  # for each row of a request to a SavedModel
BOUNDARY = "\x01"  # marks where a word may begin or end


class Alphabet(NamedTuple):
    """What a model can write."""

    characters: frozenset[str] | None  # None if byte tokens spell any
    has_both_cases: bool


@lru_cache(4)
def alphabet_of(pieces: tuple[bytes, ...]) -> Alphabet:
    has_bytes = sum(len(piece) == 1 and piece >= b"\x80" for piece in pieces) >= 100
    written = " ".join(
        piece.decode(errors="ignore") for piece in pieces if len(piece) > has_bytes and piece[:1] != b"<"
    )
    has_both_cases = written != written.lower() and written != written.upper()
    return Alphabet(None if has_bytes else frozenset(b" ".join(pieces).decode(errors="ignore")), has_both_cases)


@lru_cache(4)
def common_words(pieces: tuple[bytes, ...]) -> frozenset[str]:
    """What the tokens that begin a word spell, in lower case."""
    return frozenset(fold_case(piece[1:].decode(errors="replace")) for piece in pieces if piece[:1] == b" ")


def fold_case(characters: str) -> str:
    """Lower case, with one character for each that was there."""
    return characters.replace("İ", "i").lower().replace("ς", "σ")


def earning_letters(phrase: str, pieces: tuple[bytes, ...]) -> float:
    """How many times a phrase earns the boost."""
    letters = sum(LETTERS_IN_A_SYLLABLE if is_unspaced(character) else 1 for character in phrase)
    return max(letters - FREE_LETTERS, 1) * (COMMON_WORD_SHARE if fold_case(phrase) in common_words(pieces) else 1)


class _PhraseState(NamedTuple):
    pending: str  # the longest suffix of the text that begins a phrase
    prepaid: float  # the reward given in advance for `pending`, which is taken back if the phrase is not finished
    found: frozenset[str]  # the phrases that have had their full reward
    partial_bytes: bytes  # byte tokens can stop in the middle of a character


class PhraseScorer:
    """Rewards whole phrases by their length. It matches text in any case, whichever tokens spell it."""

    def __init__(self, phrases: Iterable[str], tokenizer: "Tokenizer", *, boost: float) -> None:
        self.phrases = list(phrases)
        self._pieces, self._has_both_cases = tokenizer.piece_bytes, alphabet_of(tokenizer.piece_bytes).has_both_cases
        self._spellings: dict[str, str] = {}
        self._rewards: dict[str, float] = {}
        self._prefix_rewards = {"": 0.0}
        for phrase in self.phrases:
            key = _boundary_beside(phrase[0]) + _mark_boundaries(phrase) + _boundary_beside(phrase[-1])
            self._spellings.setdefault(key, phrase)
            self._rewards[key] = boost * earning_letters(phrase, self._pieces)
            for end in range(len(key)):
                letters = end - key.count(BOUNDARY, 0, end)
                self._prefix_rewards[key[:end]] = min(boost * max(letters - UNPAID_LETTERS, 0), LIMITED_REWARD)
        self.step = lru_cache(1 << 14)(self._step)  # matching is slow, and most paths share a few states

    def start(self) -> _PhraseState:
        return _PhraseState(self._match("", BOUNDARY)[0], 0.0, frozenset(), b"")

    def _step(self, state: _PhraseState, token: int) -> tuple[_PhraseState, float]:
        data = state.partial_bytes + self._pieces[token]
        characters, used = codecs.utf_8_decode(data, "ignore", False)
        pending, matches = self._match(state.pending, _mark_boundaries(characters))
        prepaid = self._prefix_rewards[pending]
        after = _PhraseState(pending, prepaid, state.found.union(matches), data[used:])
        return after, self._reward(matches, state.found) + prepaid - state.prepaid

    def finish(self, state: _PhraseState) -> float:
        return self._reward(self._match(state.pending, BOUNDARY)[1], state.found) - state.prepaid

    def respell(self, spoken: str) -> str:
        """Writes each phrase as the user did, if the model has both cases. The length stays the same."""
        if not self._has_both_cases:
            return spoken
        characters, pending = list(spoken), self.start().pending
        for place, marked in enumerate([*map(_mark_boundaries, spoken), BOUNDARY]):
            for index, mark in enumerate(marked):
                pending, matches = self._match(pending, mark)
                end = place + (index > 0 or mark != BOUNDARY)  # a boundary before a character ends the word before it
                for key in reversed(matches):  # the longest has the last word
                    characters[end - len(self._spellings[key]) : end] = self._spellings[key]
        return "".join(characters)

    def settled_length(self, spoken: str) -> int:
        """How many of the first characters `respell` will not change again, whatever follows."""
        pending = self._match(self.start().pending, _mark_boundaries(spoken))[0] if self._has_both_cases else ""
        return len(spoken) - len(pending.replace(BOUNDARY, ""))

    def _match(self, pending: str, characters: str) -> tuple[str, list[str]]:
        """What is pending after these characters, and the phrases that they complete."""
        matches = []
        for character in characters:
            pending += character
            suffixes = [pending[start:] for start in range(len(pending) + 1)]
            matches += [suffix for suffix in suffixes if suffix in self._rewards]
            pending = next(suffix for suffix in suffixes if suffix in self._prefix_rewards)
        return pending, matches

    def _reward(self, matches: list[str], found: frozenset[str]) -> float:
        limited = sum(min(self._rewards[key], LIMITED_REWARD) for key in matches)
        return limited + sum(max(self._rewards[key] - LIMITED_REWARD, 0.0) for key in set(matches) - found)


def spell_phrases(phrases: Iterable[str], tokenizer: "Tokenizer") -> list[str]:
    """The phrases as the model could write them. Any that had to change, or cannot be written, are named."""
    spelled: list[str] = []
    changed, impossible = [], []
    for phrase in filter(None, (text.normalize(phrase.replace(BOUNDARY, "")) for phrase in phrases)):
        if len(phrase) > MAX_PHRASE_CHARACTERS:
            logger.warning("A phrase of over %d characters is left out: %s", MAX_PHRASE_CHARACTERS, excerpt(phrase))
            continue
        spellings = _spellings(phrase, tokenizer)
        spelled += spellings
        if not spellings:
            impossible.append(repr(phrase))
        elif spellings != [phrase]:
            changed.append(f"{phrase!r} as {' or '.join(map(repr, spellings))}")
    if changed:
        logger.warning(
            "To suit the model's alphabet, %d phrase(s) are respelled: %s.", len(changed), _list_first(changed)
        )
    if impossible:
        logger.warning(
            "The model cannot spell %d phrase(s), which are left out: %s.", len(impossible), _list_first(impossible)
        )
    return spelled


def _spellings(phrase: str, tokenizer: "Tokenizer") -> list[str]:
    """The phrase itself if it can be spelled, else in one case, else with its punctuation dropped or made a space."""
    alphabet, has_both_cases = alphabet_of(tokenizer.piece_bytes)

    def can_write(form: str) -> bool:
        cases = ({char, char.lower(), char.upper()} if has_both_cases else {char} for char in form)
        return alphabet is None or all(alphabet & either for either in cases)

    plain = ["".join(filler if is_punctuation(char) else char for char in phrase) for filler in (" ", "")]
    for forms in ([phrase], plain):
        for recase in (str, text.lower_case, str.upper):
            spellings = dict.fromkeys(tokenizer.normalize(recase(form)) for form in forms)
            if usable := [form for form in spellings if form and can_write(form)]:
                return usable
    return []


def _list_first(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", and more" if len(names) > 20 else "")


def is_punctuation(character: str) -> bool:
    return character != "'" and unicodedata.category(character).startswith("P")


def _mark_boundaries(characters: str) -> str:
    """Folds the case, and puts a word boundary on both sides of every space and punctuation mark."""
    return "".join(
        BOUNDARY + char + BOUNDARY if char == " " or is_punctuation(char) else char for char in fold_case(characters)
    )


def _boundary_beside(character: str) -> str:
    """A phrase must not begin or end inside a word, unless its script does not show where words do."""
    return "" if is_unspaced(character) else BOUNDARY
