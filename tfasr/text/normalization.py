"""The named steps that make two spellings of a transcript comparable."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from tfasr.errors import ConfigError, suggest

# Letters' combining marks and joiners match too, so each match is then judged by its Unicode category.
_MAYBE_PUNCTUATION = re.compile(r"[^\w\s]|_")


def _remove_punctuation(text: str) -> str:
    """Turns punctuation into spaces, so `well-known` is two words. An apostrophe inside a word stays, as U+0027."""

    def replacement(match: re.Match[str]) -> str:
        mark, at = match.group(), match.start()
        if mark in "'’" and 0 < at < len(text) - 1:
            before, after = unicodedata.category(text[at - 1]), unicodedata.category(text[at + 1])
            if before[0] in "LMN" and after[0] in "LN":
                return "'"
        return " " if unicodedata.category(mark).startswith("P") else mark

    return _MAYBE_PUNCTUATION.sub(replacement, text)


_STEPS: dict[str, Callable[[str], str]] = {"lower": str.lower, "upper": str.upper, "punctuation": _remove_punctuation}


def check_normalization(steps: Iterable[str]) -> tuple[str, ...]:
    """The steps as a tuple, once each is known to exist. One name alone counts as a list of one."""
    checked = (steps,) if isinstance(steps, str) else tuple(steps)
    for step in checked:
        if step not in _STEPS:
            raise ConfigError(f"Unknown normalization step '{step}'. {suggest(str(step), _STEPS)}")
    if "lower" in checked and "upper" in checked:
        raise ConfigError("The normalization steps 'lower' and 'upper' undo each other. Keep one.")
    return checked


def normalize(text: str, steps: Iterable[str] = ()) -> str:
    """The text after `steps` ("lower", "upper", "punctuation"), in NFC, stripped, with single spaces."""
    text = unicodedata.normalize("NFC", text)
    for step in check_normalization(steps):
        text = unicodedata.normalize("NFC", _STEPS[step](text))
    return " ".join(text.split())
