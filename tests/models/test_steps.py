"""The training step, against updates worked out by hand from TensorFlow's own CTC loss."""

import contextlib
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import HOP, RATE, TOKENIZER, Mine, assert_close, batch, dataset_of, mine, rows_of, values
from tfasr import optimization
from tfasr.errors import ConfigError, DataError, ModelError
from tfasr.models.precision import precision_scope
from tfasr.optimization import update

pytestmark = pytest.mark.slow

SGD = keras.optimizers.SGD


def reference_losses(logits, length, y_true):
    return tf.nn.ctc_loss(y_true["labels"], logits, y_true["labels_length"], length, False, blank_index=0)


def reference_step(model, pair, rate=0.1, clip=None):
    """Plain SGD on the batch's mean loss, applied in place. Returns that loss."""
    with tf.GradientTape() as tape:
        y_pred = model(pair[0])
        loss = tf.reduce_mean(reference_losses(y_pred["logits"], y_pred["logits_length"], pair[1]))
    gradients = tape.gradient(loss, model.trainable_weights)
    gradients = tf.clip_by_global_norm(gradients, clip)[0] if clip else gradients
    for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
        weight.assign_sub(rate * gradient)
    return float(loss)


@pytest.fixture
def scope(request, two_replicas):
    return two_replicas.scope if request.param == 2 else contextlib.nullcontext


@pytest.mark.parametrize(
    ("scope", "accumulate", "options"),
    [
        (1, 1, {}),
        (1, 2, {"run_eagerly": True}),
        (1, 2, {"jit_compile": "step"}),
        (2, 1, {}),
        (2, 2, {}),
        (2, 2, {"jit_compile": True}),
    ],
    indirect=["scope"],
)
def test_replicas_and_accumulation_give_the_update_of_one_large_batch(scope, accumulate, options):
    large = [batch(7, 0), batch(7, 1, poisoned_row=6), batch(7, 2)]
    expected = mine()
    with scope():
        model = mine()
        model.compile(SGD(0.1, global_clipnorm=2.0), accumulate_steps=accumulate, **options)
    assert_close(model.get_weights(), expected.get_weights(), 0)
    for pair in large[::2]:
        before = expected.get_weights()
        reference_step(expected, pair, clip=2.0)
        moves = [old - new for old, new in zip(before, expected.get_weights(), strict=True)]
        assert float(tf.linalg.global_norm(moves)) == pytest.approx(0.1 * 2.0, rel=1e-4)  # so clipping fired

    # With one row in a part, the second replica gets none.
    parts = [slice(0, 6), slice(6, 7)] if accumulate == 2 else [slice(0, 7)]
    history = model.fit(dataset_of([rows_of(pair, part) for pair in large for part in parts]), verbose=0)

    assert_close(model.get_weights(), expected.get_weights())
    assert (model.step, model.skipped_steps) == (2, 1)
    assert np.isfinite(history.history["loss"][0])
    assert model.optimizer.global_clipnorm == 2.0


@pytest.mark.parametrize("scope", [1, 2], indirect=True)
def test_the_logged_loss_is_the_mean_over_utterances(scope):
    pairs = [batch(4, 0), batch(1, 1)]
    with scope():
        model = mine()
        model.compile(SGD(0.0), metrics=[tfasr.metrics.StepLoss()])
    rows = [reference_losses(*model(x).values(), y).numpy() for x, y in pairs]
    trained = model.fit(dataset_of(pairs), verbose=0).history
    scored = model.evaluate(dataset_of(pairs), verbose=0, return_dict=True)
    assert trained["loss"][0] == pytest.approx(np.concatenate(rows).mean(), rel=1e-5)
    assert scored == pytest.approx({"loss": np.concatenate(rows).mean(), "step_loss": rows[1][0]}, rel=1e-5)
    assert model.test_on_batch(*pairs[0])[0] == pytest.approx(rows[0].mean(), rel=1e-5)


def test_a_nan_batch_shows_in_the_validation_loss():
    model = mine()
    model.compile(run_eagerly=True)
    assert np.isnan(model.evaluate(dataset_of([batch(), batch(poisoned_row=0)]), verbose=0))


def test_one_batch_that_replicas_cannot_share_evenly_loses_no_row(two_replicas):
    with two_replicas.scope():
        model = mine()
    assert model.predict_on_batch(batch(5)).tolist() == mine().predict_on_batch(batch(5)).tolist()


