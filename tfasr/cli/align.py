"""`tfasr align`."""

from typing import Annotated

import typer

from tfasr.cli.arguments import Channel, Model, OutputFormat, Precision, Track
from tfasr.cli.path_checks import check_recording
from tfasr.errors import ConfigError


def align(
    model: Model,
    audio: Annotated[str, typer.Argument(help="The recording: a path or URL.")],
    transcript: Annotated[str | None, typer.Argument(help="What is said: plain text or subtitles.")] = None,
    text: Annotated[str | None, typer.Option(help="What is said, instead of a file.")] = None,
    format: OutputFormat = "json",
    channel: Channel = None,
    track: Track = None,
    precision: Precision = "float32",
) -> None:
    """Find when each word of a known transcript is spoken."""
    from tfasr.corpora.formats import open_text
    from tfasr.corpora.transcript_files import spoken_lines

    if (transcript is None) == (text is None):
        raise ConfigError("Give what is said once: as a file after the recording, or with --text.")
    said = text if transcript is None else "\n".join(spoken_lines(open_text(transcript)))
    if not said or said.isspace():
        raise ConfigError("--text holds no words to align.")
    check_recording(audio)

    from tfasr.inference import Recognizer, format_transcript
    from tfasr.loading import load

    aligned = Recognizer(load(model, precision=precision)).align(audio, said, channel=channel, track=track)
    if format == "text":
        print("\n".join(f"{word.start:.3f}\t{word.end:.3f}\t{word.text}" for word in aligned.words))
    else:
        print(format_transcript(aligned, format, name=audio), end="")
