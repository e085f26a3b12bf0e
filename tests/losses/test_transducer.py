import functools
import itertools
import json

import numpy as np
import pytest
import tensorflow as tf

from tfasr.losses import prune_lattice, transducer_loss

pytestmark = pytest.mark.slow

TARGETS = [tf.TensorSpec([None] * rank, tf.int32) for rank in (1, 2, 1)]
SIGNATURE = [[tf.TensorSpec([None] * rank) for rank in (3, 3, 2, 1)], TARGETS]


def with_gradients(loss_of):
    """Rows weigh 1, 2, 3..., so that a gradient that ignored them would show."""

    def function(inputs, targets):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = loss_of(*inputs, *targets)
        return [loss, *tape.gradient(loss, inputs, tf.cast(tf.range(tf.size(loss)) + 1, loss.dtype))]

    return function


def traced(function, signature):
    function = tf.function(function, input_signature=signature, autograph=False)
    return lambda floats, ints: [
        each.numpy() for each in function(list(map(np.float32, floats)), list(map(np.int32, ints)))
    ]


def over_all_paths(logits, length, labels, labels_length, nodes=None):
    """The loss of logits [B,T,U+1,V], one path at a time."""
    log_probs, losses = tf.nn.log_softmax(logits), []
    for row, (frames, count) in enumerate(zip(length, labels_length, strict=True)):
        paths = []
        for emitted_at in itertools.combinations_with_replacement(range(frames), count):
            arcs = [(row, frame, place, labels[row][place]) for place, frame in enumerate(emitted_at)]
            arcs += [(row, frame, sum(at <= frame for at in emitted_at), 0) for frame in range(frames)]
            if nodes is None or all(nodes[arc[:3]] for arc in arcs):
                paths.append(arcs)
        losses.append(-tf.reduce_logsumexp(tf.reduce_sum(tf.gather_nd(log_probs, np.int32(paths)), 1)))
    return tf.stack(losses)


def brute_force(frames, predictions, kernel, bias, *targets, nodes=None):
    return over_all_paths(tf.tanh(frames[:, :, None] + predictions[:, None]) @ kernel + bias, *targets, nodes)


def duration_paths(frames, labels, durations, vocab, frame=0, place=0):
    """Every path of Xu et al. (2023), as the (frame, place, column) of its tokens' and durations' probabilities."""
    if frame == frames and place == len(labels):
        yield []
    for column, duration in enumerate(durations, vocab):
        moves = [(0, place)] if 0 < duration <= frames - frame else []
        if place < len(labels) and frame + duration < frames:
            moves.append((labels[place], place + 1))
        for token, next_place in moves:
            for rest in duration_paths(frames, labels, durations, vocab, frame + duration, next_place):
                yield [(frame, place, token), (frame, place, column), *rest]


def brute_force_with_durations(frames, predictions, kernel, bias, *targets, durations, activation, nodes=None):
    logits = getattr(tf.nn, activation)(frames[:, :, None] + predictions[:, None]) @ kernel + bias
    log_probs = tf.concat([tf.nn.log_softmax(part) for part in tf.split(logits, [-1, len(durations)], 3)], 3)
    losses = []
    for row, (length, labels, count) in enumerate(zip(*targets, strict=True)):
        paths = list(duration_paths(length, labels[:count], durations, len(bias) - len(durations)))
        paths = [path for path in paths if nodes is None or all(nodes[row, arc[0], arc[1]] for arc in path)]
        owners = [index for index, path in enumerate(paths) for _ in path]
        arcs = tf.gather_nd(log_probs[row], np.int32([arc for path in paths for arc in path]))
        losses.append(-tf.reduce_logsumexp(tf.math.segment_sum(arcs, owners)))
    return tf.stack(losses)


def by_recursion(frames, predictions, kernel, bias, length, labels, labels_length):
    """Graves' forward recursion for one unpadded row, a label position at a time."""
    log_probs = tf.nn.log_softmax(tf.tanh(frames[0][:, None] + predictions[0]) @ kernel + bias)
    waits = tf.cumsum(log_probs[:, :, 0], exclusive=True)
    reached = waits[:, 0]
    for place, label in enumerate(labels[0]):
        entered = reached + log_probs[:, place, label] - waits[:, place + 1]
        earlier = tf.where(np.tri(length[0], dtype=bool), entered, -np.inf)
        reached = tf.reduce_logsumexp(earlier, 1) + waits[:, place + 1]
    return -(reached[-1:] + log_probs[-1, -1, 0])


