"""Greedy CTC decoding of a batch, inside the graph."""

import tensorflow as tf

from tfasr.decoding.result import Emissions


def ctc_greedy(logits: tf.Tensor, length: tf.Tensor) -> Emissions:
    """The best token of each frame of logits [B,T,V], with repeats joined and blanks dropped.

    A token's score is its log-probability at its first frame.
    """
    log_probs = tf.nn.log_softmax(tf.cast(logits, tf.float32))
    frame = tf.expand_dims(tf.range(tf.shape(log_probs)[1]), 0)
    best = tf.argmax(log_probs, 2, output_type=tf.int32)
    best *= tf.cast(frame < tf.expand_dims(tf.cast(length, tf.int32), 1), tf.int32)
    padded = tf.pad(best, [[0, 0], [1, 1]])
    starts = (best > 0) & tf.not_equal(best, padded[:, :-2])
    ends = (best > 0) & tf.not_equal(best, padded[:, 2:])
    frame += tf.zeros_like(best)
    tokens, frames, scores = _pack_left(starts, best, frame, tf.reduce_max(log_probs, 2))
    return Emissions(tokens, frames, _pack_left(ends, frame + 1)[0], scores)


def _pack_left(keep: tf.Tensor, *arrays: tf.Tensor) -> list[tf.Tensor]:
    """The kept entries of each [B,N] array, in order, then zeros up to the longest row, or to a fixed N."""
    kept = tf.cast(keep, tf.int32)
    batch, size = tf.shape(kept)[0], tf.shape(kept)[1]
    counts = tf.expand_dims(tf.reduce_sum(kept, 1), 1)
    longest = tf.reduce_max(tf.pad(counts, [[0, 1], [0, 0]], constant_values=1))  # LiteRT cannot return [B,0]
    if tf.inside_function() and keep.shape[1]:
        longest = keep.shape[1]  # XLA needs sizes that do not depend on values
    # Sorting and a flat gather are ops that LiteRT, ONNX and XLA all have.
    order = tf.math.top_k(tf.cast(kept * (size - tf.range(size)), tf.float32), size).indices[:, :longest]
    order += tf.expand_dims(tf.range(batch) * size, 1)
    filled = tf.range(longest) < counts
    packed = [tf.gather(tf.reshape(array, [-1]), order) for array in arrays]
    return [tf.where(filled, each, tf.zeros_like(each)) for each in packed]
