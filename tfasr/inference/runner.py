"""Batches of clips through any of the three kinds of model: a SpeechModel, a user's own, or an export."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding import Decoded
from tfasr.errors import ConfigError, ModelError
from tfasr.exporting import ChunkDecoder, ExportedModel
from tfasr.models import BaseModel, SpeechModel

_SILENCE = Decoded("", (), (), (), (), 0.0)
_POOL_SECONDS, _POOL_CLIPS = 300.0, 512  # how much is read ahead, to be sorted by length and batched
_MAX_PADDING = 1.25  # a batch of no fixed size ends before it grows to this many times its audio

# A user's own model is told its settings through an attribute, and need not be thread-safe.
_ONE_AT_A_TIME = threading.Lock()


class Runner:
    def __init__(self, model: Any, choices: Mapping[str, Any]) -> None:
        self.model = model
        if isinstance(model, ExportedModel):
            self.settings, self.has_times = DecodingSettings.parse({}), model.frame_seconds is not None
            if given := [key for key, value in choices.items() if value and value != getattr(self.settings, key, None)]:
                raise ConfigError(
                    f"An export decodes greedily. For {given[0]}, use the .keras model that it came from."
                )
        elif isinstance(model, BaseModel):
            self.has_times = isinstance(model, SpeechModel) and type(model).recognize is SpeechModel.recognize
            with _ONE_AT_A_TIME:
                self.settings = model.decoding.override(**choices)
            if isinstance(model, SpeechModel):
                model.check_weights(self.settings)
            # Loaded now, so that a bad file fails at once, and held, so that it stays in the model's cache.
            built_in = type(model).recognize_beam in (BaseModel.recognize_beam, SpeechModel.recognize_beam)
            if self.settings.beam_size and (self.has_times or built_in):
                self._scorer = model._scorers.get(self.settings)
        else:
            raise ModelError(f"A Recognizer takes a tfasr model or its path, not {type(model).__name__}.")

    def decode(self, clips: Sequence[np.ndarray], batch_size: int | None, batch_seconds: float) -> list[Decoded]:
        """The results in the clips' order. Empty clips never reach the model."""
        results = [_SILENCE] * len(clips)
        for batch in _batches([len(clip) for clip in clips], batch_size, batch_seconds * self.model.sample_rate):
            for index, decoded in zip(batch, self._decode(pad([clips[index] for index in batch])), strict=True):
                results[index] = decoded
        return results

    @property
    def streams_greedily(self) -> bool:
        if isinstance(self.model, ExportedModel):
            return self.model.chunk_decoder() is not None
        return self.has_times and not self.settings.beam_size and bool(self.model.encoder.chunk_samples)

    def chunk_decoder(self) -> ChunkDecoder | None:
        """A new greedy stream, if the model can stream."""
        if isinstance(self.model, ExportedModel):
            return self.model.chunk_decoder()
        return self.model.chunk_decoder(self.settings) if self.has_times else None

    def _decode(self, inputs: dict[str, tf.Tensor]) -> list[Decoded]:
        model = self.model
        if isinstance(model, ExportedModel):
            return model.decode(inputs)
        if self.has_times:
            return model.decode(inputs, self.settings)
        with _ONE_AT_A_TIME:
            stored, model.decoding = model.decoding, self.settings
            try:
                texts = model.recognize_beam(inputs) if model.beam_size else model.recognize(inputs)
            finally:
                model.decoding = stored
        return [Decoded(tf.compat.as_text(text), (), (), (), (), 0.0) for text in np.asarray(texts).tolist()]


def pad(clips: Sequence[np.ndarray]) -> dict[str, tf.Tensor]:
    """A model's `inputs`."""
    lengths = [len(clip) for clip in clips]
    audio = np.stack([np.pad(clip, (0, max(lengths) - len(clip))) for clip in clips])
    return {"audio": tf.constant(audio, tf.float32), "audio_length": tf.constant(lengths, tf.int32)}


def encode(model: SpeechModel, samples: np.ndarray) -> np.ndarray:
    """One clip's frames [T,D]."""
    encoded, lengths = model.encode(pad([samples]))
    return encoded[0, : lengths[0]]


def is_full_pool(clips: int, seconds: float, batch_size: int | None) -> bool:
    """Whether enough has been read ahead, and makes whole batches."""
    return clips % (batch_size or 1) == 0 and (seconds >= _POOL_SECONDS or clips >= _POOL_CLIPS)


def _batches(lengths: Sequence[int], batch_size: int | None, max_samples: float) -> Iterator[list[int]]:
    """Indices of clips of similar length, longest first."""
    batch: list[int] = []
    for index in sorted(filter(lengths.__getitem__, range(len(lengths))), key=lengths.__getitem__, reverse=True):
        if batch and not batch_size:
            real = lengths[index] + sum(lengths[each] for each in batch)
            full = lengths[batch[0]] * (len(batch) + 1) > min(max_samples, real * _MAX_PADDING)
        else:
            full = len(batch) == batch_size
        if full:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
