"""GPUs and TPUs, tested without either: real traces, audited against TensorFlow's kernel registry."""

import logging
import threading
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn
from tensorflow.python.framework.ops import EagerTensor

import tfasr
from scripts.checks import audit_step
from tests.every_model import ENCODERS, MODELS, make
from tests.support import RATE, TOKENIZER, Mine, assert_close, batch, dataset_of, mine, tiny_model
from tfasr import training
from tfasr.data import Batches
from tfasr.errors import ConfigError, DataError
from tfasr.models import batches as batch_checks
from tfasr.models.precision import precision_scope

pytestmark = pytest.mark.slow

SGD = keras.optimizers.SGD


@pytest.fixture(scope="module")
def tpu():
    return audit_step.tracing_tpu_strategy()


def with_text(pair):
    return pair[0], {**pair[1], "text": np.array([b"a"] * len(pair[1]["labels"]), object)}


@pytest.mark.parametrize(("encoder", "head"), MODELS)
def test_every_step_traces_for_a_tpu_and_has_its_kernels(encoder, head, tpu, monkeypatch):
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)  # Keras would now pick cuDNN, which XLA lacks
    if "dropout" in ENCODERS[encoder]:
        monkeypatch.setitem(ENCODERS, encoder, {**ENCODERS[encoder], "dropout": 0.1})
    with tpu.scope(), precision_scope("mixed_bfloat16"):
        model = make(encoder, head)
        model.compile(accumulate_steps=2)
    model.add_metric(tfasr.metrics.WER(), training=False)
    for step in ("train", "test", "predict"):
        assert not audit_step.missing_xla_kernels(audit_step.traced_graph(model, step, with_text(batch(samples=2000))))


def test_the_audit_finds_cudnn_and_int32_variables(tpu, monkeypatch):
    class Recurrent(Mine):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.hidden = keras.layers.LSTM(4, return_sequences=True)

    with tpu.scope():
        model = mine(Recurrent)
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    assert "CudnnRNNV3" in audit_step.missing_xla_kernels(audit_step.traced_graph(model, "predict", batch()))
    count = tf.Variable(0)
    assert audit_step.variable_ops_off_gpu(
        tf.function(lambda: count.assign_add(1), autograph=False).get_concrete_function().graph
    )


def test_keras_loops_reach_the_tpu_and_its_model_exports(tpu, tmp_path):
    with tpu.scope():
        model = mine()
        model.compile(SGD(0.1), steps_per_execution=2)
    for loop in (model.fit, model.evaluate, model.predict):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"No OpKernel .* 'TPU"):  # this wheel has none
            loop(dataset_of([with_text(batch())] * 2), verbose=0)
    variables, inputs = [weight.value for weight in model.weights], batch()[0]
    model.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"](**inputs)
    assert served["text"].numpy().tolist() == mine().recognize(inputs).numpy().tolist()
    assert all(weight.value is variable for weight, variable in zip(model.weights, variables, strict=True))


def test_a_model_on_a_tpu_of_several_hosts_is_refused(tpu, monkeypatch):
    with tpu.scope():
        model = mine()
        model.compile()
    monkeypatch.setattr(tpu.extended._tpu_metadata, "num_hosts", 2)
    with pytest.raises(ConfigError, match="has 2 hosts"):
        model.fit(dataset_of([batch()]))


def test_a_gpu_holds_every_variable_and_copies_no_more_for_a_deeper_model():
    def audit(blocks):
        model = tiny_model(blocks=blocks, dropout=0.1, dtype="mixed_float16")
        model.compile(accumulate_steps=2)
        graph = audit_step.traced_graph(model, "train", batch())
        assert not audit_step.variable_ops_off_gpu(graph)
        return audit_step.host_copies(graph)

    shallow = audit(1)
    assert shallow == audit(4) and 0 < shallow.total() < 20


@pytest.mark.parametrize("optimizer", ["sgd", None])
def test_gradients_are_all_reduced_once(optimizer, two_replicas):
    with two_replicas.scope():
        model = mine()
        model.compile(optimizer)
    assert audit_step.all_reduces(model, batch()) == [model.count_params() + 1]  # and the count of rows


