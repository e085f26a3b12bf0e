"""Layer normalization, and batch normalization that ignores padding."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfasr.layers.masking import zero_padding


class LayerNorm(keras.layers.LayerNormalization):
    """Keras' layer on frames [N,D], with the gradient by hand, which takes a quarter of the graph nodes."""

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(epsilon=epsilon, **kwargs)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        def normalize(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            centred = x - _row_means(x)
            scale = tf.math.rsqrt(_row_means(tf.square(centred)) + self.epsilon)
            unit = centred * scale

            def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                along, shares = upstream * unit, tf.expand_dims(gamma / gamma.shape[0], 1)
                of_x = (upstream * gamma - tf.matmul(upstream, shares) - unit * tf.matmul(along, shares)) * scale
                return of_x, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

            return unit * gamma + beta, gradient

        arguments = [tf.cast(value, tf.float32) for value in (x, self.gamma, self.beta)]
        # Outside training the gradient stays out of the graph, so that exports hold none.
        y = tf.custom_gradient(normalize)(*arguments) if training else normalize(*arguments)[0]
        return tf.cast(y, self.compute_dtype)


@keras.saving.register_keras_serializable(package="tfasr")
class MaskedBatchNorm(keras.layers.Layer):
    """Normalizes [B,T,D] by the statistics of the real frames of all replicas.

    The moving statistics are a plain mean of the first batches and an exponential one after that, so they are usable
    from the first step, and setting `batches` to 0 starts them afresh. It is called with the frames and their lengths.

    Args:
        momentum: The weight of the old statistics in the exponential mean.
        frozen_statistics: Whether training too uses the moving statistics, and leaves them as they are.
    """

    def __init__(self, *, momentum: float = 0.99, frozen_statistics: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.momentum, self.frozen_statistics = momentum, frozen_statistics

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether it does so in training."""
        return self.trainable and not self.frozen_statistics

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
        if training and self.uses_batch_statistics:
            rows = tf.reduce_sum(tf.cast(length > 0, tf.float32))
            count = tf.maximum(_sum_over_replicas(tf.cast(tf.reduce_sum(length), tf.float32), rows), 1.0)
            mean = _sum_over_replicas(tf.reduce_sum(zero_padding(full, length), [0, 1]), rows) / count
            squares = tf.reduce_sum(tf.square(zero_padding(full - mean, length)), [0, 1])
            variance = _sum_over_replicas(squares, rows) / count
            self.batches.assign(self.batches + 1)
            rate = tf.maximum(1 / self.batches, 1 - self.momentum)
            self.moving_mean.assign(self.moving_mean + rate * (mean - self.moving_mean))
            self.moving_variance.assign(self.moving_variance + rate * (variance - self.moving_variance))
        else:
            mean, variance = self.moving_mean.value, self.moving_variance.value
        return tf.cast((full - mean) * (tf.math.rsqrt(variance + 1e-5) * self.gamma) + self.beta, x.dtype)


def _row_means(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, 1, keepdims=True)


def _sum_over_replicas(value: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Each replica differentiates the mean loss of its own `rows`, so gradients that cross over are reweighted."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return value
    total = replica.all_reduce("SUM", _with_gradient_times(1 / tf.maximum(rows, 1.0), value))
    return _with_gradient_times(rows, total)


def _with_gradient_times(factor: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(x) + factor * (x - tf.stop_gradient(x))
