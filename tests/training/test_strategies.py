"""Training under the strategies that a recipe names."""

from unittest import mock

import keras
import pytest
import tensorflow as tf

import tfasr
from tests.support import assert_close, batch, mine
from tfasr.config.training import TrainingSettings
from tfasr.training.devices import make_strategy

pytestmark = pytest.mark.slow


def test_one_process_can_train_several_models_on_replicas():
    settings = TrainingSettings.parse({"epochs": 1, "strategy": "mirrored", "devices": ["CPU:0", "CPU:1"]})
    for units in (4, 6):
        with make_strategy(settings).scope():
            model = mine(units=units)
            model.compile("sgd")
        model.train_on_batch(*batch())
        assert model.step == 1


def test_what_only_a_tpu_strategy_turns_on_gives_one_devices_results(monkeypatch, tones, two_replicas):
    def results(strategy):
        with strategy.scope():
            model = mine()
            model.compile(keras.optimizers.SGD(0.1, global_clipnorm=2.0), metrics=[tfasr.metrics.WER()])
        data = tfasr.make_dataset(tones, model.tokenizer, sample_rate=model.sample_rate, batch_size=5)
        wer = model.fit(data, validation_data=data, verbose=0).history["val_wer"]
        return model, (wer, model.predict(data, verbose=0).tolist())

    spy = mock.Mock(wraps=two_replicas.experimental_distribute_dataset)
    monkeypatch.setattr(two_replicas, "experimental_distribute_dataset", spy)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", type(two_replicas))
    (model, found), (alone, expected) = results(two_replicas), results(tf.distribute.get_strategy())
    assert model.runner("train").whole_step_xla and not alone.runner("train").whole_step_xla
    assert {call.args[1].experimental_fetch_to_device for call in spy.call_args_list} == {False}
    assert found == expected
    assert_close(model.get_weights(), alone.get_weights())
