"""`tfasr transcribe --stream`: feeding a file or standard input in pieces, and printing text as it comes."""

import collections
import logging
import sys
from collections.abc import Iterator
from typing import Any

from tfasr.audio import read_blocks
from tfasr.errors import AudioError
from tfasr.inference import Recognizer, Stream, Transcript

logger = logging.getLogger(__name__)

_PIECE_BYTES = 320  # 20 ms at 8 kHz, so that waiting for a piece adds little delay


def streamed(
    recognizer: Recognizer, path: str, sample_rate: int | None, channel: int | None
) -> Transcript | AudioError:
    try:
        stream = collections.deque(_feed(recognizer, path, sample_rate, channel), maxlen=1).pop()
    except AudioError as error:
        return error
    return stream.finish()


def type_along(recognizer: Recognizer, sample_rate: int | None) -> None:
    """Prints standard input's text as it is heard, a line for each utterance. Greedy text only ever grows."""
    lines = typed = 0
    for stream in _feed(recognizer, "-", sample_rate, None):
        if stream.buffers:
            continue
        for utterance in stream.utterances[lines:]:
            print(utterance.text[typed:], flush=True)
            lines, typed = lines + 1, 0
        print(stream.partial.text[typed:], end="", flush=True)
        typed = len(stream.partial.text)
    if not lines:
        print(stream.finish().text)


def _feed(recognizer: Recognizer, path: str, sample_rate: int | None, channel: int | None) -> Iterator[Stream]:
    """Yields the stream after each piece, and once more when it has finished."""
    rate = recognizer.model.sample_rate
    pieces: Iterator[Any]
    if path == "-":
        rate, pieces = sample_rate or rate, _raw_pieces()
    else:
        pieces = read_blocks(path, sample_rate=rate, channel=channel)
    stream = recognizer.stream(sample_rate=rate)
    if stream.buffers:
        needs = "A beam search" if recognizer.settings.beam_size else "This model"
        logger.warning("%s needs the whole recording, so its text comes when %s ends.", needs, path)
    try:
        for piece in pieces:
            stream.feed(piece)
            yield stream
    except KeyboardInterrupt:
        if path != "-":  # for a microphone, it is how the recording ends
            raise
    stream.finish()
    yield stream


def _raw_pieces() -> Iterator[bytes]:
    piece = sys.stdin.buffer.read(_PIECE_BYTES)
    if piece.startswith((b"RIFF", b"fLaC", b"OggS", b"ID3")):
        raise AudioError("With --stream, standard input holds raw samples, but this is an audio file. Drop --stream.")
    while piece:
        yield piece[: len(piece) // 2 * 2]  # only the last can end in half a sample
        piece = sys.stdin.buffer.read(_PIECE_BYTES)
