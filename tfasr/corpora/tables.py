"""CSV and TSV tables: the delimiter, the header, and which column is which."""

import itertools
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfasr.corpora.cells import split_cells
from tfasr.corpora.fields import find_roles
from tfasr.corpora.locating import is_audio_name
from tfasr.corpora.rows import Row
from tfasr.errors import DataError

logger = logging.getLogger(__name__)

MAX_COLUMNS = 1000
DELIMITERS = "\t|;,"
LJ_NAME = re.compile(r"LJ[\d-]+")
_SAMPLED_LINES = 200
_ADD_HEADER = "Put a header above the rows that names the columns 'audio_filepath' and 'text'."


class _Layout(NamedTuple):
    delimiter: str
    first_line: int  # of the data
    names: list[str]
    roles: dict[str, str]


def read_table(lines: Iterable[str], source: str) -> Iterator[Row]:
    lines = list(lines)
    layout = _find_layout(lines, source)
    audio_column = layout.names.index(layout.roles["audio_filepath"])
    paths_have_suffixes = False
    for line, cells in split_cells(lines, layout.delimiter):
        if line < layout.first_line:
            continue
        where, path = f"{source} line {line}", "".join(cells[audio_column : audio_column + 1])
        if is_audio_name(path):
            paths_have_suffixes = True
        elif cells[0].startswith("#") or _named(cells) == layout.names:  # a comment, or two tables joined
            continue
        elif _is_header(cells):
            raise DataError(f"{where} is a second header with other columns. Split the file there.")
        elif paths_have_suffixes and len(cells) <= len(layout.names) and not re.search(r"[./\\]", path):
            raise DataError(f"{where} names no audio file: {reprlib.repr(lines[line - 1])}. Name one, or remove it.")
        if len(cells) != len(layout.names):
            cells = _fitted(cells, layout, where)
        values = {name: cell for name, cell in zip(layout.names, cells, strict=True) if cell or name[0] != "#"}
        yield Row(source, line, dict.fromkeys(layout.roles.values(), "") | values, layout.roles)


def _fitted(cells: list[str], layout: _Layout, where: str) -> list[str]:
    """One cell for each column. Spreadsheets add empty cells to the end of a line, and editors trim them."""
    width, problem = len(layout.names), f"{where} has {len(cells)} cells for {len(layout.names)} columns."
    if any(cells[width:]):
        raise DataError(f'{problem} Put "quotes" around a cell that holds {layout.delimiter!r}.')
    if len(cells) <= layout.names.index(layout.roles["text"]):
        if layout.delimiter != "\t":
            raise DataError(f"{problem} Add its transcript, or an empty cell for no speech.")
        logger.warning("%s ends before its transcript, which is taken as no speech.", where)
    return (cells + [""] * width)[:width]


def _is_header(cells: Sequence[str]) -> bool:
    return {"audio_filepath", "text"} <= find_roles(tuple(cells)).keys()