@pytest.mark.parametrize("scope", [1, 2], indirect=True)
def test_a_nan_step_leaves_weights_slots_and_statistics_untouched(scope):
    with scope():
        model = mine(batch_norm=True)
        model.compile("adam")
    states = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: states.append(values([*model.weights, *model.optimizer.variables]))
    )
    pairs = [batch(4, step, poisoned_row=3 if step == 2 else None) for step in range(6)]
    history = model.fit(dataset_of(pairs), verbose=0, callbacks=[record])
    assert_close(states[2], states[1], 0)
    assert np.abs(states[3][4] - states[2][4]).max() > 0
    assert all(np.isfinite(each).all() for each in states[-1])
    assert np.isfinite(history.history["loss"][0])
    assert (model.step, model.skipped_steps) == (5, 1)


def test_own_optimizers_skip_without_a_branch_and_agree_with_one_device(two_replicas):
    def trained(strategy, pairs):
        with strategy.scope():
            model = mine(units=32)
            groups = {".*bias": optimization.Adam(0.01, l2=0.1, global_clipnorm=0.5)}
            model.compile(keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(optimization.Muon(), groups)))
        with mock.patch.object(update, "_when", side_effect=AssertionError):
            model.fit(dataset_of(pairs), verbose=0)
        return values([*model.weights, *model.optimizer.variables])

    good, bad = [batch(seed=0), batch(seed=1)], batch(poisoned_row=3)
    assert_close(trained(two_replicas, [bad, good[0], bad, good[1]]), trained(tf.distribute.get_strategy(), good), 1e-4)


@pytest.mark.parametrize("scope", [1, 2], indirect=True)
def test_a_skipped_step_undoes_the_statistics_of_its_good_batches_too(scope):
    with scope():
        model = mine(batch_norm=True)
        model.compile("sgd", accumulate_steps=2)
    states = [model.get_weights()]
    for poisoned_rows in ((None, None), (None, 3), (3, None)):
        for row in poisoned_rows:
            model.train_on_batch(*batch(poisoned_row=row))
        states.append(model.get_weights())
    assert np.abs(states[1][4] - states[0][4]).max() > 0
    assert_close(states[2] + states[3], states[1] * 2, 0)
    assert (model.step, model.skipped_steps) == (1, 2)


def test_a_float16_overflow_on_one_replica_halves_the_scale_on_both(two_replicas):
    with two_replicas.scope(), precision_scope("mixed_float16"):
        model = mine()
        model.compile("sgd")
    before = model.get_weights()
    model.train_on_batch(*batch(), sample_weight=np.array([1, 1, 1, 1e6]))
    assert np.isfinite(model.named_metrics["loss"].result())  # only the gradient overflowed
    assert values(two_replicas.experimental_local_results(model.updater.scale)) == [8, 8]
    assert_close(model.get_weights(), before, 0)
    model.train_on_batch(*batch())
    assert (model.step, model.skipped_steps) == (1, 1)


def test_keras_ema_on_two_replicas_is_that_of_one_device(two_replicas):
    pairs, expected = [batch(seed=0), batch(poisoned_row=3), batch(seed=1)], mine()
    with two_replicas.scope():
        model = mine()
        model.compile(SGD(0.1, use_ema=True, ema_momentum=0.5))
    model.fit(dataset_of(pairs), verbose=0)
    reference_step(expected, pairs[0])
    first = expected.get_weights()
    reference_step(expected, pairs[2])
    assert_close(model.get_weights(), [(a + b) / 2 for a, b in zip(first, expected.get_weights(), strict=True)])


def test_a_run_that_skips_every_step_ends(monkeypatch):
    monkeypatch.setattr(update, "MOST_SKIPPED_IN_A_ROW", 3)
    model, bad = mine(), batch(poisoned_row=0)
    model.compile("sgd")
    with pytest.raises(ModelError, match="last 3 steps were all skipped"):
        model.fit(dataset_of([bad, bad, batch(), *[bad] * 9]), verbose=0)
    assert (model.step, model.skipped_steps) == (1, 5)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("mixed_float16", 5e-3)])
