"""Reading a bulk job's recordings into pools of windows, ahead of the model."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from tfasr import audio
from tfasr.corpora import Utterance
from tfasr.errors import AudioError, ConfigError, StorageError
from tfasr.inference.runner import is_full_pool
from tfasr.inference.voice import is_silent
from tfasr.inference.windows import Window, cut_windows, read_more_than

logger = logging.getLogger(__name__)

Channel = int | Literal["each"] | None
Item = TypeVar("Item")


class Piece(NamedTuple):
    """A window of one channel of a recording, or the next block of one that is streamed."""

    channel: int | None
    window: Window
    streamed: bool = False


@dataclasses.dataclass(eq=False)
class Job:
    """One recording of a bulk job."""

    channels: int = 1  # that are transcribed apart
    error: AudioError | None = None


class Pool(NamedTuple):
    pieces: list[tuple[Job, Piece]]
    finished: list[Job]  # every recording since the last pool that had any; empty if the pool ends within one


@dataclasses.dataclass
class Reader:
    """Reads recordings of any kind at a model's rate. `sample_rate` is that of arrays."""

    model_rate: int
    sample_rate: int | None
    channel: Channel
    track: int | None
    _warned_of_channels: bool = False

    def blocks(self, recording: Any) -> Iterator[np.ndarray]:
        """The samples of one channel or of the mix."""
        if isinstance(self.channel, str):
            raise ConfigError(f"This takes one channel, counted from 0, not {self.channel!r}.")
        return self._blocks(recording, self.channel)

    def pools(
        self, recordings: Iterable[Any], *, max_seconds: float, batch_size: int | None, overlap: bool, streams: bool
    ) -> Iterator[Pool]:
        """Pools of about five minutes. Those after a pool with finished recordings do not depend on what came before.

        With `streams`, long or silent audio is left uncut for a stream, so that `transcribe` and streams agree.
        """
        if isinstance(self.channel, str) and self.channel != "each":
            raise ConfigError(f"channel is a number from 0, or 'each', not {self.channel!r}.")
        pieces: list[tuple[Job, Piece]] = []
        jobs: list[Job] = []
        seconds = 0.0
        for recording in recordings:
            jobs.append(job := Job())
            own_pieces, own_seconds, was_split = 0, 0.0, False
            try:
                for piece in self._pieces(job, recording, max_seconds, overlap, streams):
                    if len(pieces) % (batch_size or 1) == 0 and is_full_pool(own_pieces, own_seconds, None):
                        yield Pool(pieces, [])
                        pieces, own_pieces, own_seconds, was_split = [], 0, 0.0, True
                    pieces.append((job, piece))
                    own_pieces += 1
                    own_seconds += len(piece.window.samples) / self.model_rate
            except AudioError as error:
                job.error = error.with_traceback(None)
            seconds += own_seconds
            if was_split or is_full_pool(len(pieces), seconds, batch_size if own_pieces <= job.channels else None):
                yield Pool(pieces, jobs)
                pieces, jobs, seconds = [], [], 0.0
        if jobs:
            yield Pool(pieces, jobs)

    def _pieces(self, job: Job, recording: Any, max_seconds: float, overlap: bool, streams: bool) -> Iterator[Piece]:
        rate, channels = self.model_rate, list[Any]([self.channel])
        if self.channel in (None, "each") and isinstance(recording, Utterance) and recording.channel is not None:
            channels = [recording.channel]
        elif self.channel == "each":
            recording = recording.read() if _is_open_file(recording) else recording  # it is decoded once a channel
            job.channels = self._count_channels(recording)
            channels = list(range(job.channels))
        for channel in channels:
            blocks = self._blocks(recording, channel)
            head = read_more_than(blocks, limit := round(max_seconds * rate))
            blocks = itertools.chain([head], blocks)
            if streams and (len(head) > limit or is_silent(head, rate)):
                for block in blocks:
                    yield Piece(channel, Window(0.0, len(block) / rate, block.copy()), streamed=True)
            else:
                yield from (
                    Piece(channel, window) for window in cut_windows(blocks, rate, max_seconds, overlap=overlap)
                )

    def _count_channels(self, recording: Any) -> int:
        if isinstance(recording, Utterance):
            try:
                return audio.count_channels(recording._recording(), track=self.track)
            except (AudioError, StorageError) as error:
                raise recording.fault(error) from error
        if is_file(recording):
            return audio.count_channels(recording, track=self.track)
        audio.from_array(recording, channel=0)  # refuses what is no audio
        return max(min(np.shape(recording)), 1) if np.ndim(recording) == 2 else 1

    def _blocks(self, recording: Any, channel: int | None) -> Iterator[np.ndarray]:
        rate, track, row = self.model_rate, self.track, None
        if isinstance(recording, Utterance):
            row = recording if channel is None else dataclasses.replace(recording, channel=channel)
            if row.offset is not None or row.is_packed:
                yield row.read(rate, track=track)[0]
                return
            recording, channel = row.audio_filepath, row.channel  # a whole file may be hours long
        mixer = audio.Mixer(channel)
        if is_file(recording):
            try:
                yield from audio.read_blocks(recording, sample_rate=rate, track=track, mixer=mixer)
            except (AudioError, StorageError) as error:
                if row is None:
                    raise
                raise row.fault(error) from error
        elif track:
            raise ConfigError("`track` picks an audio track of a file. For one channel of an array, pass `channel`.")
        else:
            samples = audio.from_array(recording, mixer=mixer)
            if self.sample_rate is None:
                raise ConfigError("An array of samples needs its rate, as in `sample_rate=16000`.")
            yield audio.resample(samples, self.sample_rate, rate)
        if mixer.channels_differ and not self._warned_of_channels:
            self._warned_of_channels = True
            logger.warning(
                "The channels of %s differ a lot, and were mixed. If it is a call, transcribe them apart with "
                "--channel each, or channel='each' in Python.",
                describe(recording),
            )


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yields the items while a thread prepares the next one."""
    item = next(items, None)
    with ThreadPoolExecutor(1, thread_name_prefix="tfasr-reader") as thread:
        while item is not None:
            following = thread.submit(next, items, None)
            yield item
            item = following.result()


def describe(recording: Any) -> str:
    return os.fspath(recording) if isinstance(recording, str | os.PathLike) else "the audio"


def is_file(recording: Any) -> bool:
    return isinstance(recording, str | os.PathLike | bytes | bytearray | memoryview) or _is_open_file(recording)


def _is_open_file(recording: Any) -> bool:
    return hasattr(recording, "read") and not isinstance(recording, Utterance)
