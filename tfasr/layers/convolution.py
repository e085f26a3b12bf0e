"""The Conformer's convolutions. Padding is explicit, because "same" depends on the parity of the batch's length."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr.layers.masking import Layout, fold, zero_padding
from tfasr.layers.normalization import LayerNorm, MaskedBatchNorm
from tfasr.layers.randomness import Dropout

_BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]


def swish(x: tf.Tensor) -> tf.Tensor:
    # The gradient of `tf.nn.silu` computes the sigmoid again.
    return x * tf.sigmoid(x)


def swish_with_dropout(x: tf.Tensor, dropout: Dropout) -> tf.Tensor:
    """`dropout(swish(x), training=True)` in fewer passes over memory."""
    kept = dropout.draw_mask(x)

    @tf.custom_gradient
    def activate(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        x = tf.where(kept, x, tf.constant(-1e4, x.dtype))  # there, both swish and its slope are 0
        gate = tf.sigmoid(x)
        slope = gate + tf.raw_ops.SigmoidGrad(y=gate, dy=x)
        return x * gate * dropout.scale, lambda upstream: upstream * dropout.scale * slope

    return activate(x)


def halved(length: Any) -> Any:
    return (length + 1) // 2


class Subsampling(keras.layers.Layer):
    """Reduces features [B,T,F] to frames [B,T / factor,width] with 3x3 convolutions of stride 2.

    With `depthwise`, all but the first are separable, as in Fast Conformer (Rekesh et al., 2023).
    """

    def __init__(self, width: int, *, factor: int, channels: int, depthwise: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channels = channels
        later = keras.layers.SeparableConv2D if depthwise else keras.layers.Conv2D
        self.convolutions = [
            (later if index else keras.layers.Conv2D)(channels, 3, strides=2, activation="relu")
            for index in range(factor.bit_length() - 1)
        ]
        self.projection = keras.layers.Dense(width)

    def build(self, features_shape: tuple[Any, ...]) -> None:
        bins = features_shape[-1]
        for index, convolution in enumerate(self.convolutions):
            convolution.build((None, None, None, self.channels if index else 1))
            bins = halved(bins)
        self.flat_width = bins * self.channels
        self.projection.build((None, self.flat_width))

    def output_length(self, length: Any) -> Any:
        for _ in self.convolutions:
            length = halved(length)
        return length

    def call(self, features: tf.Tensor, length: tf.Tensor, packed: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """With `packed`, two full convolutions are computed as matrix products over the real frames alone."""
        x = tf.expand_dims(zero_padding(features, length), -1)
        if packed and [type(convolution) for convolution in self.convolutions] == [keras.layers.Conv2D] * 2:
            return self._on_real_frames(x, length)
        for index, convolution in enumerate(self.convolutions):
            if index > 1:
                x = zero_padding(x, length)
            length = halved(length)
            if index == 0:
                is_next_separable = isinstance(self.convolutions[-1], keras.layers.SeparableConv2D)
                x = _first_convolution(x, length, convolution, with_border=is_next_separable)
            elif isinstance(convolution, keras.layers.Conv2D):
                # The op's own padding saves a copy, and a third of the gradient's time with oneDNN.
                kernel, bias = (tf.cast(weight, x.dtype) for weight in (convolution.kernel, convolution.bias))
                x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 2, _BORDER), bias))
            else:
                x = convolution(x if index == 1 else tf.pad(x, _BORDER))
        projected = self.projection(tf.reshape(x, [-1, self.flat_width]))
        return tf.reshape(projected, [tf.shape(x)[0], tf.shape(x)[1], self.projection.units]), length

    def _on_real_frames(self, x: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        first, second = self.convolutions
        # The first convolution is computed once for each tap of the second, which then needs no copy of its input.
        patches = _patches(_masked_patches(x, halved(length)))
        length = self.output_length(length)
        layout = Layout(patches, length, packed=True)
        patches = layout.fold(tf.reshape(patches, layout.shape(patches.shape[2] * patches.shape[3])))
        x = _on_patches(tf.reshape(patches, [-1, 10]), first)
        kernel, bias = (tf.cast(weight, x.dtype) for weight in (second.kernel, second.bias))
        x = tf.nn.relu(tf.nn.bias_add(tf.matmul(tf.reshape(x, [-1, 9 * self.channels]), fold(kernel)), bias))
        return layout.unfold(self.projection(tf.reshape(x, [-1, self.flat_width]))), length


def _first_convolution(
    x: tf.Tensor, output_length: tf.Tensor, convolution: keras.layers.Conv2D, *, with_border: bool
) -> tf.Tensor:
    """Applies the first, single-channel convolution, with zeros past `output_length` and perhaps all around."""
    patches = _masked_patches(x, output_length)
    if with_border:  # padding the output would copy the model's largest tensor
        patches = tf.pad(patches, _BORDER)
    y = _on_patches(fold(patches), convolution)
    return tf.reshape(y, [tf.shape(patches)[0], tf.shape(patches)[1], patches.shape[2], convolution.filters])


def _patches(x: tf.Tensor, extra_taps: int = 0) -> tf.Tensor:
    """The 3x3 patches of [B,T,F,C] at a stride of 2, [B,T/2,F/2,9C], followed by `extra_taps` zeros."""
    taps = 9 * x.shape[3]
    return tf.nn.conv2d(
        x, tf.constant(np.eye(taps, taps + extra_taps).reshape(3, 3, x.shape[3], -1), x.dtype), 2, _BORDER
    )


def _masked_patches(x: tf.Tensor, output_length: tf.Tensor) -> tf.Tensor:
    """Patches with a tenth tap for the bias. Masking here spares the convolution's output, which is far larger."""
    return zero_padding(tf.nn.bias_add(_patches(x, 1), tf.constant(np.eye(10)[9], x.dtype)), output_length)


