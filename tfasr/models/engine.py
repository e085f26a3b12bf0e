"""Recognition with a live model. `predict`, `Recognizer`, streams and exports all get their decoding from here."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfasr import language_models
from tfasr.config.decoding import DEFAULT_BEAM_SIZE, DecodingSettings
from tfasr.config.keywords import accepted
from tfasr.cores import usable_cores
from tfasr.decoding import Decoded, Emissions, Hypothesis, Scorer, describe
from tfasr.decoding.beam import HORIZON_SECONDS, FrameSearch
from tfasr.errors import NOT_FINITE, DataError, ModelError, TfasrError
from tfasr.exporting.servable import PREFIX_SPEC, describe_stream
from tfasr.heads.base import Head
from tfasr.heads.ctc import LogitsHead
from tfasr.layers.steadiness import is_steady
from tfasr.models import batches, signatures
from tfasr.models.batches import Specs, Tensors
from tfasr.runtime import ChunkDecoder, read_paths
from tfasr.runtime.metadata import PREFIX
from tfasr.tokenizers import Tokenizer

_CALL: ContextVar[tuple[Any, DecodingSettings | None]] = ContextVar("decoding_call", default=(None, None))


def settings_of_call(model: Any) -> DecodingSettings | None:
    """The settings with which this thread's `Recognizer` is calling the model's own methods, if it is."""
    called, settings = _CALL.get()
    return settings if called is model else None


class EngineCache:
    """What all of a model's engines share: graphs and scorers. A plain object, which Keras does not track."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lock = threading.RLock()
        self.logits_head = LogitsHead(name="logits", dtype="float32")
        self.logits_head.tokenizer = tokenizer
        self._made: dict[Hashable, Any] = {}
        self.scorer = functools.lru_cache(2)(language_models.Scorers(tokenizer).make)

    def clear(self) -> None:
        with self.lock:
            self._made.clear()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Makes each thing once, however many threads ask for it."""
        with self.lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def trace(self, function: Callable[[Tensors], Any], specs: Specs, model: Any) -> Callable[[Tensors], Any]:
        """One graph for all shapes. A user's `call` that runs only eagerly is left to do so, one thread at a time."""

        def eagerly(inputs: Tensors) -> Any:
            with self.lock:
                return function(inputs)

        try:
            return tf.function(lambda inputs: function(inputs), autograph=False).get_concrete_function(dict(specs))
        except Exception as error:
            if isinstance(error, TfasrError) or not model._overrides("call"):
                raise
            return eagerly


