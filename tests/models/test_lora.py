"""Low-rank adapters on any model, and recomputed activations."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.every_model import WAV2VEC2, WHISPER
from tests.support import RATE, TINY, TOKENIZER, assert_close, batch, dataset_of, mine, tiny_model, values
from tfasr.errors import ConfigError, ModelError
from tfasr.models.weights import weights_by_name
from tfasr.optimization import with_encoder_optimizer
from tfasr.testing import check_model

pytestmark = pytest.mark.slow


def logits(model):
    return model(batch()[0])["logits"].numpy()


@pytest.fixture(scope="module")
def adapted():
    """A model with BatchNorm after three steps with adapters, and its weights before."""
    model = mine(batch_norm=True)
    before, untouched = {name: weight.numpy() for name, weight in weights_by_name(model).items()}, logits(model)
    model.enable_lora(rank=2, alpha=6)
    np.testing.assert_array_equal(logits(model), untouched)
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(dataset_of([batch(seed=seed) for seed in range(3)]), verbose=0)
    return model, before


def test_only_the_adapters_change_and_have_optimizer_state(adapted):
    model, before = adapted
    after = weights_by_name(model)
    assert_close(values(after[name] for name in before), before.values(), 0)
    factors = [weight for name, weight in after.items() if name not in before]
    assert len(factors) == 4 and set(map(id, factors)) == set(map(id, model.trainable_weights))
    assert sum(np.prod(slot.shape) for slot in model.optimizer.variables[2:]) == 2 * sum(
        f.numpy().size for f in factors
    )


def test_a_file_without_the_optimizer_is_an_ordinary_model_with_the_sum_as_its_kernels(adapted, tmp_path):
    model, before = adapted
    model.save(tmp_path / "merged.keras", include_optimizer=False)
    merged = tfasr.load(tmp_path / "merged.keras")
    assert list(weights_by_name(merged)) == list(before) and len(merged.trainable_weights) == 6
    change = 3 * model.hidden.lora_kernel_a.numpy() @ model.hidden.lora_kernel_b.numpy()
    assert np.abs(change).max() > 0.01
    assert_close([merged.hidden.kernel.numpy(), logits(merged)], [before["hidden/kernel"] + change, logits(model)])

    other = mine(batch_norm=True)
    other.enable_lora(rank=2)
    other.hidden.lora_kernel_b.assign(np.ones((2, 8)))
    other.load_weights(tmp_path / "merged.keras")
    assert_close([logits(other)], [logits(model)])


def test_a_whole_file_goes_on_training_exactly_and_does_not_pass_for_an_ordinary_one(adapted, tmp_path):
    adapted[0].save(tmp_path / "whole.keras")
    copies = [tfasr.load(tmp_path / "whole.keras"), keras.saving.load_model(tmp_path / "whole.keras")]
    for copy in copies:
        assert_close(copy.get_weights(), adapted[0].get_weights(), 0)
        assert_close(values(copy.optimizer.variables), values(adapted[0].optimizer.variables), 0)
    with pytest.raises(ModelError, match="Not in the model"):
        mine(batch_norm=True).load_weights(tmp_path / "whole.keras")


def test_an_export_holds_no_adapters(adapted, tmp_path):
    model, before = adapted
    model.export(tmp_path / "export")
    shapes = [shape for _, shape in tf.train.list_variables(str(tmp_path / "export/variables/variables"))]
    assert [80, 8] in shapes and [80, 2] not in shapes
    audio = batch()[0]["audio"][0]
    live, exported = (tfasr.Recognizer(one).transcribe(audio, sample_rate=RATE) for one in (model, tmp_path / "export"))
    assert live.text == exported.text != "" and len(model.weights) == len(before) + 4


def test_the_guarantees_hold_with_adapters_and_dropout():
    model = tiny_model(norm="batch", dropout=0.1)
    model.enable_lora(rank=2, train=["ctc_head"])
    check_model(model, guarantees=["resumed", "distributed"])


def test_layers_are_chosen_by_name_and_frozen_ones_are_left_out():
    model = tiny_model(blocks=3, frozen_blocks=1)
    recognizer, audio = tfasr.Recognizer(model), batch()[0]["audio"][0]
    before = recognizer.transcribe(audio, sample_rate=RATE).score
    model.enable_lora(rank=2, layers=["attention/query*"], train=["ctc_head"])
    trained = {name.rpartition("/")[0] for name, weight in weights_by_name(model).items() if weight.trainable}
    blocks = {f"encoder/blocks/conformer_block_{index}/attention/query_key_value" for index in (1, 2)}
    assert trained == {*blocks, "heads/ctc_head/projection"}
    model.compile(with_encoder_optimizer(encoder=keras.optimizers.SGD(1.0), heads=keras.optimizers.SGD(0.0)))
    model.train_on_batch(*batch(samples=2400))
    assert tfasr.Recognizer(model).transcribe(audio, sample_rate=RATE).score != before
    with pytest.raises(ConfigError, match="adapters already"):
        model.enable_lora()
    with pytest.raises(ConfigError, match="Did you mean 'attention'"):
        tiny_model().enable_lora(layers="atention")


@pytest.mark.parametrize(
    "encoder",
    [
        {**TINY, "blocks": 3, "norm": "batch"},  # three blocks share their traces
        {**TINY, "norm": "batch"},
        {**WAV2VEC2, "blocks": 2},
        {**WHISPER, "feed_forward_width": 16},
    ],
    ids=["shared", "single", "wav2vec2", "whisper"],
)
def test_recomputing_gives_the_same_steps_with_dropout(encoder):
    def after_two_steps(recompute):
        keras.utils.set_random_seed(0)
        model = tfasr.SpeechModel(TOKENIZER, encoder={**encoder, "dropout": 0.3}, sample_rate=RATE)
        model.make()
        model.compile(keras.optimizers.SGD(0.01), recompute_activations=recompute)
        step = tf.function(lambda *pair: model.train_step(pair), autograph=False)
        pair = tf.nest.map_structure(tf.constant, batch(samples=2400))
        pair[1]["weight"] = tf.ones(4)
        step(*pair), step(*pair)
        graph = step.get_concrete_function(*pair).graph
        return values(model.variables), sum(op.type in ("Softmax", "PartitionedCall") for op in graph.get_operations())

    (plain, plain_passes), (recomputed, passes) = after_two_steps(False), after_two_steps(True)
    assert_close(recomputed, plain)
    assert passes > plain_passes


def test_recomputing_a_model_without_blocks_says_so(caplog):
    model = mine()
    model.compile(recompute_activations=True)
    model.train_on_batch(*batch())
    assert "tfasr.layers.call_block" in caplog.text
