"""The folder of `tfasr transcribe --output-dir`, which may also hold transcripts that people typed or corrected."""

import contextlib
import hashlib
import json
import logging
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from tfasr import storage
from tfasr.cli.path_checks import Inputs, check_output_folder, check_outputs, protect_inputs
from tfasr.corpora.recordings import Recording
from tfasr.errors import ConfigError, StorageError
from tfasr.storage.paths import PARTIAL_PREFIX

logger = logging.getLogger(__name__)

# JSON. For each file, its SHA-256 as tfasr wrote it, and a digest of the model, settings and audio that gave it.
RECORD_NAME = ".tfasr-transcripts"
FORMAT_VERSION = 1

_Entries = dict[str, dict[str, str]]


def check_names(folder: str, recordings: Sequence[Recording]) -> None:
    owners: dict[str, Recording] = {}
    for recording in recordings:
        if (owner := owners.setdefault(recording.name, recording)) is not recording:
            first, second = (
                other.path if isinstance(other.source, str) else other.source.where for other in (owner, recording)
            )
            output = storage.join(folder, recording.name)
            raise ConfigError(f"{first} and {second} would both be written to {output}. Run them separately.")


class TranscriptFolder:
    """Writes one file for each recording, knows which are finished, and keeps a copy of any that tfasr did not write.

    Each `write` adds a small record, so that a kill loses little. Leaving the `with` block merges them. Each part of
    a divided job has records of its own, and reads those of all.
    """

    def __init__(
        self,
        folder: str,
        recordings: Sequence[Recording],
        format: str,
        *,
        inputs: Inputs,
        settings: Any,
        part: str = "",
    ) -> None:
        self._folder, self._extension, self._settings = folder, "txt" if format == "text" else format, settings
        self._record = f"{RECORD_NAME}-{part}" if part else RECORD_NAME
        check_output_folder(folder)
        outputs = [storage.join(folder, self._name(recording)) for recording in recordings]
        if not storage.is_remote(folder):  # a store would be asked several times for each recording
            check_outputs([path for path in outputs if storage.exists(path)], [])
        rows = (recording.source.source for recording in recordings if not isinstance(recording.source, str))
        protect_inputs(outputs, [*{*rows, *(recording.path for recording in recordings)}, *inputs])
        self._known = {
            (name, entry.get("sha256"), origin)
            for record in self._records()
            for name, entry in self._read(record).items()
            for origin in (None, entry.get("origin"))
        }
        self._origins = {recording.name: self._origin(recording) for recording in recordings}
        self._recorded = {name for name, _, _ in self._known}
        self._written: _Entries = {}
        folders = (
            set()
            if storage.is_remote(folder)
            else {Path(storage.parent(path)) for path in (*outputs, storage.join(folder, RECORD_NAME))}
        )
        self._leftovers = [path for parent in folders for path in parent.glob(f"{PARTIAL_PREFIX}*")]

    def is_finished(self, recording: Recording) -> bool:
        """Whether its file is as tfasr wrote it, from the same model, settings and audio."""
        name, origin = self._name(recording), self._origins[recording.name]
        if not origin or name not in self._recorded or (content := self._content(name)) is None:
            return False
        return (name, _digest(content), origin) in self._known

    def write(self, transcripts: Iterable[tuple[Recording, str]]) -> None:
        entries: _Entries = {}
        for recording, text in transcripts:
            name, content = self._name(recording), text.encode()
            path, old = storage.join(self._folder, name), self._content(name)
            if old != content:
                if old and (name, _digest(old), None) not in self._known:
                    copy = storage.keep_copy(path)
                    logger.warning("%s is not as tfasr wrote it, so a copy is kept as %s.", path, copy)
                storage.write_bytes(path, content)
            entries[name] = {"sha256": _digest(content), "origin": self._origins[recording.name]}
        if entries:
            self._written |= entries
            self._write(f"{self._record}.{uuid.uuid4().hex}", entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        with contextlib.suppress(StorageError, OSError):  # records that are not merged still count
            records = [name for name in self._records() if name.startswith(f"{self._record}.")]
            if records:
                entries = {
                    name: entry for record in (self._record, *records) for name, entry in self._read(record).items()
                }
                self._write(self._record, entries | self._written)
            for record in records:
                storage.remove(storage.join(self._folder, record))
            # A write that was unfinished before this run wrote anything, and still is, was killed.
            names = {Path(name).name for name in self._written}
            for leftover in filter(Path.is_dir, self._leftovers if names else ()):
                if all(file.name in names or file.name.startswith(RECORD_NAME) for file in leftover.iterdir()):
                    storage.remove(leftover)

    def _name(self, recording: Recording) -> str:
        return f"{recording.name}.{self._extension}"

    def _content(self, name: str) -> bytes | None:
        path = storage.join(self._folder, name)
        return storage.read_bytes(path) if storage.exists(path) and not storage.is_device(path) else None

    def _origin(self, recording: Recording) -> str:
        """A digest of all that decides the file. It is empty for audio that cannot be known again, as from a pipe."""
        with contextlib.suppress(StorageError):  # the fault is reported when the audio is read
            if recording.path != "-" and (stamp := storage.stamp(recording.path)):
                row = recording.source
                segment = (
                    None
                    if isinstance(row, str)
                    else (row.offset, row.duration, row.channel, row.shard_range or row.parquet_cell)
                )
                return _digest(ascii((self._settings, storage.name(recording.path), stamp, segment)).encode())[:32]
        return ""

    def _records(self) -> list[str]:
        names = storage.list_dir(self._folder) if storage.is_dir(self._folder) else []
        return [name for name in names if name.startswith(RECORD_NAME)]

    def _read(self, record: str) -> _Entries:
        path, stored = storage.join(self._folder, record), None
        with contextlib.suppress(StorageError, ValueError, RecursionError):  # its files are then transcribed again
            stored = json.loads(storage.read_bytes(path))
        match stored:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise ConfigError(f"A newer tfasr wrote {path}. Upgrade tfasr, or choose another --output-dir.")
            case {"files": dict(files)}:
                return {
                    name: {key: str(value) for key, value in entry.items()}
                    for name, entry in files.items()
                    if isinstance(entry, dict)
                }
        return {}

    def _write(self, record: str, entries: _Entries) -> None:
        content = json.dumps({"format_version": FORMAT_VERSION, "files": entries}, sort_keys=True)
        storage.write_text(storage.join(self._folder, record), content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
