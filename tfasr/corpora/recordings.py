"""The recordings that a command's inputs stand for: files, folders and corpora, with transcripts or without."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tfasr import storage
from tfasr.corpora import kaldi, tables
from tfasr.corpora.fields import find_roles
from tfasr.corpora.formats import TextFile, open_text
from tfasr.corpora.locating import is_audio_name
from tfasr.corpora.rows import Row, make_utterances
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError

# In a folder these count too. Corpora do not use them, so they are not among the names that lists are searched for.
_OTHER_MEDIA = re.compile(r"(?i).*\.(mov|avi|m4[vb]|mpe?g|m2?ts|wmv|flv|ogv|3gp|mka|mp2|ac3|aifc|w64|spx|gsm|wv|ape)")
_LIST = re.compile(
    r"(?i)(text|segments|.*\.(jsonl?|ndjson|[ct]sv|txt|lst|list|scp|parquet|fileids|transcription))(\.gz)?"
)
_MAX_NAME_BYTES = 240  # most disks allow 255, and an extension follows


class Recording(NamedTuple):
    """A recording, and a relative path without an extension that tells it from the others of its input."""

    source: str | Utterance
    name: str

    @property
    def path(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.audio_filepath


def find_recordings(inputs: Sequence[str]) -> list[Recording]:
    """Each input's recordings, in a fixed order. Among several folders or corpora, each one's name comes first."""
    found = [_collection(path) for path in inputs]
    several = sum(members is not None for members in found) > 1
    recordings = []
    for path, members in zip(inputs, found, strict=True):
        if members is None:
            recordings.append(Recording(path, "stdin" if path == "-" else PurePosixPath(storage.name(path)).stem))
        else:
            top = storage.name(storage.absolute(path))
            top = top.partition(".")[0] if _LIST.fullmatch(top) else top
            recordings += [Recording(source, posixpath.join(top * several, name)) for source, name in members]
    return recordings


def _collection(path: str) -> list[Recording] | None:
    """The recordings of a folder or corpus, or None for a single one."""
    name = storage.name(path)
    if path == "-" or ((_is_media(name) or path.startswith("http")) and storage.is_remote(path)):
        if not _LIST.fullmatch(name):  # a store is not asked about each of many recordings
            return None
    elif storage.is_dir(path):
        files = storage.list_tree(path)
        if "wav.scp" not in files and (media := list(filter(_is_media, files))):
            return _tree(path, media)
        if not any(_LIST.fullmatch(posixpath.basename(file)) for file in files):
            raise DataError(f"{path} holds no recordings, such as .wav, .mp3 or .mp4 files, and no list of them.")
    elif not (_LIST.fullmatch(name) and (storage.exists(path) or "*" in name)):
        return None
    file = open_text(path)
    if not (utterances := make_utterances(_rows(file), file.folder, file.path, needs_text=False)):
        raise DataError(f"{path} lists no recordings. Give audio files, a folder, a manifest or a table.")
    return [Recording(utterance, _file_name(utterance.id)) for utterance in utterances]


def _is_media(name: str) -> bool:
    return is_audio_name(name) or _OTHER_MEDIA.fullmatch(name) is not None


def _tree(folder: str, files: list[str]) -> list[Recording]:
    """Files that differ only in their extension, as a video and its sound may, keep it in their names."""
    stems = [posixpath.splitext(file)[0] for file in files]
    counts = Counter(stems)
    return [
        Recording(storage.join(folder, file), stem if counts[stem] == 1 else file)
        for file, stem in zip(files, stems, strict=True)
    ]


def _file_name(id: str) -> str:
    """An id as a path that stays inside a folder."""
    parts = (re.sub(r'^\.|[\\:*?"<>|\x00-\x1f]', "_", part) for part in id.split("/") if part)
    return "/".join(part.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore") for part in parts) or "_"


def _rows(file: TextFile) -> Iterable[Row]:
    name = storage.name(file.path).removesuffix(".gz")
    if file.format != "JSON" and (name in kaldi.FILES or file.path == file.folder) and _is_kaldi(file.folder):
        return kaldi.read_kaldi(file.folder, needs_text=False)
    if file.rows:
        return file.rows
    filled = [
        (number, line.strip()) for number, line in enumerate(file.lines, 1) if line.strip(tables.DELIMITERS + " ")
    ]

    def has_delimiter(line: str) -> bool:
        return any(delimiter in line for delimiter in ("\t" if file.format == "text" else tables.DELIMITERS))

    if filled and all(_is_media(line) and not has_delimiter(line) for _, line in filled):
        return [Row(file.path, number, {"audio_filepath": line}) for number, line in filled]
    headers = [
        tables.Layout(delimiter, number, names, roles)
        for delimiter in tables.DELIMITERS
        for number, names in tables.split_rows(file.lines[: tables.MAX_HEADER_LINE], delimiter)
        if "audio_filepath" in (roles := find_roles(tuple(names))) and not any(map(_is_media, names))
    ]
    if headers and not any("text" in header.roles for header in headers):
        return tables.read_rows(file.lines, max(headers, key=lambda header: len(header.names)), file.path)
    return tables.read_table(file.lines, file.path, needs_audio=True) or ()


def _is_kaldi(folder: str) -> bool:
    return any(storage.exists(storage.join(folder, name)) for name in ("wav.scp", "wav.scp.gz"))
