"""`tfasr evaluate`."""

import contextlib
import gc
import json
import logging
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tfasr.cli.arguments import NORMALIZE_HELP, AsJson, By, Data, ModelOrExport, Precision, Strict, normalization_steps
from tfasr.cli.console import progress
from tfasr.cli.decoding_flags import decoding_files, decoding_overrides, with_decoding_flags
from tfasr.cli.path_checks import check_outputs

_ROWS_IN_A_BATCH = 16  # for --max-batches, when batches are filled by seconds
_HYPOTHESES = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|trn|hyps?)(\.gz)?$")


@with_decoding_flags()
def evaluate(
    model: ModelOrExport,
    data: Data,
    as_json: AsJson = False,
    output: Annotated[str | None, typer.Option(metavar="HYPS.jsonl", help="Write each row with its pred_text.")] = None,
    report: Annotated[str | None, typer.Option(metavar="PAGE.html", help="Write a page about the errors.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="MODEL|HYPS", help="Another model, or its --output, to compare with by a paired test."),
    ] = None,
    by: By = None,
    normalize: Annotated[
        str | None, typer.Option(metavar="STEPS", help=f"{NORMALIZE_HELP} By default the model's.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Clips in one batch.")] = None,
    max_batches: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"Only the first N batches, of {_ROWS_IN_A_BATCH} by default."),
    ] = None,
    strict: Strict = False,
    loss: Annotated[bool, typer.Option(help="Also compute the loss, in a second pass.")] = True,
    precision: Precision = "float32",
    **flags: Any,
) -> None:
    """Measure a model's error rates, loss and speed on a corpus."""
    from tfasr.corpora import Manifest
    from tfasr.scoring.scores import check_field, fields_of
    from tfasr.scoring.summary import format_summary

    steps = None if normalize is None else normalization_steps(normalize)
    decoding = decoding_overrides(**flags)
    manifest = Manifest.read(data)
    check_outputs([output, report], [model, baseline, manifest, *decoding_files(flags)])
    if max_batches:
        manifest = manifest[: max_batches * (batch_size or _ROWS_IN_A_BATCH)]
    for name in by or ():
        check_field(name, map(fields_of, manifest))

    from tfasr import evaluation
    from tfasr.inference import Recognizer
    from tfasr.loading import check_model_path

    def run(model: str, **options: Any) -> evaluation.Evaluation:
        return evaluation.evaluate(
            Recognizer(model, batch_size=batch_size, precision=precision, **decoding),
            manifest,
            normalization=steps,
            strict=strict,
            progress=lambda utterances: progress(utterances, "Recognizing"),
            **options,
        )

    before: Any = baseline
    if baseline and not _HYPOTHESES.search(baseline):
        check_model_path(model)
        with _naming_in_warnings(f"The baseline {baseline}"):
            before = run(baseline, loss=False)
        gc.collect()  # so that the two models are not in memory together
    result = run(model, loss=loss, output=output, baseline=before)
    summary = result.summary(by=by or ())
    try:
        print(json.dumps(summary) if as_json else format_summary(summary), flush=True)
    finally:  # the report is wanted even if standard output is closed
        if report:
            result.write_report(
                report, title=f"{model} on {data}" + f", against {baseline}" * bool(baseline), by=by or ()
            )


@contextlib.contextmanager
def _naming_in_warnings(name: str) -> Iterator[None]:
    def named(record: logging.LogRecord) -> bool:
        record.msg, record.args = "%s: %s", (name, record.getMessage())
        return True

    logger = logging.getLogger("tfasr.evaluation.running")
    logger.addFilter(named)
    try:
        yield
    finally:
        logger.removeFilter(named)
