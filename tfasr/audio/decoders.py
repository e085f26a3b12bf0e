"""Two decoders with one face: libsndfile, which is quick to open, and FFmpeg for what that cannot read."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import IO, Any, Protocol

import numpy as np
import soundfile

from tfasr.audio.arrays import check_rate
from tfasr.errors import AudioError

_BLOCK_SAMPLES = 1 << 19
# Only containers that hold their own audio. A playlist would have FFmpeg open other files and URLs.
_FFMPEG_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,"
    "w64,wav,wv",
    "protocol_whitelist": "none",
}
_MAX_SKIPPED_PACKETS = 50  # about a second of audio
_WARM_UP_SECONDS = 1.0  # a lossy frame depends on those before it, so decoding starts this much early


class Decoder(Protocol):
    sample_rate: int
    channels: int
    stated_frames: int | None
    skipped_packets: int

    def blocks(self, start: int, count: float) -> Iterator[np.ndarray]:
        """float32 [N,C] blocks from frame `start`: `count` frames, or as many as there are. Called once."""


class _Sndfile:
    skipped_packets = 0

    def __init__(self, sound: soundfile.SoundFile) -> None:
        self._sound = sound
        self.sample_rate = check_rate(sound.samplerate)
        self.channels = sound.channels
        self.stated_frames: int | None = sound.frames

    def blocks(self, start: int, count: float) -> Iterator[np.ndarray]:
        left = int(min(count, self._sound.frames - start))
        try:
            if start and left > 0:
                self._sound.seek(start)
            while left > 0:
                block = self._sound.read(min(left, _BLOCK_SAMPLES // self.channels), "float32", always_2d=True)
                if not len(block):
                    return
                left -= len(block)
                yield block
        except soundfile.LibsndfileError as error:
            raise AudioError(f"The file is damaged or cut short: {error.error_string}") from error


class _FFmpeg:
    def __init__(self, container: Any) -> None:
        if not container.streams.audio:
            raise AudioError("The file has no audio track.")
        self._container, self._stream = container, container.streams.audio[0]
        self.skipped_packets = 0
        # Headers can misstate the rate and channels (HE-AAC's do), so the first frame decides.
        frames = self._decode()
        self._first: Any = next(frames, None)
        if self._first is None:
            raise AudioError("The file's audio track is empty.")
        self._frames = itertools.chain([self._first], frames)
        self.sample_rate = check_rate(self._first.sample_rate)
        self.channels = self._first.layout.nb_channels
        self.stated_frames = self._ticks_to_frames(self._stream.duration) if self._stream.duration else None

    def _decode(self) -> Iterator[Any]:
        import av

        for packet in self._container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:  # tags between or after an MP3's frames arrive as packets too
                self.skipped_packets += 1
                if self.skipped_packets > _MAX_SKIPPED_PACKETS:
                    raise

    def _ticks_to_frames(self, ticks: int) -> int:
        return round(ticks * self._stream.time_base * self.sample_rate)

    def _seek(self, start: int) -> int:
        """Moves to some frame before `start`, where timestamps count single samples, and returns it."""
        seconds = start / self.sample_rate - _WARM_UP_SECONDS
        origin = self._first.pts
        if seconds <= 0 or origin is None or self._container.format.name.split(",")[0] not in ("mp3", "mov"):
            return 0
        self._container.seek(origin + int(seconds / self._stream.time_base), stream=self._stream)
        frames = self._decode()
        landed = list(itertools.islice(frames, 1))
        self._frames = itertools.chain(landed, frames)
        return self._ticks_to_frames(landed[0].pts - origin) if landed else start

    def blocks(self, start: int, count: float) -> Iterator[np.ndarray]:
        import av

        position, end = self._seek(start), start + count
        # Joined recordings change rate or channels midway, and a converter serves one form only.
        forms = itertools.groupby(self._frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name))
        for _, frames in forms:
            converter = av.AudioResampler("flt", self._first.layout, self.sample_rate, frame_size=1 << 14)
            for frame in itertools.chain(frames, [None]):
                for converted in converter.resample(frame):
                    block = converted.to_ndarray().reshape(-1, self.channels)
                    wanted = block[max(start - position, 0) : int(min(end - position, len(block)))]
                    position += len(block)
                    if len(wanted):
                        yield wanted
                    if position >= end:
                        return


class _Guarded:
    """A file for C callbacks, which would take a failed read for the end of the audio. Keeps the error instead."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.tell = file, file.tell
        self.error: OSError | None = None

    def read(self, size: int) -> bytes:
        try:
            return b"" if self.error else self._file.read(size)
        except OSError as error:
            self.error = error
            return b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header points outside the file
            return -1


@contextlib.contextmanager
def _open_ffmpeg(file: Any) -> Iterator[Decoder]:
    import av  # slow to import, and WAV and FLAC do without

    problem = "It is not WAV, FLAC, MP3, Ogg, Opus, M4A, SPHERE or another known audio format, or is damaged"
    try:
        with av.open(file, "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
            problem = "The file is damaged or cut short"
            yield _FFmpeg(container)
    except av.FFmpegError as error:
        raise AudioError(f"{problem} ({error.strerror}).") from error


def _open_sndfile(file: Any, head: bytes) -> soundfile.SoundFile | None:
    # libsndfile stops an MP3 at its stated length, which is often a guess.
    if head.startswith((b"ID3", b"\xff")):
        return None
    try:
        sound = soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        return None
    # A recorder that streams, or dies, leaves a header that states no length.
    unstated = sound.frames >= 1 << 62 or (head == b"RIFF" and not sound.frames and file.seek(0, io.SEEK_END) > 1024)
    if sound.format == "MP3" or unstated:
        sound.close()
        return None
    return sound


@contextlib.contextmanager
def open_decoder(file: IO[bytes]) -> Iterator[Decoder]:
    """The decoder for a seekable file, chosen by content and never by name."""
    head = file.read(4)
    if not head:
        raise AudioError("The file is empty.")
    file.seek(0)
    guarded = _Guarded(file)
    try:
        if (sound := _open_sndfile(guarded, head)) is not None:
            with sound:
                yield _Sndfile(sound)
        else:
            file.seek(0)
            with _open_ffmpeg(guarded) as decoder:
                yield decoder
    finally:
        if guarded.error:
            raise guarded.error
