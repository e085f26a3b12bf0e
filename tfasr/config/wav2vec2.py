"""The shape of a wav2vec 2.0 encoder, and how it is fine-tuned."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tfasr.config.settings import Settings


class Wav2Vec2Settings(Settings):
    """The defaults are the base layout. The large one has `extractor_norm="layer"`, `extractor_bias` and `pre_norm`."""

    type: Literal["wav2vec2"] = "wav2vec2"

    normalize_audio: bool = True  # each recording to zero mean and unit variance
    extractor_channels: tuple[PositiveInt, ...] = Field(default=(512,) * 7, min_length=1)
    extractor_kernels: tuple[PositiveInt, ...] = (10, 3, 3, 3, 3, 2, 2)
    extractor_strides: tuple[PositiveInt, ...] = (5, 2, 2, 2, 2, 2, 2)
    extractor_bias: bool = False
    extractor_norm: Literal["group", "layer"] = "group"

    width: PositiveInt = 768
    blocks: PositiveInt = 12
    attention_heads: PositiveInt = 12
    feed_forward_width: PositiveInt = 3072
    position_kernel: PositiveInt = 128
    position_groups: PositiveInt = 16
    pre_norm: bool = False  # "stable layer norm" in transformers
    norm_epsilon: PositiveFloat = 1e-5

    freeze_extractor: bool = True
    frozen_blocks: NonNegativeInt = 0  # the lowest blocks, together with everything below them
    dropout: float = Field(default=0.1, ge=0, lt=1)
    time_mask_fraction: float = Field(default=0.05, ge=0, lt=1)  # of the frames, before spans overlap
    time_mask_frames: PositiveInt = 10

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if not len(self.extractor_channels) == len(self.extractor_kernels) == len(self.extractor_strides):
            raise ValueError("extractor_channels, extractor_kernels and extractor_strides must be equally long.")
        for name in ("attention_heads", "position_groups"):
            if self.width % getattr(self, name):
                raise ValueError(f"width ({self.width}) must be a multiple of {name} ({getattr(self, name)}).")
        if self.frozen_blocks > self.blocks:
            raise ValueError(f"frozen_blocks is {self.frozen_blocks}, but there are only {self.blocks} blocks.")
        return self
