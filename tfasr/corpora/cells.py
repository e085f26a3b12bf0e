"""A table's lines to cells.

The `csv` module needs to be told whether a file quotes its cells, and speech corpora do both, at times in one file.
Told wrongly, it drops a transcript's quotation marks or swallows the rows after an unclosed one.
"""

import functools
import re
from collections.abc import Iterator, Sequence

from tfasr.corpora.locating import SUFFIX

MAX_CELL_LINES = 50
_HAS_AUDIO = re.compile(SUFFIX + r"\b")
_QUOTES_EVERYTHING = re.compile(rf'^"|{SUFFIX}"')


@functools.cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """A delimiter, then a properly quoted cell, or else anything up to the next delimiter."""
    mark = re.escape(delimiter)
    return re.compile(rf'{mark}(?: *+"((?:[^"]++|"")*+)" *+(?={mark}|\Z)|([^{mark}]*))')


def _unquote(line: str, delimiter: str) -> list[str] | None:
    """The cells, or None if a line break lies outside quotes."""
    cells = _cell_pattern(delimiter).findall(delimiter + line)
    if any("\n" in plain for _, plain in cells):
        return None
    return [plain or quoted.replace('""', '"') for quoted, plain in cells]


def _continued(lines: Sequence[str], index: int, delimiter: str) -> tuple[list[str], int] | None:
    """The cells of a row whose open quote closes on a later line, and the index of that line."""
    for last in range(index + 1, min(index + MAX_CELL_LINES, len(lines))):
        if lines[last].count('"') % 2:
            span = lines[index : last + 1]
            recordings = sum(_HAS_AUDIO.search(line) is not None for line in span)
            if recordings > 1 or (recordings == 0 and delimiter in "\t|"):
                return None  # separate rows, each with a stray quotation mark
            cells = _unquote("\n".join(span), delimiter)
            return (cells, last) if cells else None
    return None


def split_cells(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not empty."""
    # Between tabs or bars, quotes are usually part of the text. One in the middle of a cell proves it for the file.
    rarely_quoted = delimiter in "\t|"
    literal = rarely_quoted and any(
        '"' in cell.replace('""', "").strip()[1:-1] for line in lines if '"' in line for cell in line.split(delimiter)
    )
    last = -1
    for index, line in enumerate(lines):
        if index <= last:
            continue
        cells = line.split(delimiter)
        if line.count('"') % 2 and (continued := _continued(lines, index, delimiter)):
            cells, last = continued
        elif '"' in line:
            unquoted = _unquote(line, delimiter) or cells
            # A program that writes tables adds quotes only to protect something, or else everywhere.
            protected = len(unquoted) < len(cells) or any(
                "," in a and a != b for a, b in zip(unquoted, cells, strict=False)
            )
            if not rarely_quoted or '""' in line or (not literal and (protected or _QUOTES_EVERYTHING.search(line))):
                cells = unquoted
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield index + 1, cells