def test_the_export_check_turns_tf32_off(tmp_path):
    class Ampere(Mine):
        def call(self, inputs, training=False):
            y_pred = super().call(inputs, training)
            if tf.executing_eagerly() and tf.config.experimental.tensor_float_32_execution_enabled():
                y_pred["logits"] += tf.one_hot(0, TOKENIZER.vocab_size) * 0.05  # what TF32 does to wav2vec 2.0
            return y_pred

    mine(Ampere).export(tmp_path / "export")
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize("jit_compile", [False, "step"])
def test_steps_per_execution_runs_in_one_call(jit_compile, monkeypatch):
    # Without XLA, batches of any shapes share a call. With it, the last one needs a graph of its own.
    pairs, expected = [batch(4, seed, size) for seed, size in enumerate([800, 810, 820, 830, 840, 1600])], mine()
    model, calls = mine(), []
    model.compile(SGD(0.1), steps_per_execution=3, jit_compile=jit_compile)
    runner, trace_loop = model.runner("train"), model.runner("train").trace_loop
    counted = lambda *key: lambda count, batches: calls.append(int(count)) or trace_loop(*key)(count, batches)  # noqa: E731
    monkeypatch.setattr(runner, "trace_loop", counted)
    history = model.fit(dataset_of(pairs), verbose=0).history
    assert calls == ([3, 2, 1] if jit_compile else [3, 3])
    expected.compile(SGD(0.1), run_eagerly=True)
    assert history["loss"] == pytest.approx(expected.fit(dataset_of(pairs), verbose=0).history["loss"], rel=1e-5)
    assert_close(model.get_weights(), expected.get_weights())


@pytest.mark.parametrize("jit_compile", [False, "step"])
def test_nothing_is_read_back_between_logs(jit_compile, tones, tmp_path, caplog):
    def reading(method):
        def read(tensor, *args):
            if (
                threading.current_thread() is threading.main_thread()
            ):  # and not the feeder, whose batches are the host's
                read_at.add(saver.position.batches)
            return method(tensor, *args)

        return read

    model, read_at, clips = mine(), set(), list(tfasr.Manifest.read(tones))[:3] * 8
    model.compile("adam", jit_compile=jit_compile)
    saver = training.Checkpoints(tmp_path, every_steps=10)
    callbacks = [
        training.Limits(steps=12),
        training.MovingAverage(),
        training.Progress(every_steps=5),
        training.TensorBoard(tmp_path, every_steps=5),
        saver,
    ]
    with mock.patch.object(EagerTensor, "_numpy", reading(EagerTensor._numpy)), caplog.at_level(logging.INFO):
        training.fit(
            model, Batches(clips, TOKENIZER, sample_rate=RATE, batch_size=2, training=True), callbacks=callbacks
        )
    assert read_at == {0, 4, 9, 10, 11, 12}  # before each is counted: the start, the logs, the checkpoint and the end
    assert "step 10: loss" in caplog.text and "loss nan" not in caplog.text


def test_batches_are_checked_and_placed_ahead_of_their_step(two_replicas, monkeypatch):
    with two_replicas.scope():
        model = mine()
        model.compile(SGD(0.1))
    parts = model.runner("train").feeder.prepare(batch()).on_device
    assert [part.inputs["audio"].device[-5:] for part in parts] == ["CPU:0", "CPU:1"]

    check, threads, bad = batch_checks.check, [], batch()
    monkeypatch.setattr(
        batch_checks, "check", lambda *a, **k: threads.append(threading.current_thread()) or check(*a, **k)
    )
    bad[1]["labels"][:] = 99
    with pytest.raises(DataError, match=r"^'labels' must lie from 1 to 5"):
        model.fit(dataset_of([batch()] * 3 + [bad]), epochs=2, steps_per_epoch=2, verbose=0)
    assert model.step == 3
    assert threads.count(threading.main_thread()) == 2 < len(threads)  # the first batch's two parts


def test_a_whole_compiled_step_still_names_an_unalignable_clip(caplog):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():  # what `training.devices` makes of one device
        model = mine()
        model.compile(SGD(0.1), jit_compile="step")
    inputs, y_true = batch()
    inputs["audio_length"][2] = 0
    model.fit(dataset_of([batch(), (inputs, y_true), batch()]), verbose=0)
    assert model.unalignable_clips == 1 and "Row 2 of a batch is left out" in caplog.text
