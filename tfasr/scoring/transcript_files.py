"""The rows of a file of transcripts: JSON, a table, or Kaldi's `id words` lines. Unlike a corpus, it needs no audio."""

import csv
import json
import logging
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from tfasr import storage
from tfasr.errors import DataError

logger = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_HEADER_LINES = 20  # how far down a header may lie
# Without case, spaces or punctuation. Where a header has several, the first listed wins.
_ALIASES = {
    "id": "id uttid utteranceid utt key",
    "audio_filepath": "audiofilepath wavfilename wav audiopath filepath filename path audio file",
    "text": "text transcript transcription sentence wrd words reference ref",
    "pred_text": "predtext prediction hypothesis hyp",
    "speaker": "speaker speakerid spkid clientid",
}
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


Row = tuple[int, dict[str, Any]]  # a line number and its fields


def read_rows(path: storage.PathLike) -> list[Row]:
    lines = list(storage.read_lines(path))
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \xa0")]
    if not filled:
        return []
    source = str(path)
    if any(re.match(r'\s*(\[\s*)?\{\s*("|$)', line) for _, line in filled[:_HEADER_LINES]):
        return list(_json_rows(lines, source))
    for number, line in filled[:_HEADER_LINES]:
        for delimiter in _DELIMITERS if len(line) < 10_000 else "":
            _, header = next(_cells([line], delimiter, number - 1, source))
            names = set(_own_names(header))
            if names & {"id", "audio_filepath"} and names & {"text", "pred_text"}:
                if number > filled[0][0]:
                    logger.warning(
                        "%s line %d is taken as the header, and what is above it as a title.", source, number
                    )
                return list(_table_rows(lines, delimiter, number, header, source))
    return list(_headless_rows(lines, source))


def _own_names(names: list[str]) -> list[str]:
    """The names, with ours in place of other toolkits'."""
    simple = [re.sub(r"[\W_]", "", name).lower() for name in names]
    renamed = list(names)
    for own, aliases in _ALIASES.items():
        found = [simple.index(alias) for alias in aliases.split() if alias in simple]
        if found and own not in names:
            renamed[found[0]] = own
    return renamed


def _json_rows(lines: list[str], source: str) -> Iterator[Row]:
    """Objects one after another or in one list, however they are spread over lines."""
    text, decoder, gap = "\n".join(lines), json.JSONDecoder(strict=False), re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*+")
    position, line = 0, 1
    while (start := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            values, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{source} line {line} is not valid JSON: {getattr(error, 'msg', 'too large')}.") from error
        if not isinstance(values, dict):
            raise DataError(f"{source} line {line} is {reprlib.repr(values)}, not an object with an id and a text.")
        if not ("text" in values and ("id" in values or "audio_filepath" in values)):
            values = dict(zip(_own_names(list(values)), values.values(), strict=True))
        yield line, values
        line += text.count("\n", start, position)


def _cells(lines: list[str], delimiter: str, skipped: int, source: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row."""
    if delimiter in "\t|":
        # Here quotes are mostly part of the text. A spreadsheet adds them only to protect something, or everywhere.
        for number, line in enumerate(lines, skipped + 1):
            cells = [cell.strip() for cell in line.split(delimiter)]
            added = [_QUOTED.fullmatch(cell) and (line.startswith('"') or '""' in cell) for cell in cells]
            yield number, [cell[1:-1].replace('""', '"') if a else cell for cell, a in zip(cells, added, strict=True)]
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = skipped
    try:
        for cells in reader:
            number += 1
            if skipped + reader.line_num > number:  # rather than let one stray quote swallow the rows after it
                raise csv.Error("a quoted cell runs past the end of its line")
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise DataError(f"{source} line {number}: {error}. Correct it, or use JSON Lines or tabs.") from error


def _table_rows(lines: list[str], delimiter: str, header_line: int, header: list[str], source: str) -> Iterator[Row]:
    names = _own_names(header)
    for own in _ALIASES:
        if names.count(own) > 1:
            raise DataError(f"{source} line {header_line} has two columns named '{own}'. Rename one.")
    for number, cells in _cells(lines[header_line:], delimiter, header_line, source):
        if any(cells[len(names) :]):
            raise DataError(
                f"{source} line {number} has {len(cells)} cells for the columns {reprlib.repr(names)}. Add a header"
                f" that names every column, 'id' and 'text' among them, and quote any text that holds {delimiter!r}."
            )
        if any(cells) and cells != header and cells[0].partition(" ")[0] != "#":  # joined files repeat their header
            # Editors trim the tab before an empty transcript.
            yield number, dict(zip(names, cells + [""] * len(names), strict=False))


def _headless_rows(lines: list[str], source: str) -> Iterator[Row]:
    """Two columns, or else an id and its words."""
    starts = [line.lstrip().partition(" ")[0] for line in lines if line.strip()]
    for delimiter in _DELIMITERS:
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
