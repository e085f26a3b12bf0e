"""`tfasr align`."""

from typing import Annotated

import typer

from tfasr import storage
from tfasr.cli.transcribe import Channel, OutputFormat
from tfasr.errors import AudioError, ConfigError


def align(
    model: Annotated[str, typer.Argument(help="A model file, run folder or Hugging Face name.")],
    audio: Annotated[str, typer.Argument(help="The recording: a path or URL.")],
    transcript: Annotated[str | None, typer.Argument(help="A text file with what is said.")] = None,
    text: Annotated[str | None, typer.Option(help="What is said, instead of a file.")] = None,
    format: OutputFormat = "json",
    channel: Channel = None,
) -> None:
    """Find when each word of a known transcript is spoken."""
    if (transcript is None) == (text is None):
        raise ConfigError("Give what is said once: as a file after the recording, or with --text.")
    said = storage.read_text(transcript) if transcript else text
    if not said or said.isspace():
        raise ConfigError(f"{transcript or '--text'} holds no words to align.")
    if not storage.exists(audio):  # before the slow part
        raise AudioError(f"There is no recording at {audio}.")

    from tfasr.inference import Recognizer, format_transcript

    aligned = Recognizer(model).align(audio, said, channel=channel)
    if format == "text":
        print("\n".join(f"{word.start:.3f}\t{word.end:.3f}\t{word.text}" for word in aligned.words))
    else:
        print(format_transcript(aligned, format, name=audio), end="")
