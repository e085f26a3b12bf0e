"""wav2vec 2.0 (Baevski et al., 2020) in its base and large layouts. Unlike the original, it ignores padding."""

import math
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Conv1D, Dense, LayerNormalization
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tfasr.config.settings import Settings
from tfasr.encoders.base import Encoder
from tfasr.layers.converting import needs_plain_ops
from tfasr.layers.masking import Layout, fold, frame_mask, silence_padding, zero_padding
from tfasr.layers.randomness import Dropout, next_seed
from tfasr.layers.recomputing import call_block
from tfasr.layers.transformer import Attention, TransformerBlock, attention_bias, gelu
from tfasr.registry import register

# From zero biases, digital silence would reach every norm as zeros, and each would multiply its gradient by 300.
_BIAS = "glorot_uniform"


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


@register("wav2vec2")
class Wav2Vec2Encoder(Encoder):
    """Strided convolutions over the waveform, then a Transformer whose positions come from a convolution."""

    def __init__(self, settings: Wav2Vec2Settings, sample_rate: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.width = settings.width
        self.hop, self.window = 1, 1  # samples from one frame to the next, and under one frame
        for kernel, stride in zip(settings.extractor_kernels, settings.extractor_strides, strict=True):
            self.window += (kernel - 1) * self.hop
            self.hop *= stride
        self.frame_seconds = self.hop / sample_rate

        self.extractor = FeatureExtractor(settings)
        self.projection_norm = LayerNormalization(epsilon=settings.norm_epsilon)
        self.projection = Dense(settings.width, bias_initializer=_BIAS)
        self.time_mask = TimeMask(settings.time_mask_fraction, settings.time_mask_frames)
        self.position = PositionConvolution(settings.position_kernel, settings.position_groups)
        self.norm = LayerNormalization(epsilon=settings.norm_epsilon)
        self.dropout = Dropout(settings.dropout)
        sizes = settings.width, settings.attention_heads, settings.feed_forward_width
        self.blocks = [
            TransformerBlock(
                *sizes, dropout=settings.dropout, pre_norm=settings.pre_norm, epsilon=settings.norm_epsilon
            )
            for _ in range(settings.blocks)
        ]

    def build(self, _: Any = None) -> None:
        settings = self.settings
        features, frames = (None, None, settings.extractor_channels[-1]), (None, None, settings.width)
        self.extractor.build((None, None))
        self.projection_norm.build(features)
        self.projection.build(features)
        layer: keras.layers.Layer
        for layer in [self.time_mask, self.position, self.norm]:
            layer.build(frames)
        for block in self.blocks:
            block.build((None, settings.width))

        frozen = [self.extractor] if settings.freeze_extractor or settings.frozen_blocks else []
        if settings.frozen_blocks:
            # One trainable weight below a frozen block would bring back the whole backward pass through it.
            frozen += [self.projection_norm, self.projection, self.time_mask, self.position]
            frozen += [*([] if settings.pre_norm else [self.norm]), *self.blocks[: settings.frozen_blocks]]
        for layer in frozen:
            layer.trainable = False

    def output_length(self, audio_length: Any) -> Any:
        return _frame_count(audio_length, self.window, self.hop)

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        audio = tf.pad(audio, [[0, 0], [0, tf.maximum(self.window - tf.shape(audio)[1], 0)]])
        length = self.output_length(audio_length)
        x = self.projection(self.projection_norm(self.extractor(audio, audio_length)))
        x = zero_padding(self.time_mask(x, training=training), length)
        x += self.position(x)
        x = self.dropout(x if self.settings.pre_norm else self.norm(x), training=training)
        layout, x = Layout(x, length), fold(x)
        own = Attention(layout.rows, tf.reshape(attention_bias(layout.real), [layout.rows, 1, 1, layout.frames]))
        for block in self.blocks:
            x = call_block(block, x, own=own, training=training)
        x = layout.unfold(x)
        return self.norm(x) if self.settings.pre_norm else x, length


class FeatureExtractor(keras.layers.Layer):
    """Audio [B,N] to [B,T,channels]. The base layout normalizes once over time, the large one every frame."""

    def __init__(self, settings: Wav2Vec2Settings) -> None:
        super().__init__(autocast=False)
        self.settings = settings
        shapes = zip(settings.extractor_channels, settings.extractor_kernels, settings.extractor_strides, strict=True)
        self.convolutions = [
            Conv1D(*shape, use_bias=settings.extractor_bias, bias_initializer=_BIAS) for shape in shapes
        ]
        # The original's epsilon here is fixed, whatever its config says.
        grouped = settings.extractor_norm == "group"
        self.norms = [TimeNorm(1e-5)] if grouped else [LayerNormalization(epsilon=1e-5) for _ in self.convolutions]

    def build(self, _: Any) -> None:
        channels = self.settings.extractor_channels
        for convolution, incoming in zip(self.convolutions, (1, *channels), strict=False):
            convolution.build((None, None, incoming))
        for norm, outgoing in zip(self.norms, channels, strict=False):
            norm.build((None, None, outgoing))

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor) -> tf.Tensor:
        x = tf.expand_dims(silence_padding(audio, audio_length), 2)
        if self.settings.normalize_audio:
            centred, variance = _centre(x, audio_length)
            x = zero_padding(centred, audio_length) * tf.math.rsqrt(variance + 1e-7)
        for index, convolution in enumerate(self.convolutions):
            x = _framed_product(convolution, x) if needs_plain_ops() else convolution(x)
            if self.settings.extractor_norm == "layer":
                x = self.norms[index](x)
            elif index == 0:
                x = self.norms[0](x, _frame_count(audio_length, convolution.kernel_size[0], convolution.strides[0]))
            x = gelu(x)
        return x


