"""Settings of the input pipeline."""

import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, PositiveFloat, model_validator

from tfasr.config.settings import Settings
from tfasr.errors import ConfigError, excerpt


class Corpus(Settings):
    """One of several training corpora."""

    path: str = Field(min_length=1)
    weight: PositiveFloat | None = None


Corpora = str | tuple[Corpus, ...] | dict[str, Corpus]


def parse_corpora(corpora: Any) -> Corpora:
    """Validates one path, or a list or dict of paths or of `{path, weight}`."""

    def parse(entry: Any, name: Any) -> Corpus:
        values = {"path": os.fspath(entry)} if isinstance(entry, str | os.PathLike) else entry
        if not isinstance(values, Mapping | Corpus):
            raise ConfigError(f"corpus {name} should be a path or {{path, weight}}, but is {excerpt(entry)}.")
        if isinstance(values, Mapping) and isinstance(values.get("path"), os.PathLike):
            values = {**values, "path": os.fspath(values["path"])}
        return Corpus.parse(values, source=f"corpus {name}")

    if not corpora or not isinstance(corpora, str | list | tuple | Mapping):
        raise ConfigError(f"give a path, a list of paths, or names with {{path, weight}}, not {excerpt(corpora)}.")
    if isinstance(corpora, str):
        return corpora
    if isinstance(corpora, Mapping) and not isinstance(corpora.get("path"), str | os.PathLike):
        return {str(name): parse(entry, f"'{name}'") for name, entry in corpora.items() if entry is not None}
    entries = [corpora] if isinstance(corpora, Mapping) else corpora
    return tuple(parse(entry, number) for number, entry in enumerate(entries, 1))


class Augmentation(Settings):
    """Random changes to training audio, applied in this order. Each is off by default; pairs are ranges."""

    speeds: tuple[float, ...] = Field(default=(1.0,), min_length=1)
    silence_seconds: float = Field(default=0.0, ge=0, le=60)  # the most that is added to either side
    silence_probability: float = Field(default=0.5, ge=0, le=1)
    impulse_responses: str | None = None  # a manifest
    impulse_probability: float = Field(default=0.3, ge=0, le=1)
    noise: str | None = None  # a manifest; without one, noise is synthetic
    noise_probability: float = Field(default=0.0, ge=0, le=1)
    snr_db: tuple[float, float] = (10.0, 40.0)
    gain_db: tuple[float, float] = (0.0, 0.0)
    join: int = Field(default=1, ge=1, le=100)  # the most clips that are joined end to end
    no_speech: float = Field(default=0.0, ge=0, le=1)  # clips of silence or noise to add, as a share of the real ones

    @model_validator(mode="after")
    def _sensible(self) -> Self:
        if not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise ValueError(f"'speeds' must lie from 0.5 to 2, but are {list(self.speeds)}.")
        for name in ("snr_db", "gain_db"):
            low, high = getattr(self, name)
            if not -100 <= low <= high <= 100:
                raise ValueError(f"'{name}' must be [low, high], from -100 to 100, but is {[low, high]}.")
        if self.noise and not self.noise_probability:
            raise ValueError("'noise' is never used while 'noise_probability' is 0.")
        return self
