import jiwer
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import HOP, batch, dataset_of, mine, tiny_model
from tfasr import metrics
from tfasr.errors import ConfigError
from tfasr.models import workers


class Rows(keras.metrics.Sum):
    def update_state(self, y_true, y_pred):
        super().update_state(tf.shape(y_pred["logits"])[0])


@pytest.mark.parametrize(
    ("metric", "references", "hypotheses", "rate"),
    [
        (metrics.WER, ["x", "a b c d e f g h i"], ["y", "a b c d e f g h i"], 0.1),
        (metrics.WER, ["a b", ""], ["a b", "x"], 0.5),
        (metrics.WER, ["seven привет мир 123"], ["seven"], 0.75),
        (metrics.WER, ["a"], ["x y z"], 3.0),
        (metrics.CER, ["你好世界"], ["你好世间"], 0.25),
    ],
)
def test_error_rates_are_total_errors_over_total_length(metric, references, hypotheses, rate):
    metric = metric()
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        metric.update_state({"text": tf.constant([reference])}, {"text": tf.constant([hypothesis])})
    assert float(metric.result()) == pytest.approx(rate)


def test_five_clips_on_two_replicas_are_scored_exactly_once(two_replicas):
    pairs = [batch(4), batch(1, 1)]
    with two_replicas.scope():
        model = mine()
        model.compile(metrics=[Rows(name="rows"), metrics.Logits()])
    model.add_metric(metrics.CER())  # outside the scope
    logs = model.evaluate(dataset_of(pairs), verbose=0, return_dict=True)
    truth, greedy, _ = model.predict(dataset_of(pairs), verbose=0).T.tolist()
    assert logs["rows"] == len(truth) == 5
    assert truth == [model.tokenizer.decode(row[:n]) for _, y in pairs for row, n in zip(*y.values(), strict=True)]
    assert logs["cer"] == pytest.approx(jiwer.cer(truth, greedy))
    np.testing.assert_allclose(model.named_metrics["logits"].result(), model(pairs[1][0])["logits"], atol=1e-6)


def test_metrics_can_be_added_at_any_time_and_tensors_stay_out_of_the_logs(tmp_path):
    model, (inputs, y_true) = mine(), batch()
    model.add_metric(metrics.WER(), training=False)
    model.compile()
    data = dataset_of([(inputs, y_true)])
    assert set(model.fit(data, validation_data=data, verbose=0).history) == {"loss", "val_loss", "val_wer"}

    for metric in (metrics.Logits(), metrics.LogitsLength(), metrics.Labels(), Rows(name="rows")):
        model.add_metric(metric)
    history = model.fit(data, verbose=0, callbacks=[keras.callbacks.TensorBoard(tmp_path, update_freq=1)]).history
    assert (set(history), history["rows"]) == ({"loss", "rows"}, [4])
    assert model.named_metrics["logits"].result().shape == (4, 10, 6)
    np.testing.assert_array_equal(model.named_metrics["logits_length"].result(), inputs["audio_length"] // HOP)
    np.testing.assert_array_equal(model.named_metrics["labels"].result(), y_true["labels"])
    with pytest.raises(ConfigError, match=r"tfasr\.metrics\.WER"):
        model.add_metric("wer")


def test_wer_is_against_the_transcript_and_not_what_survives_the_tokenizer(tones):
    utterance = tfasr.Manifest.read(tones)[0]
    clip = type(utterance)("x", utterance.audio_filepath, "a привет мир 123")
    model = mine()
    assert model.predict(tfasr.make_dataset([clip], model.tokenizer, sample_rate=8000), verbose=0)[0, 0] == clip.text


def test_a_metric_made_outside_the_scope_counts_all_replicas_or_is_refused(two_replicas, monkeypatch):
    with two_replicas.scope():
        model, speech, inside = mine(), tiny_model(), Rows(name="inside")
    model.add_metric(step_loss := metrics.StepLoss())
    logs = model.evaluate(dataset_of([batch()]), verbose=0, return_dict=True)
    assert logs["step_loss"] == pytest.approx(logs["loss"]) == float(step_loss.result())
    speech.compile()
    assert two_replicas.extended.variable_created_in_scope(speech.named_metrics["wer"].total.value)

    monkeypatch.setattr(workers, "worker_count", lambda strategy: 2)
    model.add_metric(inside)
    with pytest.raises(ConfigError, match=r"'outside' would count only.*scope"):
        model.add_metric(Rows(name="outside"))


def test_after_whole_compiled_steps_the_latest_rows_are_those_of_every_replica(two_replicas, monkeypatch):
    with two_replicas.scope():
        model = mine()
        with pytest.raises(ConfigError, match="one device or a TPU"):
            model.compile(jit_compile="step")
        model.compile(metrics=[metrics.Labels()], run_eagerly=True)
    model.runner("test").whole_step_xla = True  # as on a TPU, but uncompiled: XLA cannot span two CPU devices
    monkeypatch.setattr(tf, "function", lambda function, **options: function)
    model.test_on_batch(*batch())
    np.testing.assert_array_equal(model.named_metrics["labels"].result()[:, :3], batch()[1]["labels"])
