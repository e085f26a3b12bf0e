"""What keeps a CPU fast, held by counting the work instead of timing it. Also that oneDNN changes no result."""

import os
import pickle
import re
import tomllib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

import tfasr
from tests.every_model import WAV2VEC2
from tests.losses.test_transducer import problem, tensors, with_gradients
from tests.support import (
    RATE,
    ROOT,
    TINY,
    TINY_TRANSDUCER,
    TOKENIZER,
    assert_close,
    batch,
    mine,
    python,
    tiny_model,
    values,
)
from tfasr.config.decoding import DecodingSettings
from tfasr.config.training import TrainingSettings
from tfasr.decoding import ctc_beam_search
from tfasr.encoders import conformer
from tfasr.losses import lattice, transducer_loss
from tfasr.losses.joint import Joint

pytestmark = pytest.mark.slow

ENCODERS = {
    "conformer": {**TINY, "kernel_size": 31},
    "wav2vec2": {**WAV2VEC2, "extractor_kernels": [10, 3], "position_kernel": 128, "freeze_extractor": False},
}


def traced_step(encoder, heads=("ctc",)):
    """A model with weights that no seed decides, and the graph of its `gradient_step` on one batch."""
    model = tfasr.SpeechModel(TOKENIZER, encoder=ENCODERS[encoder], heads=heads, sample_rate=RATE)
    model.make()
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.3, weight.shape) for weight in model.weights])
    model.compile()
    pair = tf.nest.map_structure(tf.constant, batch(3, samples=6000))
    return model, tf.function(lambda: model.gradient_step(*pair), autograph=False).get_concrete_function()


def losses_and_gradients():
    found = {}
    for encoder in ENCODERS:
        model, step = traced_step(encoder, {"ctc": {}, "transducer": TINY_TRANSDUCER})
        loss, _, gradients = step()
        pairs = zip(model.trainable_weights, gradients, strict=True)
        found[encoder] = float(loss), [(weight.path, tf.convert_to_tensor(each).numpy()) for weight, each in pairs]
    return found


def test_losses_and_gradients_agree_with_onednn_on_and_off(tmp_path):
    script = """
import pathlib, pickle, sys
from tensorflow.python.util import _pywrap_util_port
from tests.test_speed import losses_and_gradients
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps((_pywrap_util_port.IsMklEnabled(), losses_and_gradients())))
"""
    is_on = _pywrap_util_port.IsMklEnabled()  # TensorFlow reads the switch once, as it loads
    done = python("-c", script, tmp_path / "other", env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": str(int(not is_on))})
    assert done.returncode == 0, done.stderr
    results = dict([pickle.loads((tmp_path / "other").read_bytes()), (is_on, losses_and_gradients())])
    if len(results) == 1:
        pytest.skip("this build of TensorFlow cannot switch oneDNN")
    for encoder, (loss, gradients) in results[False].items():
        other_loss, others = results[True][encoder]
        assert np.isfinite(loss) and other_loss == pytest.approx(loss, rel=1e-5)
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        floor = 1e-6 * max(np.linalg.norm(each) for _, each in gradients)
        for (path, gradient), (_, other) in zip(gradients, others, strict=True):
            assert np.linalg.norm(other - gradient) <= 1e-3 * np.linalg.norm(gradient) + floor, path


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_default_step_avoids_the_slow_ops_and_compiles_only_the_recursion(encoder):
    model, step = traced_step(encoder)
    assert (model.compute_dtype, model.jit_compile) == ("float32", False)
    assert TrainingSettings.parse({"epochs": 1}).precision == "float32"
    operations = step.graph.get_operations()
    plain = [[each.shape for each in op.inputs] for op in operations if op.type == "Conv2D"]
    assert plain
    for x, kernel in plain:
        assert kernel[0] * kernel[1] <= 10, "a long kernel"
        assert kernel[2] == x[-1], "groups"
    depthwise = [op.inputs[1].shape[:2] for op in operations if op.type == "DepthwiseConv2dNative"]
    assert depthwise == ([[31, 1]] if encoder == "conformer" else [])  # time as the height

    graph = step.graph.as_graph_def()
    assert not [node.op for node in graph.node if re.search("CTC|While", node.op)]
    assert len([node for node in graph.node if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b]) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "batch", "dropout": 0.1},
        {"attention_group": 3, "strided_blocks": [3], "later_widths": [24], "blocks": 5},
    ],
    ids=["plain", "efficient"],
)
def test_packed_frames_and_shared_traces_change_no_gradient(settings, monkeypatch):
    def step():
        with tf.GradientTape() as tape:
            frames, _ = encoder(*inputs.values(), training=True)
            loss = tf.reduce_sum(tf.sin(frames + tf.range(frames.shape[-1], dtype=tf.float32)))
        return [frames, *tape.gradient(loss, encoder.trainable_weights), *encoder.non_trainable_variables]

    def from_the_start(function):
        for variable, value in zip(encoder.variables, start, strict=True):
            variable.assign(value)
        return values(function())

    encoder = tiny_model(**{"blocks": 3, **settings}).encoder
    inputs, start = tf.nest.map_structure(tf.constant, batch(4, samples=4000)[0]), values(encoder.variables)
    inputs["audio_length"] = tf.constant([4000, 1300, 0, 2900])
    traced = tf.function(step, autograph=False).get_concrete_function()
    unshared = [op for op in traced.graph.get_operations() if op.type == "Softmax"]
    assert len(unshared) == encoder.settings.blocks - 3
    found = from_the_start(traced)
    if not encoder.settings.dropout:  # whose masks follow the layout
        monkeypatch.setattr(conformer, "is_under_xla", lambda: True)
    assert_close(found, from_the_start(step), 5e-3)


