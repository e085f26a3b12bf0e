"""Settings of the Conformer and its front end."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from tfasr.config.settings import Settings


def _stored_if_changed(default: Any, **limits: Any) -> Any:
    """A field that is not written at its default, so that versions from before it can read the model."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)


class FrontEndSettings(Settings):
    mels: int = Field(default=80, ge=4, le=512)
    window_seconds: float = Field(default=0.025, ge=0.002, le=1)
    hop_seconds: float = Field(default=0.01, ge=0.001, le=1)
    normalization: Literal["utterance", "fixed", "unbiased"] = "utterance"
    preemphasis: float = _stored_if_changed(0.0, ge=0, le=1)
    centered: bool = _stored_if_changed(False)
    symmetric_window: bool = _stored_if_changed(False)
    mel_scale: Literal["htk", "slaney"] = _stored_if_changed("htk")
    power_floor: float = _stored_if_changed(1e-9, ge=1e-30, le=1)


class SpecAugmentSettings(Settings):
    frequency_masks: NonNegativeInt = 2
    frequency_width: NonNegativeInt = 27
    time_masks: NonNegativeInt = 5
    time_fraction: float = Field(default=0.05, ge=0, le=1)
    frequency_warp: float = Field(default=0.0, ge=0, le=0.3)  # the most that a band moves, as a share of all bands


class SubsamplingSettings(Settings):
    factor: Literal[2, 4, 8] = 4
    channels: PositiveInt | None = None  # the first width, unless given
    depthwise: bool = False


class StreamingSettings(Settings):
    chunk_frames: PositiveInt = 8
    left_chunks: PositiveInt = 4


class ConformerSettings(Settings):
    type: Literal["conformer"] = "conformer"
    width: PositiveInt = 144
    blocks: int = Field(default=16, ge=1, le=1000)
    attention_heads: PositiveInt = 4
    kernel_size: PositiveInt = 31
    feed_forward_ratio: PositiveInt = 4
    dropout: float = Field(default=0.1, ge=0, lt=1)
    norm: Literal["layer", "batch", "frozen_batch"] = "layer"  # of the convolution module
    frozen_blocks: NonNegativeInt = _stored_if_changed(0)  # the lowest blocks, together with the subsampling
    # Efficient Conformer: each strided block halves the frame rate and widens to the matching later width.
    strided_blocks: tuple[NonNegativeInt, ...] = ()
    later_widths: tuple[PositiveInt, ...] = ()
    attention_group: PositiveInt = 1  # in the first stage
    front_end: FrontEndSettings = FrontEndSettings()
    subsampling: SubsamplingSettings = SubsamplingSettings()
    spec_augment: SpecAugmentSettings | None = SpecAugmentSettings()
    streaming: StreamingSettings | None = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        strided = list(self.strided_blocks)
        if len(strided) != len(self.later_widths):
            raise ValueError("give one of 'later_widths' for each of 'strided_blocks'.")
        if strided != sorted(set(strided)) or any(index >= self.blocks for index in strided):
            raise ValueError(f"'strided_blocks' must rise and stay below 'blocks' ({self.blocks}), but is {strided}.")
        if self.frozen_blocks > self.blocks:
            raise ValueError(f"frozen_blocks is {self.frozen_blocks}, but there are only {self.blocks} blocks.")
        for width in (self.width, *self.later_widths):
            if width % self.attention_heads or width % 2:
                raise ValueError(
                    f"width {width} must be even and a multiple of {self.attention_heads} attention heads."
                )
        if self.streaming and (strided or self.attention_group > 1):
            raise ValueError("'streaming' cannot be combined with 'strided_blocks' or 'attention_group'.")
        if self.streaming and self.front_end.normalization != "fixed":
            raise ValueError("a stream has no whole-utterance statistics: set 'front_end.normalization' to 'fixed'.")
        if self.streaming and self.front_end.centered:
            raise ValueError("a centered window reaches into the next chunk: set 'front_end.centered' to false.")
        return self
