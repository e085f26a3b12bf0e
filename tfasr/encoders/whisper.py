"""Whisper's encoder (Radford et al., 2022): a Transformer over a window of log-mel features that has a fixed length."""

import math
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf
from keras.layers import Dense, LayerNormalization
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from tfasr.config.encoders import SpecAugmentSettings
from tfasr.config.settings import Settings
from tfasr.encoders.base import Encoder
from tfasr.layers.converting import needs_plain_ops
from tfasr.layers.front_end import LogMel, slaney_mel_matrix
from tfasr.layers.masking import fold, silence_padding
from tfasr.layers.randomness import Dropout, SpecAugment
from tfasr.layers.recomputing import call_block
from tfasr.layers.tracing import is_under_xla
from tfasr.layers.transformer import Attention, TransformerBlock, gelu
from tfasr.registry import register


class WhisperSettings(Settings):
    """The defaults are those of Whisper base."""

    type: Literal["whisper"] = "whisper"
    mels: int = Field(default=80, ge=4, le=512)
    window_frames: int = Field(default=1500, ge=2, le=15_000)  # of 20 ms each
    width: PositiveInt = 512
    blocks: int = Field(default=6, ge=1, le=1000)
    attention_heads: PositiveInt = 8
    feed_forward_width: PositiveInt = 2048
    frozen_blocks: NonNegativeInt = 0  # the lowest blocks, together with everything below them
    dropout: float = Field(default=0.0, ge=0, lt=1)
    spec_augment: SpecAugmentSettings | None = None

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.width % self.attention_heads or self.width % 2:
            raise ValueError(f"width {self.width} must be even and a multiple of {self.attention_heads} heads.")
        if self.frozen_blocks > self.blocks:
            raise ValueError(f"frozen_blocks is {self.frozen_blocks}, but there are only {self.blocks} blocks.")
        return self


@register("whisper")
class WhisperEncoder(Encoder):
    """Fills every clip with silence up to the window, as Whisper was trained. Lengths count the clip's own frames."""

    fills_window = True

    def __init__(self, settings: WhisperSettings, sample_rate: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings, self.width = settings, settings.width
        self.front_end = WhisperLogMel(sample_rate, settings.mels)
        self.hop = 2 * self.front_end.hop
        self.frame_seconds = self.hop / sample_rate
        self.max_seconds = settings.window_frames * self.hop / sample_rate
        self.spec_augment = settings.spec_augment and SpecAugment(settings=settings.spec_augment)
        # Convolutions of three taps, as products with the three frames side by side.
        self.first_convolution, self.second_convolution = Dense(settings.width), Dense(settings.width)
        self.dropout = Dropout(settings.dropout)
        sizes = settings.width, settings.attention_heads, settings.feed_forward_width
        self.blocks = [TransformerBlock(*sizes, dropout=settings.dropout) for _ in range(settings.blocks)]
        self.norm = LayerNormalization(epsilon=1e-5)

    def build(self, _: Any = None) -> None:
        if self.built:
            return
        settings = self.settings
        self.first_convolution.build((None, 3 * settings.mels))
        self.second_convolution.build((None, 3 * self.width))
        self.positions = self.add_weight(
            (settings.window_frames, self.width), _sinusoids, trainable=False, name="positions"
        )
        for layer in [*self.blocks, self.norm]:
            layer.build((None, self.width))
        if settings.frozen_blocks:
            for layer in [self.first_convolution, self.second_convolution, *self.blocks[: settings.frozen_blocks]]:
                layer.trainable = False

    def output_length(self, audio_length: Any) -> Any:
        return audio_length // self.hop

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        frames, rows = self.settings.window_frames, tf.shape(audio)[0]
        samples = frames * self.hop
        audio_length = tf.minimum(audio_length, samples)
        audio = tf.pad(silence_padding(audio, audio_length), [[0, 0], [0, samples]])[:, :samples]
        x, length = self.front_end(tf.reshape(audio, [rows, samples]), audio_length)
        if self.spec_augment:
            x = self.spec_augment(x, length, training=training)
        for convolution, stride in ((self.first_convolution, 1), (self.second_convolution, 2)):
            x = tf.pad(x, [[0, 0], [1, 1], [0, 0]])
            taps = tf.concat([x[:, tap : tap + 2 * frames : stride] for tap in range(3)], 2)
            x = tf.reshape(gelu(convolution(fold(taps))), [rows, 2 * frames // stride, self.width])
        x = self.dropout(fold(x + self.positions), training=training)
        by_head = not (training or needs_plain_ops() or is_under_xla())
        for block in self.blocks:
            x = call_block(block, x, own=Attention(rows, by_head=by_head), training=training)
        return tf.reshape(self.norm(x), [rows, frames, self.width]), self.output_length(audio_length)


class WhisperLogMel(LogMel):
    """Whisper's features of a whole window: an FFT as long as a frame, mirrored edges, and a range of 80 dB."""

    def __init__(self, sample_rate: int, mels: int) -> None:
        super().__init__(sample_rate, settings={"mels": mels})
        self.fft_size = self.window
        self.mel_matrix = slaney_mel_matrix(mels, self.fft_size, sample_rate)

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        left = self.window // 2
        mirrored = tf.pad(audio, [[0, 0], [left, self.window - self.hop - left]], "REFLECT")
        mel = tf.reshape(self._plain_mel(self._frames(mirrored)), [-1, audio.shape[1] // self.hop, self.settings.mels])
        log_mel = tf.math.log(tf.maximum(mel, 1e-10)) / math.log(10)
        log_mel = tf.maximum(log_mel, tf.reduce_max(log_mel, [1, 2], keepdims=True) - 8)
        return (log_mel + 4) / 4, audio_length // self.hop


def _sinusoids(shape: tuple[int, int], dtype: Any = None) -> tf.Tensor:
    angles = np.outer(np.arange(shape[0]), np.geomspace(1, 1e-4, shape[1] // 2))
    return tf.constant(np.concatenate([np.sin(angles), np.cos(angles)], 1), dtype)
