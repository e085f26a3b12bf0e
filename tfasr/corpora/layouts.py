"""Corpora with a layout of their own: LibriSpeech's, CMU Sphinx's, which AN4 has, and Hugging Face's Parquet."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from tfasr import storage
from tfasr.corpora import parquet
from tfasr.corpora.fields import find_roles
from tfasr.corpora.rows import Row
from tfasr.errors import DataError, excerpt

_LIBRISPEECH_PART = re.compile(r"(train|dev|test)-(clean|other)[-\d]*")
_SPHINX_LINE = re.compile(r"(.*)\(([^()]+)\)")


def read_tree(folder: str) -> Iterator[Row]:
    """The rows of every Sphinx or LibriSpeech transcript in the folder, if it has one of their layouts."""
    if storage.is_dir(etc := storage.join(folder, "etc")):
        for name in storage.list_dir(etc):
            if re.fullmatch(r"[^.].*\.fileids(\.gz)?", name):
                yield from read_sphinx(storage.join(etc, name))
    for transcript in _librispeech_transcripts(folder):
        yield from read_librispeech(transcript)


def _librispeech_transcripts(folder: str, depth: int = 4) -> Iterator[str]:
    """The chapters' transcripts under the corpus's root, one of its parts, a speaker or a chapter."""
    for name in storage.list_dir(folder):
        path = storage.join(folder, name)
        if name.removesuffix(".gz").endswith(".trans.txt") and not name.startswith("."):
            yield path
        elif (
            depth
            and (name.isdigit() or name == "LibriSpeech" or _LIBRISPEECH_PART.fullmatch(name))
            and storage.is_dir(path)
        ):
            yield from _librispeech_transcripts(path, depth - 1)


def read_librispeech(transcript: str) -> Iterator[Row]:
    chapter = storage.parent(storage.absolute(transcript))
    files = set(storage.list_dir(chapter))
    part = storage.name(storage.parent(storage.parent(chapter)))
    split = {"split": part} if _LIBRISPEECH_PART.fullmatch(part) else {}
    for number, line in enumerate(storage.read_lines(transcript, names=re.compile(r"^\S+")), 1):
        if words := line.strip().split(maxsplit=1):
            name = words[0]
            suffix = ".wav" if f"{name}.flac" not in files and f"{name}.wav" in files else ".flac"
            values = {"id": name, "audio_filepath": storage.join(chapter, name + suffix), "text": "".join(words[1:])}
            yield Row(transcript, number, values | {"speaker": name.partition("-")[0]} | split)


def read_sphinx(either_file: str) -> Iterator[Row]:
    """NAME.fileids lists paths under wav/, and NAME.transcription has `<s> TEXT </s> (name)` for each."""
    stem = either_file.removesuffix(".gz").rpartition(".")[0]

    def lines(suffix: str) -> Iterator[tuple[str, int, str]]:
        path = stem + suffix + (".gz" if storage.exists(f"{stem}{suffix}.gz") else "")
        numbered = enumerate(storage.read_lines(path, names=re.compile(r"^\S+\s*$|\([^()]*\)\s*$")), 1)
        return ((path, number, line.strip()) for number, line in numbered if line.strip())

    transcripts = lines(".transcription")
    for source, number, line in lines(".fileids"):
        path = line.replace("\\", "/")
        speaker, name = posixpath.basename(posixpath.dirname(path)), posixpath.basename(path)
        source, number, line = next(transcripts, (source, number, ""))
        match = _SPHINX_LINE.fullmatch(line)
        if not match or match.group(2).rpartition("/")[2].lower() != name.lower():
            raise DataError(
                f"{source} line {number}: expected a transcript that ends in {excerpt(f'({name})')}."
                " The .fileids and .transcription files must list the same utterances in the same order."
            )
        text = match.group(1).strip().removeprefix("<s>").removesuffix("</s>").strip()
        values = {"id": name, "audio_filepath": path, "text": text, "speaker": speaker, "split": storage.name(stem)}
        yield Row(source, number, values)
    for source, number, _ in transcripts:
        raise DataError(f"{source} line {number}: the transcript has no line in {stem}.fileids. Add it there.")


def read_parquet(files: Sequence[str]) -> list[Row]:
    """Hugging Face's Parquet files. A recording is in its row, or else the row names its file."""
    found = [(path, *row) for path in files for row in parquet.read_rows(path)]
    names = Counter(name and PurePosixPath(name).stem for _, _, name in found)
    rows = []
    for path, values, name in found:
        roles = dict(find_roles(tuple(values)))
        if (cell := values.get(parquet.CELL_FIELD)) or name:
            # A start or an end tells where the clip was cut from, and a `length` may count anything.
            kept = ("id", "text", "speaker", *["duration"] * roles.get("duration", "").lower().startswith("duration"))
            roles = {role: column for role, column in roles.items() if role in kept}
            if cell and "id" not in roles:
                stem = name and PurePosixPath(name).stem
                values["id"] = stem if stem and names[stem] == 1 else f"{PurePosixPath(path).stem}-{cell[1]}"
                roles["id"] = "id"
            values["audio_filepath"], roles["audio_filepath"] = path if cell else name, "audio_filepath"
        if is_unlabelled := "text" in roles and values[roles["text"]] is None:
            values[roles["text"]] = ""
        rows.append(Row(path, 0, values, roles, labelled=not is_unlabelled))
    return rows
