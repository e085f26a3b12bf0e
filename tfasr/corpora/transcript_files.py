"""The rows of a file to score: any corpus, or else ids and texts without audio, as JSON, a table or Kaldi's lines."""

import logging
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from tfasr import storage
from tfasr.corpora import lhotse
from tfasr.corpora.cells import split_cells
from tfasr.corpora.fields import find_roles, is_prediction
from tfasr.corpora.formats import read_utterances
from tfasr.corpora.json_files import read_json
from tfasr.corpora.locating import is_audio_name
from tfasr.corpora.manifest import as_row
from tfasr.corpora.rows import roles_of
from tfasr.corpora.tables import DELIMITERS, LJ_NAME, MAX_COLUMNS, refuse_repeated_columns
from tfasr.errors import DataError

logger = logging.getLogger(__name__)

_HEAD_LINES = 20  # how far down a header may lie
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|$)')

Rows = list[tuple[int, dict[str, Any]]]  # each one's line number and its fields


def read_transcripts(path: storage.PathLike, *, recognized: bool = False) -> Rows:
    """Rows with the field names of a manifest. With `recognized`, one that has `pred_text` needs no other text."""
    path = storage.join(path)
    is_corpus = storage.is_dir(path) or path.removesuffix(".gz").endswith((".fileids", ".transcription"))
    rows = None if is_corpus else _without_audio(path)
    if rows is None:
        rows = [(each.line, as_row(each)) for each in read_utterances(path, recognized=recognized)]
    return [(line, _renamed(values)) for line, values in rows]


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    roles = {role: name for role, name in roles_of(values).items() if role in ("id", "text", "speaker")}
    names = {name: role for role, name in roles.items()}
    if predictions := list(filter(is_prediction, values)):
        names["pred_text" if "pred_text" in values else predictions[0]] = "pred_text"
    return {names.get(name, name): value for name, value in values.items()}


def _without_audio(path: str) -> Rows | None:
    """None if the file names audio: it is then a corpus, and must read as it does for every other command."""
    lines = ["" if line.startswith("```") else line for line in storage.read_lines(path)]
    filled = [number for number, line in enumerate(lines, 1) if line.strip(DELIMITERS + " \xa0")]
    if not filled:
        return []
    head = lines[: filled[:_HEAD_LINES][-1]]
    if any(map(_JSON_START.match, head)):
        rows: Rows = []
        for _, line, values, _ in read_json(lines, path):
            audio = values.get(roles_of(values).get("audio_filepath", ""))
            if not rows and (audio or (lhotse.is_lhotse(values) and "text" not in values)):
                return None
            rows.append((line, values))
        return rows
    for delimiter in DELIMITERS:
        recordings = 0
        for number, cells in split_cells(head, delimiter):
            roles = find_roles(tuple(cells)) if len(cells) <= MAX_COLUMNS else {}
            if "text" in roles and "audio_filepath" in roles:
                return None
            if "text" in roles and "id" in roles:
                if number > filled[0]:
                    logger.warning("%s line %d is taken as the header, and what is above it as a title.", path, number)
                return list(_table_rows(lines, delimiter, number, cells, path))
            is_lj_speech = len(cells) > 2 and (LJ_NAME.fullmatch(cells[0]) or delimiter == "|")
            recordings += len(cells) > 1 and bool(is_lj_speech or any(map(is_audio_name, cells)))
        if 2 * recordings >= len(filled[:_HEAD_LINES]):  # and not one transcript that ends in a file's name
            return None
    return list(_headless_rows(lines, path))


def _table_rows(
    lines: list[str], delimiter: str, header_line: int, names: list[str], source: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    refuse_repeated_columns(names, find_roles(tuple(names)).values(), f"{source} line {header_line}")
    rows = list(split_cells(lines, delimiter))
    for number, cells in rows:
        where = f"{source} line {number}"
        if number <= header_line or cells == names or cells[0].partition(" ")[0] == "#":  # joined files repeat a header
            continue
        if any("\n" in cell for cell in cells):  # rather than let one stray quote swallow the rows after it
            raise DataError(f"{where}: a quoted cell runs past the end of its line. Correct it, or use JSON Lines.")
        if any(cells[len(names) :]):
            raise DataError(
                f"{where} has {len(cells)} cells for the columns {reprlib.repr(names)}. Add a header that"
                f" names every column, 'id' and 'text' among them, and quote any text that holds {delimiter!r}."
            )
        is_total = re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", cells[0]) and not any(map(str.isalpha, cells[1:]))
        if is_total and number == rows[-1][0]:
            raise DataError(f"{where} is a row of totals, not a transcript. Remove it.")
        # Editors trim the tab before an empty transcript.
        yield number, dict(zip(names, cells + [""] * len(names), strict=False))


def _headless_rows(lines: list[str], source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Two columns, or else an id and its words."""
    starts = [line.lstrip().partition(" ")[0] for line in lines if line.strip()]
    for delimiter in DELIMITERS:
        # Ids hold no spaces, except between tabs.
        count = sum(delimiter in line for line in (lines if delimiter == "\t" else starts))
        if 2 * count > len(starts):
            # A line with no tab, among those that have one, is one of Kaldi's.
            lines = [
                line if "\t" in line or delimiter != "\t" else line.strip().replace(" ", "\t", 1) for line in lines
            ]
            yield from _table_rows(lines, delimiter, 0, ["id", "text"], source)
            return
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("# "):
            name, text = [*line.split(maxsplit=1), ""][:2]
            yield number, {"id": name, "text": text}