def test_a_gradient_step_can_be_written_from_scratch(precision, tolerance):
    class Scratch(Mine):
        def gradient_step(self, inputs, y_true):
            with tf.GradientTape() as tape:
                y_pred = self(inputs, training=True)
                loss = self.compute_loss(inputs, y_true, y_pred)
            return loss, y_pred, self.updater.gradients(tape, loss, self.trainable_weights)

    with precision_scope(precision):
        model = mine(Scratch)
    expected, pair, losses = mine(), batch(), {"ctc": tfasr.losses.CTC()}
    pair[0]["audio_length"][0], pair[1]["labels_length"][0] = HOP, 3  # cannot be aligned
    model.compile(SGD(0.1), loss=losses)
    loss = reference_step(expected, rows_of(pair, slice(1, 4)))
    assert model.train_on_batch(*pair) == pytest.approx([loss, loss], rel=tolerance)
    assert_close(model.get_weights(), expected.get_weights(), tolerance)
    assert (model.loss, model.unalignable_clips) == (losses, 1)


def test_gradient_step_returns_the_mean_loss_and_its_unscaled_gradients():
    expected, pair = mine(), batch()
    before = expected.get_weights()
    loss = reference_step(expected, pair, rate=1.0)
    with precision_scope("mixed_float16"):
        model = mine()
    model.compile()
    actual, y_pred, gradients = model.gradient_step(*pair)
    assert float(actual) == pytest.approx(loss, rel=1e-2)
    assert y_pred["logits"].dtype == tf.float32
    assert_close(gradients, [old - new for old, new in zip(before, expected.get_weights(), strict=True)], 2e-2)


def test_an_overridden_gradient_step_decides_the_update():
    class Halved(Mine):
        def gradient_step(self, inputs, y_true):
            loss, y_pred, gradients = super().gradient_step(inputs, y_true)
            return loss + 100, y_pred, [gradient / 2 for gradient in gradients]

    model, expected = mine(Halved), mine()
    model.compile(SGD(0.2))
    assert model.train_on_batch(*batch()) == pytest.approx(reference_step(expected, batch()) + 100, rel=1e-5)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_the_loss_is_scaled_exactly_in_float16(precision):
    keras.config.set_dtype_policy(precision)
    model = mine()
    model.compile(keras.optimizers.Adam(0.02))
    losses = [model.train_on_batch(*batch()) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    assert model.use_loss_scale == (precision == "mixed_float16") == (model.updater.scale.numpy() > 1)


def test_the_loss_scale_grows_falls_and_has_a_floor():
    keras.config.set_dtype_policy("mixed_float16")
    model = mine()
    model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.01), initial_scale=4.0, dynamic_growth_steps=2))
    scales = []
    for poisoned_row in [None, None, 0]:
        model.train_on_batch(*batch(poisoned_row=poisoned_row))
        scales.append(float(model.updater.scale))
    assert scales == [4, 8, 4]
    model.fit(dataset_of([batch(poisoned_row=0)] * 160 + [batch()]), verbose=0)
    assert (float(model.updater.scale), model.step, model.skipped_steps) == (1, 3, 161)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_the_loss_scale_waits_a_whole_interval_after_each_change():
    keras.config.set_dtype_policy("mixed_float16")
    model, scales = mine(), []
    model.compile(keras.optimizers.LossScaleOptimizer(SGD(0.01), initial_scale=4.0, dynamic_growth_steps=2))
    for poisoned_row in [None, 0, None, None, None, None]:
        model.train_on_batch(*batch(poisoned_row=poisoned_row))
        scales.append(float(model.updater.scale))
    assert scales == [4, 2, 2, 4, 4, 8]


