"""Rows of any format to utterances."""

import dataclasses
import itertools
import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfasr.corpora.fields import find_roles, is_prediction, own_roles, simplified, to_number, to_seconds, to_string
from tfasr.corpora.locating import Locator, find_locator
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError

_PROBED_ROWS = 20
# What a start and an end may be counted in: seconds, milliseconds or samples.
_TICKS_PER_SECOND = (1, 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_MAX_SECONDS_WITHOUT_UNIT = 600
_TWO_WORDS = re.compile(r"[^\W\d] [^\W\d]")


class Row(NamedTuple):
    """What a reader found: fields under any of their names, and `roles` if it knows which is which."""

    source: str
    line: int
    values: dict[str, Any]
    roles: dict[str, str] | None = None


def roles_of(values: dict[str, Any]) -> dict[str, str]:
    # In our own format, a field such as `start` or `length` is the user's, and means nothing to us.
    return (own_roles if "audio_filepath" in values and "text" in values else find_roles)(tuple(values))


def make_utterances(rows: Iterable[Row], folder: str, recognized: bool = False) -> list[Utterance]:
    """Checks the rows, finds their audio from `folder`, and names those without an id."""
    rows = iter(rows)
    first = list(itertools.islice(rows, _PROBED_ROWS))
    paths = [row.values.get((row.roles or roles_of(row.values)).get("audio_filepath", "")) for row in first]
    usable = [path for path in paths if isinstance(path, str) and path.strip() and path.isprintable()]
    locator = find_locator(folder, usable, first[0].source if first else folder)
    utterances: list[Utterance] = []
    unnamed, shared = [], _Strings()
    text = _text_beside_label(first) if first else None
    for index, row in enumerate(itertools.chain(first, rows)):
        if text and text in row.values:
            row = row._replace(roles=(row.roles or roles_of(row.values)) | {"text": text})
        try:
            utterance, named = _utterance(row, locator, shared, recognized)
        except DataError as error:
            place = f"line {row.line}" if row.line else f"entry {index + 1}"
            raise DataError(f"{row.source} {place}: {error}") from None
        utterances.append(utterance)
        if not named:
            unnamed.append(index)
    if unnamed:
        _rename_clashes(utterances, unnamed, locator.folder)
    return utterances


def _text_beside_label(rows: list[Row]) -> str | None:
    """A `label` may be a class, with the transcript in another column. Gives that column, if there is one."""
    roles = rows[0].roles or roles_of(rows[0].values)
    labels = [str(row.values.get(roles.get("text", ""), "")) for row in rows]
    if simplified(roles.get("text", "")) != "label" or any(" " in label for label in labels):
        return None
    others = [name for name in rows[0].values if name not in roles.values() and not is_prediction(name)]
    worded = [name for name in others if any(_TWO_WORDS.search(str(row.values.get(name))) for row in rows)]
    named = [name for name in others if simplified(name) == "utterance"]  # elsewhere, that is an id
    if named and named[0] in worded:
        return named[0]
    if (rivals := named + worded) and all(map(str.isdigit, labels)):
        raise DataError(f"{rows[0].source}: is the transcript '{roles['text']}' or '{rivals[0]}'? Name it 'text'.")
    return None


class _Strings(dict[str, str]):
    """One copy of each speaker and key, which a million rows repeat."""

    def __missing__(self, key: str) -> str:
        self[key] = key
        return key


def _utterance(row: Row, locator: Locator, shared: _Strings, recognized: bool) -> tuple[Utterance, bool]:
    """The utterance, and whether the row gave it an id."""
    roles = row.roles or roles_of(row.values)
    for needed in ("audio_filepath", "text"):
        if needed not in roles or (is_prediction(roles[needed]) and not recognized):
            raise DataError(f"there is no '{needed}' among the fields {reprlib.repr(list(row.values))}. Add it.")
    extra = dict(row.values)
    given = {role: extra.pop(name) for role, name in roles.items() if name in extra}
    if is_prediction(roles["text"]):
        extra[roles["text"]] = given["text"]
    written = to_string(given["audio_filepath"], roles["audio_filepath"])
    if not written.strip():
        raise DataError(f"'{roles['audio_filepath']}' is empty. Name the audio file, or remove the row.")
    path = locator.locate(written)
    name, speaker = (
        to_string(given[role], role).strip() if given.get(role) is not None else "" for role in ("id", "speaker")
    )
    offset, duration = _span(given, roles)
    channel = to_number(given.get("audio_channel"), "audio_channel")
    utterance = Utterance(
        id=name or _derived_id(os.path.basename(path), offset),
        audio_filepath=path,
        text=to_string(given["text"], roles["text"]),
        duration=duration,
        offset=offset,
        speaker=shared[speaker] or None,
        extra={shared[key]: value for key, value in extra.items()},
        channel=None if channel is None else int(channel),
        source=row.source,
        line=row.line,
    )
    return utterance, bool(name)


def _span(given: dict[str, Any], roles: dict[str, str]) -> tuple[float | None, float | None]:
    """The offset and the duration, in seconds."""
    start, end, duration = (
        to_seconds(given[role], roles[role]) if role in given else None for role in ("offset", "end", "duration")
    )
    if duration and duration > _MAX_SECONDS_WITHOUT_UNIT and simplified(roles["duration"]) == "length":
        raise DataError(
            f"is a length of {duration:g} in seconds, milliseconds or samples?"
            " Name it 'duration', 'duration_ms' or 'samples'."
        )
    if end is None:
        return start, duration
    start = start or 0.0
    span = end - start
    if span <= 0:
        raise DataError(f"the segment ends at {end:g}, which is not after its start, {start:g}.")
    if duration is None:
        if span > _MAX_SECONDS_WITHOUT_UNIT:
            raise DataError(f"is {start:g} to {end:g} in seconds, milliseconds or samples? Add a duration in seconds.")
        return start, round(span, 6)
    ticks = min(_TICKS_PER_SECOND, key=lambda ticks: abs(span / ticks - duration))
    if abs(span / ticks - duration) > 0.05 + 0.02 * duration:
        raise DataError(f"a segment from {start:g} to {end:g} does not last {duration:g} s. Correct or remove one.")
    return start / ticks, round(span / ticks, 6)


def _derived_id(path: str, offset: float | None) -> str:
    return os.path.splitext(path.partition("?")[0])[0] + (f"@{offset:.3f}" if offset else "")


def _rename_clashes(utterances: list[Utterance], unnamed: list[int], folder: str) -> None:
    """Where files' names clash, the id is the path, which no order of rows changes. True repeats are numbered."""
    counts = Counter(utterance.id for utterance in utterances)
    clashing = [index for index in unnamed if counts[utterances[index].id] > 1]
    counts.subtract(utterances[index].id for index in clashing)
    for index in clashing:
        utterance = utterances[index]
        name = stem = _derived_id(utterance.audio_filepath.removeprefix(folder + "/"), utterance.offset)
        while counts[name]:
            counts[stem] += 1
            name = f"{stem}#{counts[stem]}"
        counts[name] = 1
        utterances[index] = dataclasses.replace(utterance, id=name)
