import keras
import numpy as np
import pytest

import tfasr
from tests.support import RATE, TINY, TINY_TRANSDUCER, TOKENIZER, assert_close, batch, rows_of, tiny_model
from tfasr.errors import ConfigError, ModelError
from tfasr.models import engine

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "parameters", "tolerance"),
    [
        ("conformer_ctc_small", 13_000_000, 0.005),
        ("efficient_conformer_small", 13_281_856, 0.02),
        ("efficient_conformer_medium", 31_570_932, 0.02),
        ("efficient_conformer_large", 125_675_272, 0.02),
    ],
)
def test_presets_have_the_published_parameter_counts(name, parameters, tolerance):
    tokenizer = tfasr.CharacterTokenizer.train(["".join(map(chr, range(0x4E00, 0x4E00 + 253)))])
    assert tokenizer.vocab_size == 256
    model = tfasr.SpeechModel.from_preset(name, tokenizer=tokenizer)
    assert model.count_params() == pytest.approx(parameters, rel=tolerance)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("conformer_smal", {}, "Did you mean 'conformer_small'"),
        ("conformer_tiny", {"block": 2}, "unknown key 'encoder.block'. Did you mean 'blocks'"),
        ("conformer_tiny", {"heads": ["rnnt"]}, "ctc, transducer"),
        ("conformer_tiny", {"width": 30}, "multiple of 4"),
        ("conformer_tiny", {"streaming": {}}, "'fixed'"),
    ],
)
def test_wrong_settings_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        tfasr.SpeechModel.from_preset(name, tokenizer=TOKENIZER, **options)


def test_both_heads_learn_and_reload(tones, tmp_path):
    model = tiny_model(["transducer", "ctc"], width=32)
    model.compile(tfasr.optimization.AdamW(0.01, global_clipnorm=5.0))
    data = tfasr.make_dataset(tones, TOKENIZER, sample_rate=RATE)
    history = model.fit(data, validation_data=data, validation_freq=150, epochs=150, verbose=0).history
    assert history["val_wer"] == [0]
    assert history["loss"][0] == pytest.approx(history["ctc_loss"][0] + history["transducer_loss"][0])
    model.decoding = model.decoding.replace(head="ctc", beam_size=3)
    model.save(tmp_path / "model.keras")
    truth, greedy, beam = tfasr.load(tmp_path / "model.keras").predict(data, verbose=0).T.tolist()
    assert truth == greedy == beam == tfasr.Manifest.read(tones).texts


def test_each_heads_loss_has_the_weight_of_its_settings():
    heads = {"ctc": {"weight": 0.3}, "transducer": {**TINY_TRANSDUCER, "weight": 2.0}}
    model = tfasr.SpeechModel(TOKENIZER, encoder=TINY, heads=heads, sample_rate=RATE)
    model.compile(run_eagerly=True)
    logs = model.test_on_batch(*batch(samples=3000), return_dict=True)
    assert logs["loss"] == pytest.approx(0.3 * logs["ctc_loss"] + 2 * logs["transducer_loss"], rel=1e-5)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_consistency_charges_for_two_views_that_differ_by_chance_alone(dropout):
    keras.utils.set_random_seed(0)
    encoder, heads = {**TINY, "dropout": dropout}, {"ctc": {"consistency": 0.2}}
    model = tfasr.SpeechModel(TOKENIZER, encoder=encoder, heads=heads, sample_rate=RATE)
    model.make()
    model.compile()
    inputs, y_true = batch(samples=3000)
    loss, y_pred, _ = model.gradient_step(inputs, y_true)
    plain = [tfasr.losses.CTC()(y_true, {**y_pred, "logits": y_pred[view]}) for view in ("logits", "second_logits")]
    charge = float(loss) - np.mean(plain)
    assert charge > 0.01 if dropout else abs(charge) < 1e-4


