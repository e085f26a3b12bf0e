"""`fit` with Keras' own callbacks, named validation sets, and its plain warnings."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import Mine, assert_close, batch, dataset_of, mine
from tfasr.errors import ConfigError, DataError
from tfasr.models.callbacks import check_callbacks
from tfasr.optimization import AdamW, Cosine

pytestmark = pytest.mark.slow


class Scripted(tfasr.metrics.WER):
    """Reports whatever the test sets."""

    value = 0.0

    def result(self):
        return tf.constant(self.value)


@pytest.mark.parametrize("name", ["", "dev_"])
def test_stock_callbacks_keep_the_lowest_wer_without_a_mode(name, tmp_path):
    model, wer, data, weights = mine(), Scripted(), dataset_of([batch()]), []
    model.compile("adam", metrics=[wer])
    script = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: setattr(wer, "value", [0.5, 0.2, 0.9, 0.8, 0.1][epoch]),
        on_epoch_end=lambda *_: weights.append(model.get_weights()),
    )
    monitor = f"val_{name}wer"
    stock = [
        keras.callbacks.EarlyStopping(monitor, patience=2),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", monitor, save_best_only=True),
    ]
    model.fit(data, validation_data={"dev": data} if name else data, epochs=5, verbose=0, callbacks=[script, *stock])
    assert len(weights) == 4
    assert_close(tfasr.load(tmp_path / "best.keras").get_weights(), weights[1], 0)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_named_sets_are_logged_apart_and_an_empty_one_is_reported(caplog):
    model, sets = mine(), {"near": dataset_of([batch(seed=1)]), "far": batch(seed=2)}
    model.compile("adam")
    empty = {"none": sets["near"].filter(lambda *_: False)}
    history = model.fit(dataset_of([batch()]), validation_data={**sets, **empty}, verbose=0).history
    assert set(history) == {"loss", "val_near_loss", "val_far_loss"}
    assert history["val_near_loss"] == [pytest.approx(model.test_on_batch(*batch(seed=1)))]
    assert history["val_far_loss"] == [pytest.approx(model.test_on_batch(*batch(seed=2)))]
    assert "'none' is empty" in caplog.text


def test_validation_between_steps_leaves_the_training_metrics_alone():
    data, seen = dataset_of([batch(seed=step) for step in range(7)]), []
    plain, checked = mine(), mine()
    plain.compile("adam")
    checked.compile("adam")
    validation = tfasr.training.Validation({"": data}, every_steps=2, start_step=3, max_batches=1)
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append("val_loss" in logs))
    history = checked.fit(data, verbose=0, callbacks=[validation, watch]).history
    assert history == plain.fit(data, verbose=0).history
    assert [step for step, validated in enumerate(seen, 1) if validated] == [4, 6]


def test_reduce_on_plateau_works_on_a_constant_rate_and_is_refused_on_a_schedule():
    model, data = mine(), dataset_of([batch()])
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    model.compile()
    with pytest.raises(ConfigError, match="follows a schedule"):
        model.fit(data, verbose=0, callbacks=[plateau])
    assert model.step == 0
    model.compile(AdamW(0.01))
    model.fit(data, epochs=2, verbose=0, callbacks=[plateau])
    assert float(model.optimizer.learning_rate) < 0.006


def test_an_ill_fitting_schedule_is_warned_of(caplog):
    model, data = mine(), dataset_of([batch()] * 3)
    model.compile()
    model.fit(data, verbose=0)
    assert "warm-up of 300 steps outlasts this run, which ends at step 3" in caplog.text
    model.compile(AdamW(Cosine(peak=0.01, warmup_steps=1, end_step=3)))
    model.fit(data, verbose=0)
    assert "exhausted" not in caplog.text
    model.fit(data, verbose=0)
    assert "exhausted at step 3" in caplog.text


@pytest.mark.parametrize(("text", "warning"), [("", "only blanks"), ("cab", "every clip the same text, 'cab'")])
def test_a_model_that_ignores_its_input_is_warned_of(text, warning, caplog):
    class Deaf(Mine):
        def recognize(self, inputs):
            return tf.fill(tf.shape(inputs["audio_length"]), text)

    model, data = mine(Deaf), dataset_of([batch()])
    model.compile("adam")
    model.add_metric(tfasr.metrics.WER(), training=False)
    model.fit(data, validation_data=data, verbose=0)
    assert warning in caplog.text


class OwnRate(keras.metrics.Mean):
    def update_state(self, y_true, y_pred):
        super().update_state(0.5)


@pytest.mark.parametrize("monitor", ["wer", "val_errors", "val_loss", "val_own_wer"])
def test_stock_callbacks_minimize_any_error_rate(monitor):
    model, stopping = mine(), keras.callbacks.EarlyStopping(monitor)
    model.compile(metrics=[tfasr.metrics.WER(), tfasr.metrics.CER(name="errors"), OwnRate(name="own_wer")])
    check_callbacks(model, [stopping], validates=True)
    stopping.set_model(model)
    stopping.on_train_begin()
    for epoch, score in enumerate([0.5, 0.2, 0.3]):
        stopping.on_epoch_end(epoch, {monitor: score})
    assert stopping.best == 0.2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: {"logits": y["logits"]}, "needs 'logits_length'"),
        (lambda y: {**y, "logits": y["logits"][:, :, :-1]}, r"\[B,T,6\], as wide as tokenizer.vocab_size"),
        (lambda y: {**y, "logits": y["logits"][:, ::2]}, r"reaches \d+, but 'logits' has 5 frames. Apply .* it\.$"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}], ids=["graph", "eager"])
def test_wrong_outputs_of_call_are_named(change, message, options):
    class Wrong(Mine):
        def call(self, inputs, training=False):
            return change(super().call(inputs, training))

    model = mine(Wrong)
    model.compile(**options)
    with pytest.raises(ConfigError, match=message):
        model.train_on_batch(*batch())


@pytest.mark.parametrize(
    "outputs",
    [
        lambda y: y,
        lambda y: {"ctc": y},
        lambda y: {"ctc": y["logits"], "ctc_length": y["logits_length"]},
    ],
)
def test_a_forgotten_stride_is_refused_in_a_dict_of_losses_too(outputs):
    class Strided(Mine):
        def call(self, inputs, training=False):
            y_pred = super().call(inputs, training)
            return outputs({**y_pred, "logits": y_pred["logits"][:, ::2]})

    model = mine(Strided)
    model.compile(loss={"ctc": tfasr.losses.CTC()})
    with pytest.raises(ConfigError, match="Apply each stride"):
        model.test_on_batch(*batch())


def test_an_empty_batch_on_two_replicas_has_no_loss(two_replicas, tones):
    with two_replicas.scope():
        model = mine()
        model.compile("sgd")
    whole = tfasr.data.Batches(tones, model.tokenizer, sample_rate=model.sample_rate, batch_size=2).batch(0)
    empty = [{name: value[:0] for name, value in part.items()} for part in whole]
    assert np.isnan(model.test_on_batch(*empty))


def test_labels_of_another_tokenizer_are_refused(tones):
    model, other = mine(), tfasr.CharacterTokenizer(["", "", " ", "c", "b", "a"])
    model.compile()
    dataset = tfasr.make_dataset(tones, other, sample_rate=model.sample_rate)
    with pytest.raises(DataError, match="another tokenizer"):
        model.fit(dataset, verbose=0)
    assert len(model.predict(dataset, verbose=0)) == 12


def test_a_manifest_in_place_of_batches_or_texts_gets_directions(tones):
    model, manifest = mine(), tfasr.Manifest.read(tones)
    model.compile()
    for call, given in [(model.fit, manifest), (model.evaluate, tones), (model.predict, "clip.wav")]:
        with pytest.raises(DataError, match="make_dataset"):
            call(given)
    with pytest.raises(tfasr.TfasrError, match=r"this Manifest. Pass `manifest.texts`"):
        tfasr.CharacterTokenizer.train(manifest)
