"""Choosing the lattice nodes worth running the joint network on (after Kuang et al., 2022)."""

from collections.abc import Callable

import tensorflow as tf

from tfasr.losses.lattice import IMPOSSIBLE, next_labels, real_positions, transducer_lattice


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
    labels = next_labels(labels, labels_length)

    @tf.custom_gradient
    def loss_of(frame_logits: tf.Tensor, prediction_logits: tf.Tensor) -> tuple[tuple, Callable]:
        acoustic, linguistic = _below_zero(frame_logits, real_frames), _below_zero(prediction_logits, real_places)
        frame_odds, place_odds = tf.exp(acoustic), tf.exp(linguistic)
        total = tf.matmul(frame_odds, place_odds, transpose_b=True) + 1e-25
        blank = acoustic[:, :, :1] + linguistic[:, None, :, 0]
        label = tf.gather(acoustic, labels, axis=2, batch_dims=1) + tf.gather(linguistic, labels, batch_dims=2)[:, None]
        blank, label = (tf.where(real_frames, each - tf.math.log(total), IMPOSSIBLE) for each in (blank, label))
        loss, by_blank, by_label = transducer_lattice(blank, label, length, labels_length)

        def gradient(upstream: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            on_blank, on_label = (share * upstream[:, None, None] for share in (by_blank, by_label))
            of_total = (on_blank + on_label) / total
            tokens = tf.one_hot(labels, tf.shape(acoustic)[2])
            # The last of `labels` is always the blank.
            frame_taken = tf.concat([on_label[:, :, :-1], tf.reduce_sum(on_blank, 2, keepdims=True)], 2) @ tokens
            blanks, labelled = (tf.reduce_sum(each, 1)[:, :, None] for each in (on_blank, on_label))
            place_taken = blanks * tokens[:, -1:] + labelled * tokens
            return (
                frame_odds * tf.matmul(of_total, place_odds) - frame_taken,
                place_odds * tf.matmul(of_total, frame_odds, transpose_a=True) - place_taken,
            )

        return (loss, by_label), gradient

    loss, by_label = loss_of(frame_logits, prediction_logits)
    return loss, _band_around_median(tf.stop_gradient(by_label), labels_length, band)


def _below_zero(logits: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    logits = tf.where(real, logits, 0.0)
    return logits - tf.reduce_max(logits, 2, keepdims=True)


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
