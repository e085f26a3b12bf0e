"""Builds the one scorer that decoding settings describe."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tfasr.config.decoding import DecodingSettings
from tfasr.language_models.arpa import NgramModel, read_arpa
from tfasr.language_models.bonuses import PhraseScorer, WordCounter, spell_phrases
from tfasr.language_models.neural import NeuralLm, NeuralScorer, is_neural_lm
from tfasr.language_models.ngram_scorers import TokenNgramScorer, WordNgramScorer, is_over_tokens

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer


class WeightedSum:
    """A `tfasr.decoding.Scorer` made of others. Each scorer and weight is keyed by the name of the weight's setting."""

    def __init__(self, scorers: dict[str, Any], weights: dict[str, float]) -> None:
        self._scorers = scorers
        self._weights = weights
        self._parts = [(scorer, weights[name]) for name, scorer in scorers.items() if weights[name]]
        # Paths that differ only in their past meet in the same state, except in a neural LM, which forgets nothing.
        is_neural = any(isinstance(scorer, NeuralScorer) for scorer, _ in self._parts)
        self.step = self._step if is_neural else lru_cache(1 << 14)(self._step)

    def reweighted(self, **weights: float) -> "WeightedSum":
        """The same scorers, which are costly to load, under other weights."""
        return WeightedSum(self._scorers, self._weights | weights)

    def start(self) -> tuple[Any, ...]:
        return tuple(scorer.start() for scorer, _ in self._parts)

    def _step(self, state: tuple[Any, ...], token: int) -> tuple[tuple[Any, ...], float]:
        following = []
        total = 0.0
        for (scorer, weight), part in zip(self._parts, state, strict=True):
            part, gain = scorer.step(part, token)
            following.append(part)
            total += weight * gain
        return tuple(following), total

    def finish(self, state: tuple[Any, ...]) -> float:
        return sum(weight * scorer.finish(part) for (scorer, weight), part in zip(self._parts, state, strict=True))


def load_lm(path: str | os.PathLike[str]) -> NgramModel | NeuralLm:
    """Reads either kind of language model, whatever the file's name."""
    return NeuralLm.load(path) if is_neural_lm(path) else read_arpa(path)


def make_scorer(settings: DecodingSettings, tokenizer: "Tokenizer") -> WeightedSum | None:
    """The settings' language models, word bonus and phrases together, or None if they have none.

    Each call reads the files anew, so keep the result.
    """
    phrases = spell_phrases(settings.phrases, tokenizer) if settings.phrase_boost else []
    scorers: dict[str, Any] = {}
    if settings.lm and settings.lm_weight:
        scorers["lm_weight"] = _lm_scorer(settings.lm, tokenizer, settings.lm_temperature, phrases)
    if settings.second_lm and settings.second_lm_weight:
        scorers["second_lm_weight"] = _lm_scorer(settings.second_lm, tokenizer, settings.lm_temperature, phrases)
    if settings.word_bonus:
        scorers["word_bonus"] = WordCounter(tokenizer)
    weights = {name: getattr(settings, name) for name in scorers}
    if phrases:
        scorers["phrases"] = PhraseScorer(phrases, tokenizer, boost=settings.phrase_boost)
        weights["phrases"] = 1.0
    return WeightedSum(scorers, weights) if scorers else None


def _lm_scorer(path: str, tokenizer: "Tokenizer", temperature: float, phrases: list[str]) -> Any:
    model = load_lm(path)
    if isinstance(model, NeuralLm):
        return NeuralScorer(model, tokenizer, source=path, temperature=temperature)
    if is_over_tokens(model):
        return TokenNgramScorer(model, tokenizer, source=path)
    return WordNgramScorer(model, tokenizer, source=path, extra_words=" ".join(phrases).split())
