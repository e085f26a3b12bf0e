"""Self-attention with relative positions (Dai et al., 2019)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr.layers.masking import zero_padding


class RelativeAttention(keras.layers.Layer):
    """[B,T,D] to [B,T,D]. With `group` above 1, that many neighbouring frames attend as one wide frame."""

    def __init__(self, heads: int, *, group: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.group = heads, group

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.width = x_shape[-1]
        self.head_width = self.width * self.group // self.heads
        self.query_key_value = keras.layers.Dense(3 * self.width, dtype=self.dtype_policy)
        self.position = keras.layers.Dense(self.width, use_bias=False, dtype=self.dtype_policy)
        self.project = keras.layers.Dense(self.width, dtype=self.dtype_policy)
        self.query_key_value.build(x_shape)
        self.position.build((None, None, self.width))
        self.project.build(x_shape)
        self.content_bias = self.add_weight(shape=(self.width,), initializer="zeros", name="content_bias")
        self.position_bias = self.add_weight(shape=(self.width,), initializer="zeros", name="position_bias")

    def call(
        self, x: tf.Tensor, length: tf.Tensor, visible: tf.Tensor, past: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`visible` is bool [B,T or 1,P+T]: the keys that each frame may see, `past` [B,P,2D] first.

        Also returns the keys and values [B,P+T,2D], whose last frames are a stream's next `past`.
        """
        frames = tf.shape(x)[1]
        projected = self.query_key_value(x)
        if self.group > 1:
            missing = (self.group - frames % self.group) % self.group  # ONNX rounds negative integers the other way
            projected = tf.pad(zero_padding(projected, length), [[0, 0], [0, missing], [0, 0]])
            visible = visible[:, :, :: self.group]
        query, memory = tf.split(projected, [self.width, 2 * self.width], axis=-1)
        if past is not None:
            memory = tf.concat([tf.cast(past, memory.dtype), memory], 1)
        key, value = (self._split_heads(each) for each in tf.split(memory, 2, axis=-1))

        scale = self.head_width**-0.5
        scores = tf.matmul(self._split_heads((query + self.content_bias) * scale), key, transpose_b=True)
        scores += self._position_scores(self._split_heads((query + self.position_bias) * scale), tf.shape(key)[2])
        # In float32, where the mask is finite: a row with no frames then gives a uniform mix and no NaN.
        hidden = (1 - tf.cast(tf.expand_dims(visible, 1), tf.float32)) * -1e9
        weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + hidden), value.dtype)
        mixed = tf.reshape(tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3]), [tf.shape(x)[0], -1, self.width])
        return self.project(mixed[:, :frames] if self.group > 1 else mixed), memory

    def _split_heads(self, x: tf.Tensor) -> tf.Tensor:
        """[B,T,D] to [B,heads,T / group,head_width]."""
        shape = tf.shape(x)
        return tf.transpose(
            tf.reshape(x, [shape[0], shape[1] // self.group, self.heads, self.head_width]), [0, 2, 1, 3]
        )

    def _position_scores(self, query: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """[B,heads,Q,K]: each query against the embedding of its distance to each key."""
        rows, queries = tf.shape(query)[0], tf.shape(query)[2]
        span = keys + queries
        distance = (keys - 1) * self.group + self.group // 2 - tf.range(span * self.group)
        rates = (10000.0 ** (-np.arange(0, self.width, 2) / self.width)).astype(np.float32)
        angles = tf.reshape(tf.cast(distance, tf.float32), [1, -1, 1]) * rates
        embedding = self._split_heads(self.position(tf.concat([tf.sin(angles), tf.cos(angles)], -1)))
        by_distance = tf.matmul(query, embedding, transpose_b=True)
        # Query i needs column Q - 1 - i + j for key j. Reading the rows one element shorter shifts each by one more.
        flat = tf.reshape(by_distance, [rows, self.heads, queries * span])[:, :, queries - 1 : queries * span - 1]
        return tf.reshape(flat, [rows, self.heads, queries, span - 1])[:, :, :, :keys]
