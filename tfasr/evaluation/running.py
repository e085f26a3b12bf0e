"""Recognizing a corpus, scoring the result and writing it."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfasr import storage
from tfasr.corpora import Manifest, Utterance
from tfasr.corpora.transcript_files import read_transcripts
from tfasr.errors import DataError, StorageError, without_secrets
from tfasr.evaluation.clips import Clips, Progress
from tfasr.evaluation.report import write_report
from tfasr.inference import Recognizer
from tfasr.inference.runner import is_full_pool
from tfasr.runtime import ExportedModel
from tfasr.scoring import Pair, Score
from tfasr.scoring.collapse import Samples
from tfasr.scoring.scores import fields_of
from tfasr.scoring.summary import normalization_hint
from tfasr.scoring.transcripts import Transcripts
from tfasr.text import Step, check_steps

if TYPE_CHECKING:
    from tfasr.models import BaseModel

logger = logging.getLogger(__name__)

_SAVING_SHARE = 0.02  # of the running time, at most, goes into saving unfinished hypotheses


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. The first three fields have an entry for each readable clip, in the corpus's order."""

    utterances: Sequence[Utterance]
    hypotheses: Sequence[str]  # as recognized, before normalization
    durations: Sequence[float]
    score: Score
    unreadable: Sequence[str]  # ids
    recognition_seconds: float
    loss: float | None
    loss_utterances: int
    corpus: Sequence[Utterance]  # the unreadable clips too
    baseline: Score | None = None  # another system's, on the same clips

    def summary(self, *, by: Iterable[str] = ()) -> dict[str, Any]:
        """Summarizes the error rates, the loss and the speed.

        Args:
            by: fields, such as "speaker", to break the WER down by.

        Returns:
            What `tfasr evaluate --json` prints.
        """
        audio_seconds = sum(self.durations)
        figures = {
            "unreadable": list(self.unreadable),
            "loss": self.loss,
            "loss_utterances": self.loss_utterances,
            "audio_seconds": audio_seconds,
            "real_time_factor": self.recognition_seconds / audio_seconds if audio_seconds else None,
        }
        compared = {"baseline": self.score.compare(self.baseline)} if self.baseline else {}
        return without_secrets(self.score.summary(by=by) | figures | compared)

    def write_hypotheses(self, path: storage.PathLike) -> None:
        """Writes the corpus as a manifest in which each row has its `pred_text`.

        Args:
            path: the JSON Lines file. Unreadable clips are marked in it, so that `tfasr score` leaves them out.
        """
        _write_rows(path, self.corpus, dict(zip(self.utterances, self.hypotheses, strict=True)))

    def write_report(self, path: storage.PathLike, *, title: str = "Evaluation", by: Iterable[str] = ()) -> None:
        """Writes one HTML page about the errors, which holds the audio of the worst utterances.

        Args:
            path: the HTML file.
            title: the page's heading.
            by: fields, such as "speaker", to plot the WER by.
        """
        write_report(
            path,
            self.score,
            title=title,
            summary=self.summary(by=by),
            durations=self.durations,
            baseline=self.baseline,
            load_audio=lambda index, sample_rate: self.utterances[index].load(sample_rate),
        )


