"""The one reader of users' text: it opens a file or folder once, and tells its format, by its name where it can."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tfasr import storage
from tfasr.corpora import kaldi, layouts, lhotse, parquet, tables
from tfasr.corpora.json_files import is_blank, read_json
from tfasr.corpora.locating import FILE_NAME, is_audio_name
from tfasr.corpora.rows import Row, make_utterances
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError, excerpt

_BY_EXTENSION = {
    "JSON": (".json", ".jsonl", ".ndjson"),
    "a table": (".csv", ".tsv"),
    "subtitles": (".srt", ".vtt", ".sbv", ".ass", ".ssa"),
    "trn": (".trn",),
}
# For a pipe, or a name such as .txt that says nothing: how the first two lines that are not blank begin.
_BY_FIRST_LINES = {
    "JSON": r'\[\s*$|\[?\s*\{\s*("|$)',
    "subtitles": r"WEBVTT\b|\d+\n[\d:.,]+ *-->|\[Script Info]",
    "a language model": r"(iARPA\n)?\\data\\$",
}
# The list that stands for its whole folder: Hugging Face's and LJ Speech's, Common Voice's two kinds, Lhotse's.
_MAIN_LIST = re.compile(r"(metadata|validated|ss-corpus-[\w-]+|cuts)\.\w+(\.gz)?", re.IGNORECASE)


@dataclass
class TextFile:
    """An opened input, which is read as it is used, and only once."""

    path: str
    format: str  # a key of the tables above, "text", or "a corpus" if it is several files
    folder: str  # where relative audio paths start
    stream: Iterable[str] = ()
    rows: Iterable[Row] | None = None  # if the format alone says how to find them

    @functools.cached_property
    def lines(self) -> list[str]:
        return list(self.stream)


def open_text(path: storage.PathLike) -> TextFile:
    """Opens a manifest, a corpus's folder, a table, a transcript or plain text."""
    path = storage.join(path)
    if storage.is_dir(path):
        return _open_folder(path)
    folder, name = storage.parent(storage.absolute(path)), storage.name(path).lower().removesuffix(".gz")
    if parquet.is_parquet(storage.name(path)):
        return TextFile(path, "a corpus", folder, rows=layouts.read_parquet(parquet.files_matching(path)))
    # A code fence, or Excel's note of the delimiter, is no part of the content.
    lines = ("" if re.match(r"```|sep=.$", line) else line for line in storage.read_lines(path, names=FILE_NAME))
    if name == "wav.scp" or (name in kaldi.FILES and storage.exists(storage.join(folder, "wav.scp"))):
        return TextFile(path, "text" if name == "text" else "a corpus", folder, lines, kaldi.read_kaldi(folder))
    if name.endswith(".trans.txt"):
        return TextFile(path, "text", folder, lines, layouts.read_librispeech(path))
    if name.endswith((".fileids", ".transcription")):
        return TextFile(path, "a corpus", storage.parent(folder), rows=layouts.read_sphinx(path))
    if re.search(r"\.(xls[xm]?|ods)$", name):
        raise DataError(f'{path} is a spreadsheet. Open it, choose Save As "CSV UTF-8", and pass that file.')
    if name.endswith(".arrow"):
        raise DataError(f"{path} is the `datasets` library's own cache. Write it with Dataset.to_parquet().")
    if is_audio_name(name) or name.endswith((".zip", ".tar", ".tgz")):
        raise DataError(f"{path} is not a list of recordings, nor text. Pass a manifest, a table or a text file.")
    ahead, stream = itertools.tee(lines)
    kind = next((kind for kind, extensions in _BY_EXTENSION.items() if name.endswith(extensions)), "text")
    if kind in ("text", "a table"):
        start = "\n".join(line.strip() for line in itertools.islice(itertools.filterfalse(is_blank, ahead), 2))
        kind = next((kind for kind, pattern in _BY_FIRST_LINES.items() if re.match(pattern, start, re.M)), kind)
    return TextFile(path, kind, folder, stream, _json_rows(stream, path) if kind == "JSON" else None)


def read_utterances(file: TextFile) -> list[Utterance]:
    """Reads a corpus of any format."""
    if rows := file.rows or tables.read_table(file.lines, file.path, needs_audio=True):
        return make_utterances(rows, file.folder, file.path)
    if not (first := next(filter(str.strip, file.lines), None)):
        raise DataError(f"{file.path} is empty.")
    raise DataError(
        f"{file.path} is not a manifest or a table of audio files and transcripts, with at most {tables.MAX_COLUMNS}"
        f" columns. It starts with {excerpt(first)}. {tables.ADD_HEADER}"
    )


def _json_rows(lines: Iterable[str], path: str) -> Iterator[Row]:
    rest = read_json(lines, path)
    if first := next(rest, None):
        rows = itertools.chain([first], rest)
        yield from lhotse.read_lhotse(first.values, rows, path) if lhotse.is_lhotse(first.values) else rows


def _open_folder(folder: str) -> TextFile:
    names = [name for name in storage.list_dir(folder) if not name.startswith(".")]
    if "wav.scp" in names or "wav.scp.gz" in names:
        return TextFile(folder, "a corpus", folder, rows=kaldi.read_kaldi(folder))
    lists = [name for name in names if re.search(r"(?i)\.(jsonl?|ndjson|csv|tsv)(\.gz)?$", name)]
    paired = {name.replace("supervisions", "recordings") for name in lists if "supervisions" in name}  # Lhotse's
    lists = [name for name in lists if name not in paired]
    if len(main := [name for name in lists if _MAIN_LIST.fullmatch(name)]) == 1:
        return open_text(storage.join(folder, main[0]))
    if rows := list(layouts.read_tree(folder)):
        return TextFile(folder, "a corpus", folder, rows=rows)
    if not [name for name in lists if not name.startswith("dataset_info")] and (files := parquet.files_in(folder)):
        return TextFile(folder, "a corpus", storage.parent(files[0]), rows=layouts.read_parquet(files))
    if len(lists) == 1 or (len(names) == 1 and storage.is_dir(storage.join(folder, names[0]))):
        return open_text(storage.join(folder, (lists or names)[0]))
    if lists:
        raise DataError(f"{folder} holds several lists. Name one of them: {', '.join(lists[:20])}.")
    raise DataError(
        f"{folder} holds no manifest, table, wav.scp, or LibriSpeech or Sphinx transcripts."
        f" Name the file or the folder of one corpus. This one has: {', '.join(names[:10]) or 'nothing'}."
    )
