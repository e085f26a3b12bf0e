"""Beam searches, which are plain Python, called from a graph."""

import functools
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfasr import decoding, language_models
from tfasr.config.decoding import DEFAULT_BEAM_SIZE, DecodingSettings
from tfasr.tokenizers import Tokenizer

Search = Callable[[np.ndarray, DecodingSettings, decoding.Scorer | None], list[decoding.Hypothesis]]


class ScorerCache:
    """Keeps the scorers of the latest settings, and any that a recognizer holds: an LM is slow to load."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.get = functools.lru_cache(2)(self._find)
        self._held: weakref.WeakValueDictionary[DecodingSettings, decoding.Scorer] = weakref.WeakValueDictionary()

    def _find(self, settings: DecodingSettings) -> decoding.Scorer | None:
        if scorer := self._held.get(settings) or language_models.make_scorer(settings, self.tokenizer):
            self._held[settings] = scorer
        return scorer


def search_logits(
    logits: np.ndarray, settings: DecodingSettings, scorer: decoding.Scorer | None
) -> list[decoding.Hypothesis]:
    return decoding.ctc_beam_search(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True), settings, scorer)


def texts(
    search: Search, frames: tf.Tensor, length: tf.Tensor, settings: DecodingSettings, scorers: ScorerCache
) -> tf.Tensor:
    """tf.string [B]: the best text that `search` finds in each row of `frames` [B,T,...]."""
    settings = settings if settings.beam_size else settings.replace(beam_size=DEFAULT_BEAM_SIZE)
    scorer = scorers.get(settings)

    def search_rows(frames: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        rows = zip(frames.numpy(), length.numpy(), strict=True)
        best = [search(row[:size], settings, scorer)[0] for row, size in rows]
        return tf.constant([scorers.tokenizer.decode(each.tokens) for each in best], tf.string)

    return tf.ensure_shape(tf.py_function(search_rows, [tf.cast(frames, tf.float32), length], tf.string), [None])
