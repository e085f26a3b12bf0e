"""If one of these fails after an upgrade, Keras has changed something that tfasr/keras_private.py relies on."""

import keras
import pytest
import tensorflow as tf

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


def test_keras_decays_and_updates_through_the_methods_that_are_replaced():
    class Recording(keras_private.DecayInUpdateStep, keras.optimizers.SGD):
        def shared_terms(self, learning_rate):
            return {"rate": learning_rate}

        def update_step(self, gradient, variable, terms):
            seen.append((list(terms), self.decays(variable)))

    seen, weights = [], [keras.Variable([1.0], name="kernel"), keras.Variable([1.0], name="bias")]
    optimizer = Recording(0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([tf.ones(1)] * 2, weights)
    assert seen == [(["rate"], True), (["rate"], False)]
    assert weights[0].numpy() == 1, "Keras has decayed the weight by itself"


def test_keras_takes_an_epochs_length_from_what_is_declared(two_replicas):
    dataset = two_replicas.distribute_datasets_from_function(lambda _: tf.data.Dataset.range(6))
    assert dataset.cardinality == 6
    keras_private.declare_steps(dataset, 3)
    assert dataset.cardinality == 3


def test_seeds_and_metrics_are_found_in_layers():
    model = mine(dropout=0.5)
    model.compile()
    keras_private.set_untracked(model.hidden, note={"a": 1})
    assert type(model.hidden.note) is dict
    assert keras_private.metrics_of_layers(model) == []
    assert list(map(id, keras_private.seed_states(model))) == [id(model.dropout.seed_generator.state)]


def test_keras_saves_no_optimizer_that_is_hidden(tmp_path):
    model = mine()
    model.compile()
    with keras_private.hidden(model, "optimizer", "compiled"):
        keras.Model.save_weights(model, tmp_path / "a.weights.h5")
    assert "optimizer" not in read_groups(tmp_path / "a.weights.h5")
    keras.Model.save_weights(model, tmp_path / "a.weights.h5")
    assert "optimizer" in read_groups(tmp_path / "a.weights.h5")


def test_keras_asks_the_replaced_function_where_to_stage_weights(tmp_path, monkeypatch):
    asked, model = [], mine()
    monkeypatch.setattr(type(model), "count_params", lambda self: asked.append(self) or 10**9)
    model.save(tmp_path / "large.keras")
    assert asked and read_groups(tmp_path / "large.keras")["hidden"]["0"].shape == (80, 8)
