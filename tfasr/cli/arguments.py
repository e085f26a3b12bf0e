"""The arguments and options that several commands share."""

import re
from typing import Annotated, Any, Literal

import typer

from tfasr.errors import excerpt

DATA_HELP = "A manifest, a table, or a corpus's folder."
NORMALIZE_HELP = "Applied to all text: lower, upper, punctuation, english or basic, joined by commas, or none."

Model = Annotated[str, typer.Argument(help="A .keras file, a run folder or a Hugging Face name.")]
ModelOrExport = Annotated[str, typer.Argument(help="A .keras file, a run folder, a Hugging Face name or an export.")]
Data = Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)]

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
By = Annotated[
    list[str] | None,
    typer.Option("--by", metavar="FIELD", help="Break the WER down by a field, such as speaker. May be repeated."),
]
Channel = Annotated[int | None, typer.Option(min=0, metavar="N", help="Use this channel, from 0, instead of the mix.")]
Channels = Annotated[
    str | None, typer.Option(metavar="N|each", help="Use this channel, from 0, or each apart, instead of the mix.")
]
Track = Annotated[int | None, typer.Option(min=0, metavar="N", help="Use this audio track, from 0, not the default.")]
OutputFormat = Annotated[Literal["text", "json", "srt", "vtt", "ctm"], typer.Option(help="What to write.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--override", "-o", metavar="KEY=VALUE", help="Change the recipe, as in training.epochs=10."),
]
Precision = Annotated[
    Literal["float32", "bfloat16", "float16"],
    typer.Option(help="What the model computes in. An export keeps its own."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Stop at an unreadable clip instead of skipping it.")]


def normalization_steps(flag: str) -> tuple[str, ...]:
    from tfasr.text import check_normalization

    return check_normalization([] if flag == "none" else flag.replace(",", " ").split())


def parse_channel(flag: str | None) -> Any:
    if flag is None or (flag := flag.strip().lower()) == "each":
        return flag
    if not re.fullmatch(r"\+?[0-9]{1,9}", flag):
        raise typer.BadParameter(f"give a number from 0, or each, not {excerpt(flag)}.", param_hint="--channel")
    return int(flag)
