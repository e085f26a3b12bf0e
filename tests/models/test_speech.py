import numpy as np
import pytest

import tfasr
from tests.support import RATE, TOKENIZER, assert_close, batch, rows_of, tiny_model
from tfasr.errors import ConfigError
from tfasr.models import graphs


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
    monkeypatch.setattr(graphs, "_has_several_threads", lambda: True)
    model, (inputs, _) = tiny_model(), batch(5, samples=RATE)
    model.beam_size = beam_size
    assert len(graphs.in_halves(dict, inputs, least_samples=4 * RATE)) == 2
    alone = [model.decode(rows_of(inputs, [row]))[0] for row in range(5)]
    assert len({each.tokens for each in alone}) == 5
    assert [(each.tokens, each.times) for each in model.decode(inputs)] == [(each.tokens, each.times) for each in alone]