def test_training_multiplies_no_padded_frames(monkeypatch):
    model, (inputs, _), rows = tiny_model(), batch(3, samples=8000), set()
    inputs["audio_length"] = np.int32([8000, 1000, 2000])
    call = keras.layers.Dense.call
    monkeypatch.setattr(
        keras.layers.Dense, "call", lambda layer, x, **_: (layer.use_bias and rows.add(len(x))) or call(layer, x)
    )
    _, length = model.encoder(*inputs.values(), training=True)
    assert rows == {sum(length.numpy())}


def test_dropout_draws_far_fewer_random_numbers_than_it_masks():
    dropout = tfasr.layers.Dropout(0.1)
    graph = tf.function(lambda: dropout(tf.ones([1000, 100]), training=True)).get_concrete_function().graph
    draws = [op.outputs[0].shape.num_elements() for op in graph.get_operations() if "Uniform" in op.type]
    assert 0 < sum(draws) <= 100_000 / 4


def test_the_joint_sees_a_chunk_at_a_time_and_only_the_nodes_that_matter(monkeypatch):
    def counted(joint, hidden):
        sizes.append(len(hidden))
        return logits(joint, hidden)

    logits, sizes, nodes = Joint._logits, [], 200 * 41
    monkeypatch.setattr(Joint, "_logits", counted)
    inputs, targets = problem(0, length=(200,), labels_length=(40,), width=16, vocab=100)
    inputs = tensors(inputs)
    with_gradients(transducer_loss)(inputs, targets)
    assert max(sizes) < nodes / 10
    assert nodes < sum(sizes) < 1.5 * nodes  # all of them forward, and few backward

    sizes.clear()
    band = np.abs(np.arange(41) - np.arange(200)[:, None] // 5) <= 2
    assert np.isfinite(transducer_loss(*inputs, *targets, nodes=band[None]))
    assert sum(sizes) < band.sum() + max(sizes)


def test_ever_new_transducer_lattices_reach_xla_as_a_few_shapes(monkeypatch):
    def record(blank, label, lanes):
        shapes.add(tuple(label.shape))
        return label[0], blank, label

    shapes = set()
    monkeypatch.setattr(lattice, "_compiled", lambda recursion: record)
    for frames in range(10, 400, 13):
        rows, labels = 1500 // frames, frames // 5
        scores = tf.zeros([rows, frames, labels + 1])
        lattice.transducer_lattice(scores, scores, tf.fill([rows], frames), tf.fill([rows], labels))
    assert len(shapes) <= 6


def test_a_beam_search_does_not_try_the_tokens_that_confident_frames_rule_out():
    class Counting:
        steps = 0

        def start(self):
            return ()

        def step(self, state, token):
            self.steps += 1
            return (*state, token), 0.0

        def finish(self, state):
            return 0.0

    logits, scorer = 30 * np.eye(500)[[1, 0, 2, 2, 0, 499] * 10], Counting()
    best = ctc_beam_search(tf.nn.log_softmax(logits).numpy(), DecodingSettings(beam_size=8), scorer)[0]
    assert best.tokens == (1, 2, 499) * 10
    assert scorer.steps <= len(logits)


def test_the_toolkits_that_benchmarks_compare_with_are_no_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [project["dependencies"], *project["optional-dependencies"].values()]
    assert not re.findall("pyctcdecode|torch|tensorflowasr", str(listed).lower())


def test_one_device_measures_the_gradients_norm_once():
    model = mine()
    model.compile(keras.optimizers.SGD(0.1, global_clipnorm=1.0))
    model.train_on_batch(*batch())
    with mock.patch.object(
        model.optimizer, "apply", side_effect=lambda *_: seen.append(model.optimizer.global_clipnorm)
    ):
        seen = []
        tf.function(model.train_step, autograph=False).get_concrete_function(batch())
    assert (seen, model.optimizer.global_clipnorm) == ([None], 1.0)