def test_keras_accumulation_option_counts_updates_in_float16(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = mine()
    schedule = keras.optimizers.schedules.PolynomialDecay(0.01, 10, 0.0)
    model.compile(SGD(schedule, gradient_accumulation_steps=2))
    model.fit(dataset_of([batch()] * 6), verbose=0, callbacks=[tfasr.training.TensorBoard(tmp_path, every_steps=1)])
    (file,) = tmp_path.glob("events.*")
    assert int(model.optimizer.iterations) == max(e.step for e in tf.compat.v1.train.summary_iterator(str(file))) == 3
    assert float(model.optimizer.learning_rate) == pytest.approx(0.007)


@pytest.mark.parametrize(("frames", "kept"), [(3, False), (4, True)])
def test_an_unalignable_clip_is_named_counted_and_left_out(frames, kept, caplog):
    inputs, y_true = batch(2)
    inputs["audio_length"][0] = frames * HOP
    y_true["labels"][0], y_true["labels_length"][0] = [3, 3, 4], 3
    model, expected = mine(), mine()
    model.compile(SGD(0.1))
    loss = model.train_on_batch(inputs, {**y_true, "id": np.array(["too-short", "good"])})
    assert loss == pytest.approx(reference_step(expected, rows_of((inputs, y_true), slice(not kept, 2))), rel=1e-5)
    assert_close(model.get_weights(), expected.get_weights())
    assert (model.unalignable_clips, "too-short" in caplog.text) == (not kept, not kept)


def test_rows_of_weight_zero_count_for_nothing():
    model, expected, weight = mine(), mine(), np.array([1, 1, 0, 0])
    model.compile(SGD(0.1))
    losses = [model.train_on_batch(*batch(), sample_weight=weight)]
    losses += model.fit(*batch(), sample_weight=weight, verbose=0).history["loss"]
    assert losses == pytest.approx([reference_step(expected, rows_of(batch(), slice(2))) for _ in losses], rel=1e-5)
    assert_close(model.get_weights(), expected.get_weights())


def test_both_kinds_of_weight_multiply_a_rows_loss_but_not_the_count():
    model, (inputs, y_true) = mine(), batch()
    model.compile(loss={"ctc": tfasr.losses.CTC()}, run_eagerly=True)
    weight, sample_weight = np.float32([2, 0.5, 1, 0]), np.float32([1, 3, 0.25, 1])
    expected = np.dot(reference_losses(*model(inputs).values(), y_true), weight * sample_weight) / 3
    logs = model.test_on_batch(inputs, {**y_true, "weight": weight}, sample_weight, return_dict=True)
    assert logs == pytest.approx({"loss": expected, "ctc_loss": expected}, rel=1e-5)


def test_filler_rows_under_xla_survive_a_model_that_divides_by_the_length():
    class Centred(Mine):
        def call(self, inputs, training=False):
            mean = tf.reduce_sum(inputs["audio"], 1) / tf.cast(inputs["audio_length"], tf.float32)
            return super().call({**inputs, "audio": inputs["audio"] - mean[:, None]})

    model, expected, pair = mine(Centred), mine(Centred), batch(9)  # rounded up to ten rows
    model.compile(SGD(0.1), jit_compile=True)
    model.train_on_batch(*pair)
    reference_step(expected, pair)
    assert_close(model.get_weights(), expected.get_weights())


def test_each_output_has_its_own_weighted_and_logged_loss():
    class Three(Mine):
        def call(self, inputs, training=False):
            y_pred = super().call(inputs, training)
            self.add_loss(tf.constant(0.25))
            return {**y_pred, "sharp": 3 * y_pred["logits"], "level": tf.reduce_mean(inputs["audio"], 1, True)}

    model, (inputs, y_true) = mine(Three), batch()
    y_true["level"] = np.ones((4, 1), np.float32)
    ctc = tfasr.losses.CTC()
    model.compile(loss={"ctc": ctc, "sharp": ctc, "level": "mse"}, loss_weights={"sharp": 0.5, "level": 2})
    logs, y_pred = model.test_on_batch(inputs, y_true, return_dict=True, return_outputs=True)
    plain, sharp = (np.mean(reference_losses(y_pred["logits"] * k, y_pred["logits_length"], y_true)) for k in (1, 3))
    level = np.mean((inputs["audio"].mean(1) - 1) ** 2)
    parts = {"ctc_loss": plain, "sharp_loss": sharp, "level_loss": level}
    assert logs == pytest.approx({"loss": plain + 0.5 * sharp + 2 * level + 0.25, **parts}, rel=1e-5)
    with pytest.raises(ConfigError, match="Did you mean 'sharp'"):
        model.compile(loss={"sharp": ctc}, loss_weights={"shrap": 1})


def test_ever_new_lengths_share_one_trace_and_keep_memory_flat():
    def note_memory(_, logs):
        status = Path("/proc/self/status")  # Linux alone
        kilobytes.append(int(status.read_text().split("VmRSS:")[1].split()[0]) if status.exists() else 0)

    model, kilobytes = mine(), []
    model.compile()
    data = dataset_of([batch(1 + step % 5, step, 800 + step) for step in range(300)])
    model.fit(data, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note_memory)])
    assert (model.runner("train").traces, model.step) == (1, 300)
    assert kilobytes[-1] - kilobytes[50] < 40_000  # oneDNN's bounded cache takes some for each count of frames


