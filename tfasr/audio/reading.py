"""Audio files, whole, in part or in blocks."""

import contextlib
import io
import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import soxr

from tfasr import storage
from tfasr.audio.arrays import check_rate, resample, to_mono
from tfasr.audio.decoders import Decoder, open_decoder
from tfasr.errors import AudioError, StorageError

logger = logging.getLogger(__name__)

Source = storage.PathLike | bytes | IO[bytes]

# Segment ends are often rounded up past the end of the recording. More than this means the wrong recording.
MAX_OVERSHOOT_SECONDS = 0.5


class UnreachableAudio(AudioError, StorageError):
    """The storage failed, and the recording may be fine. Whatever skips bad clips must not skip this one."""


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    channels: int
    duration: float  # as the header states it, which for an MP3 may be an estimate


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Decoder]:
    """The source's decoder. An error inside the block gains the source's name."""
    label = "the audio"
    try:
        with contextlib.ExitStack() as stack:
            file: Any
            if isinstance(source, str | os.PathLike):
                label = os.fspath(source)
                file = stack.enter_context(storage.open_read(source))
            elif isinstance(source, bytes | bytearray | memoryview):
                file = io.BytesIO(source)
            elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
                file = source
            else:
                raise AudioError(f"Pass a path, a URL, bytes or a binary file, not {type(source).__name__}.")
            if not (hasattr(file, "seekable") and file.seekable()) or file.tell():
                file = io.BytesIO(file.read())  # a pipe, or audio that starts within its file
            decoder = stack.enter_context(open_decoder(file))
            yield decoder
            if decoder.skipped_packets:
                logger.warning(
                    "Skipped %d packets of %s that are damaged or not audio.", decoder.skipped_packets, label
                )
    except StorageError as error:
        raise (AudioError if storage.is_absent(error) else UnreachableAudio)(str(error)) from error
    except (AudioError, OSError) as error:
        kind = AudioError if isinstance(error, AudioError) else UnreachableAudio
        raise kind(f"Cannot read {label}. {error}") from error


def read(
    source: Source,
    *,
    sample_rate: int | None = None,
    offset: float = 0.0,
    duration: float | None = None,
    channel: int | None = None,
) -> tuple[np.ndarray, int]:
    """float32 mono samples [N] and their rate: `sample_rate`, or else the file's own.

    Channels are mixed unless `channel` picks one. Without `duration`, the file is read to its real end.
    """
    with _opened(source) as decoder:
        if not (0 <= offset < 1e9 and 0 <= (duration or 0) < 1e9):
            raise AudioError(f"The offset and duration are seconds from 0 up, not {offset} and {duration}.")
        rate = decoder.sample_rate
        count = math.inf if duration is None else round(duration * rate)
        blocks = [to_mono(block, channel) for block in decoder.blocks(round(offset * rate), count)]
        samples = blocks[0] if len(blocks) == 1 else np.concatenate([np.zeros(0, np.float32), *blocks])
        if offset and count and not samples.size:
            raise AudioError(f"The segment starts at {offset:g} s, but the recording ends before that.")
        if duration is not None and (count - samples.size) / rate > MAX_OVERSHOOT_SECONDS:
            end = offset + samples.size / rate
            raise AudioError(f"The segment ends at {offset + duration:g} s, but the recording ends at {end:g} s.")
        if sample_rate is None:
            return samples, rate
        return resample(samples, rate, sample_rate), sample_rate


def read_blocks(source: Source, *, sample_rate: int, channel: int | None = None) -> Iterator[np.ndarray]:
    """The samples of `read`, as float32 [N] blocks of no fixed size, in bounded memory."""
    with _opened(source) as decoder:
        blocks = (to_mono(block, channel) for block in decoder.blocks(0, math.inf))
        if check_rate(sample_rate) == decoder.sample_rate:
            yield from blocks
            return
        resampler = soxr.ResampleStream(decoder.sample_rate, sample_rate, 1)
        yield from filter(len, map(resampler.resample_chunk, blocks))
        yield from filter(len, [resampler.resample_chunk(np.zeros(0, np.float32), last=True)])


def info(source: Source) -> AudioInfo:
    """The rate, channels and duration, from the header where it states them."""
    with _opened(source) as decoder:
        frames = decoder.stated_frames
        if frames is None:
            frames = sum(len(block) for block in decoder.blocks(0, math.inf))
        return AudioInfo(decoder.sample_rate, decoder.channels, frames / decoder.sample_rate)