def _on_patches(patches: tf.Tensor, convolution: keras.layers.Conv2D) -> tf.Tensor:
    kernel, bias = (tf.reshape(w, [-1, convolution.filters]) for w in (convolution.kernel, convolution.bias))
    return tf.nn.relu(tf.matmul(patches, tf.cast(tf.concat([kernel, bias], 0), patches.dtype)))


class ConvolutionModule(keras.layers.Layer):
    """Pointwise, gated, depthwise, norm, swish, pointwise: frames [N,D] to [N / stride,width]."""

    def __init__(self, width: int, *, kernel_size: int, stride: int, norm: str, causal: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.kernel_size, self.stride, self.causal = width, kernel_size, stride, causal
        self.expand = keras.layers.Dense(2 * width)
        self.norm = LayerNorm() if norm == "layer" else MaskedBatchNorm(frozen_statistics=norm == "frozen_batch")
        self.project = keras.layers.Dense(width)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.expand.build(x_shape)
        limit = self.kernel_size**-0.5
        self.kernel = self.add_weight(
            shape=(self.kernel_size, self.width),
            initializer=keras.initializers.RandomUniform(-limit, limit),
            name="kernel",
        )
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")
        self.norm.build((None, self.width))
        self.project.build((None, self.width))

    def call(
        self, x: tf.Tensor, *, layout: Layout, past: tf.Tensor | None = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Also returns the depthwise convolution's input, whose last frames are a stream's next `past`."""
        value, gate = tf.split(self.expand(x), 2, axis=-1)
        x = layout.unfold(value * tf.sigmoid(gate), zero_padding=True)
        if past is None:
            right = 0 if self.causal else (self.kernel_size - 1) // 2
            context = tf.pad(x, [[0, 0], [self.kernel_size - 1 - right, right], [0, 0]])
        else:
            context = tf.concat([tf.cast(past, x.dtype), x], 1)
        # Time is the image's height: as its width, oneDNN's gradient is ten times as slow.
        kernel = tf.reshape(self.kernel, [self.kernel_size, 1, self.width, 1])
        x = tf.nn.depthwise_conv2d(tf.expand_dims(context, 2), kernel, [1, 1, 1, 1], "VALID")
        x = tf.squeeze(tf.nn.bias_add(x, self.bias), 2)
        if self.stride == 2:
            x = x[:, ::2]
            layout = Layout(x, halved(layout.length), packed=layout.packed)
        if isinstance(self.norm, MaskedBatchNorm):
            x = layout.fold(self.norm(x, layout.length, training=training))
        else:
            x = self.norm(layout.fold(x), training=training)
        return self.project(swish(x)), context
