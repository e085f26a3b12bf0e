"""Choosing a language model's weight and the word bonus on a dev set."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tfasr.config.decoding import DEFAULT_BEAM_SIZE, DecodingSettings
from tfasr.corpora import Utterance
from tfasr.errors import ConfigError
from tfasr.evaluation.clips import Clips, Progress
from tfasr.inference.runner import encode
from tfasr.language_models import make_scorer
from tfasr.models import SpeechModel
from tfasr.scoring import ErrorCounts, word_errors

logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    settings: DecodingSettings
    counts: ErrorCounts  # of words, after the tokenizer's normalization


def tune_weights(
    model: SpeechModel,
    utterances: Sequence[Utterance],
    settings: DecodingSettings,
    *,
    lm_weights: Iterable[float],
    word_bonuses: Iterable[float],
    progress: Progress = iter,
) -> list[Trial]:
    """Tries each weight of `settings.lm` with each bonus, encoding every clip once.

    The fewest errors come first, and among equals the settings that change the model's own scores least.
    """
    if not settings.lm:
        logger.warning("No language model is set, so only the word bonus is tuned.")
        lm_weights = [0.0]
    settings = settings.replace(beam_size=settings.beam_size or DEFAULT_BEAM_SIZE)
    bonuses = list(word_bonuses)
    grid = [settings.replace(lm_weight=weight, word_bonus=bonus) for weight in lm_weights for bonus in bonuses]
    if not grid:
        raise ConfigError("Tuning needs at least one LM weight and one word bonus to try.")
    tokenizer, head = model.tokenizer, model.head(settings)
    loaded = make_scorer(settings.replace(lm_weight=1.0, word_bonus=1.0), tokenizer)
    scorers = [loaded and loaded.reweighted(lm_weight=each.lm_weight, word_bonus=each.word_bonus) for each in grid]

    totals = [ErrorCounts()] * len(grid)
    for utterance, samples in Clips(utterances, model.sample_rate, strict=False, progress=progress):
        encoded = encode(model, samples)
        reference = tokenizer.normalize(utterance.text)
        for index, (candidate, scorer) in enumerate(zip(grid, scorers, strict=True)):
            best = head.search(encoded, candidate, scorer)[0]
            totals[index] += word_errors(reference, tokenizer.normalize(tokenizer.decode(best.tokens)))
    trials = map(Trial, grid, totals)
    return sorted(trials, key=lambda each: (each.counts.errors, each.settings.lm_weight, abs(each.settings.word_bonus)))