def problem(seed, length=(5, 1, 3, 4), labels_length=(2, 3, 0, 3), width=4, vocab=4, durations=0):
    rng = np.random.default_rng(seed)
    batch, frames, labels = len(length), max(length, default=2), max(labels_length, default=2)
    shapes = [(batch, frames, width), (batch, labels + 1, width), (width, vocab + durations), (vocab + durations,)]
    targets = [np.int32(length), rng.integers(1, vocab, (batch, labels), np.int32), np.int32(labels_length)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes], targets


def assert_close(got, expected, tolerance=2e-5):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=tolerance)


def tensors(arrays):
    return [tf.constant(each) for each in arrays]


exact = traced(with_gradients(transducer_loss), SIGNATURE)
simple = traced(
    lambda logits, targets: [
        *with_gradients(lambda *given: prune_lattice(*given, band=3)[0])(logits, targets),
        prune_lattice(*logits, *targets, band=3)[1],
    ],
    [SIGNATURE[0][:2], TARGETS],
)


def test_published_losses_and_gradients(test_data):
    for case in json.loads((test_data / "samples/reference/rnnt_loss.json").read_text())["cases"]:
        for row, labels in enumerate(case["labels"]):
            logits, gradient = (np.roll(case[key][row], -case["blank"], axis=2) for key in ("logits", "grad"))
            frames, places, vocab = logits.shape
            labels = (np.array(labels) - case["blank"]) % vocab
            # One hidden unit for each node, +1 there and -1 elsewhere, and one that is always 1, make any logits.
            nodes = np.eye(frames * places).reshape(frames, places, -1)
            inputs = [[80 * nodes.sum(1) - 60], [80 * nodes.sum(0) - 60]]
            inputs += [logits.reshape(-1, vocab) / 2, logits.sum((0, 1)) / 2]
            loss, _, _, of_kernel, of_bias = exact(inputs, [[frames], [labels], [len(labels)]])
            assert_close([loss[0], (of_kernel + of_bias) / 2], [case["loss"][row], gradient.reshape(-1, vocab)])


def test_two_paths_of_equal_logits():
    loss = exact([np.zeros(shape) for shape in [(1, 2, 3), (1, 2, 3), (3, 2), (2,)]], [[2], [[1]], [1]])[0]
    np.testing.assert_allclose(loss, [np.log(4)], rtol=1e-6)


@pytest.mark.parametrize("sizes", [{}, {"length": (30, 22, 28, 30, 9), "labels_length": (2,) * 5, "vocab": 3}])
def test_equals_the_sum_over_all_paths(sizes):
    inputs, targets = problem(0, **sizes)
    assert_close(exact(inputs, targets), with_gradients(brute_force)(tensors(inputs), targets), 2e-4)


def test_durations_equal_the_sum_over_all_paths_inside_xla_too():
    options = {"durations": (0, 1, 2, 4), "activation": "relu"}
    inputs, targets = problem(0, length=(6, 1, 3, 4), durations=4)
    expected = with_gradients(functools.partial(brute_force_with_durations, **options))(tensors(inputs), targets)
    loss_of = with_gradients(functools.partial(transducer_loss, **options))
    inputs[0][np.arange(6) >= targets[0][:, None]] = np.nan
    assert_close(loss_of(tensors(inputs), tensors(targets)), expected)
    assert_close(tf.function(loss_of, jit_compile=True, autograph=False)(tensors(inputs), tensors(targets)), expected)

    inputs, targets = problem(1, length=(6, 5), labels_length=(4, 3), durations=4)
    options["nodes"] = simple(inputs[:2], targets)[3]
    got, expected = (
        with_gradients(functools.partial(loss_of, **options))(tensors(inputs), targets)
        for loss_of in (transducer_loss, brute_force_with_durations)
    )
    assert_close(got, expected)


def test_without_a_duration_of_0_each_label_needs_a_frame():
    options = {"durations": (1, 3), "activation": "tanh"}
    inputs, targets = problem(2, length=(7, 4, 3), labels_length=(2, 3, 3), durations=2)
    loss, of_frames, *_ = with_gradients(functools.partial(transducer_loss, **options))(tensors(inputs), targets)
    reference = with_gradients(functools.partial(brute_force_with_durations, **options))
    assert_close([loss[:2], of_frames], reference(tensors(inputs), [target[:2] for target in targets])[:2])
    assert loss[2] == np.inf


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_long_utterance_equals_the_recursion_in_float64(scale):
    inputs, targets = problem(8, length=(200,), labels_length=(40,), width=16, vocab=100)
    inputs[2] *= scale / 4
    expected = with_gradients(by_recursion)(tensors(map(np.float64, inputs)), targets)
    for got, wanted in zip(exact(inputs, targets), expected, strict=True):
        # Float32 blurs the gradient in proportion to the loss.
        assert np.linalg.norm(got - wanted) < 3e-7 * expected[0][0] * np.linalg.norm(wanted)


