"""Reads ARPA files. The n-grams are parsed a block of lines at a time, since Python is slow line by line."""

import contextlib
import itertools
import logging
import math
import os
import re
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from tfasr import storage
from tfasr.errors import DataError
from tfasr.language_models.ngram import END, START, UNKNOWN, UNKNOWN_ID, Context, NgramModel, ngram_keys

logger = logging.getLogger(__name__)

_MISSING_UNKNOWN = -100.0  # KenLM's log10 probability for <unk> in a file that lacks it
_CAPITAL_UNKNOWN = b"<UNK>"
_JOINED_BLOCKS = 64  # in a larger block more words repeat, and each is looked up once


def read_arpa(path: str | os.PathLike[str], file: BinaryIO | None = None) -> NgramModel:
    """Reads an ARPA file or IRSTLM's iARPA, gzipped or not, from `file` if the path is open already."""
    return _ArpaReader(path, file).read()


class _ArpaReader:
    def __init__(self, path: str | os.PathLike[str], file: BinaryIO | None) -> None:
        self.path = path
        # As bytes, because a word may hold a no-break space, at which a string would split.
        blocks = storage.read_blocks(path, file=file)
        self.blocks = iter(lambda: "".join(itertools.islice(blocks, _JOINED_BLOCKS)).encode(), b"")
        self.block, self.place = b"", 0  # what follows this place is unread
        self.number = 0  # of the last line read
        self.ids = {UNKNOWN: UNKNOWN_ID, _CAPITAL_UNKNOWN: UNKNOWN_ID}
        self.keys: list[np.ndarray] = []
        self.values: list[np.ndarray] = []  # [N,2]: the probabilities and the back-off weights
        # iARPA lists discounted frequencies, which lack the lower orders' share. These are its n-grams of order 2 up.
        self.intermediate: dict[Context, None] | None = None

    def read(self) -> NgramModel:
        counts, fields = self._read_header()
        for order, count in enumerate(counts, 1):
            if fields != [b"\\%d-grams:" % order]:
                raise self._error(f"expected '\\{order}-grams:'", fields)
            found, fields = self._read_section(order), self._next_fields()
            if found != count:
                raise self._error(f"the header promises {count} {order}-grams, but there are {found} before", fields)
            if order == 1:
                self._check_vocabulary()
        if fields != [b"\\end\\"]:
            raise self._error("expected '\\end\\'", fields)
        keys, values = np.concatenate(self.keys), np.concatenate(self.values)
        self.keys, self.values = [], []
        rows = np.argsort(keys)
        if repeated := np.count_nonzero(np.diff(keys[rows]) == 0):
            logger.warning("%s repeats %d of its n-grams. The first of each is used.", self.path, repeated)
            rows = np.argsort(keys, kind="stable")
        del self.ids[_CAPITAL_UNKNOWN]
        model = NgramModel(list(self.ids), len(counts), keys[rows], values[rows, 0], values[rows, 1])
        for ngram in self.intermediate or ():
            model.add_lower_order(ngram)
        return model

    def _read_header(self) -> tuple[list[int], list[bytes]]:
        """The number of n-grams of each order, and the line after them."""
        while (fields := self._next_fields()) != [b"\\data\\"]:  # skips any prose before the data
            if not fields:
                raise DataError(
                    f"{self.path} is not a language model: it has no '\\data\\' line. Give an ARPA file (KenLM's "
                    "binary files are not read) or a neural LM from `tfasr lm train`."
                )
            if fields[0] == b"qARPA":
                raise DataError(f"{self.path} is IRSTLM's quantized format. Give the ARPA file that it was made from.")
            if fields == [b"iARPA"]:
                self.intermediate = {}
        counts: list[int] = []
        while match := re.fullmatch(rb"ngram(\d{1,2})=(\d{1,18})", b"".join(fields := self._next_fields())):
            if int(match[1]) != len(counts) + 1:
                raise self._error(f"expected 'ngram {len(counts) + 1}=COUNT'", fields)
            counts.append(int(match[2]))
        if not counts:
            raise self._error("expected 'ngram 1=COUNT'", fields)
        return counts, fields

    def _has_more(self) -> bool:
        if self.place == len(self.block):
            self.block, self.place = next(self.blocks, b""), 0
        return bool(self.block)

    def _next_fields(self) -> list[bytes]:
        """The next line that is not empty, or [] at the end of the file."""
        while self._has_more():
            start, self.place, self.number = self.place, self.block.index(b"\n", self.place) + 1, self.number + 1
            if fields := self.block[start : self.place].split():
                return fields
        return []

    def _read_section(self, order: int) -> int:
        """Reads up to the next line that starts with a backslash, and returns the number of n-grams."""
        found, heading = 0, None
        while not heading and self._has_more():
            if self.block.find(b"\\", self.place) >= 0:  # far faster than the pattern
                heading = re.compile(rb"^[ \t]*\\", re.MULTILINE).search(self.block, self.place)
            start, self.place = self.place, heading.start() if heading else len(self.block)
            found += self._read_ngrams(lines := self.block[start : self.place], order)
            self.number += lines.count(b"\n")
        return found

    def _read_ngrams(self, lines: bytes, order: int) -> int:
        fields, line_ends = _split(lines)
        if not len(fields):
            return 0
        sizes = np.diff(line_ends, prepend=0)
        line_numbers = np.flatnonzero(sizes)
        sizes, starts = sizes[line_numbers], (line_ends - sizes)[line_numbers]

        def error(row: int, problem: str) -> DataError:
            self.number += int(line_numbers[row]) + 1
            return self._error(problem, fields[starts[row] : starts[row] + sizes[row]].to_pylist())

        values, has_backoff = np.zeros((len(starts), 2)), sizes == order + 2
        values[:, 0] = _numbers(fields.take(starts))
        values[has_backoff, 1] = _numbers(fields.take(starts[has_backoff] + order + 1))
        is_valid = (has_backoff | (sizes == order + 1)) & (values[:, 0] <= 0) & (values[:, 1] < 1e30)
        if not is_valid.all():
            expected = f"expected a log10 probability of at most 0, {order} word(s) and an optional back-off"
            raise error(int(is_valid.argmin()), expected)

        encoded = fields.take((starts[:, None] + np.arange(1, order + 1)).ravel()).dictionary_encode()
        words, indices = encoded.dictionary.to_numpy(zero_copy_only=False).tolist(), encoded.indices.to_numpy()
        if order == 1:
            for word in words:
                self.ids.setdefault(word, len(self.ids) - 1)  # the unknown word has two spellings
        ids = np.fromiter(map(self.ids.get, words, itertools.repeat(-1)), np.int64, len(words))[indices]
        if ids[place := int(ids.argmin())] < 0:
            raise error(place // order, f"'{words[indices[place]].decode():.40}' is not among the 1-grams")
        self.keys.append(ngram_keys(ngrams := ids.reshape(-1, order)))
        self.values.append(np.where(values > -1e30, values, -99.0).astype(np.float32))  # -inf would turn sums into NaN
        if self.intermediate is not None and order > 1:
            self.intermediate.update(dict.fromkeys(map(tuple, ngrams.tolist())))
        return len(starts)

    def _check_vocabulary(self) -> None:
        for marker in (START, END):
            if marker not in self.ids:
                raise DataError(f"{self.path} line {self.number}: the 1-grams end without {marker.decode()}. Add it.")
        if (unknown := ngram_keys(np.array([[UNKNOWN_ID]]))) not in np.concatenate(self.keys):
            self.keys.append(unknown)
            self.values.append(np.array([[_MISSING_UNKNOWN, 0.0]], np.float32))

    def _error(self, problem: str, fields: list[bytes]) -> DataError:
        found = f"'{b' '.join(fields).decode():.80}'" if fields else "the end of the file, which seems cut short"
        return DataError(f"{self.path} line {self.number}: {problem}: {found}.")


def _split(lines: bytes) -> tuple[pa.Array, np.ndarray]:
    """The fields of whole lines, and the number of them up to each line's end. Arrow makes no object for each."""
    characters = np.frombuffer(lines, np.uint8)
    is_space = (characters == 32) | (characters - np.uint8(9) < 5)
    spaces = np.flatnonzero(is_space)
    ends_field = np.diff(spaces, prepend=-1) > 1
    offsets = np.append(0, (spaces - np.arange(len(spaces)))[ends_field])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(lines.translate(None, b" \t\n\v\f\r"))]
    fields = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return fields, ends_field.cumsum()[characters[spaces] == 10]


def _numbers(fields: pa.Array) -> np.ndarray:
    """The fields as floats, with NaN from the first one on that is no number."""
    with contextlib.suppress(pa.ArrowInvalid):
        return fields.cast(pa.float64()).to_numpy()
    numbers: list[float] = []
    with contextlib.suppress(ValueError):
        numbers.extend(map(float, fields.to_pylist()))
    return np.array(numbers + [math.nan] * (len(fields) - len(numbers)))
