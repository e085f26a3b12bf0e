"""Connectionist temporal classification (Graves et al., 2006), with its gradient written by hand."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfasr.losses.base import Loss
from tfasr.losses.scan import IMPOSSIBLE, Scan, log_add, log_of, shift, to_loss


@keras.saving.register_keras_serializable(package="tfasr")
class CTC(Loss):
    """Reads `y_pred["logits"]` [B,T,V] and `["logits_length"]`, and `y_true["labels"]` and `["labels_length"]`."""

    def call(self, y_true: Mapping[str, Any], y_pred: Mapping[str, Any]) -> tf.Tensor:
        return ctc_loss(y_pred["logits"], y_pred["logits_length"], y_true["labels"], y_true["labels_length"])


@tf.autograph.experimental.do_not_convert
def ctc_loss(logits: tf.Tensor, length: tf.Tensor, labels: tf.Tensor, labels_length: tf.Tensor) -> tf.Tensor:
    """float32 [B] from logits [B,T,V] and labels [B,U]. Blank is id 0, and padding may hold anything."""
    length, labels, labels_length = (tf.cast(each, tf.int32) for each in (length, labels, labels_length))
    labels = tf.where(tf.range(tf.shape(labels)[1]) < labels_length[:, None], labels, 0)
    tokens = tf.pad(labels, [[0, 0], [1, 0]])

    @tf.custom_gradient
    def loss_of(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        log_probs = tf.nn.log_softmax(logits)
        real = tf.range(tf.shape(logits)[1]) < length[:, None]
        token_scores = tf.gather(log_probs, tokens, axis=2, batch_dims=1)
        paths, log_likelihood = _forward_backward(token_scores, real, labels, labels_length)
        loss = to_loss(log_likelihood, tf.reduce_any(real & tf.math.is_nan(token_scores[:, :, 0]), axis=1))

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            on_labels = tf.nn.softmax(paths)[:, :, 1:-1:2]
            on_tokens = tf.concat([1 - tf.reduce_sum(on_labels, 2, keepdims=True), on_labels], 2)
            expected = tf.matmul(on_tokens, tf.one_hot(tokens, tf.shape(logits)[2]))
            counted = real & ~tf.math.is_inf(loss)[:, None]
            return tf.where(counted[:, :, None], (tf.exp(log_probs) - expected) * upstream[:, None, None], 0.0)

        return loss, gradient

    return loss_of(tf.cast(logits, tf.float32))


def _forward_backward(
    token_scores: tf.Tensor, real: tf.Tensor, labels: tf.Tensor, labels_length: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The log-probability of the paths through each frame and state, [B,T,2U+2], and of all paths, [B].

    `token_scores` [B,T,U+1] holds the blank and then each label. Even states are blanks and odd ones labels.
    The last state is never entered, which keeps the rows apart when they are laid end to end.
    """
    batch, frames, places = tf.unstack(tf.shape(token_scores))
    width = 2 * places
    state = tf.range(width)
    final = 2 * labels_length[:, None]

    # Past its last frame a row waits in its final blank. One more such frame makes every path end there.
    scores = tf.transpose(tf.pad(token_scores, [[0, 0], [0, 1], [0, 0]]), [1, 0, 2])
    scores = tf.where(scores > IMPOSSIBLE, scores, IMPOSSIBLE)
    scores = tf.gather(scores, (state % 2) * tf.minimum(state // 2 + 1, places - 1), axis=2) + log_of(state <= final)
    real = tf.transpose(tf.pad(real, [[0, 0], [0, 1]]))
    scores = tf.reshape(tf.where(real[:, :, None], scores, log_of(state == final)), [frames + 1, batch * width])

    # A path may jump over the blank between two different labels.
    differs = tf.pad(labels, [[0, 0], [0, 1]]) != tf.pad(labels, [[0, 0], [1, 0]])
    jump_in = tf.gather(differs, state // 2, axis=1) & (state % 2 == 1) & (state > 1) & (state < final)
    jump_in = tf.reshape(log_of(jump_in), [-1])
    jump_out = tf.roll(jump_in, -2, 0)

    # Reversed in time and in state, the backward recursion is the forward one, so they share a loop.
    def both(forward: tf.Tensor, backward: tf.Tensor) -> tf.Tensor:
        return tf.concat([forward, tf.reverse(backward, list(range(backward.shape.rank)))], -1)

    first = tf.reshape(log_of((state <= 1) & (state <= final)), [-1])
    last = tf.reshape(log_of(state == final), [-1])
    before, after = tf.split(_scan(both(first, last), both(scores, scores), both(jump_in, jump_out)[None]), 2, 1)
    paths = tf.reshape(before + scores + tf.reverse(after, [0, 1]), [frames + 1, batch, width])
    return tf.transpose(paths[:-1], [1, 0, 2]), tf.reduce_max(paths[-1], 1)


def _step(arrived: tf.Tensor, scores: tf.Tensor, jump: tf.Tensor) -> tf.Tensor:
    emitted = arrived + scores
    return log_add(emitted, shift(emitted, 1), shift(emitted, 2) + jump[0])


_scan = Scan(_step)
