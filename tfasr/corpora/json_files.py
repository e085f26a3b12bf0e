"""JSON Lines, and JSON documents that hold a list of rows or map ids to rows."""

import itertools
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tfasr.corpora.fields import find_roles
from tfasr.corpora.rows import Row
from tfasr.errors import DataError

MAX_NESTING = 100
_TOO_DEEP = f"lists and objects are nested more than {MAX_NESTING} deep. Is it the right file?"
_GAP = re.compile(r"[\s,]*")


def is_blank(line: str) -> bool:
    """Whether a line is empty or a comment."""
    return not line or line.isspace() or line.lstrip().startswith(("#", "//"))


def read_json(lines: Iterable[str], source: str) -> Iterator[Row]:
    for line, value in _values(lines, source):
        for entry in _entries(value):
            if not isinstance(entry, dict):
                raise DataError(
                    f'{source} line {line}: a row looks like {{"audio_filepath": "a.wav", "text": "yes"}},'
                    f" not {reprlib.repr(entry)}."
                )
            yield Row(source, line if entry is value else 0, _flattened(entry))


def _values(lines: Iterable[str], source: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line it starts on."""
    lines, started = iter(lines), False
    for number, line in enumerate(lines, 1):
        if is_blank(line):
            continue
        if not started and (line.lstrip().startswith("[") or not line.rstrip(", \t").endswith("}")):
            # A document, or objects printed over several lines.
            rest = ("" if is_blank(each) else each for each in lines)
            yield from _decode("\n".join(itertools.chain([line], rest)), source, number)
            return
        started = True
        yield from _decode(line, source, number)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {reprlib.repr(key)} is given twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _decode(text: str, source: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while (position := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, position)
        start = position
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            hint = " In a path, write / or \\\\ for each \\." if "escape" in error.msg else ""
            place = f"line {first_line + error.lineno - 1} is not valid JSON"
            raise DataError(
                f"{source} {place}: {error.msg.removesuffix(' at')} at column {error.colno}.{hint}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{source} line {line}: {error if isinstance(error, ValueError) else _TOO_DEEP}") from None
        if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and _is_too_deep(value):
            raise DataError(f"{source} line {line}: {_TOO_DEEP}")
        yield line, value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in itertools.chain.from_iterable(inside) if isinstance(each, dict | list)]
    return bool(level)


def _entries(value: Any) -> list[Any]:
    """The rows in a value: itself, its items, its values under their ids, or the one list that it wraps."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or "audio_filepath" in value:
        return [value]
    if value and all(isinstance(each, dict) for each in value.values()):
        return [{"id": name} | each for name, each in value.items()]
    lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    roles = find_roles(tuple(value)).keys()
    is_row = "id" in value or "audio_filepath" in roles or {"id", "text"} <= roles
    return lists[0] if len(lists) == 1 and not is_row else [value]


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """Hugging Face nests the path as `audio.path`, and SpeechBrain a segment as `wav.file`, `start` and `stop`."""
    for name in ("audio", "wav"):
        if isinstance(row.get(name), dict) and "audio_filepath" not in row:
            inner = row.pop(name)
            row |= {key: each for key, each in inner.items() if key not in ("array", "bytes") and row.get(key) is None}
    return row
