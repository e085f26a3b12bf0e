"""One self-contained HTML page about a score."""

import base64
import bisect
import io
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
import soundfile

from tfasr import storage
from tfasr.errors import AudioError, safe_message, without_secrets
from tfasr.scoring import Pair, Score
from tfasr.scoring.counts import align_words
from tfasr.scoring.summary import counted

logger = logging.getLogger(__name__)

PLAYABLE, PLAYABLE_SECONDS, PLAYBACK_RATE = 20, 30, 16_000
_CONFUSIONS = 50
_DURATION_EDGES = (0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 15, 20, 30, 60)


def write_report(
    path: storage.PathLike,
    score: Score,
    *,
    title: str,
    summary: Mapping[str, Any],
    durations: Sequence[float],
    load_audio: Callable[[int, int], np.ndarray],
    baseline: Score | None = None,
) -> None:
    """Writes the page. `load_audio(index, sample_rate)` gives the samples of `score.pairs[index]`."""
    counts = score.by_utterance
    order = sorted(range(len(counts)), key=lambda index: (-counts[index].errors, -counts[index].rate))
    playable = {index: _audio_url(load_audio, index) for index in order[:PLAYABLE] if counts[index].errors}
    rows = []
    for index in order:
        pair = score.pairs[index]
        rows.append(
            {
                "id": without_secrets(pair.id),
                "speaker": without_secrets(str(pair.fields.get("speaker") or "")),
                "seconds": round(durations[index], 2),
                "errors": counts[index].errors,
                "wer": round(counts[index].rate, 4),
                "words": _alignment(pair),
                "audio": playable.get(index),
            }
        )
        if baseline:
            change = counts[index].errors - baseline.by_utterance[index].errors
            is_same = baseline.pairs[index].hypothesis == pair.hypothesis
            rows[-1] |= {"change": change, "before": None if is_same else _alignment(baseline.pairs[index])}
    has_speakers = any(row["speaker"] for row in rows)
    fields = [*summary.get("by", {}), *["speaker"] * has_speakers]

    def plots(score: Score) -> dict[str, Any]:
        return {name: score.breakdown(name) for name in fields} | {"duration": _by_duration(score, durations)}

    templates = jinja2.Environment(loader=jinja2.PackageLoader("tfasr.evaluation", "page"), autoescape=True)
    page = templates.get_template("report.html").render(
        counted=counted,
        title=safe_message(title),
        summary=summary,
        rows=rows,
        plots=plots(score),
        plots_before=baseline and plots(baseline),
        confusions=score.confusions().most_common(_CONFUSIONS),
        has_speakers=has_speakers,
    )
    storage.write_bytes(path, page.encode(errors="replace"))


def _alignment(pair: Pair) -> list[str | tuple[str, str]]:
    return [said if said == heard else (said, heard) for said, heard in align_words(pair.reference, pair.hypothesis)]


def _by_duration(score: Score, durations: Sequence[float]) -> dict[str, dict[str, Any]]:
    bins = [bisect.bisect_right(_DURATION_EDGES, seconds) - 1 for seconds in durations]
    names = [f"{low:g} to {high:g} s" for low, high in itertools.pairwise(_DURATION_EDGES)]
    names.append(f"{_DURATION_EDGES[-1]:g} s and more")
    groups = score.totals_by([names[index] for index in bins])
    return {name: groups[name] for name in names if name in groups}


def _audio_url(load_audio: Callable[[int, int], np.ndarray], index: int) -> str | None:
    """The clip as an MP3, which every browser plays."""
    try:
        samples = load_audio(index, PLAYBACK_RATE)[: PLAYABLE_SECONDS * PLAYBACK_RATE]
    except AudioError as error:
        logger.warning("The report will not play this clip. %s", error)
        return None
    if not samples.size:
        return None
    soundfile.write(file := io.BytesIO(), samples.clip(-1, 1), PLAYBACK_RATE, format="MP3")
    return "data:audio/mpeg;base64," + base64.b64encode(file.getvalue()).decode()
