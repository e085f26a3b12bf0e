"""Batched = single, distributed = one device, and compiled = uncompiled, on every encoder and head.

Resumed = unbroken is in tests/training, exported = live in tests/exporting, and streamed = whole in tests/inference.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import (
    HOP,
    RATE,
    TINY,
    TINY_TRANSDUCER,
    TOKENIZER,
    assert_close,
    batch,
    dataset_of,
    rows_of,
    tiny_model,
)
from tfasr.config.model import merged
from tfasr.errors import ConfigError

WAV2VEC2 = {
    "type": "wav2vec2",
    "extractor_channels": [8, 8],
    "extractor_kernels": [40, 8],
    "extractor_strides": [20, 8],
    "width": 16,
    "blocks": 1,
    "attention_heads": 2,
    "feed_forward_width": 16,
    "position_kernel": 4,
    "position_groups": 2,
    "dropout": 0.0,
    "time_mask_fraction": 0.0,
}
ENCODERS = {
    "conformer": TINY,
    "batch_norm": merged(TINY, {"norm": "batch"}),
    "efficient": merged(
        TINY,
        {"blocks": 2, "strided_blocks": [0], "later_widths": [24], "attention_group": 3, "subsampling": {"factor": 2}},
    ),
    "fast": merged(TINY, {"subsampling": {"factor": 8, "depthwise": True}}),
    "streaming": merged(
        TINY, {"streaming": {"chunk_frames": 2, "left_chunks": 1}, "front_end": {"normalization": "fixed"}}
    ),
    "wav2vec2": WAV2VEC2,
}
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
        assert length[0] == model.encoder.output_length(size) == encoded.shape[1] - (encoded[0] == 0).all(-1).sum()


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


@each_encoder
@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("beam_size", [0, 3])
def test_batched_decoding_equals_single(encoder, head, beam_size):
    model, inputs = shared(encoder), batch(3, samples=3000)[0]
    inputs["audio_length"][:2] = 1, 1500
    settings = model.decoding.replace(head=head, beam_size=beam_size)
    together = model.decode(inputs, settings)
    singles = [model.decode(alone(*row), settings)[0] for row in zip(*inputs.values(), strict=True)]
    assert [(each.tokens, each.times) for each in together] == [(each.tokens, each.times) for each in singles]
    assert together[0].text == ""
    assert together[2].tokens


@each_encoder
def test_two_replicas_with_accumulation_equal_one_device(encoder, two_replicas):
    # BatchNorm sees each micro-batch alone, so it is exact over replicas but not under accumulation.
    parts = [slice(0, 5)] if encoder == "batch_norm" else [slice(0, 4), slice(4, 5)]
    pair, single = batch(5, samples=6000), build(encoder)
    single.compile(keras.optimizers.SGD(0.1, global_clipnorm=1.0), run_eagerly=True)
    before = single.get_weights()
    with two_replicas.scope():
        spread = build(encoder)
        spread.compile(keras.optimizers.SGD(0.1, global_clipnorm=1.0), accumulate_steps=len(parts))
    spread.set_weights(before)
    loss = single.train_on_batch(*pair, return_dict=True)["loss"]
    history = spread.fit(dataset_of([rows_of(pair, part) for part in parts]), verbose=0).history
    assert history["loss"][0] == pytest.approx(loss, rel=1e-5)
    assert_close(spread.get_weights(), single.get_weights())
    assert np.abs(before[-1] - single.get_weights()[-1]).max() > 1e-4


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
