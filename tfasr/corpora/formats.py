"""Tells which format a file or folder has, and calls its reader."""

import itertools
import logging
import re
from collections.abc import Iterator

from tfasr import storage
from tfasr.corpora import kaldi, layouts, lhotse
from tfasr.corpora.json_files import is_blank, read_json
from tfasr.corpora.locating import is_audio_name
from tfasr.corpora.rows import Row, make_utterances
from tfasr.corpora.tables import read_table
from tfasr.corpora.utterance import Utterance
from tfasr.errors import DataError

logger = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\[$|\[?\s*\{\s*("|$)')  # and not a title such as [draft]
_LIST_NAME = re.compile(r"[^.].*\.(jsonl?|ndjson|csv|tsv)(\.gz)?", re.IGNORECASE)
# The list that stands for its whole folder: Hugging Face's and LJ Speech's, Common Voice's, Lhotse's.
_MAIN_LISTS = ("metadata", "validated", "cuts")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_OTHER_FORMATS = (".parquet", ".arrow", ".zip", ".tar", ".tgz")


def read_utterances(path: str, *, recognized: bool = False) -> list[Utterance]:
    """With `recognized`, a system's output may stand in for a transcript."""
    return _read_folder(path) if storage.is_dir(path) else _read_file(path, recognized)


def _read_file(path: str, recognized: bool = False) -> list[Utterance]:
    folder, name = storage.parent(storage.absolute(path)), storage.name(path).lower().removesuffix(".gz")
    if name.endswith(_SPREADSHEETS):
        raise DataError(f'{path} is a spreadsheet. Open it, choose Save As "CSV UTF-8", and pass that file.')
    if is_audio_name(name) or name.endswith(_OTHER_FORMATS):
        raise DataError(
            f"{path} is not a list of recordings. Pass a manifest, a CSV or TSV table, or a corpus's folder."
        )
    if name == "wav.scp" or (name in kaldi.FILES and storage.exists(storage.join(folder, "wav.scp"))):
        return make_utterances(kaldi.read_kaldi(folder), folder)
    if name.endswith((".fileids", ".transcription")):
        stem = path.removesuffix(".gz").rpartition(".")[0]
        return make_utterances(layouts.read_sphinx(stem), storage.parent(folder))
    if name.endswith(".trans.txt"):
        return make_utterances(layouts.read_librispeech(path), folder)
    return make_utterances(_read_list(path, name), folder, recognized)


def _read_list(path: str, name: str) -> Iterator[Row]:
    lines = storage.read_lines(path)
    head = []
    for line in lines:
        head.append(line)
        if not is_blank(line):
            break
    all_lines = itertools.chain(head, lines)
    if not name.endswith(_JSON_SUFFIXES) and not (head and _JSON_START.match(head[-1].strip())):
        return read_table(all_lines, path)
    rows = read_json(all_lines, path)
    for first in rows:
        rows = itertools.chain([first], rows)
        return lhotse.read_lhotse(first.values, rows, path) if lhotse.is_lhotse(first.values) else rows
    return rows


def _read_folder(folder: str) -> list[Utterance]:
    names = [name for name in storage.list_dir(folder) if not name.startswith(".")]
    if "wav.scp" in names or "wav.scp.gz" in names:
        return make_utterances(kaldi.read_kaldi(folder), folder)
    lists = [name for name in names if _LIST_NAME.fullmatch(name)]
    lists = [
        name for name in lists if "recordings" not in name or name.replace("recordings", "supervisions") not in lists
    ]
    main = [name for name in lists if name.lower().removesuffix(".gz").rpartition(".")[0] in _MAIN_LISTS]
    if len(main) == 1:
        return _read_file(storage.join(folder, main[0]))
    if utterances := make_utterances(_read_layout(folder, names), folder):
        if len(splits := sorted({each.extra.get("split", "") for each in utterances})) > 1:
            logger.warning("%s holds several sets, which are read together: %s.", folder, ", ".join(splits))
        return utterances
    if len(lists) == 1:
        return _read_file(storage.join(folder, lists[0]))
    if len(names) == 1 and storage.is_dir(inner := storage.join(folder, names[0])):
        return _read_folder(inner)
    if lists:
        raise DataError(f"{folder} holds several lists. Name one of them: {', '.join(lists[:20])}.")
    raise DataError(
        f"{folder} holds no manifest, table, wav.scp, or LibriSpeech or Sphinx transcripts."
        f" Name the file or the folder of one corpus. This one has: {', '.join(names[:10]) or 'nothing'}."
    )


def _read_layout(folder: str, names: list[str]) -> Iterator[Row]:
    if "etc" in names and storage.is_dir(etc := storage.join(folder, "etc")):
        for name in storage.list_dir(etc):
            if match := re.fullmatch(r"([^.].*)\.fileids(\.gz)?", name):
                yield from layouts.read_sphinx(storage.join(etc, match.group(1)))
    for transcript in layouts.librispeech_transcripts(folder):
        yield from layouts.read_librispeech(transcript)
