"""Choosing the lattice nodes worth running the joint network on (after Kuang et al., 2022)."""

import tensorflow as tf

from tfasr.losses.lattice import IMPOSSIBLE, next_labels, transducer_lattice
from tfasr.losses.transducer import real_positions


@tf.autograph.experimental.do_not_convert
def prune_lattice(
    frame_logits: tf.Tensor,
    prediction_logits: tf.Tensor,
    length: tf.Tensor,
    labels: tf.Tensor,
    labels_length: tf.Tensor,
    *,
    band: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss [B] of a simple transducer, and the `nodes` [B,T,U+1] around its alignment.

    Its logits are `frame_logits[b,t] + prediction_logits[b,u]`, from float32 [B,T,V] and [B,U+1,V], so one matrix
    product normalizes the whole lattice. Each frame keeps `band` positions, and more where it emits more labels
    than that allows: a path always remains.
    """
    real_frames = real_positions(frame_logits, length)[:, :, None]
    real_places = real_positions(prediction_logits, labels_length + 1)[:, :, None]
    acoustic, linguistic = _below_zero(frame_logits, real_frames), _below_zero(prediction_logits, real_places)
    normalizer = tf.math.log(tf.matmul(tf.exp(acoustic), tf.exp(linguistic), transpose_b=True) + 1e-25)
    chosen = tf.one_hot(next_labels(labels, labels_length), tf.shape(acoustic)[2])
    blank = acoustic[:, :, :1] + linguistic[:, None, :, 0] - normalizer
    label = tf.matmul(acoustic, chosen, transpose_b=True) + tf.reduce_sum(linguistic * chosen, 2)[:, None] - normalizer

    real_blank, real_label = (tf.where(real_frames, tf.stop_gradient(each), IMPOSSIBLE) for each in (blank, label))
    loss, by_blank, by_label = transducer_lattice(real_blank, real_label, length, labels_length)
    # This term is zero, and has the loss's gradient.
    expected = tf.reduce_sum(by_blank * blank + by_label * label, [1, 2])
    return loss + (tf.stop_gradient(expected) - expected), _band_around_median(by_label, labels_length, band)


def _below_zero(logits: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    logits = tf.where(real, logits, 0.0)
    return logits - tf.reduce_max(tf.stop_gradient(logits), 2, keepdims=True)


def _band_around_median(by_label: tf.Tensor, labels_length: tf.Tensor, band: int) -> tf.Tensor:
    frame, place = tf.range(tf.shape(by_label)[1]), tf.range(tf.shape(by_label)[2])
    early = tf.cumsum(by_label, 1) < tf.reduce_sum(by_label, 1, keepdims=True) / 2
    emitted_at = tf.reduce_sum(tf.cast(early, tf.int32), 1, keepdims=True)
    is_label = place < labels_length[:, None, None]

    def emitted_before(frame: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(is_label & (emitted_at < frame[:, None]), tf.int32), 2, keepdims=True)

    entered, left = emitted_before(frame), emitted_before(frame + 1)
    centred = tf.minimum((entered + left + 2 - band) // 2, labels_length[:, None, None] + 1 - band)
    first = tf.minimum(entered, tf.maximum(centred, 0))
    return (place >= first) & (place <= tf.maximum(left, first + band - 1))
