import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.losses.test_transducer import duration_paths
from tfasr.config.decoding import DecodingSettings
from tfasr.errors import ConfigError
from tfasr.heads.prediction import NUMPY
from tfasr.heads.transducer import TransducerHead, TransducerSettings

pytestmark = pytest.mark.slow

WIDTH, VOCAB = 6, 5
CAP_OF_2 = DecodingSettings(max_symbols_per_frame=2)
SIGNATURE = [tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None], tf.int32)]
ENCODED = np.random.default_rng(0).standard_normal((4, 23, WIDTH), np.float32)
LENGTH = np.int32([23, 0, 3, 14])
# With this seed, tokens of every duration occur, and blanks that skip frames.
TDT = {"durations": [0, 1, 2, 5], "prediction_layers": 2, "joint_activation": "relu", "seed": 39}
BATCH = (ENCODED[:2, :4], np.int32([4, 3]), np.int32([[1, 3, 3], [2, 4, -7]]), np.int32([3, 2]))


def make_head(dtype="float32", seed=3, **settings):
    keras.utils.set_random_seed(seed)
    settings = TransducerSettings(**{"prediction_width": 8, "joint_width": 7, "dropout": 0, **settings})
    head = TransducerHead(settings, VOCAB, dtype=dtype)
    head.build((None, None, WIDTH))
    head.joint.bias.assign([0.8, 0, 0, 0, 0])  # some frames blank, some not
    return head


@pytest.fixture(scope="module", params=[{}, {"prediction": "stateless"}, TDT], ids=["lstm", "stateless", "tdt"])
def head(request):
    return make_head(**request.param)


@pytest.fixture(scope="module")
def greedy(head):
    return tf.function(lambda encoded, length: head.greedy(encoded, length, CAP_OF_2), input_signature=SIGNATURE)


def loss_and_gradients(head, *batch, **options):
    with tf.GradientTape() as tape:
        loss = head.make_loss()({}, head(*map(tf.convert_to_tensor, batch), **options))
    return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, head.trainable_weights))]


def plain_greedy(head, encoded, cap):
    steps, durations = head.steps(encoded), head.settings.durations
    state, found, frame = steps.start(), [], 0
    while frame < steps.frames:
        log_probs = steps.log_probs(frame, [state])[0]
        duration = durations[log_probs[VOCAB:].argmax()] if durations else 0
        if token := log_probs[:VOCAB].argmax():
            found.append((token, frame, min(frame + max(duration, 1), steps.frames), log_probs[token]))
            (state,) = steps.advance([state], [token])
        frame += max(duration, not token or sum(entry[1] == frame for entry in found) == cap)
    return np.reshape(found, (-1, 4))


def rows(emissions):
    return [row[row[:, 0] > 0] for row in np.stack(emissions, -1)]


def assert_close(got, expected, tolerance=1e-5):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=tolerance)


def test_the_loss_sums_the_paths_that_searches_see(head):
    for loss, encoded, frames, labels, count in zip(loss_and_gradients(head, *BATCH)[0], *BATCH, strict=True):
        steps = head.steps(encoded[:frames])
        states = [steps.start()]
        for token in labels[:count]:
            states += steps.advance(states[-1:], [token])
        log_probs = [steps.log_probs(frame, states) for frame in range(frames)]
        paths = [
            sum(log_probs[frame][place, labels[place]] for place, frame in enumerate(emitted_at))
            + sum(log_probs[frame][sum(at <= frame for at in emitted_at), 0] for frame in range(frames))
            for emitted_at in itertools.combinations_with_replacement(range(frames), count)
        ]
        if durations := head.settings.durations:
            arcs = duration_paths(frames, labels[:count], durations, VOCAB)
            paths = [sum(log_probs[frame][place, column] for frame, place, column in path) for path in arcs]
        np.testing.assert_allclose(loss, -np.logaddexp.reduce(paths), rtol=1e-5)


