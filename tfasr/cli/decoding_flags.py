"""The flags of every command that produces text. Left out, each keeps the model's stored setting."""

from typing import Annotated, Any

import typer

from tfasr.cli.text_arguments import read_phrases
from tfasr.errors import ConfigError


def _option(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Decoding", show_default=False)


BeamSize = Annotated[int | None, _option("Paths that the search keeps. 0 is greedy.", "N")]
Temperature = Annotated[float | None, _option("Above 1, softens the model's probabilities in a beam search.", "X")]
Lm = Annotated[list[str] | None, _option("An ARPA n-gram or a neural LM. Give it twice to use two.", "FILE")]
LmWeight = Annotated[list[float] | None, _option("The weight of each LM, in order. 0 turns it off.", "X")]
WordBonus = Annotated[float | None, _option("Added to the score for each word.", "X")]
Phrases = Annotated[str | None, _option("Phrases to favour: a file with one a line, or a list with commas.", "TEXT")]


def decoding_overrides(**flags: Any) -> dict[str, Any]:
    """The flags that were given, as keywords for `Recognizer` or `DecodingSettings.override`."""
    given = {key: value for key, value in flags.items() if value is not None}
    for key in ("lm", "lm_weight"):
        values = given.pop(key, [])
        if len(values) > 2:
            raise ConfigError(f"--{key.replace('_', '-')} can be given twice at most, not {len(values)} times.")
        given.update(zip((key, f"second_{key}"), values, strict=False))
    if "phrases" in given:
        given["phrases"] = read_phrases(given["phrases"])
    return given
