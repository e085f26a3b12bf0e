"""Audio that arrives in pieces."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfasr import audio
from tfasr.errors import ConfigError
from tfasr.inference.transcript import Transcript

_MAX_CHANNELS = 8


class Stream:
    """One recording, fed in pieces of any size. Made by `Recognizer.stream`, and used by one thread at a time.

    A full-context model has to hear the end first. Its stream keeps the audio until `finish`, and `feed` returns
    an empty text; `buffers` says so.
    """

    buffers = True

    def __init__(self, transcribe: Callable[[np.ndarray], Transcript], sample_rate: int, channel: int | None) -> None:
        self.sample_rate = sample_rate
        self._transcribe, self._channel = transcribe, channel
        self._pieces = [np.zeros(0, np.float32)]
        self._samples = 0
        self._final: Transcript | None = None

    def feed(self, samples: Any) -> Transcript:
        """Takes the next samples, [N] or [N,channels], or bytes of 16-bit mono. Returns the transcript so far."""
        if self._final is not None:
            raise ConfigError("This stream has finished. Call Recognizer.stream() for a new one.")
        if isinstance(samples, bytes | bytearray | memoryview):
            if len(samples := bytes(samples)) % 2:
                raise ConfigError(f"Bytes hold 16-bit samples, so their number must be even, not {len(samples)}.")
            samples = np.frombuffer(samples, "<i2")
        # A copy, because a sound card's callback fills the same array again.
        self._pieces.append(_mono(np.asarray(samples), self._channel).copy())
        self._samples += len(self._pieces[-1])
        return Transcript("", duration=self._samples / self.sample_rate)

    def finish(self) -> Transcript:
        """The transcript of everything fed."""
        if self._final is None:
            self._final = self._transcribe(np.concatenate(self._pieces))
            self._pieces.clear()
        return self._final


def _mono(piece: np.ndarray, channel: int | None) -> np.ndarray:
    if piece.ndim == 2 and len(piece) < piece.shape[1] <= _MAX_CHANNELS:
        # Fewer samples than channels would be read as [channels,N].
        return audio.from_array(np.tile(piece, (_MAX_CHANNELS, 1)), channel=channel)[: len(piece)]
    return audio.from_array(piece, channel=channel)