def test_one_trace_serves_every_shape(head):
    signature = [*SIGNATURE, tf.TensorSpec([None, None], tf.int32), SIGNATURE[1]]
    traced = tf.function(lambda *batch: loss_and_gradients(head, *batch), input_signature=signature)
    assert_close(traced(*BATCH), loss_and_gradients(head, *BATCH))
    assert not any(each.numpy().any() for each in traced(*(each[:0] for each in BATCH)))
    steps = head.steps(ENCODED[0, :1])
    silence = traced(ENCODED[:1, :1], [1], np.zeros((1, 0), np.int32), [0])[0]
    blank_of_one_frame = [0, VOCAB + 1] if head.settings.durations else [0]
    assert_close(silence, -steps.log_probs(0, [steps.start()])[:, blank_of_one_frame].sum(1))


def test_no_labels_no_loss(head):
    assert head(tf.constant(ENCODED), tf.constant(LENGTH)) == {}


def test_batched_greedy_equals_a_plain_loop(head, greedy):
    expected = [plain_greedy(head, encoded[:length], 2) for encoded, length in zip(ENCODED, LENGTH, strict=True)]
    assert set(np.bincount(expected[0][:, 1].astype(int))) == {0, 1, 2}  # blanks, single tokens and the cap all occur
    emissions = greedy(ENCODED, LENGTH)
    assert_close(rows(emissions), expected)
    stacked = np.stack(emissions, -1)
    assert stacked.shape[1] == max(map(len, expected)) and not stacked[stacked[:, :, 0] == 0].any()


def test_greedy_continues_from_its_state(head, greedy):
    step = tf.function(lambda *inputs: head.stream(*inputs, CAP_OF_2), reduce_retracing=True)
    state, found, holds = head.start_stream(4), [[] for _ in LENGTH], 0
    for start, end in itertools.pairwise([0, 1, 8, 9, 10, 11, 12, 14, 16, 18, 20, 23]):
        length = np.int32(np.clip(LENGTH - start, 0, end - start))
        emissions, state, held = step(ENCODED[:, start:end], length, state)
        for tokens, row, frames in zip(found, rows(emissions), held.numpy(), strict=True):
            if frames:
                tokens[-1][2], holds = start + frames, holds + 1
            tokens.extend(np.add(row, [0, start, start, 0]))
    assert bool(holds) == bool(head.settings.durations)
    assert_close([np.reshape(tokens, (-1, 4)) for tokens in found], rows(greedy(ENCODED, LENGTH)))