class TimeNorm(keras.layers.Layer):
    """Group normalization with one channel a group, over each row's real frames only."""

    def __init__(self, epsilon: float) -> None:
        super().__init__(dtype="float32")
        self.epsilon = epsilon

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.gamma = self.add_weight(shape=x_shape[-1:], initializer="ones", name="gamma")
        self.beta = self.add_weight(shape=x_shape[-1:], initializer=_BIAS, name="beta")

    def call(self, x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        centred, variance = _centre(x, length)
        varies = tf.cast(variance > 0, tf.float32)  # leaves the result alone, and spares silence a huge gradient
        return centred * (self.gamma * varies * tf.math.rsqrt(variance + self.epsilon)) + self.beta


class TimeMask(keras.layers.Layer):
    """In training, replaces random spans of frames by one learned vector."""

    def __init__(self, share: float, frames: int) -> None:
        super().__init__()
        self.share, self.frames = share, frames
        self.seeds = keras.random.SeedGenerator()

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.vector = self.add_weight(shape=x_shape[-1:], initializer="zeros", name="vector")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training:
            return x
        draws = tf.random.stateless_uniform(tf.shape(x)[:2], next_seed(self.seeds))
        started = tf.cumsum(tf.cast(draws < self.share / self.frames, tf.int32), axis=1)
        ended = tf.pad(started, [[0, 0], [self.frames, 0]])[:, : -self.frames]
        return tf.where(tf.expand_dims(started > ended, 2), tf.cast(self.vector, x.dtype), x)


class PositionConvolution(keras.layers.Layer):
    """A long grouped convolution and GELU, as one matrix product: TensorFlow's own op is far slower on a CPU.

    Framing all K taps would copy the input K times. So it frames P of them, multiplies by all K / P runs of P taps at
    once, and adds the shifted results, which takes P + K / P copies.
    """

    def __init__(self, taps: int, groups: int) -> None:
        super().__init__()
        self.taps, self.groups = taps, groups
        self.run = max(size for size in range(1, math.isqrt(taps) + 1) if taps % size == 0)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        width = x_shape[-1]
        initializer = keras.initializers.RandomNormal(stddev=2 / math.sqrt(self.taps * width))
        self.kernel = self.add_weight((self.taps, width // self.groups, width), initializer, name="kernel")
        self.bias = self.add_weight((width,), _BIAS, name="bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        batch, frames, width = tf.shape(x)[0], tf.shape(x)[1], x.shape[-1]
        groups, run, runs, channels = self.groups, self.run, self.taps // self.run, width // self.groups
        kernel = tf.reshape(self.kernel, [runs, run * channels, groups, channels])
        kernel = tf.reshape(tf.transpose(kernel, [2, 1, 0, 3]), [groups, run * channels, runs * channels])

        x = tf.pad(x, [[0, 0], [self.taps // 2, (self.taps - 1) // 2], [0, 0]])
        x = tf.transpose(tf.reshape(x, [batch, -1, groups, channels]), [2, 0, 1, 3])
        span = frames + self.taps - run
        framed = tf.concat([x[:, :, tap : tap + span] for tap in range(run)], axis=3)
        products = tf.matmul(tf.reshape(framed, [groups, -1, run * channels]), kernel)
        parts = tf.split(tf.reshape(products, [groups, batch, span, runs * channels]), runs, axis=3)
        x = sum(part[:, :, index * run : index * run + frames] for index, part in enumerate(parts))
        return gelu(tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [batch, frames, width]) + self.bias)


def _framed_product(convolution: Conv1D, x: tf.Tensor) -> tf.Tensor:
    """The convolution as a matrix product, whose input LiteRT scales to int8 frame by frame instead of as a whole."""
    (taps,), (stride,) = convolution.kernel_size, convolution.strides
    reach = tf.shape(x)[1] - taps + 1
    framed = tf.concat([x[:, tap : tap + reach : stride] for tap in range(taps)], 2)
    kernel = tf.reshape(convolution.kernel, [-1, convolution.filters])
    if x.shape[-1] == 1:  # a factor of 1 that is known only at run time keeps the waveform itself out of int8
        y = tf.matmul(framed, tf.cast(tf.minimum(reach, 1), tf.float32) * tf.expand_dims(kernel, 0))
    else:
        y = tf.reshape(tf.matmul(fold(framed), kernel), [tf.shape(x)[0], -1, convolution.filters])
    return y + convolution.bias if convolution.use_bias else y


def _frame_count(samples: Any, window: int, hop: int) -> Any:
    maximum = tf.maximum if tf.is_tensor(samples) else np.maximum
    return maximum(samples - window + hop, 0) // hop


def _centre(x: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """[B,T,C] less its mean over the real frames, and its variance [B,1,C] over them."""
    real = tf.expand_dims(tf.cast(frame_mask(length, tf.shape(x)[1]), tf.float32), 1)
    count = tf.maximum(tf.reduce_sum(real, 2, keepdims=True), 1.0)
    centred = x - tf.matmul(real, x) / count  # a product masks and sums in one pass
    return centred, tf.matmul(real, tf.square(centred)) / count
