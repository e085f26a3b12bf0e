"""The transducer loss (Graves, 2012), joint network included, without a [B,T,U,V] tensor.

The joint runs over a list of lattice nodes, a chunk at a time, and only two scores of each node are kept.
The backward pass computes the joint again, for the nodes that a noticeable share of the paths goes through.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfasr.losses.lattice import IMPOSSIBLE, next_labels, transducer_lattice

_NEGLIGIBLE_SHARE = 1e-7
# A chunk is this fraction of the lattice, so that loop overhead stays small, within bounds on its size.
_CHUNKS = 64
_MIN_CHUNK_NODES = 256
_MAX_CHUNK_FLOATS = 2**24


@tf.autograph.experimental.do_not_convert
def transducer_loss(
    frames: tf.Tensor,
    predictions: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor,
    length: tf.Tensor,
    labels: tf.Tensor,
    labels_length: tf.Tensor,
    *,
    nodes: tf.Tensor | None = None,
    dtype: str = "float32",
) -> tf.Tensor:
    """float32 [B] for the logits `tanh(frames[b,t] + predictions[b,u]) @ kernel + bias`, with blank id 0.

    Takes frames [B,T,J], predictions [B,U+1,J], kernel [J,V], bias [V] and labels [B,U]; padding may hold anything.
    `nodes`, bool [B,T,U+1], leaves out the paths that go elsewhere. The matrix products run in `dtype`.
    """
    real_frames, real_places = real_positions(frames, length), real_positions(predictions, labels_length + 1)
    real = real_frames[:, :, None] & real_places[:, None, :]
    kept = real if nodes is None else real & nodes
    labels = next_labels(labels, labels_length)

    @tf.custom_gradient
    def loss_of(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        joint = _Joint(inputs, labels, dtype)
        blank, label = (tf.where(kept, scores, IMPOSSIBLE) for scores in joint.scores(kept))
        loss, by_blank, by_label = transducer_lattice(blank, label, length, labels_length)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            visited = by_blank + by_label > _NEGLIGIBLE_SHARE
            weights = [tf.where(visited, share * upstream[:, None, None], 0.0) for share in (by_blank, by_label)]
            *others, of_bias = joint.gradients(visited, *weights)
            # The lattice steps around NaN scores; the optimizer must still see them.
            return [*others, of_bias + tf.reduce_sum(tf.where(tf.math.is_nan(loss), loss, 0.0))]

        return loss, gradient

    frames, predictions, kernel, bias = (tf.cast(each, tf.float32) for each in (frames, predictions, kernel, bias))
    frames = tf.where(real_frames[:, :, None], frames, 0.0)
    predictions = tf.where(real_places[:, :, None], predictions, 0.0)
    return loss_of(frames, predictions, tf.identity(kernel), tf.identity(bias))


def real_positions(values: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """bool [B,N]: where values [B,N,...] are not padding."""
    return tf.range(tf.shape(values)[1]) < length[:, None]


class _Joint:
    """The joint network over chosen nodes. A node is an index into the flattened [B,T,U+1] lattice."""

    def __init__(self, inputs: tuple[tf.Tensor, ...], labels: tf.Tensor, dtype: str) -> None:
        frames, predictions, kernel, self.bias = map(tf.stop_gradient, inputs)
        self.shapes = [tf.shape(each) for each in inputs]
        self.lattice = tf.stack([tf.shape(frames)[0], tf.shape(frames)[1], tf.shape(predictions)[1]])
        self.frames, self.predictions = (tf.reshape(each, [-1, tf.shape(kernel)[0]]) for each in (frames, predictions))
        self.kernel = tf.cast(kernel, dtype)
        self.labels = tf.reshape(labels, [-1])

    def scores(self, chosen: tf.Tensor) -> list[tf.Tensor]:
        """The log-probabilities [B,T,U+1] of the blank and of the next label, valid where `chosen`."""

        def add_chunk(nodes: tf.Tensor, _: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
            frame, place = self._locate(nodes)
            log_probs = tf.nn.log_softmax(self._logits(self._hidden(frame, place)))
            return tf.tensor_scatter_nd_update(scores, nodes[:, None], tf.gather_nd(log_probs, self._exits(place)))

        scores = self._over_chunks(chosen, add_chunk, tf.zeros([tf.size(chosen), 2]))
        return [tf.reshape(each, self.lattice) for each in tf.unstack(scores, axis=1)]

    def gradients(self, chosen: tf.Tensor, by_blank: tf.Tensor, by_label: tf.Tensor) -> list[tf.Tensor]:
        """The gradients of `-sum(by_blank * blank + by_label * label)` for the four inputs."""
        all_weights = tf.reshape(tf.stack([by_blank, by_label], 3), [-1, 2])

        def add_chunk(nodes: tf.Tensor, real: tf.Tensor, sums: tuple) -> tuple:
            frame, place = self._locate(nodes)
            hidden = self._hidden(frame, place)
            weights = tf.where(real[:, None], tf.gather(all_weights, nodes), 0.0)
            of_logits = tf.nn.softmax(self._logits(hidden)) * tf.reduce_sum(weights, 1, keepdims=True)
            of_logits = tf.tensor_scatter_nd_sub(of_logits, self._exits(place), weights)
            rounded = tf.cast(of_logits, hidden.dtype)
            of_hidden = tf.matmul(rounded, self.kernel, transpose_b=True)
            of_sum = tf.cast(tf.raw_ops.TanhGrad(y=hidden, dy=of_hidden), tf.float32)
            return (
                tf.tensor_scatter_nd_add(sums[0], frame[:, None], of_sum),
                tf.tensor_scatter_nd_add(sums[1], place[:, None], of_sum),
                sums[2] + tf.cast(tf.matmul(hidden, rounded, transpose_a=True), tf.float32),
                sums[3] + tf.reduce_sum(of_logits, 0),
            )

        zeros = (tf.zeros_like(each, tf.float32) for each in (self.frames, self.predictions, self.kernel, self.bias))
        sums = self._over_chunks(chosen, add_chunk, tuple(zeros))
        return [tf.reshape(total, shape) for total, shape in zip(sums, self.shapes, strict=True)]

    def _over_chunks(self, chosen: tf.Tensor, add_chunk: Callable, result: Any) -> Any:
        """Repeats `result = add_chunk(nodes, real, result)`. Chunks have one size, for XLA; node 0 fills the last."""
        total = tf.size(chosen)
        size = tf.minimum(total // _CHUNKS, _MAX_CHUNK_FLOATS // tf.reduce_max(tf.shape(self.kernel)))
        size = tf.maximum(size, _MIN_CHUNK_NODES)
        flags = tf.cast(tf.reshape(chosen, [-1]), tf.int32)
        count = tf.reduce_sum(flags)
        rank = tf.cumsum(flags) * flags - 1  # -1 is dropped
        chunks = tf.reshape(tf.math.unsorted_segment_sum(tf.range(total), rank, (total // size + 1) * size), [-1, size])

        def body(index: tf.Tensor, result: Any) -> tuple:
            nodes = tf.gather(chunks, index)
            moved = add_chunk(nodes, index * size + tf.range(tf.size(nodes)) < count, result)
            return index + 1, tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), moved, result)

        return tf.while_loop(lambda index, _: index * size < count, body, (0, result), parallel_iterations=1)[1]

    def _locate(self, nodes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each node's row in `frames` and in `predictions`."""
        frames, places = self.lattice[1], self.lattice[2]
        return nodes // places, nodes // (frames * places) * places + nodes % places

    def _hidden(self, frame: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.tanh(tf.gather(self.frames, frame) + tf.gather(self.predictions, place)), self.kernel.dtype)

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.cast(tf.matmul(hidden, self.kernel), tf.float32), self.bias)

    def _exits(self, place: tf.Tensor) -> tf.Tensor:
        """[K,2,2]: the indices of each node's blank and next label in a chunk's logits."""
        label, row = tf.gather(self.labels, place), tf.range(tf.size(place))
        return tf.reshape(tf.stack([row, tf.zeros_like(label), row, label], 1), [-1, 2, 2])
