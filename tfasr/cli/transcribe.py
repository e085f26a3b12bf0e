"""`tfasr transcribe`."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import tfasr
from tfasr import storage
from tfasr.cli.arguments import Channels, ModelOrExport, Precision, Track, parse_channel
from tfasr.cli.console import console, hours_progress, progress
from tfasr.cli.decoding_flags import decoding_files, decoding_overrides, with_decoding_flags
from tfasr.cli.path_checks import check_recording, stamps
from tfasr.cli.streaming import Streamer, stdin
from tfasr.errors import AudioError, ConfigError, StorageError, excerpt

if TYPE_CHECKING:
    from tfasr.cli.transcript_folder import TranscriptFolder
    from tfasr.corpora.recordings import Recording
    from tfasr.inference import Transcript

logger = logging.getLogger(__name__)

_Groups = Iterator[list["Transcript | AudioError"]]


@with_decoding_flags()
def transcribe(
    model: ModelOrExport,
    audio: Annotated[list[str], typer.Argument(help="Recordings, folders or corpora, or - for standard input.")],
    format: Annotated[
        Literal["text", "json", "srt", "vtt", "ctm", "events"],
        typer.Option(help="What to write. events, with --stream, prints drafts and final text as they come."),
    ] = "text",
    output_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write one file for each recording, and skip finished ones.")
    ] = None,
    channel: Channels = None,
    track: Track = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Do only part I of N, counted from 1.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Recordings in one batch.")] = None,
    max_seconds: Annotated[
        float, typer.Option(min=1, metavar="S", help="Cut a longer recording at its pauses.")
    ] = 40.0,
    stream: Annotated[bool, typer.Option("--stream", help="Feed the audio in pieces; - is raw 16-bit mono.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Stream, with text at each pause from any model.")] = False,
    sample_rate: Annotated[int | None, typer.Option(metavar="HZ", help="Of raw input. By default the model's.")] = None,
    precision: Precision = "float32",
    **flags: Any,
) -> None:
    """Transcribe recordings of any length. One that cannot be read is reported, and the rest go on."""
    from tfasr.cli.transcript_folder import TranscriptFolder, check_names
    from tfasr.corpora.recordings import find_recordings

    stream, chosen_channel, (index, parts) = stream or live, parse_channel(channel), _part(part)
    if sample_rate is not None and not (stream and "-" in audio):
        raise ConfigError("--sample-rate is for raw samples, read with `--stream -`. A file states its own rate.")
    if format == "events" and (output_dir or not stream):
        raise ConfigError("--format events prints text as it comes, so it needs --stream, and takes no --output-dir.")
    if stream and chosen_channel == "each":
        raise ConfigError("A stream takes one channel. Give its number, or drop --stream.")
    if len(audio) == 1 and audio != ["-"] and "*" not in audio[0]:
        check_recording(audio[0])
    everything = find_recordings(audio)
    if not output_dir and format in ("srt", "vtt") and len(everything) > 1:
        raise ConfigError("Subtitles belong to one recording. For several, add --output-dir.")
    recordings, decoding, folder = everything[index - 1 :: parts], decoding_overrides(**flags), None
    if output_dir:
        check_names(output_dir, everything)
        files = [model, *decoding_files(flags)]
        choices = (precision, max_seconds, chosen_channel, track, stream, live, sorted(decoding.items()))
        settings = (tfasr.__version__, stamps([model, *(flags.get("lm") or ())]), choices)
        label = f"{index}-of-{parts}" if parts > 1 else ""
        folder = TranscriptFolder(output_dir, recordings, format, inputs=files, settings=settings, part=label)
        count, recordings = (
            len(recordings),
            [recording for recording in recordings if not folder.is_finished(recording)],
        )
        if count > len(recordings):
            logger.info("%d of %d recordings are already transcribed.", count - len(recordings), count)

    with folder or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        if not recordings:
            return
        recognizer = tfasr.Recognizer(
            model, batch_size=batch_size, max_seconds=max_seconds, precision=precision, **decoding
        )
        if format != "text" and not recognizer.has_word_times:
            logger.warning("This model gives text without word times.")
        advance = None
        if folder and console.is_terminal:  # a bar would get in the way of results on the terminal
            advance = stack.enter_context(hours_progress("Transcribing", _total_seconds(recordings)))
        if stream:
            streamer = Streamer(recognizer, sample_rate, chosen_channel, track, live or format == "events")
            if format == "text" and not folder and (audio == ["-"] or (live and len(everything) == 1)):
                streamer.print_text(recordings[0])
                return
            if format == "events":
                _report_failures([_log(error) for error in map(streamer.print_events, recordings) if error], recordings)
                return
            groups = _streamed(streamer, recordings, advance)
        else:
            sources = [stdin() if recording.source == "-" else recording.source for recording in recordings]
            groups = recognizer.transcribe_groups(sources, channel=chosen_channel, track=track, progress=advance)
        failures = _write(groups, recordings, format, folder, several=len(everything) > 1)
    _report_failures(failures, recordings)


def _part(flag: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", "1/1" if flag is None else flag)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ConfigError(f"--part is I/N with I from 1 to N, as in 1/4 to 4/4, not {excerpt(flag)}.")
    return int(match[1]), int(match[2])


def _total_seconds(recordings: Sequence["Recording"]) -> float:
    from tfasr.audio import info

    total = 0.0
    for recording in progress(recordings, "Measuring"):
        with contextlib.suppress(AudioError, StorageError):  # the fault is reported when the audio is read
            if stated := getattr(recording.source, "duration", None):
                total += stated
            elif recording.path != "-" and not storage.is_device(recording.path):
                total += info(recording.path).duration
    return total


def _streamed(
    streamer: Streamer, recordings: Sequence["Recording"], advance: Callable[[float], None] | None
) -> _Groups:
    for result in map(streamer.transcribe, recordings):
        if advance and not isinstance(result, AudioError):
            advance(result.duration)
        yield [result]


def _write(
    groups: _Groups, recordings: Sequence["Recording"], format: str, folder: "TranscriptFolder | None", *, several: bool
) -> list[AudioError]:
    """Writes or prints each transcript, and returns the errors of those that failed."""
    failures, waiting = [], iter(recordings)
    for group in groups:
        texts = []
        for result, recording in zip(group, waiting, strict=False):
            if isinstance(result, AudioError):
                failures.append(_log(result))
                if format == "text" and several and not folder:
                    texts.append((recording, "\n"))  # so that line N still belongs to recording N
            else:
                id = None if isinstance(recording.source, str) else recording.source.id
                texts.append((recording, tfasr.format_transcript(result, format, name=recording.path, id=id)))
        if folder:
            folder.write(texts)
        else:
            print("".join(text for _, text in texts), end="", flush=True)
    return failures


def _log(error: AudioError) -> AudioError:
    logger.error("%s", error)
    return error


def _report_failures(failures: list[AudioError], recordings: Sequence["Recording"]) -> None:
    if failures:
        if len(recordings) > 1:
            logger.error("%d of %d recordings could not be transcribed.", len(failures), len(recordings))
        raise typer.Exit(1)
