"""The parts of a run, beside a user's own model."""

import json
import os
import signal
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import RATE, TOKENIZER, assert_close, batch, dataset_of, mine, tiny_model
from tfasr import training
from tfasr.data import Batches
from tfasr.errors import ConfigError, DataError, ModelError, StorageError
from tfasr.training import checkpoint_files
from tfasr.training.trial import try_costliest

pytestmark = pytest.mark.slow

DATA = dataset_of([batch()])


def compiled(seed=0, accumulate_steps=1, **options):
    model = mine(seed=seed, **options)
    model.compile("adam", accumulate_steps=accumulate_steps)
    return model


def quick(optimizer="adam", accumulate_steps=1, **options):
    """A model with nothing to trace or compile, for a few steps."""
    model = mine(**options)
    model.compile(optimizer, loss=squares, run_eagerly=True, accumulate_steps=accumulate_steps)
    return model


@keras.saving.register_keras_serializable(package="tests")
def squares(y_true, y_pred):
    return tf.reduce_mean(y_pred["logits"] ** 2, [1, 2])


class Scores(training.Validation):
    """Validation whose scores are given, one an epoch. It keeps each epoch's weights."""

    def __init__(self, scores):
        super().__init__({"": None})
        self.scores, self.weights = scores, {}

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"], self.weights[epoch + 1] = self.scores[epoch], self.model.get_weights()


def fit(model, run_dir, scores, epochs, *parts, resume_from=None, **options):
    saver = training.Checkpoints(run_dir, monitor="val_loss", parts=parts, **options)
    start = saver.restore(model, resume_from).epoch
    model.fit(DATA, initial_epoch=start, epochs=epochs, callbacks=[scores, *parts, saver], verbose=0)
    return saver


def steps(run_dir):
    return list(checkpoint_files.by_step(f"{run_dir}/checkpoints"))


def test_the_best_model_and_the_patience_outlast_a_restart(tmp_path):
    scores = Scores([1.0] + [2.0] * 20)
    for seed, epochs in ((0, 3), (1, 20)):
        model = compiled(seed)
        stopping = training.EarlyStopping("val_loss", patience=8, restore_best_weights=True)
        fit(model, tmp_path, scores, epochs, stopping, training.History(tmp_path / "history.jsonl"), keep=2)
    assert steps(tmp_path) == [1, 8, 9]
    for path in (tmp_path, tmp_path / "last.keras", tmp_path / "checkpoints/step-00000001.keras"):
        assert_close(tfasr.load(path).get_weights(), scores.weights[1], 0)
    rows = [json.loads(line) for line in (tmp_path / "history.jsonl").read_text().splitlines()]
    assert [(row["epoch"], row["step"]) for row in rows] == [(n, n) for n in range(1, 10)]
    assert rows[0]["learning_rate"] == pytest.approx(0.001)


@pytest.mark.parametrize(("direction", "best"), [("min", 3), ("max", 4)])
def test_the_best_model_follows_the_direction_and_is_the_later_of_equals(direction, best, tmp_path):
    scores = Scores([1, 3, 1, 3, 2])
    fit(quick(), tmp_path, scores, 5, direction=direction, keep=1)
    assert steps(tmp_path) == [best, 5]
    assert_close(tfasr.load(tmp_path / "best.keras").get_weights(), scores.weights[best], 0)


@pytest.mark.parametrize(
    ("options", "scores", "last"),
    [
        ({"min_delta": 0.1}, [1, 0.95, 0.92, 0.1], 3),
        ({"baseline": 0.5}, [0.9, 0.8, 0.1], 2),
        ({"baseline": 0.5}, [0.9, 0.4, 0.45, 0.45, 0.1], 4),
        ({"direction": "max"}, [1, 2, 3, float("nan"), 1, 9], 5),
    ],
)
def test_early_stopping(options, scores, last):
    model = compiled()
    stopping = training.EarlyStopping("val_loss", patience=2, **options)
    model.fit(DATA, epochs=len(scores), callbacks=[Scores(scores), stopping], verbose=0)
    assert model.step == last


def test_an_unknown_monitor_fails_before_step_one():
    model = compiled()
    with pytest.raises(ConfigError, match=r"'val_los'.*Valid names: loss, val_loss"):
        model.fit(DATA, validation_data=DATA, callbacks=[training.EarlyStopping("val_los")])
    assert model.step == 0


