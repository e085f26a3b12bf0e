"""One row of a corpus."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfasr import audio, storage
from tfasr.corpora import parquet
from tfasr.errors import AudioError, DataError, StorageError, without_secrets

logger = logging.getLogger(__name__)

SHARD_FIELD = "shard_v1"  # the name carries the format's version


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

    @property
    def shard_range(self) -> tuple[int, int] | None:
        """For a row of a shard index: where its recording starts in the shard, and its size in bytes."""
        match self.extra.get(SHARD_FIELD):
            case [int(start), int(size)] if start >= 0 and size >= 0:
                return start, size
        if self.audio_filepath.endswith(".tfrecord"):
            raise DataError(f"{self.where} has no valid '{SHARD_FIELD}'. If a newer tfasr wrote these shards, upgrade.")
        return None

    @property
    def parquet_cell(self) -> tuple[str, int] | None:
        """For a recording inside a Parquet file: its column and its row."""
        match self.extra.get(parquet.CELL_FIELD):
            case [str(column), int(row)] if row >= 0:
                return column, row
        if parquet.is_parquet(self.audio_filepath):
            raise DataError(f"{self.where} has no valid '{parquet.CELL_FIELD}'. If a newer tfasr wrote it, upgrade.")
        return None

    @property
    def is_packed(self) -> bool:
        """Whether `audio_filepath` is a shard or a Parquet file, which holds many recordings."""
        return bool(self.shard_range or self.parquet_cell)

    def without_secrets(self) -> "Utterance":
        """A copy to write into a file, whose URLs have no login or signature."""
        names = ("id", "audio_filepath", "speaker", "extra")
        return replace(self, **{name: without_secrets(getattr(self, name)) for name in names})

    def read(
        self,
        sample_rate: int | None = None,
        *,
        track: int | None = None,
        shard: bytes | None = None,
        warn: Callable[[str], None] = logger.warning,
    ) -> tuple[np.ndarray, int]:
        """Returns the samples, float32 [N], and their rate.

        `shard` is the content of the row's shard, if it is already in memory. `warn` is told of a damaged file.
        """
        duration = None if self.offset is None else self.duration
        try:
            return audio.read(
                self._recording(shard),
                sample_rate=sample_rate,
                offset=self.offset or 0.0,
                duration=duration,
                channel=self.channel,
                track=track,
                warn=warn,
            )
        except (AudioError, StorageError) as error:
            raise self.fault(error) from error

    def fault(self, error: AudioError | StorageError) -> AudioError | StorageError:
        """Adds the row's place to an error. Only a missing or undecodable file gives a skippable `AudioError`."""
        failed = isinstance(error, StorageError) and not storage.is_absent(error)
        return (StorageError if failed else AudioError)(f"{self.where}: {error}")

    def load(self, sample_rate: int) -> np.ndarray:
        """Reads the recording or its segment.

        Args:
            sample_rate: the rate to resample to, in hertz.

        Returns:
            Mono samples, float32 [N].
        """
        return self.read(sample_rate)[0]

    def _recording(self, shard: bytes | None = None) -> str | bytes:
        if cell := self.parquet_cell:
            return parquet.read_recording(self.audio_filepath, *cell)
        if (place := self.shard_range) is None:
            return self.audio_filepath
        start, size = place
        if shard is not None:
            return shard[start : start + size]
        with storage.open_read(self.audio_filepath) as file:
            file.seek(start)
            return file.read(size)
