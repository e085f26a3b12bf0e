"""The flags of every command that produces text. Left out, each keeps the model's stored setting."""

import re
from typing import Annotated, Any

import typer

from tfasr import storage
from tfasr.errors import ConfigError

_PHRASE_COLUMN = re.compile(r"(phrase|(hot|key)?word|term|text|name)s?", re.IGNORECASE)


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
        values = values if isinstance(values, list) else [values]
        if len(values) > 2:
            raise ConfigError(f"--{key.replace('_', '-')} can be given twice at most, not {len(values)} times.")
        given.update(zip((key, f"second_{key}"), values, strict=False))
    if "phrases" in given:
        given["phrases"] = _read_phrases(given["phrases"])
    return given


def _read_phrases(flag: str) -> tuple[str, ...]:
    # A mistyped file name must be an error, not a phrase.
    named_like_a_file = re.search(r"\.(txt|lst|list|csv|tsv|gz)$", flag, re.IGNORECASE)
    is_file = named_like_a_file or ("," not in flag and flag and storage.exists(flag) and not storage.is_dir(flag))
    phrases = storage.read_lines(flag) if is_file else flag.split(",")
    if table := re.search(r"\.(csv|tsv)(\.gz)?$", flag.lower()):
        phrases = _table_phrases(list(phrases), table[1])
    return tuple(phrase.strip() for phrase in phrases if phrase.strip())


def _table_phrases(lines: list[str], kind: str) -> list[str]:
    """The column that a header names, or else every cell but the numbers beside a phrase."""
    from tfasr.corpora.cells import split_cells

    delimiter = "\t" if kind == "tsv" else ";" if all(";" in line for line in lines if line) else ","
    rows = [[re.sub(r'^"(.*)"$', r"\1", cell) for cell in cells] for _, cells in split_cells(lines, delimiter)]
    for column, name in enumerate(rows[0] if rows else ()):
        if _PHRASE_COLUMN.fullmatch(name):
            return [cells[column] for cells in rows[1:] if column < len(cells)]
    return [cell for cells in rows for cell in cells if len(cells) == 1 or any(map(str.isalpha, cell))]
