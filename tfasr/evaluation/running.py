"""Recognizing a corpus and scoring the result."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfasr import storage
from tfasr.corpora import Manifest, Utterance
from tfasr.data import make_dataset
from tfasr.evaluation.clips import Clips, Progress
from tfasr.evaluation.results import Evaluation
from tfasr.exporting import ExportedModel
from tfasr.inference import Recognizer
from tfasr.inference.runner import is_full_pool
from tfasr.models import BaseModel
from tfasr.scoring import Pair, Score
from tfasr.scoring.scores import fields_of
from tfasr.text import check_normalization

logger = logging.getLogger(__name__)


def evaluate(
    model: Recognizer | BaseModel | ExportedModel | storage.PathLike,
    data: Sequence[Utterance] | storage.PathLike,
    *,
    normalization: Iterable[str] | None = None,
    loss: bool = True,
    strict: bool = False,
    progress: Progress = iter,
) -> Evaluation:
    """Recognizes and scores every readable clip. With `strict`, an unreadable one is an error.

    `model` is a `Recognizer`, or a model or its path. `data` is utterances, or a path that `Manifest.read` takes.
    `normalization` defaults to the tokenizer's. The loss comes from the model's own `evaluate`; an export has none.
    """
    utterances = Manifest.read(data) if isinstance(data, str | os.PathLike) else data
    recognizer = model if isinstance(model, Recognizer) else Recognizer(model)
    rate = recognizer.model.sample_rate
    steps = check_normalization(recognizer.model.tokenizer.normalization if normalization is None else normalization)
    if repeated := [name for name, count in Counter(each.id for each in utterances).items() if count > 1]:
        logger.warning("%d ids are duplicated, and every row is scored: %s", len(repeated), ", ".join(repeated[:5]))
    clips = Clips(utterances, rate, strict=strict, progress=progress)
    kept: list[Utterance] = []
    hypotheses: list[str] = []
    durations: list[float] = []
    seconds = 0.0
    for pool in _pools(clips, rate, recognizer.batch_size):
        recordings = [samples for _, samples in pool]
        if not kept:  # the first call traces the model, which is no part of its speed
            warm_up = max(recordings, key=len)[: 5 * rate]
            recognizer.transcribe(warm_up, sample_rate=rate)
        start = time.perf_counter()
        hypotheses += [each.text for each in recognizer.transcribe(recordings, sample_rate=rate)]
        seconds += time.perf_counter() - start
        kept += [utterance for utterance, _ in pool]
        durations += [len(samples) / rate for samples in recordings]
    pairs = (Pair(each.id, each.text, text, fields_of(each)) for each, text in zip(kept, hypotheses, strict=True))
    # A longer clip was recognized in pieces, and whole it might not fit in memory.
    whole = [each for each, duration in zip(kept, durations, strict=True) if 0 < duration <= recognizer.max_seconds]
    mean_loss, counted = _loss(recognizer, whole) if loss and whole else (None, 0)
    score = Score(pairs, normalization=steps)
    return Evaluation(kept, hypotheses, durations, score, clips.unreadable, seconds, mean_loss, counted, utterances)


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
    if not isinstance(model, BaseModel):
        return None, 0
    limit = (
        {"batch_size": recognizer.batch_size} if recognizer.batch_size else {"batch_seconds": recognizer.max_seconds}
    )
    by_length = Manifest(sorted(utterances, key=lambda each: each.duration or 0))
    dataset = make_dataset(by_length, model.tokenizer, sample_rate=model.sample_rate, **limit)
    unalignable_before = model.unalignable_clips
    loss = float(model.evaluate(dataset, verbose=0, return_dict=True)["loss"])
    counted = len(utterances) - (model.unalignable_clips - unalignable_before)
    if counted and not math.isfinite(loss):
        logger.warning("The loss is %s: the model's outputs are not finite.", loss)
    return (loss, counted) if math.isfinite(loss) else (None, 0)