def test_steps_per_execution_and_an_unbuilt_model_lose_no_batch(two_replicas):
    pairs, expected = [batch(4, step) for step in range(5)], mine()
    with two_replicas.scope():
        model = mine()
        model.compile(SGD(0.1), steps_per_execution=4)
    model.fit(dataset_of(pairs), verbose=0)
    for pair in pairs:
        reference_step(expected, pair)
    assert_close(model.get_weights(), expected.get_weights())
    assert len(model.predict(dataset_of(pairs), verbose=0)) == 20

    unbuilt = Mine(expected.tokenizer, sample_rate=8000)
    unbuilt.compile()
    unbuilt.fit((pair for pair in pairs[:4]), verbose=0, shuffle=False)
    assert unbuilt.step == 4


def test_compiling_again_replaces_the_optimizer():
    model, expected = mine(), mine()
    for rate in (0.1, 0.3):
        model.compile(SGD(rate))
        model.train_on_batch(*batch())
        reference_step(expected, batch(), rate)
    assert_close(model.get_weights(), expected.get_weights())


def test_freezing_after_training_takes_effect():
    model = mine()
    model.compile(SGD(0.1))
    model.train_on_batch(*batch())
    model.hidden.trainable = False
    before = model.get_weights()
    model.train_on_batch(*batch())
    assert [np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)] == [1, 1, 0, 0]


def test_predict_gives_truth_greedy_and_beam():
    model, (inputs, y_true) = mine(), batch()
    best = model(inputs)["logits"].numpy().argmax(-1)
    greedy = [
        model.tokenizer.decode(token for at, token in enumerate(row[:size]) if not at or token != row[at - 1])
        for row, size in zip(best, inputs["audio_length"] // HOP, strict=True)
    ]
    truth = [model.tokenizer.decode(row[:size]) for row, size in zip(*y_true.values(), strict=True)]
    assert model.predict(dataset_of([(inputs, y_true)]), verbose=0).T.tolist() == [truth, greedy, [""] * 4]
    assert model.predict(inputs, verbose=0).T.tolist() == [[""] * 4, greedy, [""] * 4]
    model.beam_size = 4
    assert all(model.predict_on_batch(inputs)[:, 2])


def test_overridden_hooks_feed_predict_and_wer():
    class Fixed(Mine):
        def recognize(self, inputs):
            return tf.fill(tf.shape(inputs["audio_length"]), "a b")

        def recognize_beam(self, inputs):
            return tf.fill(tf.shape(inputs["audio_length"]), "beam")

    model, (inputs, y_true) = mine(Fixed, beam_size=2), batch(2)
    y_true["text"] = np.array(["a b", "a c"])
    model.compile(metrics=[tfasr.metrics.WER()])
    assert model.predict_on_batch((inputs, y_true)).tolist() == [["a b", "a b", "beam"], ["a c", "a b", "beam"]]
    assert model.train_on_batch(inputs, y_true, return_dict=True)["wer"] == 0.25


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        (0, {"audio": None, "signal": np.zeros((4, 800))}, r"no 'audio' \(float32 \[B,N\]\).*signal"),
        (0, {"audio": np.zeros((4, 800, 1))}, r"'audio' must be float32 \[B,N\], but is float64 \[4, 800, 1\]"),
        (0, {"audio": np.zeros((4, 800), np.int16)}, "but is int16.*Scale"),
        (0, {"audio_length": np.full(4, 0.5)}, r"'audio_length' must be int32 \[B\]"),
        (0, {"audio_length": np.full(4, 801)}, "from 0 to 800"),
        (0, {"sample_rate": np.full(4, 16000)}, "16000 Hz, but the model's is 8000 Hz"),
        (1, {"labels_length": None}, "no 'labels_length'"),
        (1, {"labels": np.full((4, 3), 6)}, "from 1 to 5"),
        (1, {"labels": np.ones((3, 3), int), "labels_length": np.ones(3, int)}, "3 rows, but 'audio' has 4"),
    ],
)
def test_a_wrong_batch_is_told_what_was_expected(part, changes, message):
    model, pair = mine(), list(batch())
    model.compile()
    pair[part] = {key: value for key, value in {**pair[part], **changes}.items() if value is not None}
    with pytest.raises(DataError, match=message):
        model.train_on_batch(*pair)
    with pytest.raises(DataError, match=message):
        model.fit(dataset_of([tuple(pair)]), verbose=0)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("layer", [keras.layers.Dropout, keras.layers.GaussianNoise, tfasr.layers.Dropout])
