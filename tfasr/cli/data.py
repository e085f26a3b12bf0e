"""`tfasr data`: convert, check, download and shard corpora."""

import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfasr.cli.console import progress
from tfasr.errors import ConfigError

if TYPE_CHECKING:
    from tfasr.corpora.checking import CorpusReport, Summary

logger = logging.getLogger(__name__)

app = typer.Typer(help="Convert, check, download and shard corpora.", no_args_is_help=True)

_DATA_HELP = "A manifest, a table, or a corpus's folder."
_SHOWN_PROBLEMS = 20  # of each kind
_SHOWN_CHARACTERS = 150


@app.command()
def convert(
    data: Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)],
    output: Annotated[str, typer.Argument(metavar="OUT.jsonl", help="The manifest to write.")],
) -> None:
    """Write any corpus as a JSON Lines manifest. Text is kept as it is."""
    from tfasr import storage
    from tfasr.corpora import Manifest

    if storage.absolute(output) == storage.absolute(data):
        raise ConfigError(f"{output} is also the input. Name another file to write.")
    manifest = Manifest.read(data)
    manifest.write(output)
    logger.info("Wrote %d utterances to %s", len(manifest), output)


@app.command()
def check(
    data: Annotated[
        list[str] | None, typer.Argument(metavar="DATA...", help=f"{_DATA_HELP} Several are compared.")
    ] = None,
    config: Annotated[
        str | None, typer.Option("--config", "-c", help="Check against this recipe's model. DATA defaults to its sets.")
    ] = None,
    override: Annotated[
        list[str] | None, typer.Option("--override", "-o", metavar="KEY=VALUE", help="Change a setting of the recipe.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Check against this trained model, not an export.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as one JSON object.")] = False,
) -> None:
    """Decode every clip, describe the corpus, and name what is wrong. Exits with 1 if a clip cannot be read."""
    from tfasr.corpora import Manifest
    from tfasr.corpora.checking import UNREADABLE, check_corpus

    if config and model:
        raise ConfigError("Pass --config or --model, not both.")
    if override and not config:
        raise ConfigError("--override changes a recipe, so it needs --config.")
    if not data and not config:
        raise ConfigError("Name the DATA to check, or a recipe with --config.")
    manifests = [Manifest.read(path) for path in data or ()]
    target: Any = None
    if config:
        from tfasr.config.recipe import read_recipe
        from tfasr.training import build_model

        recipe = read_recipe(config, overrides=override or ())
        manifests = manifests or [Manifest.read(path) for path in (recipe.data.train, *recipe.data.validation.values())]
        target = build_model(recipe)
    elif model:
        from tfasr.loading import load

        target = load(model)
    report = check_corpus(manifests, model=target, progress=progress)
    print(json.dumps(_as_object(report)) if as_json else "\n".join(map(_printable, _describe(report))))
    if any(problem.kind in UNREADABLE for problem in report.problems):
        raise typer.Exit(1)


@app.command()
def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="fsdd, an4 or librispeech.")],
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help="By default, data/NAME.")] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(help="A part of LibriSpeech. By default train-clean-100, dev-clean and test-clean."),
    ] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="Fetch the same archives from here.")] = None,
) -> None:
    """Fetch a public corpus, and write its train.jsonl, dev.jsonl and test.jsonl. A broken download resumes."""
    from tfasr.corpora.downloads import download_corpus

    for manifest in download_corpus(name, folder or f"data/{name}", parts=part or (), mirror=mirror, progress=progress):
        print(f"{manifest.source}: {len(manifest)} utterances")


def _as_object(report: "CorpusReport") -> dict[str, Any]:
    totals = {name: sum(getattr(each, name) for each in report.sets) for name in ("utterances", "hours")}
    return totals | {"problem_counts": Counter(each.kind for each in report.problems)} | dataclasses.asdict(report)


def _printable(line: str) -> str:
    """Escapes control characters, which would steer the terminal, and invisible ones, which are worth seeing."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def _describe_set(summary: "Summary") -> Iterator[str]:
    commonest = "".join(sorted(list(summary.characters)[:_SHOWN_CHARACTERS]))
    facts = {
        "utterances": f"{summary.utterances:,}"
        + (f" ({summary.empty_texts:,} with no text)" * bool(summary.empty_texts)),
        "hours": f"{summary.hours:.3f}",
        "durations": ", ".join(f"{name} {seconds:.2f} s" for name, seconds in summary.durations.items()),
        "sample rates": ", ".join(f"{rate} Hz ({count:,})" for rate, count in summary.sample_rates.items()),
        "speakers": f"{len(summary.speakers):,}" if summary.speakers else "",
        "words": f"{summary.words:,}",
        "characters": f"{len(summary.characters):,}: {commonest.strip()}"
        + "..." * (len(summary.characters) > _SHOWN_CHARACTERS),
    }
    yield summary.source
    yield from (f"  {name:<14}{value or 'unknown'}" for name, value in facts.items())
    yield ""


def _describe(report: "CorpusReport") -> Iterator[str]:
    for summary in report.sets:
        yield from _describe_set(summary)
    for each in report.overlaps:
        shared = f"{each.clips:,} clips, {len(each.speakers):,} speakers and {each.texts:,} transcripts"
        yield f"{each.first} and {each.second} share {shared}."
    for kind, count in Counter(problem.kind for problem in report.problems).items():
        yield f"{kind.replace('_', ' ')}: {count:,}"
        for problem in [problem for problem in report.problems if problem.kind == kind][:_SHOWN_PROBLEMS]:
            named = "" if problem.audio_filepath in problem.detail else f", {problem.audio_filepath}"
            yield f"  {problem.id} ({problem.where}{named}): {problem.detail}"
        if count > _SHOWN_PROBLEMS:
            yield f"  and {count - _SHOWN_PROBLEMS:,} more, which --json lists"
    if not report.problems:
        yield "No problems found."


@app.command()
def shard(
    data: Annotated[str, typer.Argument(metavar="DATA", help=_DATA_HELP)],
    folder: Annotated[str, typer.Argument(help="Where the shards and their index go: a path or URL.")],
    shard_seconds: Annotated[float, typer.Option(min=0, help="The audio in each shard.")] = 3600,
    sample_rate: Annotated[int | None, typer.Option(min=1000, help="Resample once, here.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Stop at a clip that cannot be read.")] = False,
) -> None:
    """Write a corpus as TFRecord shards for training to stream from. The folder is then DATA itself."""
    from tfasr.corpora import Manifest

    manifest = Manifest.read(data)

    from tfasr.data.shards import write_shards

    index = write_shards(
        manifest,
        folder,
        shard_seconds=shard_seconds,
        sample_rate=sample_rate,
        on_bad_clip="error" if strict else "skip",
        progress=lambda clips: progress(clips, "Sharding"),
    )
    logger.info("Wrote %d of %d utterances. The index is %s", len(index), len(manifest), index.source)