def test_an_unknown_monitor_of_a_stock_callback_lists_the_names(tmp_path, caplog):
    model, path = quick(), tmp_path / "a.keras"
    model.add_metric(tfasr.metrics.StepLoss())
    with pytest.raises(ConfigError, match="'val_a_step_loss', which is not logged"):
        model.fit(DATA, validation_data={"a": DATA}, callbacks=[training.EarlyStopping("val_a_step_loss")])
    typo = keras.callbacks.ModelCheckpoint(path, "val_los", save_best_only=True, mode="min")
    with pytest.raises(ConfigError, match="Did you mean 'val_loss'"):
        model.fit(DATA, validation_data=DATA, callbacks=[typo])
    model.fit(DATA, callbacks=[keras.callbacks.ModelCheckpoint(path)], verbose=0)  # its default monitor is unused
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_los=1.0))
    model.fit(DATA, callbacks=[own, typo], verbose=0)
    assert "unless by your own code" in caplog.text


def test_plain_fit_takes_no_step_once_the_run_is_over(tmp_path):
    for _ in range(2):
        model, scores = quick(), Scores([1, 2, 3, 4])
        fit(model, tmp_path, scores, 4, training.EarlyStopping("val_loss", patience=1, restore_best_weights=True))
        assert steps(tmp_path) == [1, 2]
    assert scores.weights == {}
    assert_close(model.get_weights(), tfasr.load(tmp_path).get_weights(), 0)
    history = model.fit(DATA, callbacks=[training.Limits(steps=2)], verbose=0)
    assert (model.step, history.epoch, history.history) == (2, [], {})


