"""`tfasr export`."""

from typing import Annotated

import typer


def export(
    model: Annotated[str, typer.Argument(help="A .keras file, a run folder or a Hugging Face name.")],
    out: Annotated[str, typer.Argument(help="Where the export goes: a path or URL.")],
    format: Annotated[str, typer.Option(help="savedmodel.")] = "savedmodel",
) -> None:
    """Export a model to run without tfasr, after checking it against the live one."""
    from tfasr.loading import load

    load(model).export(out, format=format)
    print(out)
