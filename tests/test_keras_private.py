"""If one of these fails after an upgrade, Keras has changed something that tfasr/keras_private.py relies on."""

import keras
import pytest

from tests.support import mine, tiny_model
from tfasr import keras_private
from tfasr.models.weights import groups_of, read_groups


def nested():
    model = mine()
    blocks = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), keras.layers.Dense(3)])
    rnn = keras.layers.Bidirectional(keras.layers.GRU(2))
    rnn.build((None, None, 2))
    vars(model).update(blocks=[blocks, {"rnn": rnn}])
    return model


@pytest.mark.parametrize("make", [nested, lambda: tiny_model(["ctc", "transducer"], norm="batch")])
def test_layer_keys_are_those_that_keras_writes(make, tmp_path):
    model = make()
    model.save_weights(tmp_path / "a.weights.h5")
    written = {key: set(arrays) for key, arrays in read_groups(tmp_path / "a.weights.h5").items() if key}
    assert written == {key: set(arrays) for key, arrays in groups_of(model).items() if arrays}


def test_keras_still_builds_through_the_method_that_is_replaced():
    assert hasattr(keras.Model, "_maybe_symbolic_build")


def test_optimizer_internals():
    weights = [keras.Variable([1.0], name="kernel"), keras.Variable([1.0, 2.0], name="bias")]
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.AdamW(schedule)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(weights)
    assert keras_private.undecayed(optimizer, weights) == [1]
    assert keras_private.rate_of(optimizer) is schedule
    assert [slot.name for slot in keras_private.adam_slots(optimizer, weights[1])] == ["bias_momentum", "bias_velocity"]
