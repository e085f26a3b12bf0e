"""`tfasr score`, and the flags and output that `tfasr evaluate` shares with it."""

import json
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
By = Annotated[
    list[str] | None,
    typer.Option("--by", metavar="FIELD", help="Break the WER down by a field, such as speaker. May be repeated."),
]
NORMALIZE_HELP = "Applied to both sides: lower, upper or punctuation, joined by commas, or none."


def normalization_steps(flag: str) -> tuple[str, ...]:
    from tfasr.text import check_normalization

    return check_normalization([] if flag == "none" else flag.replace(",", " ").split())


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    from tfasr.scoring import format_summary

    print(json.dumps(summary) if as_json else format_summary(summary))


def score(
    ref: Annotated[str, typer.Argument(help="References: a manifest, a table, `id words` lines or a corpus's folder.")],
    hyp: Annotated[str, typer.Argument(help="Hypotheses, in the same forms. `pred_text` is read before `text`.")],
    as_json: AsJson = False,
    normalize: Annotated[str, typer.Option(metavar="STEPS", help=NORMALIZE_HELP)] = "none",
    by: By = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="HYP", help="Another system's hypotheses, for a paired test.")
    ] = None,
) -> None:
    """Score transcripts against references, matched by id."""
    from tfasr import storage
    from tfasr.scoring import Score, Transcripts

    steps = normalization_steps(normalize)
    if storage.is_dir(ref):
        from tfasr.corpora import Manifest
        from tfasr.scoring.scores import fields_of

        references = Transcripts([(each.line, fields_of(each)) for each in Manifest.read(ref)], source=ref)
    else:
        references = Transcripts.read(ref)

    def scored(path: str) -> tuple[Score, dict[str, list[str]]]:
        pairs, missing, extra = references.match(Transcripts.read(path, recognized=True))
        return Score(pairs, normalization=steps), {"missing_ids": missing, "extra_ids": extra}

    result, unmatched = scored(hyp)
    summary = result.summary(by=by or ()) | unmatched
    if baseline is not None:
        other, unmatched = scored(baseline)
        summary["baseline"] = result.compare(other) | unmatched
    print_summary(summary, as_json)
