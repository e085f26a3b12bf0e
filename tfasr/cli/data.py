"""`tfasr data`: convert, check, download and shard corpora."""

import logging
from typing import Annotated, Any

import typer

from tfasr import storage
from tfasr.cli import preparing
from tfasr.cli.arguments import DATA_HELP, AsJson, Data, Overrides, Strict
from tfasr.cli.console import progress, show
from tfasr.cli.path_checks import check_output_folder, check_outputs
from tfasr.errors import ConfigError

logger = logging.getLogger(__name__)

app = typer.Typer(help="Convert, check, download, label, cut, split and shard corpora.", no_args_is_help=True)
for _command in (preparing.label, preparing.cut, preparing.split):
    app.command()(_command)


@app.command()
def convert(
    data: Data,
    output: Annotated[str, typer.Argument(metavar="OUT.jsonl", help="The manifest to write.")],
) -> None:
    """Write any corpus as a JSON Lines manifest. Text is kept as it is."""
    from tfasr.corpora import Manifest

    manifest = Manifest.read(data)
    check_outputs([output], [manifest])
    public = Manifest(row.without_secrets() for row in manifest)
    public.write(output)
    if changed := sum(old.audio_filepath != new.audio_filepath for old, new in zip(manifest, public, strict=True)):
        logger.warning("%d addresses are written without their login or query, which may hold a secret.", changed)
    logger.info("Wrote %d utterances to %s", len(manifest), output)


@app.command()
def check(
    data: Annotated[
        list[str] | None, typer.Argument(metavar="DATA...", help=f"{DATA_HELP} Several are compared.")
    ] = None,
    config: Annotated[
        str | None,
        typer.Option("--config", "-c", help="Check against this recipe, a file or name. DATA defaults to its sets."),
    ] = None,
    override: Overrides = None,
    model: Annotated[str | None, typer.Option(help="Check against this trained model, not an export.")] = None,
    as_json: AsJson = False,
) -> None:
    """Decode every clip, describe the corpus, and name what is wrong. Exits with 1 if a clip cannot be read."""
    from tfasr.cli import corpus_report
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
        from tfasr.corpora.mixing import corpus_list
        from tfasr.training.assembly import build_model

        recipe = read_recipe(config, overrides=override or ())
        paths = [*(corpus.path for corpus in corpus_list(recipe.data.train)), *recipe.data.validation.values()]
        manifests = manifests or list(map(Manifest.read, paths))
        target = build_model(recipe)
    elif model:
        from tfasr.loading import load

        target = load(model)
    report = check_corpus(manifests, model=target, progress=progress)
    print(corpus_report.as_json(report) if as_json else corpus_report.as_text(report))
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
    """Fetch a public corpus. It gets a train.jsonl, dev.jsonl and test.jsonl. A broken download resumes."""
    from tfasr.corpora.downloads import download_corpus

    folder = folder or f"data/{name}"
    if not storage.is_remote(folder):  # which is refused below, without asking the store
        check_output_folder(folder)
    for manifest in download_corpus(name, folder, parts=part or (), mirror=mirror, progress=progress):
        show(f"{manifest.source}: {len(manifest)} utterances")


@app.command()
def shard(
    data: Data,
    folder: Annotated[str, typer.Argument(help="Where the shards and their index go: a path or URL.")],
    shard_seconds: Annotated[float, typer.Option(min=0, help="The audio in each shard.")] = 3600,
    sample_rate: Annotated[int | None, typer.Option(min=1000, help="Resample once, here.")] = None,
    strict: Strict = False,
) -> None:
    """Write a corpus as TFRecord shards to stream from. The folder is then DATA itself. A rerun resumes."""
    from tfasr.corpora import Manifest

    manifest = Manifest.read(data)
    check_output_folder(folder)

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
