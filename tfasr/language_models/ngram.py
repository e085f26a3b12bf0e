"""A back-off n-gram as arrays, which the searches in Python and in the graph both read, and its binary file."""

import bisect
import json
import math
import os
from typing import Self

import numpy as np
import safetensors.numpy

from tfasr.errors import DataError

FORMAT_VERSION = 1
START, END, UNKNOWN = b"<s>", b"</s>", b"<unk>"
UNKNOWN_ID = 0
MAX_ORDER = 99
LOG_10 = math.log(10)

# An n-gram's key is the sum of (id + 1) times a multiplier for each word's distance from the end, in 63 bits.
# Stored files depend on these numbers.
KEY_MASK = (1 << 63) - 1
MULTIPLIERS = [pow(0x5851F42D4C957F2D, distance + 1, 1 << 63) for distance in range(MAX_ORDER)]
_METADATA_NAME = "tfasr_ngram"

Context = tuple[int, ...]


def ngram_keys(ngrams: np.ndarray) -> np.ndarray:
    """The keys, int64 [N], of word ids [N,order]."""
    return (ngrams[:, ::-1].astype(np.int64) + 1) @ np.array(MULTIPLIERS[: ngrams.shape[1]]) & KEY_MASK


class NgramModel:
    """Scores in natural-log units, with the back-off rules of KenLM. An entry takes under 17 bytes.

    Args:
        words: each id's UTF-8.
        order: the words in the longest n-gram.
        keys: the n-grams' keys in rising order, int64 [N].
        probabilities: their log10 probabilities, float32 [N].
        backoffs: their log10 back-off weights, float32 [N].

    Attributes:
        ids: the id of each word.
        start: the context at the start of a sentence.
    """

    def __init__(
        self, words: list[bytes], order: int, keys: np.ndarray, probabilities: np.ndarray, backoffs: np.ndarray
    ) -> None:
        self.words, self.order = words, order
        self.keys, self.probabilities, self.backoffs = keys, probabilities, backoffs
        self.ids = dict(zip(words, range(len(words)), strict=True))
        self.start: Context = (self.ids[START],)[: order - 1]
        # A memoryview hands out Python numbers several times faster than an array does.
        self._keys, self._probabilities, self._backoffs = keys.data, probabilities.data, backoffs.data
        # Keys are spread evenly, so their leading bits narrow a search to 16 to 32 rows.
        bits = max(len(keys).bit_length() - 5, 1)
        self._shift = 63 - bits
        self._bucket_starts = np.append(keys.searchsorted(np.arange(1 << bits) << self._shift), len(keys)).data

    def score(self, context: Context, word: int) -> tuple[Context, float]:
        """The context after `word`, and its log-probability after `context`."""
        ngram = (*context, word)
        following = ngram[1:] if len(ngram) == self.order else ngram
        log10 = 0.0
        while (row := self._find(ngram)) is None:
            if (row := self._find(ngram[:-1])) is not None:
                log10 += self._backoffs[row]
            ngram = ngram[1:]
        return following, (log10 + self._probabilities[row]) * LOG_10

    def unigrams(self) -> np.ndarray:
        """Each word's log-probability with no context."""
        rows = self.keys.searchsorted(ngram_keys(np.arange(len(self.words))[:, None]))
        return self.probabilities[rows].astype(np.float64) * LOG_10

    def add_lower_order(self, ngram: Context) -> None:
        """Turns an n-gram's discounted frequency into its interpolated probability. Shorter n-grams must come first."""
        row, context_row = self._find(ngram), self._find(ngram[:-1])
        backoff = 0.0 if context_row is None else self._backoffs[context_row]
        lower = backoff * LOG_10 + self.score(ngram[1:-1], ngram[-1])[1]
        if row is not None:
            self.probabilities[row] = np.logaddexp(self._probabilities[row] * LOG_10, lower) / LOG_10

    def _find(self, ngram: Context) -> int | None:
        key = 0
        for word, multiplier in zip(reversed(ngram), MULTIPLIERS, strict=False):
            key += (word + 1) * multiplier
        key &= KEY_MASK
        bucket = key >> self._shift
        end = self._bucket_starts[bucket + 1]
        row = bisect.bisect_left(self._keys, key, self._bucket_starts[bucket], end)
        return row if row < end and self._keys[row] == key else None

    def to_bytes(self) -> bytes:
        """A safetensors file, which loads with no parsing."""
        arrays = {"keys": self.keys, "probabilities": self.probabilities, "backoffs": self.backoffs}
        arrays["words"] = np.frombuffer(b"\n".join(self.words), np.uint8)
        description = json.dumps({"version": FORMAT_VERSION, "order": self.order})
        return safetensors.numpy.save(arrays, {_METADATA_NAME: description})

    @classmethod
    def from_bytes(cls, path: str | os.PathLike[str], data: bytes) -> Self:
        try:
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            description = json.loads(header["__metadata__"][_METADATA_NAME])
            if description["version"] <= FORMAT_VERSION:
                arrays = safetensors.numpy.load(data)
                words, order = arrays.pop("words").tobytes().split(b"\n"), description["order"]
                model = cls(words, order, **arrays)
                model._check()
                return model
        except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise DataError(f"{path} is a damaged n-gram ({error}). Give the ARPA file that it came from.") from None
        raise DataError(f"{path} is an n-gram of format version {description['version']}. Upgrade tfasr.")

    def _check(self) -> None:
        """Without a unigram for every word, backing off would never end."""
        unigram_keys = ngram_keys(np.arange(len(self.words))[:, None])
        if not (
            1 <= self.order <= MAX_ORDER
            and END in self.ids
            and self.keys.shape == self.probabilities.shape == self.backoffs.shape
            and (self.keys[1:] >= self.keys[:-1]).all()
            and (self.keys[self.keys.searchsorted(unigram_keys)] == unigram_keys).all()
        ):
            raise ValueError("its arrays do not fit together")


def is_ngram_arrays(head: bytes) -> bool:
    """Judges by a file's first bytes."""
    return head[8:].startswith(b'{"__metadata__":{"%s"' % _METADATA_NAME.encode())
