"""`tfasr align`."""

from typing import Annotated

import typer

from tfasr.cli.arguments import Channel, Model, OutputFormat
from tfasr.cli.path_checks import check_recording
from tfasr.cli.text_arguments import read_transcript
from tfasr.errors import ConfigError


def align(
    model: Model,
    audio: Annotated[str, typer.Argument(help="The recording: a path or URL.")],
    transcript: Annotated[str | None, typer.Argument(help="A text file with what is said.")] = None,
    text: Annotated[str | None, typer.Option(help="What is said, instead of a file.")] = None,
    format: OutputFormat = "json",
    channel: Channel = None,
) -> None:
    """Find when each word of a known transcript is spoken."""
    if (transcript is None) == (text is None):
        raise ConfigError("Give what is said once: as a file after the recording, or with --text.")
    said = text if transcript is None else read_transcript(transcript)
    if not said or said.isspace():
        raise ConfigError("--text holds no words to align.")
    check_recording(audio)

    from tfasr.inference import Recognizer, format_transcript
    from tfasr.loading import load

    aligned = Recognizer(load(model)).align(audio, said, channel=channel)
    if format == "text":
        print("\n".join(f"{word.start:.3f}\t{word.end:.3f}\t{word.text}" for word in aligned.words))
    else:
        print(format_transcript(aligned, format, name=audio), end="")
