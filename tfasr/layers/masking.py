"""Telling real frames from padding."""

import tensorflow as tf


def frame_mask(length: tf.Tensor, frames: tf.Tensor | int) -> tf.Tensor:
    """bool [B,frames], true on real frames."""
    return tf.expand_dims(tf.range(frames), 0) < tf.expand_dims(length, 1)


def zero_padding(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """`x` [B,T,...] with zeros past each row's length."""
    mask = frame_mask(length, tf.shape(x)[1])
    for _ in range(x.shape.rank - 2):
        mask = tf.expand_dims(mask, -1)
    return x * tf.cast(mask, x.dtype)
