"""Settings of the input pipeline."""

from typing import Self

from pydantic import Field, model_validator

from tfasr.config.settings import Settings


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
