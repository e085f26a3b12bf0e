"""The forward-backward recursions of CTC and of the transducer, compiled by XLA.

XLA compiles once for each shape. So the rows of a batch are laid end to end, one lane for each label position,
and the numbers of lanes and of steps are rounded up to a geometric grid: a whole run meets a handful of shapes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

# Stands for log 0. It is finite so that differences of scores are never NaN.
IMPOSSIBLE = -1e30


class _Lanes(NamedTuple):
    """int32 [N] each. A row's last lane has no label, which keeps it apart from the next row."""

    place: tf.Tensor  # the labels before this lane
    label: tf.Tensor
    labels_length: tf.Tensor
    steps: tf.Tensor

    def total(self, scores: tf.Tensor) -> tf.Tensor:
        """For each lane, the score in the lane after its row's last label."""
        return tf.gather(scores, tf.range(tf.size(scores)) - self.place + self.labels_length)


def next_labels(labels: tf.Tensor, labels_length: tf.Tensor) -> tf.Tensor:
    """[B,U+1]: the label that follows each position, and blanks from the end of the row on."""
    labels = tf.pad(tf.cast(labels, tf.int32), [[0, 0], [0, 1]])
    return tf.where(real_positions(labels, labels_length), labels, 0)


def real_positions(values: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """bool [B,N]: where values [B,N,...] are not padding."""
    return tf.range(tf.shape(values)[1]) < length[:, None]


def round_up(size: tf.Tensor, *, least: int) -> tf.Tensor:
    """The first of `least`, twice that, four times that... to reach `size`."""
    grid = tf.constant([least << power for power in range(22)])
    return tf.reduce_min(tf.where(grid >= size, grid, tf.int32.max))


def ctc_lattice(
    blank: tf.Tensor, label: tf.Tensor, length: tf.Tensor, labels: tf.Tensor, labels_length: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss [B] and the probability [B,T,U+1] that a frame emits a label.

    Takes the log-probabilities of the blank [B,T] and of `next_labels` [B,T,U+1].
    """
    broken = tf.reduce_any(tf.math.is_nan(blank) & real_positions(blank, length), 1)
    blank = tf.transpose(blank)[:, :, None] + tf.zeros(tf.shape(label)[2:])
    total, on_label = _run(_ctc, blank, tf.transpose(label, [1, 0, 2]), length, labels, labels_length)
    return _to_loss(total, broken), tf.transpose(on_label, [1, 0, 2])


def transducer_lattice(
    blank: tf.Tensor, label: tf.Tensor, length: tf.Tensor, labels_length: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The loss [B] and the probabilities [B,T,U+1] of leaving a node by the blank and by its label.

    Takes the log-probabilities [B,T,U+1] of those two, which are IMPOSSIBLE past a row's last frame.
    """
    batch, frames, places = tf.unstack(tf.shape(blank))
    diagonals = frames + places

    # Nodes with equal t + u do not depend on each other. Reading padded rows back one shorter lines them up.
    def skew(scores: tf.Tensor) -> tf.Tensor:
        rows = _grow(tf.transpose(scores, [0, 2, 1]), 2, diagonals + 1, IMPOSSIBLE)
        rows = tf.reshape(rows, [batch, places * (diagonals + 1)])[:, : places * diagonals]
        return tf.transpose(tf.reshape(rows, [batch, places, diagonals]), [2, 0, 1])

    def unskew(scores: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(tf.transpose(scores, [1, 2, 0]), [batch, places * diagonals])
        rows = tf.reshape(_grow(rows, 1, places * (diagonals + 1)), [batch, places, diagonals + 1])
        return tf.transpose(rows[:, :, :frames], [0, 2, 1])

    total, by_blank, by_label = _run(_transducer, skew(blank), skew(label), length + labels_length, 0, labels_length)
    return _to_loss(total, tf.reduce_any(tf.math.is_nan(blank), [1, 2])), unskew(by_blank), unskew(by_label)


def _ctc(blank: tf.Tensor, label: tf.Tensor, lanes: _Lanes) -> tuple[tf.Tensor, ...]:
    # Each lane has two states: a blank, and the label after it. Between different labels the blank is optional.
    optional = tf.not_equal(lanes.label, tf.pad(lanes.label[:-1], [[1, 0]]))

    def forward(step: tf.Tensor, in_blank: tf.Tensor, in_label: tf.Tensor) -> tuple:
        on_blank, on_label = _scores_at(step, blank, label, lanes)
        to_blank = _log_add(in_blank, _from_left(in_label))
        in_label = _log_add(in_label, tf.where(optional, to_blank, in_blank)) + on_label
        return (to_blank + on_blank, in_label), (in_label,)

    start = (_log_of(lanes.place == 0), tf.fill(tf.shape(optional), IMPOSSIBLE))
    (in_blank, in_label), (before,) = _sweep(forward, start, lanes, blank, outputs=1)
    total = lanes.total(_log_add(in_blank, _from_left(in_label)))

    def backward(step: tf.Tensor, after_blank: tf.Tensor, after_label: tf.Tensor) -> tuple:
        on_blank, on_label = _scores_at(step, blank, label, lanes)
        by_blank, by_label = after_blank + on_blank, after_label + on_label
        by_either = _log_add(by_blank, by_label)
        state = (by_either, _log_add(by_label, _from_right(tf.where(optional, by_either, by_blank))))
        return state, (_share(tf.gather(before, step) + after_label, total),)

    end = _log_of(lanes.place == lanes.labels_length)
    return total, *_sweep(backward, (end, _from_right(end)), lanes, blank, outputs=1, reverse=True)[1]


def _transducer(blank: tf.Tensor, label: tf.Tensor, lanes: _Lanes) -> tuple[tf.Tensor, ...]:
    def forward(step: tf.Tensor, before: tf.Tensor) -> tuple:
        on_blank, on_label = _scores_at(step, blank, label, lanes)
        return (_log_add(before + on_blank, _from_left(before + on_label)),), (before,)

    (last,), (before,) = _sweep(forward, (_log_of(lanes.place == 0),), lanes, blank, outputs=1)
    total = lanes.total(last)

    def backward(step: tf.Tensor, after: tf.Tensor) -> tuple:
        on_blank, on_label = _scores_at(step, blank, label, lanes)
        ways = (on_blank + after, on_label + _from_right(after))
        return (_log_add(*ways),), [_share(tf.gather(before, step) + way, total) for way in ways]

    end = _log_of(lanes.place == lanes.labels_length)
    return total, *_sweep(backward, (end,), lanes, blank, outputs=2, reverse=True)[1]


def _run(
    recursion: Callable, blank: tf.Tensor, label: tf.Tensor, steps: tf.Tensor, labels: Any, labels_length: tf.Tensor
) -> list[tf.Tensor]:
    """Runs a recursion on scores [S,B,U+1]. Gives the log-likelihood [B], then its outputs [S,B,U+1]."""
    most, batch, places = tf.unstack(tf.shape(label))
    size = batch * places
    rounded_steps, rounded_size = round_up(most, least=64), round_up(size, least=256)

    def scores(values: tf.Tensor) -> tf.Tensor:
        return _grow(_grow(tf.reshape(tf.stop_gradient(values), [most, size]), 1, rounded_size), 0, rounded_steps)

    facts = (tf.range(places), labels, labels_length[:, None], tf.minimum(steps, most)[:, None])
    lanes = tf.reshape([tf.broadcast_to(fact, [batch, places]) for fact in facts], [len(facts), size])
    total, *outputs = _compiled(recursion)(scores(blank), scores(label), _grow(lanes, 1, rounded_size, 0))
    outputs = [tf.reshape(each[:most, :size], [most, batch, places]) for each in outputs]
    return [tf.reshape(total[:size], [batch, places])[:, 0], *outputs]


@functools.cache
def _compiled(recursion: Callable) -> Callable:
    return tf.function(
        lambda blank, label, lanes: recursion(blank, label, _Lanes(*tf.unstack(lanes))),
        input_signature=[tf.TensorSpec([None, None])] * 2 + [tf.TensorSpec([len(_Lanes._fields), None], tf.int32)],
        jit_compile=True,
        autograph=False,
    )


def _sweep(
    advance: Callable, state: tuple, lanes: _Lanes, like: tf.Tensor, *, outputs: int, reverse: bool = False
) -> tuple[tuple, list[tf.Tensor]]:
    """Repeats `state, rows = advance(step, *state)` and stacks the rows. A lane rests outside its own steps."""
    steps = tf.reduce_max(lanes.steps)

    def body(done: tf.Tensor, state: tuple, stacks: list[tf.TensorArray]) -> tuple:
        step = steps - 1 - done if reverse else done
        active = step < lanes.steps
        moved, rows = advance(step, *state)
        state = tuple(tf.where(active, new, old) for new, old in zip(moved, state, strict=True))
        return done + 1, state, [s.write(step, tf.where(active, row, 0.0)) for s, row in zip(stacks, rows, strict=True)]

    stacks = [tf.TensorArray(tf.float32, size=tf.shape(like)[0]) for _ in range(outputs)]
    _, state, stacks = tf.while_loop(lambda done, *_: done < steps, body, (0, state, stacks))
    return state, [stack.stack() for stack in stacks]


def _scores_at(step: tf.Tensor, blank: tf.Tensor, label: tf.Tensor, lanes: _Lanes) -> tuple[tf.Tensor, tf.Tensor]:
    """The comparisons also remove NaN, which would spread to the next row."""
    blank, label = tf.gather(blank, step), tf.gather(label, step)
    has_label = (lanes.place < lanes.labels_length) & (label > IMPOSSIBLE)
    return tf.where(blank > IMPOSSIBLE, blank, IMPOSSIBLE), tf.where(has_label, label, IMPOSSIBLE)


def _to_loss(total: tf.Tensor, broken: tf.Tensor) -> tf.Tensor:
    return tf.where(broken, float("nan"), tf.where(total > IMPOSSIBLE / 2, -total, float("inf")))


def _share(paths: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    return tf.where(total > IMPOSSIBLE / 2, tf.exp(tf.minimum(paths - total, 0.0)), 0.0)


def _log_add(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.maximum(first, second) + tf.math.log(1 + tf.exp(-tf.abs(first - second)))


def _log_of(allowed: tf.Tensor) -> tf.Tensor:
    return tf.where(allowed, 0.0, IMPOSSIBLE)


def _from_left(scores: tf.Tensor) -> tf.Tensor:
    return tf.pad(scores[:-1], [[1, 0]], constant_values=IMPOSSIBLE)


def _from_right(scores: tf.Tensor) -> tf.Tensor:
    return tf.pad(scores[1:], [[0, 1]], constant_values=IMPOSSIBLE)


def _grow(values: tf.Tensor, axis: int, size: tf.Tensor, filler: float = 0.0) -> tf.Tensor:
    """Pads one axis to `size`. On a CPU this is several times as fast as `tf.pad`."""
    shape = tf.unstack(tf.shape(values))
    shape[axis] = size - shape[axis]
    return tf.concat([values, tf.fill(shape, filler)], axis)