def _named(header: Sequence[str]) -> list[str]:
    """Distinct names. A column with none, or a repeated one, goes by its number: "#3"."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.lstrip("# ")
        names[name if name and name not in names else f"#{number}"] = None
    return list(names)


def _find_layout(lines: list[str], source: str) -> _Layout:
    filled = (number for number, line in enumerate(lines, 1) if line.strip(DELIMITERS + " "))
    head = lines[: max(itertools.islice(filled, _SAMPLED_LINES), default=0)]
    if not any(map(str.strip, head)):
        raise DataError(f"{source} is empty.")
    samples = {}
    for delimiter in DELIMITERS:
        rows = [(line, cells) for line, cells in split_cells(head, delimiter) if len(cells) > 1]
        for line, cells in rows:
            if len(cells) > MAX_COLUMNS or any(map(is_audio_name, cells)):
                break
            if _is_header(cells):
                return _from_header(cells, delimiter, line, source)
        samples[delimiter] = [row for row in rows if len(row[1]) <= MAX_COLUMNS]
    delimiter = max(samples, key=lambda each: sum(any(map(is_audio_name, cells)) for _, cells in samples[each]))
    data = [(line, cells) for line, cells in samples[delimiter] if any(map(is_audio_name, cells))]
    if data:
        above = [cells for line, cells in samples[delimiter] if line < data[0][0]]
        header = above[-1] if above and sum(map(bool, above[-1])) > 1 else []
        return _from_content(header, [cells for _, cells in data], delimiter, head, data[0][0], source)
    for delimiter, rows in samples.items():
        # Bars mark LJ Speech's form. With another delimiter, only its own names do.
        rows = [row for row in rows if any(row[1][1:]) and (delimiter == "|" or LJ_NAME.fullmatch(row[1][0]))]
        if rows:
            return _lj_speech(rows, delimiter, head, source)
    raise DataError(
        f"{source} is not a manifest or a table of audio files and transcripts, with at most {MAX_COLUMNS} columns."
        f" It starts with {reprlib.repr(next(filter(str.strip, head)))}. {_ADD_HEADER}"
    )


def refuse_repeated_columns(header: list[str], used: Iterable[str], where: str) -> None:
    for name in used:
        if header.count(name) > 1:
            raise DataError(f"{where} has two columns named '{name}'. Rename one.")


def _from_header(header: list[str], delimiter: str, line: int, source: str) -> _Layout:
    names = _named(header)
    roles = find_roles(tuple(names))
    refuse_repeated_columns(header, roles.values(), f"{source} line {line}")
    return _Layout(delimiter, line + 1, names, roles)


def _warn_of_skipped(head: list[str], first_line: int, source: str) -> None:
    """With no header that we know, a line above the data may be a row that we failed to recognize."""
    for number, line in enumerate(head[: first_line - 1], 1):
        if line.strip(DELIMITERS + " "):
            logger.warning("%s line %d is taken as a title or header: %s", source, number, reprlib.repr(line))


def _from_content(
    header: list[str], rows: list[list[str]], delimiter: str, head: list[str], first_line: int, source: str
) -> _Layout:
    """Tells the columns from their cells, where the header is missing or has names that we do not know."""
    # The shortest row that reaches every column: a longer one has an unquoted delimiter, and is refused by line.
    width = len(header) or min(map(len, rows))
    names = _named(header or [""] * width)
    roles = dict(find_roles(tuple(names)))
    columns = {name: [row[at] for row in rows if at < len(row)] for at, name in enumerate(names)}
    free = {name: cells for name, cells in columns.items() if name not in roles.values() and any(cells)}
    guesses = {}

    def claim(role: str, candidates: list[str], *, needed: bool = False) -> None:
        if role in roles or not (candidates or needed):
            return
        if len(candidates) != 1:
            among = ", ".join(candidates or names)
            raise DataError(f"{source}: cannot tell which column is '{role}' among {among[:300]}. {_ADD_HEADER}")
        roles[role] = guesses[role] = candidates[0]
        del free[candidates[0]]

    def matching(pattern: str) -> list[str]:
        return [name for name, cells in free.items() if all(re.fullmatch(pattern, cell) for cell in cells if cell)]

    claim("audio_filepath", [name for name, cells in free.items() if any(map(is_audio_name, cells))], needed=True)
    stems = [os.path.splitext(re.split(r"[/\\]", cell)[-1])[0] for cell in columns[roles["audio_filepath"]]]
    if len(free) > 1:
        claim("id", [name for name, cells in free.items() if cells == stems][:1])
    numbers = matching(r"\d+(?:[.,]\d+)?")
    decimals = [name for name in numbers if name not in matching(r"\d+")]
    if not header:
        claim("duration", decimals)
    # Of several columns, only one with spaces is clearly the transcript. Large whole numbers are files' sizes.
    others = [name for name in free if name not in decimals]
    sentences = [name for name in others if any(" " in cell for cell in free[name])]
    if len(others) > 1:
        others = [name for name in others if name not in matching(r"[1-9]\d{3,}")]
    lacks_text = bool(header) and "audio_filepath" not in guesses  # it uses our names, and none is for text
    claim("text", sentences or ([] if lacks_text else others), needed=True)
    _warn_of_skipped(head, first_line, source)
    if width > 2:
        told = ", ".join(f"{role} is column {name}" for role, name in guesses.items())
        logger.warning("%s: judging by the cells, %s. A header with these names would make it certain.", source, told)
    return _Layout(delimiter, first_line, names, roles)


def _lj_speech(rows: list[tuple[int, list[str]]], delimiter: str, head: list[str], source: str) -> _Layout:
    """`name|text` or `name|text|text as spoken`, where the audio is wavs/name.wav."""
    if len(rows) > 1 and "text" in find_roles(tuple(rows[0][1])):
        rows = rows[1:]
    first_line, first = rows[0]
    width = max(number for number, cell in enumerate(first, 1) if cell)
    written, spoken = (sum(len(cells[at]) for _, cells in rows if at < len(cells)) for at in (1, width - 1))
    if width > 3 or 2 * spoken < written:
        raise DataError(f"{source}: cannot tell which column is the transcript. {_ADD_HEADER}")
    _warn_of_skipped(head, first_line, source)
    names = ["name", "text"] if width == 2 else ["name", "written_text", "text"]
    return _Layout(delimiter, first_line, names, {"audio_filepath": "name", "text": "text"})
