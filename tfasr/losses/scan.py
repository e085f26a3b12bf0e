"""The compiled loop that the recursions of both losses run in."""

from collections.abc import Callable

import tensorflow as tf

# Stands for log 0. It is finite so that differences of scores are never NaN.
IMPOSSIBLE = -1e30

Step = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


class Scan:
    """Repeats `state = step(state, inputs[i], constants)` under XLA, without a gradient.

    XLA compiles once for each shape. So callers lay all their rows end to end in one state vector, and its size
    and the number of steps are rounded up to a geometric grid: a whole run meets only a handful of shapes.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        signature = [tf.TensorSpec([None] * rank) for rank in (1, 2, 2)] + [tf.TensorSpec([], tf.int32)]
        self._compiled = tf.function(self._loop, input_signature=signature, jit_compile=True, autograph=False)

    def __call__(self, start: tf.Tensor, inputs: tf.Tensor, constants: tf.Tensor) -> tf.Tensor:
        """float32 start [N], inputs [T,N] and constants [K,N] to the state before each step, [T,N]."""
        steps, size = tf.unstack(tf.shape(inputs))
        more_steps, more_size = _round_up(steps, least=64) - steps, _round_up(size, least=512) - size
        start = tf.pad(start, [[0, more_size]])
        inputs = tf.pad(inputs, [[0, more_steps], [0, more_size]])
        constants = tf.pad(constants, [[0, 0], [0, more_size]])
        return self._compiled(*map(tf.stop_gradient, (start, inputs, constants)), steps)[:steps, :size]

    def _loop(self, start: tf.Tensor, inputs: tf.Tensor, constants: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        def body(index: tf.Tensor, state: tf.Tensor, states: tf.TensorArray) -> tuple:
            return index + 1, self._step(state, tf.gather(inputs, index), constants), states.write(index, state)

        states = tf.TensorArray(tf.float32, size=tf.shape(inputs)[0])
        return tf.while_loop(lambda index, *_: index < steps, body, (0, start, states))[2].stack()


def shift(state: tf.Tensor, places: int) -> tf.Tensor:
    """Moves the entries of a state vector to the right."""
    return tf.pad(state[:-places], [[places, 0]], constant_values=IMPOSSIBLE)


def log_add(*scores: tf.Tensor) -> tf.Tensor:
    top = scores[0]
    for score in scores[1:]:
        top = tf.maximum(top, score)
    return top + tf.math.log(tf.add_n([tf.exp(score - top) for score in scores]))


def log_of(allowed: tf.Tensor) -> tf.Tensor:
    return tf.where(allowed, 0.0, IMPOSSIBLE)


def to_loss(log_likelihood: tf.Tensor, broken: tf.Tensor) -> tf.Tensor:
    """The negative log-likelihood: +inf where there is no path, and NaN where the scores were not numbers."""
    loss = tf.where(log_likelihood > IMPOSSIBLE / 2, -log_likelihood, float("inf"))
    return tf.where(broken, float("nan"), loss)


def _round_up(size: tf.Tensor, *, least: int) -> tf.Tensor:
    grid = tf.constant([least << power for power in range(22)])
    return tf.reduce_min(tf.where(grid >= size, grid, tf.int32.max))