@pytest.mark.parametrize(("number", "limit"), [(signal.SIGTERM, 3), (signal.SIGINT, 4)])
def test_a_run_interrupted_on_its_last_batch_still_gets_its_last_validation(number, limit, tones, tmp_path):
    batches = Batches(tones, TOKENIZER, sample_rate=RATE, batch_size=3, training=True)
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda at, logs: at + 1 == limit and os.kill(os.getpid(), number)
    )

    def run():
        model, history = quick(), training.History(tmp_path / "history.jsonl")
        saver = training.Checkpoints(tmp_path, monitor="val_loss", parts=[history])
        saver.restore(model)
        steering = [training.Limits(steps=limit), training.Validation({"": DATA}), history, stop, saver]
        training.fit(model, batches, callbacks=steering)
        return [row["step"] for row in history.rows], list(saver.scores), saver.position.epoch

    with pytest.raises(training.Interrupted) as caught:
        run()
    assert caught.value.exit_status == 128 + number
    assert run() == run() == ([limit], [limit], limit // len(batches))
    assert (tmp_path / "best.keras").exists()


def test_statistics_are_undone_for_a_step_that_a_restart_divides(tmp_path):
    model = quick(accumulate_steps=2, batch_norm=True)
    before = model.get_weights()
    model.fit(DATA, callbacks=[training.Checkpoints(tmp_path)], verbose=0)
    training.Checkpoints(tmp_path).restore(model := quick(accumulate_steps=2, batch_norm=True))
    model.train_on_batch(*batch(poisoned_row=0))
    assert_close(model.get_weights(), before, 0)


class Counter(keras.callbacks.Callback):
    def __init__(self, stride):
        super().__init__()
        self.stride, self.count = stride, 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += self.stride

    def get_state(self):
        return {"count": tf.constant(self.count)}

    def set_state(self, state):
        self.count = int(state["count"])


@pytest.mark.parametrize("given_as", ["list", "dict", "callbacks"])
def test_two_parts_of_one_class_each_keep_their_state(given_as, tones, tmp_path):
    batches = Batches(tones, TOKENIZER, sample_rate=RATE, batch_size=3, training=True)
    for limit in (1, 2):
        model, ones, tens = quick(), Counter(1), Counter(10)
        named = {"ones": ones, "tens": tens} if limit == 1 else {"tens": tens, "ones": ones}
        saver = training.Checkpoints(tmp_path, parts={"list": [ones, tens], "dict": named}.get(given_as, ()))
        saver.restore(model)
        training.fit(model, batches, callbacks=[training.Limits(steps=limit), ones, tens, saver])
    assert (ones.count, tens.count) == (2, 20)


def test_the_first_format_kept_the_last_part_of_a_class(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "FORMAT_VERSION", 1)
    fit(quick(), tmp_path, Scores([1]), 1, Counter(10))
    training.Checkpoints(tmp_path, parts=(parts := [Counter(1), Counter(10)])).restore(quick())
    assert [part.count for part in parts] == [0, 10]


def test_a_part_that_cannot_be_saved_is_refused_before_step_one(tmp_path):
    with pytest.raises(ConfigError, match="'mine' needs the methods get_state"):
        training.Checkpoints(tmp_path, parts={"mine": object()})
    model, part = quick(), Counter(1)
    part.get_state = lambda: {"seen": {1, 2}}
    with pytest.raises(ConfigError, match="'Counter' cannot be saved: it holds a set"):
        fit(model, tmp_path, Scores([1]), 1, part)
    assert model.step == 0


def test_keras_ema_is_refused_where_resuming_is_exact(tones):
    with pytest.raises(ConfigError, match="MovingAverage"):
        training.fit(quick(keras.optimizers.Adam(use_ema=True)), Batches(tones, TOKENIZER), callbacks=[], epochs=1)


def test_optimizer_state_that_does_not_fit_is_refused(tmp_path):
    fit(quick(keras.optimizers.SGD(momentum=0.9)), tmp_path, Scores([1]), 1)
    with pytest.raises(ModelError, match="does not fit this optimizer"):
        fit(quick("sgd"), tmp_path, Scores([1, 1]), 2)
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("lost", [1, 22, 100, 400])
def test_a_checkpoint_that_lost_its_last_bytes_falls_back(lost, tmp_path):
    fit(quick(), tmp_path, Scores([2, 1]), 2)
    newest = tmp_path / "checkpoints/step-00000002.keras"
    newest.write_bytes(newest.read_bytes()[:-lost])
    assert training.Checkpoints(tmp_path).restore(quick()).epoch == 1


@pytest.mark.parametrize(("folder", "keep", "best"), [("old", 3, 1), ("new", 3, 1), ("old", 2, 2)])
def test_going_back_makes_the_best_model_that_of_the_kept_past(folder, keep, best, tmp_path):
    def run(run_dir, scores, **options):
        model, ema, averages = quick(), training.MovingAverage(decay=0.5), []
        note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: averages.append(ema.get_state()["averages"]))
        saver = training.Checkpoints(run_dir, monitor="val_loss", parts=[ema], using=ema.swapped_in, keep=keep)
        start = saver.restore(model, **options).epoch
        model.fit(DATA, initial_epoch=start, epochs=3, callbacks=[ema, Scores(scores), note, saver], verbose=0)
        return saver.best_steps, averages, model.get_weights()

    _, averages, weights = run(tmp_path / "old", [1, 2, 0.5])
    again = run(tmp_path / folder, [9, 9, 3], path=tmp_path / "old/checkpoints/step-00000002.keras")
    assert again[0] == [best]
    assert best in steps(tmp_path / folder)
    assert_close(tfasr.load(tmp_path / folder / "best.keras").get_weights(), averages[best - 1], 0)
    assert_close(again[1][-1] + again[2], averages[-1] + weights, 0)


@pytest.mark.parametrize("change", [{"scored_on": "other clips"}, {"direction": "max"}])
def test_unlike_scores_are_not_compared_and_the_old_best_is_set_aside(change, tmp_path):
    scores = Scores([1, 5])
    fit(quick(), tmp_path, scores, 1, training.EarlyStopping("val_loss"))
    saver = fit(quick(), tmp_path, scores, 2, stopping := training.EarlyStopping("val_loss", **change), **change)
    assert (saver.scores, stopping.best) == ({2: 5}, 5)
    (aside,) = tmp_path.glob("set_aside/*/best.keras")
    assert_close(tfasr.load(aside).get_weights(), scores.weights[1], 0)
    assert_close(tfasr.load(tmp_path).get_weights(), scores.weights[2], 0)


def test_the_restored_best_weights_are_the_averaged_ones_that_were_scored():
    model, ema = quick(), training.MovingAverage(decay=0.9)
    stopping = training.EarlyStopping("val_loss", restore_best_weights=True, using=ema.swapped_in)
    validation = training.Validation({"": DATA}, using=ema.swapped_in)
    model.fit(DATA, epochs=2, callbacks=[ema, validation, stopping], verbose=0)
    assert model.test_on_batch(*batch()) == stopping.best


@pytest.mark.parametrize(("limits", "last"), [({"steps": 3}, 3), ({"minutes": 1e-9}, 0)])
def test_limits(limits, last):
    model = compiled(accumulate_steps=2)
    model.fit(DATA.repeat(20), callbacks=[training.Limits(**limits)], verbose=0)
    assert model.step == last


