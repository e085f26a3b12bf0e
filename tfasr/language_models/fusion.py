"""Shallow fusion: the language models, the word bonus and the phrases as one weighted scorer."""

import functools
import io
import os
from typing import TYPE_CHECKING, Any, cast

from tfasr import storage
from tfasr.config.decoding import DecodingSettings
from tfasr.language_models.neural import NeuralLm, NeuralScorer, is_neural_lm
from tfasr.language_models.ngram import NgramModel, is_ngram_arrays
from tfasr.language_models.ngram_scorers import TokenNgramScorer, WordNgramScorer, is_over_tokens
from tfasr.language_models.phrases import PhraseScorer, spell_phrases

if TYPE_CHECKING:
    from tfasr.tokenizers import Tokenizer

_LARGE_FILE_BYTES = 1 << 20


def load_lm(path: str | os.PathLike[str]) -> NgramModel | NeuralLm:
    """Reads an n-gram or a neural language model. The file is opened once, so it may be a pipe.

    Args:
        path: an ARPA file, gzipped or not, or a neural LM from `tfasr lm train`, under any name.

    Returns:
        The model.
    """
    with storage.open_read(path) as file:
        stream: Any = io.BufferedReader(cast(Any, file))
        if is_ngram_arrays(stream.peek()):
            return NgramModel.from_bytes(path, stream.read())
        return NeuralLm.load(path, stream.read()) if is_neural_lm(stream.peek()) else _read_arpa(path, stream)


def stored_form(path: str) -> bytes:
    """A language model as a model's file holds it: a large ARPA file as arrays, and any other as it is."""
    data = storage.read_bytes(path)
    if len(data) < _LARGE_FILE_BYTES or is_ngram_arrays(data[:100]) or is_neural_lm(data):
        return data
    return _read_arpa(path, io.BytesIO(data)).to_bytes()


def _read_arpa(path: str | os.PathLike[str], file: Any) -> NgramModel:
    from tfasr.language_models.arpa import read_arpa  # pyarrow is slow to import

    return read_arpa(path, file)


def make_scorer(settings: DecodingSettings, tokenizer: "Tokenizer") -> "WeightedSum | None":
    """Builds the scorer for a beam search. Each call reads the language models anew, so keep the result.

    Args:
        settings: name the language models, the word bonus and the phrases, with their weights.
        tokenizer: the speech model's.

    Returns:
        Their weighted sum, or None if the settings have none of them.
    """
    return Scorers(tokenizer).make(settings)


class Scorers:
    """Makes one tokenizer's scorers. It keeps the latest language models, so new phrases or weights reload none."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._load = functools.lru_cache(4)(self._load_scorer)

    def make(self, settings: DecodingSettings) -> "WeightedSum | None":
        phrases = spell_phrases(settings.phrases, self._tokenizer) if settings.phrase_boost else []
        scorers: dict[str, Any] = {}
        for field in DecodingSettings.FILE_FIELDS:
            if (path := getattr(settings, field)) and getattr(settings, weight := f"{field}_weight"):
                # A local file may have been trained again. Asking a remote store at each call would be slow.
                stamp = None if storage.is_remote(path) else storage.stamp(path)
                scorers[weight] = scorer = self._load(path, stamp, settings.lm_temperature)
                if phrases and isinstance(scorer, WordNgramScorer):
                    scorers[weight] = scorer.with_words(" ".join(phrases).split())
        if settings.word_bonus:
            scorers["word_bonus"] = self._word_counter
        weights = {name: getattr(settings, name) for name in scorers}
        if phrases:
            scorers["phrases"] = PhraseScorer(phrases, self._tokenizer, boost=settings.phrase_boost)
            weights["phrases"] = 1.0
        return WeightedSum(scorers, weights) if scorers else None

    @functools.cached_property
    def _word_counter(self) -> "WordCounter":
        return WordCounter(self._tokenizer)

    def _load_scorer(self, path: str, stamp: str | None, temperature: float) -> Any:
        model = load_lm(path)
        if isinstance(model, NeuralLm):
            return NeuralScorer(model, self._tokenizer, source=path, temperature=temperature)
        return (TokenNgramScorer if is_over_tokens(model) else WordNgramScorer)(model, self._tokenizer, source=path)


class WordCounter:
    """Scores 1 for each word, as it begins. The state says whether a word is in progress."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.steps = {state: [_count_words(state, piece) for piece in tokenizer.piece_bytes] for state in (False, True)}

    def start(self) -> bool:
        return False

    def step(self, state: bool, token: int) -> tuple[bool, float]:
        return self.steps[state][token]

    def finish(self, state: bool) -> float:
        return 0.0


def _count_words(in_word: bool, piece: bytes) -> tuple[bool, float]:
    if not piece:
        return in_word, 0.0
    continues = in_word and not piece.startswith(b" ")
    return not piece.endswith(b" "), float(len(piece.split()) - continues)


class WeightedSum:
    """A `tfasr.decoding.Scorer` made of others. Each scorer and weight is keyed by the name of the weight's setting."""

    def __init__(self, scorers: dict[str, Any], weights: dict[str, float]) -> None:
        self.scorers = scorers
        self.weights = weights
        names = list(scorers)
        # A search takes thousands of steps, and a chain of terms takes them faster than a loop over a list.
        chain: _Term | _Sum = _Term(scorers[names[0]], weights[names[0]])
        for name in names[1:]:
            chain = _Sum(chain, scorers[name], weights[name])
        self.start, self.step, self.finish = chain.start, chain.step, chain.finish

    def respell(self, text: str) -> str:
        """The text with its phrases in the user's letter case."""
        return self.scorers["phrases"].respell(text) if "phrases" in self.scorers else text

    def settled_length(self, text: str) -> int:
        """How many of the first characters `respell` will not change again, whatever follows."""
        return self.scorers["phrases"].settled_length(text) if "phrases" in self.scorers else len(text)


class _Term:
    """One scorer times its weight."""

    def __init__(self, scorer: Any, weight: float) -> None:
        self._scorer, self._weight = scorer, weight

    def start(self) -> Any:
        return self._scorer.start()

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        state, gain = self._scorer.step(state, token)
        return state, self._weight * gain

    def finish(self, state: Any) -> float:
        return self._weight * self._scorer.finish(state)


class _Sum:
    """Adds one weighted scorer to a chain of others. Its state is the pair of their states."""

    def __init__(self, others: "_Term | _Sum", scorer: Any, weight: float) -> None:
        self._others, self._scorer, self._weight = others, scorer, weight

    def start(self) -> Any:
        return self._others.start(), self._scorer.start()

    def step(self, state: Any, token: int) -> tuple[Any, float]:
        others, total = self._others.step(state[0], token)
        own, gain = self._scorer.step(state[1], token)
        return (others, own), total + self._weight * gain

    def finish(self, state: Any) -> float:
        return self._others.finish(state[0]) + self._weight * self._scorer.finish(state[1])
