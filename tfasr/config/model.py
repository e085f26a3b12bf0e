"""Settings of a whole `SpeechModel`, and the presets."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from tfasr.config.encoders import ConformerSettings
from tfasr.config.heads import CtcSettings, TransducerSettings
from tfasr.config.settings import Settings
from tfasr.config.wav2vec2 import Wav2Vec2Settings
from tfasr.errors import ConfigError, suggest


def _efficient(widths: tuple[int, int, int], blocks: int, strided: tuple[int, int], heads: int) -> dict[str, Any]:
    return {
        "width": widths[0],
        "later_widths": widths[1:],
        "blocks": blocks,
        "strided_blocks": strided,
        "attention_heads": heads,
        "attention_group": 3,
        "kernel_size": 15,
        "subsampling": {"factor": 2},
    }


PRESETS: dict[str, dict[str, Any]] = {
    "conformer_tiny": {"width": 96, "blocks": 3, "kernel_size": 15, "subsampling": {"channels": 24}},
    "conformer_small": {"width": 144, "blocks": 16},
    "conformer_ctc_small": {"width": 176, "blocks": 16},
    "efficient_conformer_small": _efficient((120, 168, 240), 15, (4, 9), 4),
    "efficient_conformer_medium": _efficient((180, 256, 360), 16, (4, 10), 4),
    "efficient_conformer_large": _efficient((360, 512, 720), 16, (4, 10), 8),
    "fast_conformer_large": {
        "width": 512,
        "blocks": 17,
        "attention_heads": 8,
        "kernel_size": 9,
        "subsampling": {"factor": 8, "channels": 256, "depthwise": True},
    },
}


class HeadsSettings(Settings):
    ctc: CtcSettings | None = None
    transducer: TransducerSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_alone(cls, heads: Any) -> Any:
        heads = [heads] if isinstance(heads, str) else heads
        return {str(name): {} for name in heads} if isinstance(heads, list | tuple) else heads

    @model_validator(mode="after")
    def _at_least_one(self) -> Self:
        if not self.ctc and not self.transducer:
            raise ValueError("a model needs a head. Give `[ctc]`, or settings such as `ctc: {}`.")
        return self


class ModelSettings(Settings):
    sample_rate: int = Field(default=16000, ge=1000, le=384_000)
    encoder: Annotated[ConformerSettings | Wav2Vec2Settings, Field(discriminator="type")] = ConformerSettings()
    heads: HeadsSettings = HeadsSettings(ctc=CtcSettings())

    @field_validator("encoder", mode="before")
    @classmethod
    def _conformer_by_default(cls, encoder: Any) -> Any:
        return {"type": "conformer", **encoder} if isinstance(encoder, Mapping) else encoder


def preset(name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's encoder settings, with `changes`."""
    if name not in PRESETS:
        raise ConfigError(f"Unknown preset '{name}'. {suggest(name, PRESETS)}")
    return merged(PRESETS[name], changes)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, section by section."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result
