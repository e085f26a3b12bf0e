"""Builds the one scorer that decoding settings describe."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfasr.config.decoding import DecodingSettings
from tfasr.language_models.arpa import NgramModel, read_arpa
from tfasr.language_models.bonuses import PhraseScorer, WordCounter, spell_phrases
from tfasr.language_models.neural import NeuralLm, NeuralScorer, is_neural_lm
from tfasr.language_models.ngram_scorers import TokenNgramScorer, WordNgramScorer, is_over_tokens

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer


class WeightedSum:
    """A `tfasr.decoding.Scorer` made of others, each with its weight."""

    def __init__(self, parts: list[tuple[Any, float]]) -> None:
        self._parts = parts

    def start(self) -> list[Any]:
        return [scorer.start() for scorer, _ in self._parts]

    def step(self, state: list[Any], token: int) -> tuple[list[Any], float]:
        following = []
        total = 0.0
        for (scorer, weight), part in zip(self._parts, state, strict=True):
            part, gain = scorer.step(part, token)
            following.append(part)
            total += weight * gain
        return following, total

    def finish(self, state: list[Any]) -> float:
        return sum(weight * scorer.finish(part) for (scorer, weight), part in zip(self._parts, state, strict=True))


def load_lm(path: str | os.PathLike[str]) -> NgramModel | NeuralLm:
    """Reads either kind of language model, whatever the file's name."""
    return NeuralLm.load(path) if is_neural_lm(path) else read_arpa(path)


def make_scorer(
    settings: DecodingSettings, tokenizer: "Tokenizer", *, load: Callable[[str], NgramModel | NeuralLm] = load_lm
) -> WeightedSum | None:
    """The settings' language models, word bonus and phrases together, or None if they have none.

    Each call reads the files anew, unless `load` caches them.
    """
    phrases = spell_phrases(settings.phrases, tokenizer) if settings.phrase_boost else []
    parts: list[tuple[Any, float]] = []
    for path, weight in ((settings.lm, settings.lm_weight), (settings.second_lm, settings.second_lm_weight)):
        if not (path and weight):
            continue
        model = load(path)
        if isinstance(model, NeuralLm):
            parts.append((NeuralScorer(model, tokenizer, source=path, temperature=settings.lm_temperature), weight))
        elif is_over_tokens(model):
            parts.append((TokenNgramScorer(model, tokenizer, source=path), weight))
        else:
            parts.append(
                (WordNgramScorer(model, tokenizer, source=path, extra_words=" ".join(phrases).split()), weight)
            )
    if settings.word_bonus:
        parts.append((WordCounter(tokenizer), settings.word_bonus))
    if phrases:
        parts.append((PhraseScorer(phrases, tokenizer, boost=settings.phrase_boost), 1.0))
    return WeightedSum(parts) if parts else None
