"""`tfasr transcribe`."""

import collections
import logging
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tfasr import storage
from tfasr.cli.console import progress
from tfasr.cli.decoding_flags import BeamSize, Lm, LmWeight, Phrases, Temperature, WordBonus, decoding_overrides
from tfasr.errors import AudioError, ConfigError

if TYPE_CHECKING:
    from tfasr.inference import Recognizer, Stream, Transcript

logger = logging.getLogger(__name__)

OutputFormat = Annotated[Literal["text", "json", "srt", "vtt", "ctm"], typer.Option(help="What to write.")]
Channel = Annotated[int | None, typer.Option(min=0, metavar="N", help="Use this channel, from 0, instead of the mix.")]

_PIECE_BYTES = 320  # 20 ms at 8 kHz, so that waiting for a piece adds little delay


def transcribe(
    model: Annotated[str, typer.Argument(help="A model file, run folder, export or Hugging Face name.")],
    audio: Annotated[list[str], typer.Argument(help="Recordings: paths or URLs, or - for standard input.")],
    format: OutputFormat = "text",
    output_dir: Annotated[str | None, typer.Option(metavar="DIR", help="Write one file for each recording.")] = None,
    channel: Channel = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Recordings in one batch.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Feed the audio in pieces; - is raw 16-bit mono.")] = False,
    sample_rate: Annotated[int | None, typer.Option(metavar="HZ", help="Of raw input. By default the model's.")] = None,
    beam_size: BeamSize = None,
    temperature: Temperature = None,
    lm: Lm = None,
    lm_weight: LmWeight = None,
    word_bonus: WordBonus = None,
    phrases: Phrases = None,
) -> None:
    """Transcribe recordings of any length. One that cannot be read is reported, and the rest go on."""
    if sample_rate is not None and not (stream and "-" in audio):
        raise ConfigError("--sample-rate is for raw samples, read with `--stream -`. A file states its own rate.")
    outputs = _output_paths(audio, format, output_dir)
    flags = decoding_overrides(
        beam_size=beam_size, temperature=temperature, lm=lm, lm_weight=lm_weight, word_bonus=word_bonus, phrases=phrases
    )
    if len(audio) == 1 and audio[0] != "-" and not storage.exists(audio[0]):  # before the slow part
        raise AudioError(f"There is no recording at {audio[0]}.")

    from tfasr.inference import Recognizer, format_transcript

    recognizer = Recognizer(model, batch_size=batch_size, **flags)
    if format != "text" and not recognizer.has_word_times:
        logger.warning("This model gives text without word times.")
    if stream and audio == ["-"] and format == "text" and not output_dir:
        _type_along(recognizer, sample_rate)
        return
    results: Iterator[Transcript | AudioError]
    if stream:
        results = (_streamed(recognizer, path, sample_rate, channel) for path in audio)
    else:
        results = recognizer.transcribe_each(
            [sys.stdin.buffer if path == "-" else path for path in audio], channel=channel
        )
    if output_dir:  # a bar would get in the way of results on the terminal
        results = iter(progress(results, "Transcribing", total=len(audio)))

    failures = 0
    for path, output, result in zip(audio, outputs, results, strict=True):
        if isinstance(result, AudioError):
            failures += 1
            logger.error("%s", result)
            if format == "text" and len(audio) > 1 and not output:
                print(flush=True)  # so that line N still belongs to recording N
        elif output:
            storage.write_text(output, format_transcript(result, format, name=path))
        else:
            print(format_transcript(result, format, name=path), end="", flush=True)
    if failures:
        if len(audio) > 1:
            logger.error("%d of %d recordings could not be transcribed.", failures, len(audio))
        raise typer.Exit(1)


def _output_paths(audio: list[str], format: str, output_dir: str | None) -> list[str]:
    """Where each result goes, with "" for standard output."""
    if not output_dir:
        if format in ("srt", "vtt") and len(audio) > 1:
            raise ConfigError("Subtitles belong to one recording. For several, add --output-dir.")
        return [""] * len(audio)
    owners: dict[str, str] = {}
    for path in audio:
        stem = "stdin" if path == "-" else PurePosixPath(storage.name(path)).stem
        output = storage.join(output_dir, f"{stem}.{'txt' if format == 'text' else format}")
        if output in owners:
            raise ConfigError(f"{owners[output]} and {path} would both be written to {output}. Run them separately.")
        owners[output] = path
    storage.make_dirs(output_dir)
    return list(owners)


def _streamed(
    recognizer: "Recognizer", path: str, sample_rate: int | None, channel: int | None
) -> "Transcript | AudioError":
    try:
        stream = collections.deque(_feed(recognizer, path, sample_rate, channel), maxlen=1).pop()
    except AudioError as error:
        return error
    return stream.finish()


def _type_along(recognizer: "Recognizer", sample_rate: int | None) -> None:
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


def _feed(recognizer: "Recognizer", path: str, sample_rate: int | None, channel: int | None) -> Iterator["Stream"]:
    """Yields the stream after each piece, and once more when it has finished."""
    from tfasr.audio import read_blocks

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
