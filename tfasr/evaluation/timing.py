"""How long recognition, its two halves and the training step take, batch by batch."""

import dataclasses
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfasr import storage
from tfasr.corpora import Utterance
from tfasr.decoding import Decoded, unbatch
from tfasr.errors import ConfigError, DataError, ModelError, suggest
from tfasr.evaluation.clips import Clips
from tfasr.inference import Recognizer
from tfasr.inference.runner import pad
from tfasr.language_models import make_scorer
from tfasr.models import BaseModel, SpeechModel
from tfasr.models.saving import precision_scope

logger = logging.getLogger(__name__)

Batch = Sequence[Utterance]
# Does what must precede the timing of a batch, such as reading it, and returns the call to time.
Prepare = Callable[[Batch], Callable[[], Any]]

PARTS = ("recognition", "encoder", "decoder", "training")
_PERCENTILES = (50, 90, 99)
_WARM_UP_CALLS = 2  # the first traces, and the second still fills the runtime's caches
_PROFILED_BATCHES = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    """One part's times. `peak_memory` is the most bytes that the process had held when the part ended."""

    batch_seconds: tuple[float, ...]
    warm_up_seconds: float
    peak_memory: int | None


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """`missing` says why each part that was asked for and is not in `timings` could not be timed."""

    timings: Mapping[str, Timing]
    missing: Mapping[str, str]
    utterances: int
    audio_seconds: float
    batch_size: int
    beam_size: int

    def summary(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("utterances", "audio_seconds", "batch_size", "beam_size")}
        parts = {name: self._figures(timing) for name, timing in self.timings.items()}
        return {**facts, "parts": parts, "missing": dict(self.missing)}

    def _figures(self, timing: Timing) -> dict[str, Any]:
        return {
            "batches": len(timing.batch_seconds),
            "seconds": sum(timing.batch_seconds),
            "real_time_factor": sum(timing.batch_seconds) / self.audio_seconds,
            "latency": {f"p{rank}": float(np.percentile(timing.batch_seconds, rank)) for rank in _PERCENTILES},
            "warm_up_seconds": timing.warm_up_seconds,
            "peak_memory": timing.peak_memory,
        }

    def __str__(self) -> str:
        search = f"beam {self.beam_size}" if self.beam_size else "greedy"
        ranks = "".join(f"{f'p{rank} ms':>10}" for rank in _PERCENTILES)
        lines = [
            f"{self.utterances:,} clips, {self.audio_seconds:,.1f} s of audio, batches of {self.batch_size}, {search}",
            f"{'':12}{'RTF':>9}{ranks}{'warm-up s':>11}{'peak GB':>9}",
        ]
        for name, part in self.summary()["parts"].items():
            latencies = "".join(f"{1000 * seconds:10.1f}" for seconds in part["latency"].values())
            memory = f"{part['peak_memory'] / 1e9:.2f}" if part["peak_memory"] else "-"
            lines.append(
                f"{name:12}{part['real_time_factor']:9.5f}{latencies}{part['warm_up_seconds']:11.1f}{memory:>9}"
            )
        return "\n".join(lines + [f"{name:12}not timed: {reason}" for name, reason in self.missing.items()])


class _NoSuchPart(Exception):
    """Says why a model cannot be timed in some way."""


def benchmark(
    recognizer: Recognizer,
    utterances: Sequence[Utterance],
    *,
    parts: Iterable[str] = PARTS,
    max_batches: int | None = None,
    profile: storage.PathLike | None = None,
    progress: Callable[[Sequence[Batch], str], Iterable[Batch]] = lambda batches, part: batches,
) -> Benchmark:
    """Times each of `parts` that the model has, on the clips in order, `recognizer.batch_size` or one at a time.

    Reading, warm-up and tracing are not counted, and a copy is trained. `profile` is a folder for profiles.
    """
    asked = list(parts)
    if unknown := [name for name in asked if name not in PARTS]:
        raise ConfigError(f"Unknown part '{unknown[0]}'. {suggest(unknown[0], PARTS)}")
    if max_batches is not None and max_batches < 1:
        raise ConfigError(f"max_batches must be at least 1, not {max_batches}.")
    if profile is not None:
        if storage.is_remote(profile):
            raise ConfigError(f"The profiler writes only to a local folder, not to {profile}.")
        storage.make_dirs(profile)
    size = recognizer.batch_size or 1
    kept, audio_seconds = _usable(recognizer, utterances[: max_batches and max_batches * size])
    batches = [kept[start : start + size] for start in range(0, len(kept), size)]

    makers = {"recognition": _recognition, "encoder": _encoder, "decoder": _decoder, "training": _training}
    prepared, timings, missing = {}, {}, {}
    # Always in this order: peak memory never falls, and training needs the most.
    for name in (name for name in PARTS if name in asked):
        try:
            prepared[name] = makers[name](recognizer)
        except _NoSuchPart as reason:
            missing[name] = str(reason)
        else:
            timings[name] = _time(prepared[name], batches[0], progress(batches, name))
    if profile is not None:  # in a pass of its own, since the profiler slows what it watches
        for name, prepare in prepared.items():
            _profile(prepare, batches[:_PROFILED_BATCHES], name, os.path.join(profile, name))
    return Benchmark(timings, missing, len(kept), audio_seconds, size, recognizer.settings.beam_size)


