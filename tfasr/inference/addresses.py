"""What lets a `Recognizer` travel to another process: addresses that hold there, and loading each model once."""

import os
import threading
from typing import Any

from tfasr import storage
from tfasr.config.decoding import DecodingSettings
from tfasr.inference.runner import Engine
from tfasr.loading import open_engine

_OPENED: dict[tuple[Any, ...], tuple[Any, Engine]] = {}  # the latest two models of unpickled recognizers
_OPENING = threading.Lock()


def portable(path: storage.PathLike) -> str:
    """A path that holds in another working folder. A URL or a name on the Hub stays as it is."""
    return storage.absolute(path) if os.path.exists(path) else storage.join(path)


def portable_choices(choices: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in choices.items() if value is not None}
    return given | {key: portable(given[key]) for key in DecodingSettings.FILE_FIELDS if given.get(key)}


def open_once(address: str, precision: str | None) -> tuple[Any, Engine]:
    with _OPENING:
        if (key := (address, precision, storage.stamp(address))) not in _OPENED:
            for oldest in list(_OPENED)[:-1]:
                del _OPENED[oldest]
            _OPENED[key] = open_engine(address, precision)
        return _OPENED[key]