def test_random_layers_draw_anew_on_each_replica_and_step(two_replicas, layer, jit_compile):
    with two_replicas.scope():
        model = Mine(TOKENIZER, sample_rate=RATE)
        model.dropout = layer(0.5)
        model.compile(SGD(0.0), jit_compile=jit_compile, metrics=[tfasr.metrics.Logits()])
    twins, seen = rows_of(batch(), [0, 0]), []
    for _ in range(2):
        model.train_on_batch(*twins)
        seen.extend(np.array(model.named_metrics["logits"].result()))
    assert len({row.tobytes() for row in seen}) == len(seen) == 4
    seeds = model.dropout.seed_generator.state.value
    assert_close(*([each] for each in values(two_replicas.experimental_local_results(seeds))), tolerance=0)


def test_keras_accumulation_option_on_two_replicas(two_replicas):
    expected, pair = mine(), batch(7)
    with two_replicas.scope():
        model = mine()
        model.compile(SGD(0.1, gradient_accumulation_steps=2))
    model.fit(dataset_of([rows_of(pair, slice(4)), rows_of(pair, slice(4, 7))]), verbose=0)
    reference_step(expected, pair)
    assert_close(model.get_weights(), expected.get_weights())
    assert model.step == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(0.1, clipnorm=0.5),
        lambda: SGD(0.1, clipvalue=0.1),
        lambda: keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(SGD(0.1, global_clipnorm=0.5), {".*bias": SGD(0.2, global_clipnorm=0.2)})
        ),
    ],
    ids=["clipnorm", "clipvalue", "groups"],
)
def test_every_kind_of_clipping_applies_to_the_gradient_of_all_replicas(optimizer, two_replicas):
    expected, (inputs, y_true) = mine(), batch()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(reference_losses(*expected(inputs).values(), y_true))
    gradients = tape.gradient(loss, expected.trainable_weights)
    assert np.linalg.norm(gradients[-1]) > 0.5
    optimizer().apply(gradients, expected.trainable_weights)
    with two_replicas.scope():
        model = mine()
        model.compile(optimizer())
    model.train_on_batch(inputs, y_true)
    assert_close(model.get_weights(), expected.get_weights())


def test_a_bare_compile_picks_adamw_with_clipping():
    model = mine()
    model.compile()
    assert isinstance(model.optimizer, tfasr.optimization.AdamW)
    assert model.optimizer.global_clipnorm


def test_a_gpu_does_not_turn_xla_on(monkeypatch):
    model, stock = mine(), keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [gpu])
    for each in (model, stock):
        each.compile("sgd")
    assert (model.jit_compile, stock.jit_compile) == (False, True)


def test_jit_compile_reaches_xla_on_two_replicas_and_leaves_text_outside(two_replicas):
    class Watched(Mine):
        def call(self, inputs, training=False):
            if training:
                compiled.append(tf.__internal__.get_enclosing_xla_context() is not None)
            return super().call(inputs, training)

    compiled, expected, (inputs, y_true) = [], mine(), batch()
    with two_replicas.scope():
        model = mine(Watched)
        model.compile(SGD(0.1), jit_compile=True, metrics=[tfasr.metrics.WER()])
    model.train_on_batch(inputs, {**y_true, "text": np.array(["a", "b", "c", "a b"])})
    reference_step(expected, (inputs, y_true))
    assert set(compiled) == {True}
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_does_not_round_the_audio(precision):
    class Listening(Mine):
        def call(self, inputs, training=False):
            return {**super().call(inputs), "heard": inputs["audio"]}

    with precision_scope(precision):
        model, inputs = mine(Listening), batch()[0]
    np.testing.assert_array_equal(model(inputs)["heard"], inputs["audio"], strict=True)


def test_a_users_own_train_step_draws_anew_on_each_replica(two_replicas):
    class Own(Mine):
        def train_step(self, data):
            return {"drawn": self.dropout(tf.ones([1, 64]), training=True)}

    with two_replicas.scope():
        model = mine(Own, dropout=0.5)
        model.compile(SGD(0.0))
    first, second = model.runner("train").run(batch())
    assert not np.array_equal(first["drawn"], second["drawn"])


def test_validation_normalizes_the_model_s_text_as_it_does_the_references():
    class Shouting(Mine):
        def recognize(self, inputs):
            return tf.fill(tf.shape(inputs["audio_length"]), "A, B!")

    model = mine(Shouting, tokenizer=tfasr.CharacterTokenizer.train(["abc"], normalization=["lower", "punctuation"]))
    model.compile(metrics=[tfasr.metrics.WER()])
    inputs, y_true = batch(rows=2)
    assert model.test_on_batch(inputs, {**y_true, "text": tf.constant(["a b", "a c"])}, return_dict=True)["wer"] == 0.25
