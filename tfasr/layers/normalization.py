"""Batch normalization that ignores padding."""

from typing import Any

import keras
import tensorflow as tf

from tfasr.layers.masking import zero_padding


class MaskedBatchNorm(keras.layers.Layer):
    """Normalizes [B,T,D] by the statistics of the real frames of all replicas.

    The moving statistics are a plain mean of the first batches and an exponential one after that, so they are usable
    from the first step, and setting `batches` to 0 starts them afresh.
    """

    def __init__(self, momentum: float = 0.99, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.momentum = momentum

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        def weight(name: str, initializer: str, trainable: bool, shape: Any = x_shape[-1:]) -> keras.Variable:
            return self.add_weight(
                shape=shape, initializer=initializer, dtype="float32", trainable=trainable, autocast=False, name=name
            )

        self.gamma = weight("gamma", "ones", True)
        self.beta = weight("beta", "zeros", True)
        self.moving_mean = weight("moving_mean", "zeros", False)
        self.moving_variance = weight("moving_variance", "ones", False)
        self.batches = weight("batches", "zeros", False, ())

    def call(self, x: tf.Tensor, length: tf.Tensor, training: bool = False) -> tf.Tensor:
        full = tf.cast(x, tf.float32)
        if training and self.trainable:
            count = tf.maximum(_sum_over_replicas(tf.cast(tf.reduce_sum(length), tf.float32)), 1.0)
            mean = _sum_over_replicas(tf.reduce_sum(zero_padding(full, length), [0, 1])) / count
            variance = _sum_over_replicas(tf.reduce_sum(tf.square(zero_padding(full - mean, length)), [0, 1])) / count
            self.batches.assign(self.batches + 1)
            share = tf.maximum(1 / self.batches, 1 - self.momentum)
            self.moving_mean.assign(self.moving_mean + share * (mean - self.moving_mean))
            self.moving_variance.assign(self.moving_variance + share * (variance - self.moving_variance))
        else:
            mean, variance = self.moving_mean.value, self.moving_variance.value
        return tf.cast((full - mean) * (tf.math.rsqrt(variance + 1e-5) * self.gamma) + self.beta, x.dtype)


def _sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    replica = tf.distribute.get_replica_context()
    return value if replica is None or replica.num_replicas_in_sync == 1 else replica.all_reduce("SUM", value)
