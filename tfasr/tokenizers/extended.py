"""A pretrained model's vocabulary with more characters at its end, so that every id keeps its meaning."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, Self

from tfasr import registry
from tfasr.errors import ConfigError
from tfasr.tokenizers.base import Tokenizer, training_texts


class ExtendedTokenizer(Tokenizer):
    """Encodes as `base` does, and spells what is unknown to that with one new token for each character.

    Args:
        base: the tokenizer whose ids are kept.
        characters: those of the new ids, in order.
    """

    def __init__(self, base: Tokenizer, characters: str) -> None:
        self.base, self.characters = base, characters
        pieces = [*base.piece_bytes, *(character.encode() for character in characters)]
        super().__init__(pieces, base.unknown_id, base.normalization)
        self._ids = {character: index for index, character in enumerate(characters, base.vocab_size)}
        self._is_unknown = functools.cache(lambda character: base.unknown_id in base.encode(character))

    @classmethod
    def extend(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        """Adds the characters that a tokenizer cannot spell.

        Args:
            tokenizer: the one to start from.
            texts: the training transcripts.

        Returns:
            A tokenizer whose first ids are the given one's, or that one itself if it lacks nothing.
        """
        words = {word for text in training_texts(texts, tokenizer.normalization) for word in text.split()}
        misspelled = [word for word in words if tokenizer.unknown_id in tokenizer.encode(word)]
        missing = "".join(c for c in sorted(set().union(*misspelled)) if tokenizer.unknown_id in tokenizer.encode(c))
        if not missing:
            return tokenizer
        if isinstance(tokenizer, ExtendedTokenizer):
            return cls(tokenizer.base, tokenizer.characters + missing)
        if not registry.name_of(type(tokenizer)):
            raise ConfigError(f'To extend a {type(tokenizer).__name__}, decorate it with @tfasr.register("a_name").')
        return cls(tokenizer, missing)

    def encode(self, text: str) -> list[int]:
        ids = self.base.encode(text)
        if self.unknown_id not in ids:
            return ids
        # Each run of unknown ids stands for the next run of unknown characters, whatever its length.
        runs = ["".join(run) for unknown, run in itertools.groupby(self.normalize(text), self._is_unknown) if unknown]
        groups = [(unknown, list(run)) for unknown, run in itertools.groupby(ids, self.unknown_id.__eq__)]
        if sum(unknown for unknown, _ in groups) != len(runs):
            return ids
        spelled = ([self._ids.get(character, self.unknown_id) for character in run] for run in runs)
        return [token for unknown, run in groups for token in (next(spelled) if unknown else run)]

    def get_config(self) -> dict[str, Any]:
        base = {"type": registry.name_of(type(self.base)), "config": self.base.get_config()}
        return {"base": base, "characters": self.characters, "normalization": list(self.normalization)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        base = registry.find("tokenizer", config["base"]["type"]).from_config(config["base"]["config"])
        return cls(with_normalization(base, config["normalization"]), config["characters"])


def with_normalization(tokenizer: Tokenizer, steps: Iterable[str]) -> Tokenizer:
    """The same vocabulary with other normalization steps."""
    if (steps := tuple(steps)) == tokenizer.normalization:
        return tokenizer
    if "normalization" not in (config := tokenizer.get_config()):
        raise ConfigError(f"A {type(tokenizer).__name__} takes no normalization. Remove tokenizer.normalization.")
    return type(tokenizer).from_config({**config, "normalization": list(steps)})
