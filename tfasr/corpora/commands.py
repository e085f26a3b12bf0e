"""The audio file behind a Kaldi or Lhotse command. A command is only ever read, never run."""

import re
import reprlib
import shlex
import textwrap
from typing import NamedTuple

from tfasr.errors import DataError

MAX_COMMAND_CHARACTERS = 8192


class _Program(NamedTuple):
    """The options that change only the format or rate, as patterns. Any other might change what is heard."""

    flags: str
    with_value: str


_PROGRAMS = {
    "cat": _Program("", ""),
    "flac": _Program(r"-[cdsf]+|--(decode|stdout|silent|totally-silent|force)", ""),
    "sph2pipe": _Program(r"-p", r"-[fc]"),
    "ffmpeg": _Program(
        r"-(y|vn|nostdin|nostats|hide_banner|bitexact)", r"-(i|f|v|ar|ac|ab|loglevel|threads|acodec|c:a|sample_fmt)"
    ),
    "sox": _Program(
        r"-[RDGLqs]|-V\d?|-[rbc]\d+k?|-twav|--(no-dither|ignore-length)",
        r"-[trbce]|--(type|rate|bits|channels|encoding)",
    ),
}
_SOX_EFFECTS = re.compile(r"(?: rate(?: -\w)* [\d.]+k?| channels 1| dither| remix (?:-|([1-9]\d?)))*")
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


def audio_of_command(command: str) -> tuple[str, int | None]:
    """The path that a plain conversion reads, and its channel counted from 0, if it picks one."""
    try:
        if len(command) > MAX_COMMAND_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_COMMAND_CHARACTERS} characters")
        if shell := re.search(r"[;&$`<>*]", command.replace("2>/dev/null", "")):
            raise ValueError(f"'{shell.group()}' needs a shell")
        first, *later = command.replace("2>/dev/null", "").strip().removesuffix("|").split("|")
        path, channel = _read_stage(first)
        if path in _STANDARD_STREAMS:
            raise ValueError("it names no file")
        for stage in later:
            if _read_stage(stage) not in [(stream, None) for stream in _STANDARD_STREAMS]:
                raise ValueError("a later stage does more than convert")
    except ValueError as error:
        raise DataError(
            f"tfasr never runs commands, and cannot read {textwrap.shorten(command[:1000], 120)!r}"
            f" as a plain conversion of one file: {error}. Run it yourself, and list the audio file that it writes."
        ) from None
    return path, channel


def _read_stage(stage: str) -> tuple[str, int | None]:
    stage = re.sub(r"\\(?=\w)", "/", stage)  # a Windows path, not an escape
    words = iter(shlex.split(stage) if re.search(r"""["'\\]""", stage) else stage.split())
    name = next(words, "").rpartition("/")[2].removesuffix(".exe")
    if name not in _PROGRAMS:
        raise ValueError(f"{reprlib.repr(name)} is none of {', '.join(_PROGRAMS)}")
    if name == "sox" and re.search(r"\s(-n|--null)\s", stage):
        raise ValueError("it synthesizes a sound and reads no file")
    options: dict[str, str] = {}
    operands: list[str] = []
    for word in words:
        if word == "-" or not word.startswith("-") or (name == "sox" and len(operands) > 1):
            operands.append(word)
            continue
        if re.fullmatch(_PROGRAMS[name].with_value, word):
            options[word] = next(words, "")
        elif not re.fullmatch(_PROGRAMS[name].flags, word):
            raise ValueError(f"{name}'s option {reprlib.repr(word)} is not a change of format")
        # Ahead of the input, these describe headerless samples, or overrule the header.
        is_early = "-i" not in options if name == "ffmpeg" else not operands
        if name in ("sox", "ffmpeg") and is_early and re.match(r"-r|--rate|-ar", word):
            raise ValueError(f"'{word}' overrules the rate of {name}'s input")
        if word == "-i":
            operands.insert(0, options[word])
    outputs = int(name in ("sox", "ffmpeg"))
    if len(operands) <= outputs or (outputs and operands[1] not in _STANDARD_STREAMS):
        raise ValueError(f"{name} does not read one file and write to the pipe")
    rest = "".join(f" {word}" for word in operands[1 + outputs :])
    effects = _SOX_EFFECTS.fullmatch(rest) if name == "sox" or not rest else None
    if not effects:
        raise ValueError(f"{reprlib.repr(rest.strip())} changes the audio")
    channel = options.get("-c") if name == "sph2pipe" else effects.group(1)
    if channel is not None and not re.fullmatch(r"[1-9]\d?", channel):
        raise ValueError("channels are counted from 1")
    return operands[0], None if channel is None else int(channel) - 1
