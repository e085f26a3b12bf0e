"""The five guarantees on every registered encoder and head, and closer looks at padding, XLA and half precision."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.every_model import ENCODERS, MODELS, make
from tests.support import (
    HOP,
    RATE,
    TINY_TRANSDUCER,
    TOKENIZER,
    assert_close,
    batch,
    rows_of,
    tiny_model,
)
from tfasr.config.model import merged
from tfasr.errors import ConfigError

pytestmark = pytest.mark.slow

each_encoder = pytest.mark.parametrize("encoder", ENCODERS)


def build(encoder, transducer=None, **options):
    keras.utils.set_random_seed(0)
    heads = {"ctc": {}, "transducer": {**TINY_TRANSDUCER, **(transducer or {})}}
    model = tfasr.SpeechModel(TOKENIZER, encoder=ENCODERS[encoder], heads=heads, sample_rate=RATE, **options)
    model.make()
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:  # with zero biases, padding would stay zero by luck
        weight.assign(weight.numpy() + random.normal(0, 0.1, weight.shape))
    return model


shared = functools.cache(build)


def alone(audio, size):
    return {"audio": audio[None, :size], "audio_length": np.array([size], np.int32)}


@each_encoder
def test_the_predicted_length_is_the_real_one(encoder):
    model, audio = shared(encoder), batch(1, samples=6000)[0]["audio"][0]
    for size in range(200, 200 + 64 * HOP, HOP):
        encoded, length = model.encode(alone(audio, size))
        assert length[0] == model.encoder.output_length(size)
        assert model.encoder.fills_window or length[0] == encoded.shape[1] - (encoded[0] == 0).all(-1).sum()


@each_encoder
def test_frames_are_as_long_as_the_model_says(encoder):
    model = shared(encoder)
    assert model.encoder.output_length(60 * RATE) * model.frame_seconds == pytest.approx(60, abs=0.1)


@each_encoder
@pytest.mark.parametrize("padding", [0.0, 1.0, np.nan], ids=["zeros", "noise", "NaN"])
def test_frames_do_not_depend_on_padding_or_neighbours(encoder, padding):
    model = shared(encoder)
    sizes = np.array([0, 1, 199, *(200 + k * HOP + d for k in (1, 8, 11, 30, 33) for d in (-1, 0, 1))], np.int32)
    audio = batch(len(sizes), samples=4001)[0]["audio"]
    audio = np.where(np.arange(4001) < sizes[:, None], audio, 3 * padding * audio)
    together, lengths = model.encode({"audio": audio, "audio_length": sizes})
    assert np.isfinite(together).all()
    for row, size in enumerate(sizes):
        single, (length,) = model.encode(alone(audio[row], size))
        assert length == lengths[row]
        np.testing.assert_allclose(together[row, :length], single[0, :length], atol=1e-4)


@pytest.mark.parametrize(("encoder", "head"), MODELS)
def test_the_guarantees_hold(encoder, head):
    tfasr.testing.check_model(make(encoder, head))


def test_padding_and_filler_rows_stay_out_of_batch_statistics():
    inputs, y_true = batch(3, samples=3000)
    padded = {**inputs, "audio": np.tile(inputs["audio"], 2)}, {**y_true, "weight": np.float32([1, 1, 0])}
    results = []
    for pair in (rows_of((inputs, y_true), slice(2)), padded):
        model = tiny_model(**merged(ENCODERS["efficient"], {"norm": "batch"}))
        model.compile(keras.optimizers.SGD(0.01), run_eagerly=True)
        results.append([model.train_on_batch(*pair), *model.get_weights()])
    assert_close(*results, 1e-4)


@pytest.mark.parametrize("transducer", [{}, {"loss": "pruned", "prediction": "stateless"}], ids=["exact", "pruned"])
def test_whole_steps_under_xla_equal_uncompiled_ones(transducer):
    inputs, y_true = batch(3, samples=3000)
    pair = inputs, {**y_true, "text": np.array(["a b", "c", "ab"]), "id": np.array(["x", "y", "z"])}
    results = []
    for options in ({"run_eagerly": True}, {"jit_compile": "step"}):
        model = build("conformer", transducer, decoding={"head": "ctc" if transducer else "transducer"})
        model.compile(keras.optimizers.SGD(0.01), **options)
        logs = [model.train_on_batch(*pair), model.test_on_batch(*pair)]
        results.append((logs, model.get_weights(), model.predict_on_batch(pair).tolist()))
    (logs, weights, rows), (xla_logs, xla_weights, xla_rows) = results
    assert_close(xla_logs, logs, 1e-3)
    assert_close(xla_weights, weights)
    assert xla_rows == rows
    assert len(rows) == 3


def test_a_whole_bfloat16_step_compiles_once_for_like_shapes():
    model = build("conformer", dtype="mixed_bfloat16")
    model.compile(keras.optimizers.SGD(0.003), jit_compile="step")
    losses = [model.train_on_batch(*rows_of(batch(3, samples=size), slice(3)))[0] for size in range(2600, 3050, 30)]
    assert (model.runner("train").traces, model.use_loss_scale, model.skipped_steps) == (1, False, 0)
    assert np.mean(losses[-3:]) < np.mean(losses[:3])


def test_float16_survives_short_long_and_silent_clips():
    model = build("conformer", dtype="mixed_float16")
    model.compile()
    inputs, y_true = batch(3, samples=3 * RATE)
    inputs["audio_length"][0], inputs["audio"][2], y_true["labels_length"][0] = RATE // 10, 0, 1
    loss, y_pred, gradients = model.gradient_step(inputs, y_true)
    assert model.encoder.blocks[0].attention.project.compute_dtype == "float16"
    assert all(np.isfinite(each).all() for each in [loss, y_pred["logits"], *map(tf.convert_to_tensor, gradients)])


@pytest.mark.parametrize("encoder", ["conformer", "streaming", "wav2vec2"])
def test_float16_masks_stay_finite_where_a_row_has_no_frame_to_attend_to(encoder):
    inputs = batch(3, samples=3000)[0]
    inputs["audio_length"][:2] = 0, 700
    half, exact = build(encoder, dtype="mixed_float16")(inputs), shared(encoder)(inputs)
    assert (half["encoded"].dtype, half["logits"].dtype) == (tf.float16, tf.float32)
    assert np.isfinite(half["logits"]).all()
    for row, length in enumerate(exact["logits_length"]):
        np.testing.assert_allclose(half["logits"][row, :length], exact["logits"][row, :length], atol=0.1)


def test_batch_norm_under_xla_on_two_replicas_is_refused(two_replicas):
    with two_replicas.scope():
        model = build("batch_norm")
        with pytest.raises(ConfigError, match="jit_compile"):
            model.compile(jit_compile=True)
        model.compile()
