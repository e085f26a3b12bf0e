"""The exceptions users see. Each message names the file, line or key at fault, and the fix."""

import difflib
from collections.abc import Iterable

__all__ = ["AudioError", "ConfigError", "DataError", "ModelError", "StorageError", "TfasrError"]

NOT_FINITE = (
    "The model's outputs are not finite, so nothing can be decoded. Its weights hold NaN, or it overflows in float16. "
    "Use an earlier checkpoint, or float32."
)


class TfasrError(Exception):
    """A fault in what the user gave. The command line prints it without a traceback."""


class StorageError(TfasrError, OSError):
    """A file or URL cannot be read or written."""


class ConfigError(TfasrError, ValueError):
    """A setting or argument is wrong."""


class DataError(TfasrError, ValueError):
    """A corpus, transcript, language model or batch is wrong."""


class AudioError(DataError):
    """A recording is missing or cannot be decoded."""


class ModelError(TfasrError, ValueError):
    """A model cannot be built, saved, loaded or exported as asked."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest valid name, and all of them."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Valid names: {', '.join(choices)}."
