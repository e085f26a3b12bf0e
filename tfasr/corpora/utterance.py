"""One row of a corpus."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfasr import audio
from tfasr.errors import AudioError


@dataclass(frozen=True, slots=True)
class Utterance:
    """A recording, or a segment of one, and its transcript.

    Attributes:
        audio_filepath: an absolute path or a URL.
        text: the transcript as given. Empty means no speech.
        duration: seconds. Without `offset` it is only a hint, and the file is read to its real end.
        offset: where the segment starts, in seconds. None for a whole file.
        extra: the row's other fields.
        channel: the one channel to read, counted from 0. None mixes them all.
        source, line: where the row was read, for messages.
    """

    id: str
    audio_filepath: str
    text: str
    duration: float | None = None
    offset: float | None = None
    speaker: str | None = None
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    channel: int | None = None
    source: str = field(default="", compare=False, repr=False)
    line: int = field(default=0, compare=False, repr=False)

    @property
    def where(self) -> str:
        """The row's place, such as "train.jsonl line 12"."""
        return f"{self.source} line {self.line}" if self.line else f"{self.source} utterance {self.id}".lstrip()

    def load(self, sample_rate: int) -> np.ndarray:
        """The samples, float32 [N]."""
        duration = None if self.offset is None else self.duration
        try:
            samples, _ = audio.read(
                self.audio_filepath,
                sample_rate=sample_rate,
                offset=self.offset or 0.0,
                duration=duration,
                channel=self.channel,
            )
        except AudioError as error:
            raise AudioError(f"{self.where}: {error}") from error
        return samples
