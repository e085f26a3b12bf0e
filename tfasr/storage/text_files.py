"""Text files as people save them: UTF-8, UTF-16 or UTF-32, any line ends, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from tfasr.errors import StorageError
from tfasr.storage.files import open_read
from tfasr.storage.paths import PathLike, as_string, name

MAX_LINE_CHARACTERS = 1 << 24
MAX_TEXT_CHARACTERS = 1 << 28  # for a file held in memory at once
# Real text shrinks 3 to 50 times under gzip, and a crafted file 1,000 times.
MAX_UNPACK_RATIO = 250
FREE_UNPACK_CHARACTERS = 1 << 25

_BLOCK_CHARACTERS = 1 << 16
# Undecodable bytes arrive as lone surrogates, so that their line can be named.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_JSON_START = re.compile(r'\ufeff?(\[ ?)?\{ ?"')


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _blocks(path: str) -> Iterator[str]:
    """The decoded text, piece by piece, with every line end as a newline."""
    with open_read(path) as file:
        try:
            stream: Any = file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)
            packed = stream.peek(2).startswith(b"\x1f\x8b")
            unpacked: Any = io.BufferedReader(gzip.GzipFile(fileobj=stream)) if packed else stream
            text = io.TextIOWrapper(unpacked, _encoding(unpacked.peek(512)[:512]), errors="surrogateescape")
            total = 0
            while block := text.read(_BLOCK_CHARACTERS):
                total += len(block)
                if packed and total > FREE_UNPACK_CHARACTERS and total > MAX_UNPACK_RATIO * file.tell():
                    raise StorageError(
                        f"{path} unpacks to over {MAX_UNPACK_RATIO} times its size. If that is right, gunzip it first."
                    )
                yield block
        except StorageError:
            raise
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise StorageError(f"{path} is damaged or cut short ({error}). Save or copy it again.") from error


def read_lines(path: PathLike) -> Iterator[str]:
    """Each line without its end, empty ones too, in bounded memory."""
    path = as_string(path)
    finished, size = 0, 0
    rest: list[str] = []  # the unfinished line, in pieces
    for block in _blocks(path):
        if bad := _NOT_TEXT.search(block):
            line = finished + block.count("\n", 0, bad.start()) + 1
            if line == 1 and block.count("\0", 0, 1024) > 4:
                raise StorageError(f"{path} is not a text file. Is it the right one?")
            if bad[0] == "\0":
                raise StorageError(f"{path} line {line} holds a NUL character. If it is a text file, remove that.")
            remedy = "Save the file with the encoding UTF-8."
            if name(path).lower().endswith(".csv"):
                remedy = 'Open it in your spreadsheet program, and choose Save As "CSV UTF-8".'
            raise StorageError(f"{path} line {line} is not UTF-8 or UTF-16 text. {remedy}")
        lines = block.split("\n")
        rest.append(lines[0])
        size += len(lines[0])
        # `json.dump` writes a whole corpus on one line.
        limit = MAX_TEXT_CHARACTERS if _JSON_START.match("".join(rest[:2])) else MAX_LINE_CHARACTERS
        if size > limit:
            raise StorageError(f"{path} line {finished + 1} is longer than {limit:,} characters. Is it the right file?")
        if len(lines) > 1:
            lines[0] = "".join(rest)
            rest = [lines.pop()]
            finished, size = finished + len(lines), len(rest[0])
            for each in lines:
                yield each.removeprefix("\ufeff")  # on any line, since files get concatenated
    if last := "".join(rest).removeprefix("\ufeff"):
        yield last


def read_text(path: PathLike) -> str:
    """The whole file, each line ending in a newline."""
    text = io.StringIO()
    for line in read_lines(path):
        text.write(line + "\n")
        if text.tell() > MAX_TEXT_CHARACTERS:
            raise StorageError(f"{path} holds more than {MAX_TEXT_CHARACTERS:,} characters. Is it the right file?")
    return text.getvalue()
