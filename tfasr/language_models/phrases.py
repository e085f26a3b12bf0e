"""A boost for chosen phrases."""

import codecs
import logging
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tfasr import text
from tfasr.text.unspaced import is_unspaced

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# The most that an unfinished or repeated phrase can earn. It is less than the default beam margin, so that a false
# start cannot push the right path out of the beam, and a large boost cannot be collected over and over.
LIMITED_REWARD = 6.0

_EDGE = "\0"  # marks where a word may begin or end


class _PhraseState(NamedTuple):
    pending: str  # the longest ending of the text that begins a phrase
    paid: float  # for `pending`, in advance
    found: frozenset[str]
    unread: bytes  # byte tokens can stop in the middle of a character


class PhraseScorer:
    """Rewards whole phrases by their length. It matches text, so it does not matter which tokens spell a phrase."""

    def __init__(self, phrases: Iterable[str], tokenizer: "Tokenizer", *, boost: float) -> None:
        self._pieces = tokenizer.piece_bytes
        self._rewards: dict[str, float] = {}
        self._advances = {"": 0.0}
        for phrase in phrases:
            key = _edge_beside(phrase[0]) + _mark_edges(phrase) + _edge_beside(phrase[-1])
            self._rewards[key] = boost * len(phrase)
            for end in range(len(key)):
                self._advances[key[:end]] = min(boost * (end - key.count(_EDGE, 0, end)), LIMITED_REWARD)
        self.step = lru_cache(1 << 14)(self._step)  # matching is slow, and most paths share a few states

    def start(self) -> _PhraseState:
        return _PhraseState(_EDGE, 0.0, frozenset(), b"")

    def _step(self, state: _PhraseState, token: int) -> tuple[_PhraseState, float]:
        data = state.unread + self._pieces[token]
        characters, used = codecs.utf_8_decode(data, "ignore", False)
        pending, found, reward = self._match(state, _mark_edges(characters))
        advance = self._advances[pending]
        return _PhraseState(pending, advance, found, data[used:]), reward + advance - state.paid

    def finish(self, state: _PhraseState) -> float:
        return self._match(state, _EDGE)[2] - state.paid

    def _match(self, state: _PhraseState, characters: str) -> tuple[str, frozenset[str], float]:
        pending, found, total = state.pending, state.found, 0.0
        for character in characters:
            pending += character
            endings = [pending[start:] for start in range(len(pending) + 1)]
            for ending in endings:
                if reward := self._rewards.get(ending):
                    total += min(reward, LIMITED_REWARD) if ending in found else reward
                    found |= {ending}
            pending = next(ending for ending in endings if ending in self._advances)
        return pending, found, total


def spell_phrases(phrases: Iterable[str], tokenizer: "Tokenizer") -> list[str]:
    """The phrases as the model could write them. Any that had to change, or cannot be written, are named."""
    spelled: list[str] = []
    changed, impossible = [], []
    for phrase in filter(None, map(text.normalize, phrases)):
        spellings = _spellings(phrase, tokenizer)
        spelled += spellings
        if not spellings:
            impossible.append(repr(phrase))
        elif spellings != [phrase]:
            changed.append(f"{phrase!r} as {' or '.join(map(repr, spellings))}")
    if changed:
        logger.warning("To suit the model's alphabet, %d phrase(s) are respelled: %s.", len(changed), _some(changed))
    if impossible:
        logger.warning(
            "The model cannot spell %d phrase(s), which are left out: %s.", len(impossible), _some(impossible)
        )
    return spelled


def _spellings(phrase: str, tokenizer: "Tokenizer") -> list[str]:
    """The phrase itself if it can be spelled, else in one case, else with its punctuation dropped or made a space."""
    plain = ["".join(filler if _is_punctuation(each) else each for each in phrase) for filler in (" ", "")]
    for forms in ([phrase], plain):
        for recase in (str, str.lower, str.upper):
            spellings = dict.fromkeys(tokenizer.normalize(recase(form)) for form in forms)
            if usable := [each for each in spellings if each and tokenizer.unknown_id not in tokenizer.encode(each)]:
                return usable
    return []


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", and more" if len(names) > 20 else "")


def _is_punctuation(character: str) -> bool:
    return character != "'" and unicodedata.category(character).startswith("P")


def _mark_edges(characters: str) -> str:
    """Puts an edge on both sides of every space and punctuation mark."""
    return "".join(_EDGE + each + _EDGE if each == " " or _is_punctuation(each) else each for each in characters)


def _edge_beside(character: str) -> str:
    """A phrase must not begin or end inside a word, unless its script does not show where words do."""
    return "" if is_unspaced(character) else _EDGE
