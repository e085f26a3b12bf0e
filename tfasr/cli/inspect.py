"""`tfasr inspect`."""

from typing import Annotated

import typer


def inspect(
    model: Annotated[str, typer.Argument(help="A .keras file, a run folder or a Hugging Face name.")],
    weights: Annotated[bool, typer.Option("--weights", help="Also each weight's shape, mean and deviation.")] = False,
) -> None:
    """Show a model's or run's settings and parameter counts, as YAML."""
    import yaml

    from tfasr.training.inspection import describe

    print(
        yaml.safe_dump(
            describe(model, weights=weights), sort_keys=False, allow_unicode=True, default_flow_style=None, width=200
        ),
        end="",
    )
