"""Builds the one scorer that decoding settings describe."""

import os
from typing import TYPE_CHECKING, Any

from tfasr.config.decoding import DecodingSettings
from tfasr.language_models.arpa import NgramModel, read_arpa
from tfasr.language_models.neural import NeuralLm, NeuralScorer, is_neural_lm
from tfasr.language_models.ngram_scorers import TokenNgramScorer, WordNgramScorer, is_over_tokens
from tfasr.language_models.phrases import PhraseScorer, spell_phrases
from tfasr.language_models.weighted_sum import WeightedSum
from tfasr.language_models.word_counter import WordCounter

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer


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
