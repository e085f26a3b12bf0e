"""The phrases' rewards inside the graph, for a list of phrases in each row. `phrases.py` is the reference."""

import re
import sys
from typing import Any

import tensorflow as tf

from tfasr.language_models.graph_tables import Table, find, hash_strings, lower_case, prefixes, whole_characters
from tfasr.language_models.phrases import (
    BOUNDARY,
    COMMON_WORD_SHARE,
    FREE_LETTERS,
    LETTERS_IN_A_SYLLABLE,
    LIMITED_REWARD,
    MAX_PHRASE_CHARACTERS,
    UNPAID_LETTERS,
    alphabet_of,
    common_words,
    is_punctuation,
)
from tfasr.text.unspaced import CHINESE_JAPANESE, CLUSTERED
from tfasr.tokenizers import Tokenizer

_UNSPACED = "[" + re.sub(r"\\[uU]([0-9a-f]+)", r"\\x{\1}", CHINESE_JAPANESE + CLUSTERED) + "]"  # in RE2's syntax
_PUNCTUATION = r"[^\PP']"
_replace = tf.strings.regex_replace


def spell_in_graph(phrases: tf.Tensor, tokenizer: Tokenizer) -> tf.Tensor:
    """Tidies tf.string [B,P] into [B,2P]. Punctuation that the model never writes becomes a space, and nothing."""
    alphabet = alphabet_of(tokenizer.piece_bytes).characters
    written = [
        f"\\x{{{ord(mark):x}}}"
        for mark in filter(is_punctuation, alphabet or map(chr, range(sys.maxunicode // 16)))
        if mark in tokenizer.normalize(f"a{mark}a")
    ]
    phrases = _replace(whole_characters(phrases), BOUNDARY, "")
    stays = ~tf.strings.regex_full_match(phrases, f"(?s).*[^\\PP'{''.join(written)}].*")
    spaced, joined = (_replace(phrases, _PUNCTUATION, filler) for filler in (" ", ""))
    both = tf.concat([tf.where(stays, phrases, spaced), tf.where(stays, "", joined)], 1)
    both = tf.strings.strip(_replace(both, r"[\s\pZ]+", " "))
    return tf.where(_letters(both) <= MAX_PHRASE_CHARACTERS, both, "")


class GraphPhrases:
    """A `GraphScorer` for phrases [B,P], padded with "". It is made inside the graph, for one batch."""

    def __init__(self, phrases: tf.Tensor, tokenizer: Tokenizer, *, boost: float) -> None:
        self._pieces, self._has_both_cases = tokenizer.piece_bytes, alphabet_of(tokenizer.piece_bytes).has_both_cases
        places = tf.where(tf.not_equal(phrases, ""))
        rows, self._spellings = tf.cast(places[:, 0], tf.int32), tf.gather_nd(phrases, places)
        # A phrase's number within its row is its column among those that a path has found.
        numbers = tf.range(tf.size(rows)) - tf.searchsorted(rows, rows)
        self._most = tf.reduce_max(tf.pad(numbers, [[0, 1]])) + 1

        before, after = (
            tf.where(tf.strings.regex_full_match(self._spellings, pattern), "", BOUNDARY)
            for pattern in (f"{_UNSPACED}.*", f".*{_UNSPACED}")
        )
        keys = before + _mark_boundaries(self._spellings) + after
        letters = _letters(_replace(self._spellings, _UNSPACED, "x" * LETTERS_IN_A_SYLLABLE))
        with tf.init_scope():
            common = tf.sort(hash_strings(["", *common_words(self._pieces)])).numpy()
        shares = tf.where(
            find(tf.constant(common), hash_strings(_fold_case(self._spellings)))[1], COMMON_WORD_SHARE, 1.0
        )
        rewards = boost * shares * tf.cast(tf.maximum(letters - FREE_LETTERS, 1), tf.float32)
        self._whole = Table(hash_strings(keys, rows), [rewards, numbers], [0.0, 0])
        self._by_text = Table(hash_strings(_fold_case(self._spellings), rows), [self._spellings], [""])

        texts, owners, is_whole = prefixes(keys)
        texts, owners = texts[~is_whole], owners[~is_whole]
        paid_letters = tf.maximum(_letters(_replace(texts, BOUNDARY, "")) - UNPAID_LETTERS, 0)
        prepaid = tf.minimum(boost * tf.cast(paid_letters, tf.float32), LIMITED_REWARD)
        self._begun = Table(hash_strings(texts, tf.gather(rows, owners)), [prepaid], [-1.0])
        self._rows = tf.shape(phrases)[0]

    def start(self) -> Any:
        """The state is what is pending, its prepaid reward, the phrases found, and the bytes of a cut character."""
        found = tf.zeros([self._rows, self._most], tf.bool)
        return tf.fill([self._rows], BOUNDARY), tf.zeros([self._rows]), found, tf.fill([self._rows], "")

    def step(self, state: Any, tokens: tf.Tensor, rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
        return tf.cond(
            tf.size(self._spellings) > 0,
            lambda: self._step(state, tokens, rows),
            lambda: (state, tf.zeros_like(state[1])),
        )

    def _step(self, state: Any, tokens: tf.Tensor, rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
        pending, paid, found, partial_bytes = state
        data = partial_bytes + tf.gather(tf.constant(self._pieces), tokens)
        characters = whole_characters(data)
        used = tf.strings.length(characters)
        is_valid = tf.equal(tf.strings.substr(data, tf.zeros_like(used), used), characters)
        partial_bytes = tf.where(is_valid, _tail(data, tf.maximum(used, tf.strings.length(data) - 3)), "")
        text = pending + _mark_boundaries(characters)
        reward, found = self._complete(text, tf.strings.length(pending), found, rows)

        # The longest suffix that begins a phrase. The empty one always does.
        size = tf.strings.length(text)
        starts = tf.minimum(tf.range(tf.reduce_max(tf.pad(size, [[0, 1]])) + 1), size[:, None])
        suffixes = _tail(tf.broadcast_to(text[:, None], tf.shape(starts)), starts)
        (prepaid,) = self._begun[hash_strings(suffixes, rows[:, None])]
        longest = tf.argmax(tf.cast((prepaid >= 0) | tf.equal(suffixes, ""), tf.int32), 1)
        prepaid = tf.maximum(tf.gather(prepaid, longest, batch_dims=1), 0.0)
        return (tf.gather(suffixes, longest, batch_dims=1), prepaid, found, partial_bytes), reward + prepaid - paid

    def finish(self, state: Any, rows: tf.Tensor) -> tf.Tensor:
        pending, paid, found, _ = state
        return self._complete(pending + BOUNDARY, tf.strings.length(pending), found, rows)[0] - paid

    def _complete(self, text: tf.Tensor, known: tf.Tensor, found: tf.Tensor, rows: tf.Tensor) -> tuple[Any, Any]:
        """The reward for the phrases in `text` that end after its first `known` bytes, and all that are then found."""
        ends = tf.ragged.range(known + 1, tf.strings.length(text) + 1, row_splits_dtype=tf.int32)
        starts = tf.ragged.range(ends.values, row_splits_dtype=tf.int32)
        paths, ends = (tf.gather(values, starts.value_rowids()) for values in (ends.value_rowids(), ends.values))
        parts = tf.strings.substr(tf.gather(text, paths), starts.values, ends - starts.values)
        rewards, numbers = self._whole[hash_strings(parts, tf.gather(rows, paths))]
        limited = tf.math.unsorted_segment_sum(tf.minimum(rewards, LIMITED_REWARD), paths, tf.size(text))
        whole = tf.tensor_scatter_nd_max(tf.zeros(tf.shape(found)), tf.stack([paths, numbers], 1), rewards)
        first_time = tf.where(found, 0.0, tf.maximum(whole - LIMITED_REWARD, 0.0))
        return limited + tf.reduce_sum(first_time, 1), found | (whole > 0)

    def respell(self, texts: tf.Tensor) -> tf.Tensor:
        """Writes each phrase in texts [B] as the user did, if the model has both cases."""
        if not self._has_both_cases:
            return texts
        lengths = tf.unique(_letters(self._spellings)).y
        return tf.map_fn(lambda row: self._respell_row(texts[row], row, lengths), tf.range(self._rows), tf.string)

    def _respell_row(self, text: tf.Tensor, row: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        characters = tf.strings.unicode_split(text, "UTF-8")
        separates = tf.strings.regex_full_match(characters, f" |{_PUNCTUATION}")
        separates, unspaced = tf.pad(separates, [[1, 1]], constant_values=True), _is_unspaced(characters)
        starts, ends = tf.where(separates[:-2] | unspaced)[:, 0], tf.where(separates[2:] | unspaced)[:, 0] + 1
        may_end = tf.scatter_nd(ends[:, None], tf.ones_like(ends), [tf.size(characters, tf.int64) + 2]) > 0
        starts, sizes = (tf.reshape(grid, [-1]) for grid in tf.meshgrid(tf.cast(starts, tf.int32), lengths))
        fits = tf.gather(may_end, tf.minimum(starts + sizes, tf.size(may_end) - 1))
        starts, sizes = starts[fits], sizes[fits]
        parts = tf.strings.substr(tf.fill(tf.shape(starts), _fold_case(text)), starts, sizes, "UTF8_CHAR")
        (spellings,) = self._by_text[hash_strings(parts, row)]
        # Where phrases overlap, the one that ends last has the last word, and among those the longest.
        order = tf.argsort((starts + sizes) * (MAX_PHRASE_CHARACTERS + 1) + sizes)
        spelled = tf.strings.unicode_split(tf.gather(spellings, order), "UTF-8").with_row_splits_dtype(tf.int32)
        starts = tf.gather(starts, order)
        places = tf.ragged.range(starts, starts + spelled.row_lengths()).values
        own = tf.range(tf.size(characters))
        latest = tf.tensor_scatter_nd_max(own, places[:, None], tf.size(own) + tf.range(tf.size(places)))
        return tf.strings.reduce_join(tf.gather(tf.concat([characters, spelled.values], 0), latest))


def _is_unspaced(characters: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_full_match(characters, _UNSPACED)


def _letters(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.length(strings, "UTF8_CHAR")


def _tail(strings: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(strings, starts, tf.strings.length(strings) - starts)


def _fold_case(strings: tf.Tensor) -> tf.Tensor:
    return _replace(lower_case(strings), "ς", "σ")


def _mark_boundaries(strings: tf.Tensor) -> tf.Tensor:
    return _replace(_fold_case(strings), f" |{_PUNCTUATION}", f"{BOUNDARY}\\0{BOUNDARY}")