def test_spec_augment_is_given_each_rows_own_frames(monkeypatch):
    model, seen = tiny_model(spec_augment={}), []

    def record(features, length, training):
        seen.append((length.numpy().tolist(), training))
        return features

    monkeypatch.setattr(model.encoder.spec_augment, "call", record)
    model({**batch(2, samples=RATE)[0], "audio_length": np.int32([RATE, RATE // 4])}, training=True)
    assert seen == [([98, 23], True)]  # whole windows of 25 ms, one every 10 ms


def test_a_clip_can_be_aligned_exactly_when_its_loss_is_finite():
    model, sizes = tiny_model(), np.arange(800, 1600, 40, dtype=np.int32)
    y_pred = model({**batch(len(sizes), samples=1600)[0], "audio_length": sizes})
    y_true = {"labels": np.int32([[3, 3, 4]] * len(sizes)), "labels_length": np.full(len(sizes), 3)}
    finite = np.isfinite(tfasr.losses.CTC()(y_true, y_pred)).tolist()
    assert [model.can_align(size, [3, 3, 4]) for size in sizes] == finite
    assert set(finite) == {False, True}


def test_transcribing_between_steps_changes_nothing_and_short_clips_train():
    inputs, y_true = batch(samples=RATE // 10)
    y_true["labels_length"][:] = 1
    weights = []
    for transcribes in (False, True):
        model = tiny_model(dropout=0.3, spec_augment={}, norm="batch")
        model.compile("adam", run_eagerly=True)
        model.train_on_batch(inputs, y_true)
        if transcribes:
            tfasr.Recognizer(model).transcribe(inputs["audio"][0], sample_rate=RATE)
        assert np.isfinite(model.train_on_batch(inputs, y_true))
        weights.append(model.get_weights())
    assert model.step == 2
    assert_close(*weights, 0)


@pytest.mark.parametrize("beam_size", [0, 2])
def test_a_batch_run_in_halves_keeps_its_rows_in_order(beam_size, monkeypatch):
    monkeypatch.setattr(engine, "_has_several_threads", lambda: True)
    model, (inputs, _) = tiny_model(), batch(5, samples=RATE)
    model.beam_size = beam_size
    assert len(engine.in_halves(dict, inputs, least_samples=4 * RATE)) == 2
    alone = [model.decode(rows_of(inputs, [row]))[0] for row in range(5)]
    assert len({each.score for each in alone}) == 5
    together = model.decode(inputs)
    assert [(each.tokens, each.times) for each in together] == [(each.tokens, each.times) for each in alone]
    assert [each.score for each in together] == pytest.approx([each.score for each in alone], abs=1e-3)


@pytest.mark.parametrize("beam_size", [0, 2])
def test_nan_that_a_relu_swallows_is_still_an_error(beam_size):
    model = tiny_model()
    model.heads["ctc"].projection.bias.assign(np.eye(TOKENIZER.vocab_size)[0] * 100)
    assert model.decode(batch(1)[0])[0].text == ""
    kernel = model.encoder.subsampling.convolutions[1].kernel
    kernel.assign(kernel * np.nan)
    with pytest.raises(ModelError, match="not finite"):
        model.decode(batch(1)[0])
    with pytest.raises(ModelError, match="not finite"):
        tfasr.Recognizer(model, beam_size=beam_size)


def test_an_overflow_from_finite_weights_is_an_error_and_not_silence():
    model = tiny_model(dtype="mixed_float16")
    kernel = model.encoder.subsampling.convolutions[1].kernel
    kernel.assign(kernel * 1e5)
    asr = tfasr.Recognizer(model)
    with pytest.raises(ModelError, match="not finite"):
        asr.transcribe(batch(1, samples=4000)[0]["audio"][0], sample_rate=RATE)


def test_a_model_saved_with_jit_compile_loads_on_replicas_that_cannot_use_it(two_replicas, tmp_path):
    model = tiny_model(norm="batch")
    with pytest.raises(ConfigError, match="jit_compile must be True, False"):
        model.compile(jit_compile="true")
    model.compile(jit_compile=True)
    model.save(tmp_path / "model.keras")
    assert tfasr.load(tmp_path / "model.keras").jit_compile is True
    with two_replicas.scope():
        assert tfasr.load(tmp_path / "model.keras").jit_compile is False