def _usable(recognizer: Recognizer, utterances: Sequence[Utterance]) -> tuple[list[Utterance], float]:
    """The clips that go through the model whole, so that all parts do the same work, and their seconds."""
    rate, limit = recognizer.model.sample_rate, recognizer.max_seconds
    clips = [(each, len(samples) / rate) for each, samples in Clips(utterances, rate, strict=False, progress=iter)]
    kept = [(each, seconds) for each, seconds in clips if 0 < seconds <= limit]
    if not kept:
        raise DataError(f"Every clip is empty or longer than {limit:g} s, so there is nothing to time.")
    if len(kept) < len(clips):
        logger.warning("%d clips are empty or longer than %g s, and are left out.", len(clips) - len(kept), limit)
    return [each for each, _ in kept], sum(seconds for _, seconds in kept)


def _time(prepare: Prepare, first: Batch, batches: Iterable[Batch]) -> Timing:
    warm_up = sum(_seconds(prepare(first)) for _ in range(_WARM_UP_CALLS))
    return Timing(tuple(_seconds(prepare(batch)) for batch in batches), warm_up, _peak_memory())


def _seconds(call: Callable[[], Any]) -> float:
    """Every call ends by reading its results, so an accelerator has finished too."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _profile(prepare: Prepare, batches: Sequence[Batch], name: str, folder: str) -> None:
    calls = [prepare(batch) for batch in batches]
    with tf.profiler.experimental.Profile(folder):
        for step, call in enumerate(calls):
            with tf.profiler.experimental.Trace(name, step_num=step, _r=1):
                call()


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _samples(batch: Batch, model: Any) -> list[np.ndarray]:
    return [each.load(model.sample_rate) for each in batch]


def _recognition(recognizer: Recognizer) -> Prepare:
    model = recognizer.model
    return lambda batch: functools.partial(recognizer.transcribe, _samples(batch, model), sample_rate=model.sample_rate)


def _speech_model(recognizer: Recognizer) -> SpeechModel:
    if not isinstance(recognizer.model, SpeechModel):
        kind = type(recognizer.model).__name__ if isinstance(recognizer.model, BaseModel) else "an export"
        raise _NoSuchPart(f"{kind} has no separate encoder and decoder")
    return recognizer.model


def _encoder(recognizer: Recognizer) -> Prepare:
    model = _speech_model(recognizer)
    return lambda batch: functools.partial(model.encode, pad(_samples(batch, model)))


def _decoder(recognizer: Recognizer) -> Prepare:
    model, settings = _speech_model(recognizer), recognizer.settings
    if not recognizer.has_word_times:
        raise _NoSuchPart(f"{type(model).__name__} decodes inside its own recognize()")
    head = model.head(settings)
    # Not the model's scorer, which remembers these very clips from recognition.
    scorer = make_scorer(settings, model.tokenizer) if settings.beam_size else None
    specs = [tf.TensorSpec([None, None, model.encoder.width]), tf.TensorSpec([None], tf.int32)]
    greedy = tf.function(lambda frames, counts: head.greedy(frames, counts, settings), specs, autograph=False)

    def decode(encoded: np.ndarray, counts: np.ndarray) -> list[Decoded]:
        if not settings.beam_size:
            return [model.describe([best]) for best in unbatch(greedy(encoded, counts))]
        rows = zip(encoded, counts, strict=True)
        return [model.describe(head.search(frames[:count], settings, scorer)) for frames, count in rows]

    return lambda batch: functools.partial(decode, *model.encode(pad(_samples(batch, model))))


def _training(recognizer: Recognizer) -> Prepare:
    if not isinstance(recognizer.model, BaseModel):
        raise _NoSuchPart("an export cannot be trained")
    model = _compiled_copy(recognizer.model)

    def prepare(batch: Batch) -> Callable[[], Any]:
        rows = [model.tokenizer.encode(each.text) for each in batch]
        width = max(1, *map(len, rows))
        y_true = {
            "labels": tf.constant([[*row, *[0] * (width - len(row))] for row in rows], tf.int32),
            "labels_length": tf.constant(list(map(len, rows)), tf.int32),
            "id": tf.constant([each.id for each in batch]),
        }
        step = functools.partial(model.train_on_batch, pad(_samples(batch, model)), y_true)
        if model.jit_compile:  # XLA compiles anew for each shape, which is warm-up too
            step()
        return step

    return prepare


def _compiled_copy(model: BaseModel) -> BaseModel:
    """A model with the same weights, precision, loss and kind of optimizer, which shares no variable."""
    model.make()
    try:
        with precision_scope(model.dtype_policy):
            copy = type(model).from_config(model.get_config())
            copy.build_from_config(model.get_build_config())
        copy.set_weights(model.get_weights())
    except (ModelError, TypeError, ValueError) as error:
        raise _NoSuchPart(f"only a copy is trained, and get_config() does not give one ({str(error)[:200]})") from None
    if config := model.get_compile_config():
        copy.compile_from_config(config)
    else:
        copy.compile()
    if not copy.compiled:
        raise _NoSuchPart("only a copy is trained, and the loss or optimizer is not registered with Keras")
    return copy
