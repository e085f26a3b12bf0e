"""Settings of low-rank adapters."""

from typing import Any

from pydantic import Field, PositiveFloat, field_validator

from tfasr.config.settings import Settings


class LoraSettings(Settings):
    rank: int = Field(default=8, ge=1, le=4096)
    alpha: PositiveFloat | None = None  # the adapters are scaled by alpha / rank; by default by 1
    layers: tuple[str, ...] = ()  # the layers that get adapters; by default every dense one
    train: tuple[str, ...] = ()  # the layers that train in full

    @field_validator("layers", "train", mode="before")
    @classmethod
    def _joined_by_commas(cls, names: Any) -> Any:
        return names.replace(",", " ").split() if isinstance(names, str) else names or ()