def test_a_label_outside_the_vocabulary_is_refused():
    inputs, targets = problem(9)
    targets[1][0, 0] = 4
    with pytest.raises(tf.errors.InvalidArgumentError):
        exact(inputs, targets)


def test_padding_may_hold_anything():
    inputs, targets = problem(1)
    expected = exact(inputs, targets), simple(inputs[:2], targets)
    inputs[0][np.arange(5) >= targets[0][:, None]] = np.nan
    inputs[1][np.arange(4) > targets[2][:, None]] = np.inf
    targets[1][np.arange(3) >= targets[2][:, None]] = -99
    np.testing.assert_equal((exact(inputs, targets), simple(inputs[:2], targets)), expected)


def test_rows_without_frames():
    inputs, targets = problem(2, length=(0, 0, 3), labels_length=(0, 2, 1))
    for loss, of_frames, of_predictions, *rest in (exact(inputs, targets), simple(inputs[:2], targets)):
        assert loss[:2].tolist() == [0, np.inf]
        assert not of_frames[:2].any() and not of_predictions[:2].any()
        assert all(np.isfinite(each).all() for each in (loss[2], of_frames, of_predictions, *rest))


@pytest.mark.parametrize(("length", "labels_length"), [((), ()), ((0, 0), (0, 0)), ((2,), (0,))])
def test_empty_axes(length, labels_length):
    inputs, targets = problem(3, length, labels_length)
    inputs = [0 * each for each in inputs]
    for loss, of_frames, *_ in (exact(inputs, targets), simple(inputs[:2], targets)):
        np.testing.assert_allclose(loss, np.log(4) * np.array(length), rtol=1e-6)
        assert of_frames.shape == inputs[0].shape


def test_nan_shows_in_its_row_and_in_the_gradient():
    inputs, targets = problem(4)
    expected = exact(inputs, targets)[0]
    inputs[0][1, 0, 0] = expected[1] = np.nan
    loss, *_, of_bias = exact(inputs, targets)
    np.testing.assert_equal(loss, expected)
    assert np.isnan(of_bias).all()


def test_the_simple_loss_equals_the_sum_over_all_paths():
    inputs, targets = problem(5)
    reference = with_gradients(lambda first, second, *rest: over_all_paths(first[:, :, None] + second[:, None], *rest))
    assert_close(simple(inputs[:2], targets)[:3], reference(tensors(inputs[:2]), targets))


def test_the_pruned_loss_sums_the_paths_inside_the_band():
    inputs, targets = problem(6, length=(6, 5, 3), labels_length=(5, 4, 2))
    nodes = simple(inputs[:2], targets)[3]
    got, expected = (
        with_gradients(lambda *given, loss_of=loss_of: loss_of(*given, nodes=nodes))(tensors(inputs), targets)
        for loss_of in (transducer_loss, brute_force)
    )
    assert_close(got, expected)
    whole = exact(inputs, targets)[0]
    assert (got[0][:2] > whole[:2]).numpy().all()
    np.testing.assert_allclose(got[0][2], whole[2], rtol=1e-6)  # its three positions all fit


def test_the_band_follows_the_alignment():
    spoken = [1, 2, 3, 4, 5, 0, 0, 0, 0, 0, 0, 6]
    wanted = np.eye(7)[[1, 2, 3, 4, 5, 6, 0]]
    frame_logits, prediction_logits = 10 * np.eye(7)[spoken] + 15 * np.eye(7)[0], 10 * wanted
    nodes = simple([[frame_logits], [prediction_logits]], [[12], [[1, 2, 3, 4, 5, 6]], [6]])[3][0]
    assert nodes.sum(1).tolist() == [3] * 12
    assert nodes.argmax(1).tolist() == [0, 1, 2, 3] + [4] * 8


def test_the_band_holds_each_labels_median_frame_when_all_paths_are_equal():
    _, nodes = prune_lattice(tf.zeros([1, 21, 2]), tf.zeros([1, 4, 2]), *tensors([[21], [[1, 1, 1]], [3]]), band=2)
    medians = np.median(list(itertools.combinations_with_replacement(range(21), 3)), axis=0).astype(int)
    for place, frame in enumerate(medians):
        assert np.flatnonzero(nodes[0, frame]).tolist() == [place, place + 1]


@pytest.mark.parametrize("scale", [1, 100])
def test_a_path_always_remains(scale):
    inputs, targets = problem(7, length=(2, 1, 30, 9, 17), labels_length=(12, 12, 12, 7, 1))
    nodes = simple([scale * each for each in inputs[:2]], targets)[3]
    assert np.isfinite(transducer_loss(*inputs, *targets, nodes=nodes)).all()
    assert nodes[2].sum() <= 30 * 3 + 12