def evaluate(
    model: "Recognizer | BaseModel | ExportedModel | storage.PathLike",
    data: Sequence[Utterance] | storage.PathLike,
    *,
    normalization: Step | Iterable[Step] | None = None,
    loss: bool = True,
    strict: bool = False,
    progress: Progress = iter,
    output: storage.PathLike | None = None,
    baseline: Evaluation | storage.PathLike | None = None,
) -> Evaluation:
    """Recognizes and scores every readable clip of a corpus.

    Args:
        model: a `Recognizer`, or a model or its path.
        data: utterances, or a path that `Manifest.read` takes.
        normalization: the steps applied to both sides, as names or functions. By default they are the tokenizer's.
        loss: whether to compute the loss too, in a second pass. An export has none.
        strict: whether an unreadable clip is an error, instead of being skipped with a warning.
        progress: wraps the utterances, as a progress bar does.
        output: where to write the hypotheses. The finished rows are kept if the evaluation is interrupted.
        baseline: another system's evaluation or hypotheses file, for a paired test in the summary and the report.

    Returns:
        The hypotheses, their score, the loss and the speed.
    """
    utterances = Manifest.read(data) if isinstance(data, str | os.PathLike) else data
    before = None if baseline is None else _baseline_texts(baseline, utterances)
    recognizer = model if isinstance(model, Recognizer) else Recognizer(model)
    rate = recognizer.model.sample_rate
    steps = check_steps(recognizer.model.tokenizer.normalization if normalization is None else normalization)
    if repeated := [name for name, count in Counter(row.id for row in utterances).items() if count > 1]:
        logger.warning("%d ids are duplicated, and every row is scored: %s", len(repeated), ", ".join(repeated[:5]))
    clips = Clips(utterances, rate, strict=strict, progress=progress)
    kept: list[Utterance] = []
    hypotheses: list[str] = []
    durations: list[float] = []
    seconds = 0.0
    with _HypothesisFile(output, utterances) as file:
        for pool in _pools(clips, rate, recognizer.batch_size):
            rows, recordings = zip(*pool, strict=True)
            if not kept:  # the first call traces the model, which is no part of its speed
                recognizer.transcribe(max(recordings, key=len)[: 5 * rate], sample_rate=rate)
            start = time.perf_counter()
            texts = [transcript.text for transcript in recognizer.transcribe(list(recordings), sample_rate=rate)]
            seconds += time.perf_counter() - start
            kept += rows
            hypotheses += texts
            durations += [len(samples) / rate for samples in recordings]
            file.add(zip(rows, texts, strict=True), finished=len(kept) + len(clips.unreadable))
    pairs = (Pair(row.id, row.text, text, fields_of(row)) for row, text in zip(kept, hypotheses, strict=True))
    score = Score(pairs, normalization=steps)
    _warn_of_misleading_score(score, chose_normalization=normalization is not None and bool(steps))
    # A longer clip was recognized in pieces, and whole it might not fit in memory.
    whole = [row for row, duration in zip(kept, durations, strict=True) if 0 < duration <= recognizer.max_seconds]
    mean_loss, counted = _loss(recognizer, whole) if loss and whole else (None, 0)
    result = Evaluation(kept, hypotheses, durations, score, clips.unreadable, seconds, mean_loss, counted, utterances)
    if before is None:
        return result
    pairs = (Pair(row.id, row.text, before.get(row, ""), fields_of(row)) for row in kept)
    return dataclasses.replace(result, baseline=Score(pairs, normalization=steps))


def _baseline_texts(baseline: Evaluation | storage.PathLike, utterances: Sequence[Utterance]) -> dict[Utterance, str]:
    """The other system's hypotheses. Unless it ran on these very clips, they are matched by id."""
    if isinstance(baseline, Evaluation):
        if list(baseline.corpus) == list(utterances):
            return dict(zip(baseline.utterances, baseline.hypotheses, strict=True))
        source, unreadable = "The baseline", baseline.unreadable
        texts = dict(zip((without_secrets(row.id) for row in baseline.utterances), baseline.hypotheses, strict=True))
    else:
        source, rows = storage.join(baseline), read_transcripts(baseline, recognized=True)
        transcripts = Transcripts(rows, source=source, recognized=True)
        texts, unreadable = transcripts.texts, transcripts.unreadable
    ids = Counter(without_secrets(row.id) for row in utterances)
    if repeated := [name for name, count in ids.items() if count > 1]:
        raise DataError(
            f"{source} is matched with the corpus by id, and the corpus has '{repeated[0]}' twice. "
            "Rename one, or give the other model itself as the baseline."
        )
    if missing := [name for name in ids if name not in texts and name not in unreadable]:
        raise DataError(f"{source} lacks {len(missing)} of the clips, such as {missing[0]}. Run it on the same corpus.")
    return {row: texts.get(without_secrets(row.id), "") for row in utterances}