def test_a_damaged_checkpoint_falls_back_and_is_set_aside(tmp_path, caplog):
    caplog.set_level("INFO")
    scores = Scores([3, 2, 1])
    fit(compiled(), tmp_path, scores, 3)
    unbroken, newest = scores.weights[3], tmp_path / "checkpoints/step-00000003.keras"
    newest.write_bytes(newest.read_bytes()[: newest.stat().st_size // 2])
    fit(model := compiled(1), tmp_path, scores, 3)
    assert "step-00000003.keras is damaged" in caplog.text
    assert "Resuming from step 2" in caplog.text
    assert_close(model.get_weights(), unbroken, 0)
    assert len(list(tmp_path.glob("set_aside/*/step-00000003.keras"))) == 1

    for path in (tmp_path / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(ModelError, match="Every checkpoint"):
        fit(compiled(), tmp_path, scores, 3)


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, monkeypatch):
    fit(compiled(), tmp_path, Scores([1, 2]), 1, keep=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.keras")}

    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    with pytest.raises(StorageError, match=r"space|full"):
        fit(compiled(), tmp_path, Scores([1, 2]), 2, keep=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("replicas", [(1, 1), (2, 1), (1, 2)])
def test_a_run_interrupted_at_any_batch_resumes_exactly(replicas, tones, tmp_path, two_replicas):
    augmentation = {"speeds": [0.9, 1.1], "noise_probability": 1}
    batches = Batches(tones, TOKENIZER, sample_rate=RATE, batch_size=3, training=True, augmentation=augmentation)
    same_devices = replicas == (1, 1)  # otherwise the dropout masks differ

    def run(run_dir, replicas, seed=0, stop_after=None):
        with (two_replicas if replicas == 2 else tf.distribute.get_strategy()).scope():
            model = compiled(seed, accumulate_steps=2, dropout=0.3 * same_devices)
        parts = [training.MovingAverage(decay=0.5), training.History(run_dir / "history.jsonl")]
        saver = training.Checkpoints(run_dir, parts=parts)
        position = saver.restore(model)
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: (
                position.batches + 1 == stop_after and os.kill(os.getpid(), signal.SIGTERM)
            )
        )
        training.fit(model, batches, epochs=3, callbacks=[*parts, stop, saver])
        return model.get_weights() + parts[0].get_state()["averages"], [row["loss"] for row in parts[1].rows]

    expected = run(tmp_path / "unbroken", 1)
    # Inside an update, between updates, and on an epoch's last batch.
    for attempt, stop_after in enumerate((3, 6, 8) if same_devices else (3,)):
        with pytest.raises(training.Interrupted, match=f"step {stop_after // 2}"):
            run(tmp_path / "broken", replicas[0], attempt, stop_after)
    weights, losses = run(tmp_path / "broken", replicas[1], seed=9)
    assert_close(weights, expected[0], 0 if same_devices else 1e-5)
    assert losses == pytest.approx(expected[1], rel=1e-5)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_checkpoints_by_steps_or_minutes(tmp_path):
    for name, options, expected in [("a", {"every_steps": 2}, [2, 4, 5]), ("b", {"every_minutes": 1e-9}, [3, 4, 5])]:
        compiled().fit(DATA.repeat(5), callbacks=[training.Checkpoints(tmp_path / name, **options)], verbose=0)
        assert steps(tmp_path / name) == expected


def test_validation_sees_the_moving_average_and_the_live_weights_return():
    model, ema, seen = compiled(), training.MovingAverage(decay=0.2), []
    expected = model.get_weights()
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(model.get_weights()))
    validation = training.Validation({"": DATA}, using=ema.swapped_in)
    history = model.fit(DATA.repeat(3), callbacks=[ema, record, validation], verbose=0).history
    assert_close(model.get_weights(), seen[-1], 0)
    for decay, weights in zip((2 / 11, 0.2, 0.2), seen, strict=True):
        expected = [decay * mean + (1 - decay) * weight for mean, weight in zip(expected, weights, strict=True)]
    live_loss = model.test_on_batch(*batch())
    model.set_weights(expected)
    assert history["val_loss"][0] == pytest.approx(model.test_on_batch(*batch()), rel=1e-6) != live_loss


def test_averaging_checkpoints(tmp_path):
    scores = Scores([1, 5, 2, 4])
    fit(compiled(), tmp_path, scores, 4, keep=4)
    folder = tmp_path / "checkpoints"
    for choice, decay, shares in [
        ({"steps": "2-4"}, None, [0, 1 / 3, 1 / 3, 1 / 3]),
        ({"best": 2}, None, [0.5, 0, 0.5, 0]),
        ({"steps": "4,1,2"}, 0.9, [0.01, 0.09, 0, 0.9]),
    ]:
        model = training.average(checkpoint_files.select(folder, **choice), decay=decay)
        expected = [np.tensordot(shares, each, 1) for each in zip(*scores.weights.values(), strict=True)]
        assert_close(model.get_weights(), expected, 1e-7)
    with pytest.raises(ConfigError, match="has steps 1, 2, 3, 4"):
        checkpoint_files.select(folder, steps="1,7")


def test_refreshing_gives_batch_norm_the_mean_of_the_capped_batches():
    model, pairs = mine(batch_norm=True), [batch(seed=seed) for seed in range(3)]
    training.refresh_statistics(model, pairs, max_batches=2)
    hidden = [model.hidden(inputs["audio"].reshape(-1, 80)) for inputs, _ in pairs[:2]]
    np.testing.assert_allclose(model.norm.moving_mean, np.mean(hidden, (0, 1)), atol=1e-6)
    assert model.norm.momentum == 0.99

    conformer = tiny_model(norm="batch")
    norm = conformer.encoder.blocks[0].convolution.norm
    training.refresh_statistics(conformer, pairs[:1])
    fresh = norm.moving_mean.numpy()
    training.refresh_statistics(conformer, pairs[1:])
    training.refresh_statistics(conformer, pairs[:1])
    np.testing.assert_allclose(norm.moving_mean, fresh, atol=1e-6)


@pytest.mark.parametrize("letters", ["xyz", "wxyz"])
def test_a_new_vocabulary_keeps_the_encoder_and_lists_what_is_new(letters, caplog):
    caplog.set_level("INFO")
    source, target = tiny_model(), tiny_model(tokenizer=tfasr.CharacterTokenizer.train([letters]), seed=1)
    head = target.heads["ctc"].get_weights()
    training.copy_weights(source, target)
    assert_close(target.encoder.get_weights(), source.encoder.get_weights(), 0)
    assert_close(target.heads["ctc"].get_weights(), head, 0)
    assert f"Copied {len(target.encoder.weights)} weights, of encoder/" in caplog.text
    assert "New weights: heads/ctc_head/projection/kernel" in caplog.text


def test_too_large_a_batch_fails_at_the_start_naming_its_clips(tones, tmp_path):
    import soundfile

    class Greedy(type(mine())):
        def call(self, inputs, training=False):
            # A kilobyte for short clips, and more memory than any machine has for the long one.
            size = tf.where(tf.shape(inputs["audio"])[1] > 10 * RATE, tf.constant(2**45), 256)
            return super().call({**inputs, "audio": inputs["audio"] + 0 * tf.reduce_sum(tf.random.normal([size]))})

    soundfile.write(tmp_path / "long.wav", np.zeros(20 * RATE), RATE)
    clips = list(tfasr.Manifest.read(tones)) * 4
    long = type(clips[0])("the-long-one", str(tmp_path / "long.wav"), "abc " * 40)
    model = mine(Greedy)
    model.compile("adam")
    before = model.get_weights()
    try_costliest(model, Batches(clips, TOKENIZER, sample_rate=RATE, batch_size=4, training=True))
    assert_close(model.get_weights(), before, 0)
    assert model.step == 0
    with pytest.raises(DataError, match=r"Out of memory.*the-long-one"):
        try_costliest(model, Batches([*clips, long], TOKENIZER, sample_rate=RATE, batch_size=4, training=True))


def test_too_large_a_validation_batch_fails_at_the_start(tones):
    class Greedy(type(mine())):
        def call(self, inputs, training=False):
            if self.compiled and not training and inputs["audio_length"][0] > 5200:
                raise MemoryError
            return super().call(inputs)

    model, held_out = quick(cls=Greedy), Batches(tones, TOKENIZER, sample_rate=RATE, batch_size=1)
    try_costliest(model, held_out, training=False, first=2)
    with pytest.raises(DataError, match=r"Out of memory on the costliest validation batch.*clip11"):
        try_costliest(model, held_out, training=False)