def test_decoding_ends_when_the_blank_never_wins():
    head = make_head()
    head.joint.bias.assign([-1e4, 0, 0, 0, 0])
    emissions = head.greedy(ENCODED[:1, :3], [3], DecodingSettings())
    assert emissions.frames.numpy().tolist() == [[0] * 5 + [1] * 5 + [2] * 5]
    assert len(head.search(ENCODED[0, :3], DecodingSettings(beam_size=2), None)[0].tokens) <= 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"durations": [0, 2]}, "must rise, include 1"),
        ({"durations": [1, 0]}, "must rise"),
        ({"durations": [0, 1, 1]}, "must rise"),
        ({"durations": [1, 10**9]}, "at most 32"),
        ({"durations": [1, 2], "loss": "pruned"}, "needs 0 among the durations"),
        ({"prediction": "stateless", "prediction_layers": 2}, "has one layer"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_head(**settings)


def test_min_frames_is_where_the_loss_becomes_finite():
    head = make_head(durations=[1, 3])
    frames = head.min_frames([1, 3, 3])
    loss = head(
        tf.constant(ENCODED[:2]), tf.constant([frames - 1, frames]), tf.constant([[1, 3, 3]] * 2), tf.constant([3, 3])
    )
    assert np.isfinite(loss["transducer_loss"]).tolist() == [False, True]


def test_a_visible_gpu_does_not_bring_in_cudnn(monkeypatch):
    def has_cudnn(layer, inputs):
        graph = tf.function(lambda: layer(inputs), autograph=False).get_concrete_function().graph
        return "CudnnRNN" in str(graph.as_graph_def())

    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    stock = keras.layers.LSTM(4)
    stock.build((None, None, 4))
    assert has_cudnn(stock, tf.zeros([1, 2, 4]))
    assert not has_cudnn(make_head(**TDT).prediction, tf.constant([[0, 1]]))


def test_search_and_align(head):
    best = head.search(ENCODED[0, :6], DecodingSettings(beam_size=4), None)[0]
    assert head.align(ENCODED[0, :6], best.tokens).tokens == best.tokens
    assert head.search(ENCODED[0, :0], DecodingSettings(beam_size=4), None)[0].tokens == ()


def test_greedy_exports(head, greedy, tmp_path):
    archive = keras.export.ExportArchive()
    archive.track(head)
    archive.add_endpoint("serve", lambda encoded, length: head.greedy(encoded, length, CAP_OF_2)._asdict(), SIGNATURE)
    archive.write_out(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.serve(ENCODED, LENGTH)
    expected = greedy(ENCODED, LENGTH)
    assert_close([served[key] for key in expected._fields], expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("mixed_float16", 0.01), ("mixed_bfloat16", 0.1)])
def test_mixed_precision_stays_near_float32(dtype, tolerance):
    got, expected = (loss_and_gradients(make_head(each, loss="pruned"), *BATCH) for each in (dtype, "float32"))
    assert {each.dtype for each in got} == {tf.float32}
    assert_close(got, expected, tolerance)


def test_a_pruned_step_inside_xla_and_inside_a_replica():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        mirrored = make_head(loss="pruned", band=2, noise_from_step=0)
    head = make_head(loss="pruned", band=2)
    expected = loss_and_gradients(head, *BATCH)
    assert_close(tf.function(lambda: loss_and_gradients(head, *BATCH), jit_compile=True)(), expected)
    before_noise = {"step": tf.constant(-1), "training": True}
    assert_close(tf.function(lambda: strategy.run(loss_and_gradients, (mirrored, *BATCH), before_noise))(), expected)


@pytest.mark.parametrize("prediction", ["lstm", "stateless"])
def test_variational_noise_is_a_function_of_seed_and_step(prediction):
    head, other = (make_head(prediction=prediction, noise_from_step=3, noise_seed=seed) for seed in (0, 1))
    before = head.get_weights()

    def predict(step, network=head.prediction, training=True):
        return network(tf.constant([[0, 1, 2]]), step=tf.constant(step), training=training).numpy().tobytes()

    assert predict(2) == predict(3, training=False) == predict(2, other.prediction)
    assert predict(3) == predict(3)
    assert len({predict(2), predict(3), predict(4), predict(3, other.prediction)}) == 4
    gradients = loss_and_gradients(head, *BATCH, step=tf.constant(3), training=True)[1:]
    assert all(each.numpy().any() for each in gradients)
    np.testing.assert_equal(head.get_weights(), before)


def test_variational_noise_has_its_deviation_and_spares_biases():
    network = make_head(noise_from_step=0, prediction_width=64).prediction
    noise = {weight.name: (noisy - weight).numpy() for weight, noisy in network._noisy_weights(0)}
    assert set(noise) == {"embeddings", "kernel", "recurrent_kernel"}
    assert_close([each.std() for each in noise.values()], [0.075] * 3, 0.005)
    assert not np.allclose(noise["kernel"], noise["recurrent_kernel"], atol=1e-3)


@pytest.mark.parametrize("settings", [{"prediction": "stateless"}, {"loss": "pruned", "band": 3}])
def test_learns_to_transcribe(settings):
    rng = np.random.default_rng(0)
    labels = np.int32(np.cumsum(rng.integers(1, VOCAB - 1, (24, 5)), 1) % (VOCAB - 1) + 1)  # no repeats
    spoken = np.stack([np.insert(row, rng.integers(0, 6, 4), 0) for row in labels])
    batch = (np.eye(WIDTH, dtype=np.float32)[spoken], np.full(24, 9, np.int32), labels, np.full(24, 5, np.int32))
    head = make_head(**settings, joint_width=24, dropout=0.1)
    optimizer = keras.optimizers.Adam(0.03)
    optimizer.build(head.trainable_weights)
    update = tf.function(lambda: optimizer.apply(loss_and_gradients(head, *batch, training=True)[1:]))
    for _ in range(200):
        update()
    np.testing.assert_equal(head.greedy(*batch[:2], DecodingSettings()).tokens.numpy(), labels)


def test_a_large_matrix_in_strips_gives_the_plain_product():
    random = np.random.default_rng(0)
    matrix, rows = random.normal(size=(128, 8193)).astype(np.float32), random.normal(size=(3, 128)).astype(np.float32)
    strips = NUMPY.matrix(matrix)
    assert not isinstance(strips, np.ndarray)
    np.testing.assert_allclose(rows @ strips, rows @ matrix, atol=1e-4)