class _HypothesisFile:
    """Saves the rows as they finish, so that they outlast an error, Ctrl-C or a kill. The path may be None."""

    def __init__(self, path: storage.PathLike | None, corpus: Sequence[Utterance]) -> None:
        self._path, self._corpus = path and storage.join(path), corpus
        self._hypotheses: dict[Utterance, str] = {}
        self._finished, self._next_save = 0, 0.0
        self._partial_path = None if not path or storage.is_device(path) else self._path
        if self._partial_path and storage.exists(self._partial_path):  # an earlier result waits for a complete one
            stem, extension = os.path.splitext(self._partial_path)
            names = (f"{stem}.unfinished{f'-{number}' * (number > 1)}{extension}" for number in itertools.count(1))
            self._partial_path = next(itertools.filterfalse(storage.exists, names))

    def add(self, hypotheses: Iterable[tuple[Utterance, str]], *, finished: int) -> None:
        self._hypotheses.update(hypotheses)
        self._finished = finished
        if self._partial_path and finished < len(self._corpus) and (start := time.monotonic()) >= self._next_save:
            _write_rows(self._partial_path, self._corpus[:finished], self._hypotheses)
            self._next_save = start + (time.monotonic() - start) / _SAVING_SHARE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._path and not error_type:
            _write_rows(self._path, self._corpus, self._hypotheses)
            if self._partial_path and self._partial_path != self._path:
                storage.remove(self._partial_path)
        elif self._path and self._finished:
            with contextlib.suppress(StorageError):  # the first fault is the one to report
                _write_rows(path := self._partial_path or self._path, self._corpus[: self._finished], self._hypotheses)
                logger.warning("Stopped after %d of %d rows, which are in %s.", self._finished, len(self._corpus), path)


def _write_rows(path: storage.PathLike, corpus: Iterable[Utterance], hypotheses: Mapping[Utterance, str]) -> None:
    rows = []
    for row in corpus:
        public = row.without_secrets()
        extra = {name: value for name, value in public.extra.items() if name != "unreadable"}
        extra |= {"pred_text": hypotheses[row]} if row in hypotheses else {"pred_text": "", "unreadable": True}
        rows.append(dataclasses.replace(public, extra=extra))
    Manifest(rows).write(path)


def _warn_of_misleading_score(score: Score, *, chose_normalization: bool) -> None:
    samples = Samples()
    samples.add([(pair.reference, pair.hypothesis) for pair in score.pairs])
    if warning := samples.collapse_warning():
        logger.warning("%s It may be undertrained, or the audio may be silent.", warning)
    elif not chose_normalization and (hint := normalization_hint(Score(score.pairs))):
        logger.warning("%s", hint)


def _pools(clips: Clips, sample_rate: int, batch_size: int | None) -> Iterator[list[tuple[Utterance, np.ndarray]]]:
    pool, seconds = [], 0.0
    for utterance, samples in clips:
        pool.append((utterance, samples))
        seconds += len(samples) / sample_rate
        if is_full_pool(len(pool), seconds, batch_size):
            yield pool
            pool, seconds = [], 0.0
    if pool:
        yield pool


def _loss(recognizer: Recognizer, utterances: list[Utterance]) -> tuple[float | None, int]:
    """The mean loss as validation computes it, and how many clips it is over."""
    model = recognizer.model
    if isinstance(model, ExportedModel):
        return None, 0
    from tfasr.data import make_dataset  # which needs TensorFlow

    limit = (
        {"batch_size": recognizer.batch_size} if recognizer.batch_size else {"batch_seconds": recognizer.max_seconds}
    )
    by_length = Manifest(sorted(utterances, key=lambda row: row.duration or 0))
    dataset = make_dataset(by_length, model.tokenizer, sample_rate=model.sample_rate, **limit)
    unalignable_before = model.unalignable_clips
    loss = float(model.evaluate(dataset, verbose=0, return_dict=True)["loss"])
    counted = len(utterances) - (model.unalignable_clips - unalignable_before)
    if counted and not math.isfinite(loss):
        logger.warning("The loss is %s: the model's outputs are not finite.", loss)
    return (loss, counted) if math.isfinite(loss) else (None, 0)