class LiveEngine:
    """A model with one choice of decoding settings. It is cheap to make, and implements `inference.runner.Engine`."""

    def __init__(self, model: Any, settings: DecodingSettings) -> None:
        self.model, self.settings = model, settings
        self.tokenizer: Tokenizer = model.tokenizer
        self.sample_rate: int = model.sample_rate
        self.head: Head = model._decoding_head(settings)
        self._cache: EngineCache = model._engine_cache
        # A subclass's own method gives text alone, and is called as it is.
        self.own_method = model._overrides(name := "recognize_beam" if settings.beam_size else "recognize") and name
        if not self.own_method:
            self.head.check_language(settings)

    def with_settings(self, **choices: Any) -> Self:
        """An engine with these changes. Whatever it cannot do or load is refused now, before any audio is read."""
        engine = type(self)(self.model, self.settings.override(**choices))
        if not engine.own_method:
            self.model.make()
            if self.model._overrides("call"):  # tracing checks its outputs
                engine._graph("frames" if engine.settings.beam_size else "greedy", self.model.input_specs)
            if engine.settings.beam_size:
                engine.head.require("search", "A beam search")
                _ = engine.scorer
        return engine

    @property
    def frame_seconds(self) -> float | None:
        return self.model.frame_seconds if self.head.has_times and not self.own_method else None

    @property
    def max_seconds(self) -> float | None:
        return self.model._longest_seconds()

    @functools.cached_property
    def scorer(self) -> Any:
        return self._cache.scorer(self.settings)

    # Inside a graph

    def frames(self, inputs: Tensors, y_pred: Tensors | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        frames, length = self.model._frames(inputs, self.head, y_pred)
        return tf.cast(frames, tf.float32), tf.cast(length, tf.int32)

    def greedy(self, inputs: Tensors, y_pred: Tensors | None = None) -> Emissions:
        frames, length = self.frames(inputs, y_pred)
        # A head's `row_prefix` holds each row's language, as the batch's labels give it.
        extras = accepted(self.head.greedy, prefix=(y_pred or {}).get("row_prefix"))
        return self.head.greedy(frames, self.unless_steady(inputs, length), self.settings, **extras)

    def unless_steady(self, inputs: Tensors, length: tf.Tensor) -> tf.Tensor:
        """The frame counts, with 0 for a row of steady sound if the settings guard against that."""
        if not (decibels := self.settings.steady_decibels):
            return length
        steady = is_steady(inputs["audio"], inputs["audio_length"], self.sample_rate, decibels)
        return length * (1 - tf.cast(steady, tf.int32))

    def search(
        self, frames: np.ndarray, count: int, settings: DecodingSettings, scorer: Scorer | None
    ) -> list[Hypothesis]:
        """One row's paths, best first. A streaming model's search settles as it would in a stream."""
        if search := self._start_search(self.head, settings, scorer):
            search.feed(self.head._search_frames(frames[:count]).numpy())
            return search.hypotheses()
        extras = accepted(self.head.search, padding=frames[count:], ctc_log_probs=None)
        if "ctc_log_probs" in extras and count and (other := self.model._scoring_head(self.head)):
            extras["ctc_log_probs"] = other.log_probs(frames[:count])
        return self.head.search(frames[:count], settings, scorer, **extras)

    def _start_search(self, head: Head, settings: DecodingSettings, scorer: Scorer | None) -> FrameSearch | None:
        if head._has_own_search or self.own_method or not self._streams:
            return None
        return head._start_search(settings, scorer, round(HORIZON_SECONDS / self.model.frame_seconds))

    @property
    def _streams(self) -> bool:
        with tf.init_scope():
            return self._cache.get(("streams", self.settings.head), lambda: signatures.stream(self) is not None)

    def beam_texts(self, inputs: Tensors) -> tf.Tensor:
        """tf.string [B], from the head's search, which is plain Python."""
        self.head.require("search", "A beam search")
        settings = self.settings.replace(beam_size=self.settings.beam_size or DEFAULT_BEAM_SIZE)
        scorer, _ = self._cache.scorer(settings), self._streams

        def search_rows(frames: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
            rows = zip(frames.numpy(), length.numpy(), strict=True)
            searches = [self.search(row, count, settings, scorer)[:1] for row, count in rows]
            return tf.constant([describe(paths, self.tokenizer, 0.0, scorer).text for paths in searches], tf.string)

        frames, length = self.frames(inputs)
        texts = tf.py_function(search_rows, [frames, self.unless_steady(inputs, length)], tf.string)
        return tf.ensure_shape(texts, [None])

    # From Python

    def decode(self, inputs: Tensors) -> list[Decoded]:
        if not self.own_method:
            return self.decode_with_head(inputs)
        with self._cache.lock, self._lending_settings():
            texts = getattr(self.model, self.own_method)(self._checked(inputs))
        return [Decoded(tf.compat.as_text(text), (), (), (), (), 0.0) for text in np.asarray(texts).tolist()]

    def decode_with_head(self, inputs: Tensors) -> list[Decoded]:
        """Each row's result: greedy, or from a beam search if the settings have a beam."""
        if self.settings.beam_size:
            frames, counts = self.encode(inputs)
            if self.settings.steady_decibels:
                counts = self.unless_steady(self._checked(inputs), counts).numpy()
            rows = zip(frames, counts, strict=True)
            searches = [self.search(row, count, self.settings, self.scorer) for row, count in rows]
        else:
            parts = tf.nest.map_structure(np.asarray, self._run("greedy", inputs))
            searches = [[path] for part in parts for path in read_paths(part, self.model.frame_seconds)]
            if not any(path.tokens and np.isfinite(path.score) for (path,) in searches):  # too slow for every batch
                self.check_weights()
        scorer = self.scorer if self.settings.beam_size else None
        return [describe(paths, self.tokenizer, self.model.frame_seconds or 0.0, scorer) for paths in searches]

    def encode(self, inputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        """The frames that the head reads, float32 [B,T,D], and their counts."""
        frames, counts = zip(*self._run("frames", inputs), strict=True)
        return np.concatenate(frames), np.concatenate(counts)

    def encode_clip(self, samples: np.ndarray) -> np.ndarray:
        (frames,), (count,) = self.encode({"audio": samples[None], "audio_length": np.array([len(samples)])})
        return frames[:count]

    def chunk_decoder(self) -> ChunkDecoder | None:
        if not self._streams:
            return None
        _, head = self.model._streaming_parts(self.settings)
        search = self._start_search(head, self.settings, self.scorer) if self.settings.beam_size else None

        def trace() -> Any:
            signature: Any = signatures.stream(self, for_search=bool(search))
            graph = tf.function(signature.function, autograph=False).get_concrete_function(signature.specs)
            return graph, describe_stream(signature)

        graph, description = self._cache.get(("stream", self.settings.for_greedy(), bool(search)), trace)
        return ChunkDecoder(graph, description, self.model.frame_seconds, search, self.scorer if search else None)

    def require(self, method: str) -> None:
        engine = self._able_to(method)
        engine.head.require(method, "Alignment" if method == "align" else "Scoring each frame, as a CTC head does,")
        if not self.model.frame_seconds:
            raise ModelError(f"{method} needs a call() that gives CTC 'logits', with a length that follows the audio.")

    def align(self, samples: np.ndarray, labels: Sequence[int]) -> Decoded | None:
        engine = self._able_to("align")
        (frames,), (count,) = engine.encode({"audio": samples[None], "audio_length": np.array([len(samples)])})
        if engine.head.min_frames(labels) > count:
            return None
        extras = accepted(engine.head.align, padding=frames[count:], settings=self.settings)
        return describe([engine.head.align(frames[:count], labels, **extras)], self.tokenizer, self.model.frame_seconds)

    def log_probs(self, samples: np.ndarray) -> np.ndarray:
        engine = self._able_to("log_probs")
        return engine.head.log_probs(engine.encode_clip(samples))

    def check_weights(self) -> None:
        """Refuses NaN in the weights, which a ReLU may hide from the outputs."""
        floats = (weight for weight in self.model.weights if "float" in weight.dtype)
        if any(np.isnan(tf.cast(tf.reduce_sum(weight.value), tf.float32)) for weight in floats):
            raise ModelError(NOT_FINITE)

    def _able_to(self, method: str) -> Self:
        """This engine with the head that suits `method` best. Only for alignment does a named head stand."""
        engine = type(self)(self.model, self.settings)
        named = self.settings if method == "align" else self.settings.replace(head=None)
        # A head that scores frames alone marks a token where it is heard, while a transducer may wait.
        heads = (self.model._decoding_head(named, prefer=wanted) for wanted in ("log_probs", method))
        engine.head = next((head for head in heads if head.provides(method)), self.head)
        return engine

    @contextlib.contextmanager
    def _lending_settings(self) -> Iterator[None]:
        token = _CALL.set((self.model, self.settings))
        try:
            yield
        finally:
            _CALL.reset(token)

    def _checked(self, inputs: Tensors) -> Tensors:
        model, fixed = self.model, self.model.input_specs["audio"].shape[1]
        options: dict[str, Any] = {"sample_rate": self.sample_rate, "tokenizer": self.tokenizer}
        inputs = batches.check(inputs, batches.INPUT_SPECS, needs_labels=False, **options).inputs
        batches.check_duration(inputs, model._longest_seconds(), self.sample_rate)
        if fixed:
            inputs["audio"] = tf.pad(inputs["audio"], [[0, 0], [0, max(fixed - inputs["audio"].shape[1], 0)]])
        return {name: inputs[name] for name in model.input_specs if name in inputs}

    def _graph(self, name: str, specs: Specs) -> Callable[[Tensors], Any]:
        greedy_settings = self.settings.for_greedy() if name == "greedy" else None
        if greedy_settings and self.head.prefix(self.settings):  # an input, so that a new prompt needs no new graph
            greedy_settings = greedy_settings.replace(language=None, task=None, prompt=None)
            specs = {**specs, PREFIX: PREFIX_SPEC}

        def trace() -> Callable[[Tensors], Any]:
            _ = self.model.frame_seconds  # measuring it runs the model, which cannot happen while tracing
            return self._cache.trace(
                functools.partial(signatures.whole, self) if greedy_settings else self.frames, specs, self.model
            )

        return self._cache.get((name, self.head.name, greedy_settings, tuple(specs)), trace)

    def _run(self, name: str, inputs: Tensors) -> list[Any]:
        self.model.make()
        inputs, declared = self._checked(inputs), self.model.input_specs
        try:
            graph = self._graph(name, {key: declared[key] for key in inputs})
            if name == "greedy" and (prefix := self.head.prefix(self.settings)):
                inputs[PREFIX] = tf.constant([prefix] * len(inputs["audio"]))
            return in_halves(graph, inputs, least_samples=4 * self.sample_rate)
        except KeyError as error:
            if error.args and error.args[0] in declared.keys() - inputs.keys():
                raise DataError(f"This model also needs the input {error}. Use its predict() or recognize().") from None
            raise


def in_halves(graph: Callable[[Tensors], Any], inputs: Tensors, *, least_samples: int) -> list[Any]:
    """The graph's results for the whole batch or, where that is faster, for its first and its second half.

    An encoder is one chain of ops, and many are too small for several cores. Two chains fill each other's gaps.
    """
    rows, samples = inputs["audio"].shape
    if rows < 4 or rows * samples < least_samples or has_accelerator() or not _has_several_threads():
        return [graph(inputs)]
    first, second = (
        {name: x[part] for name, x in inputs.items()} for part in (slice(rows // 2), slice(rows // 2, None))
    )
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(graph, second)
        return [graph(first), later.result()]


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def _has_several_threads() -> bool:
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
    return str(chosen) != "1" and usable_cores() > 1
