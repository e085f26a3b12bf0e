"""Kaldi's data folders: wav.scp and text, and optionally segments, utt2spk, utt2dur and spk2gender."""

import logging
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfasr import storage
from tfasr.corpora.commands import audio_of_command
from tfasr.corpora.fields import to_number
from tfasr.corpora.rows import Row
from tfasr.errors import DataError

logger = logging.getLogger(__name__)

FILES = ("wav.scp", "text", "segments", "utt2spk", "utt2dur", "spk2gender")


class _Index(NamedTuple):
    """A file of `id value` lines."""

    path: str
    entries: dict[str, tuple[int, str]]  # each id's line and value

    def fault(self, key: str, problem: object) -> DataError:
        return DataError(f"{self.path} line {self.entries[key][0]}: {problem}")

    def get(self, key: str) -> str:
        return self.entries.get(key, (0, ""))[1]


def _read_index(folder: str, name: str) -> _Index:
    index = _Index(storage.join(folder, name), {})
    path = next(filter(storage.exists, (index.path, index.path + ".gz", index.path + ".txt")), None)
    if path is None:
        if name in FILES[:2]:
            raise DataError(f"{index.path} is missing. A Kaldi folder needs both wav.scp and text.")
        return index
    for number, line in enumerate(storage.read_lines(path), 1):
        if not (words := line.split(maxsplit=1)) or words[0] == "#":
            continue
        if words[0] in index.entries:
            first = index.entries[words[0]][0]
            raise DataError(f"{path} line {number}: the id {reprlib.repr(words[0])} is on line {first} too. Keep one.")
        index.entries[words[0]] = number, "".join(words[1:]).rstrip()
    return index._replace(path=path)


def read_kaldi(folder: str) -> Iterator[Row]:
    recordings, texts, segments, speakers, durations, genders = (_read_index(folder, name) for name in FILES)
    listing = segments if segments.entries else recordings
    for name, (line, text) in texts.entries.items():
        if name not in listing.entries:
            raise texts.fault(name, f"{reprlib.repr(name)} is not in {listing.path}. Add it there, or remove it here.")
        values: dict[str, Any] = {"id": name, "text": text, "speaker": speakers.get(name)}
        recording = name
        if segments.entries:
            recording, values["offset"], values["duration"] = _segment(segments, name, recordings)
        else:
            try:
                values["duration"] = to_number(durations.get(name), "duration")
            except DataError as error:
                raise durations.fault(name, error) from None
        values["audio_filepath"], values["audio_channel"] = _audio(recordings, recording)
        if gender := genders.get(values["speaker"]):
            values["gender"] = gender
        yield Row(texts.path, line, values)
    if untranscribed := [name for name in listing.entries if name not in texts.entries]:
        message = "%s: left out %d entries that have no line in %s, such as %s."
        logger.warning(message, listing.path, len(untranscribed), texts.path, untranscribed[0])


def _segment(segments: _Index, name: str, recordings: _Index) -> tuple[str, float, float | None]:
    """The recording's id, the offset and the duration. An end of -1 is the recording's end."""
    words = segments.get(name).split()
    if len(words) != 3:
        raise segments.fault(name, "expected four fields: utterance, recording, start and end.")
    if words[0] not in recordings.entries:
        raise segments.fault(name, f"the recording {reprlib.repr(words[0])} is not in {recordings.path}. Add it.")
    is_open = re.fullmatch(r"-1(\.0*)?", words[2])
    try:
        start, end = to_number(words[1], "start"), None if is_open else to_number(words[2], "end")
    except DataError as error:
        raise segments.fault(name, error) from None
    if start is None or (not is_open and (end is None or end <= start)):
        raise segments.fault(name, "the start and end must be seconds, and the end the later.")
    return words[0], start, None if end is None else round(end - start, 6)


def _audio(recordings: _Index, name: str) -> tuple[str, int | None]:
    entry = recordings.get(name)
    if not entry:
        raise recordings.fault(name, "expected an id and then the path of its audio.")
    if re.search(r"\.ark:\d+$", entry):
        raise recordings.fault(name, "audio inside an .ark archive is not read. List one audio file for each id.")
    if not entry.endswith("|"):
        return entry.strip('"'), None
    try:
        return audio_of_command(entry)
    except DataError as error:
        raise recordings.fault(name, error) from None
