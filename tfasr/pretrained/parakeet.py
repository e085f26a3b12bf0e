"""Imports NVIDIA's Parakeet checkpoints: a Fast Conformer with a CTC, transducer or token-and-duration head.

Where NeMo's layers differ from tfasr's, the difference is folded into the weights. Biases that a checkpoint lacks
stay zero.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import pydantic
import tensorflow as tf
from pydantic import PositiveInt

from tfasr.config.settings import Settings
from tfasr.errors import ConfigError, ModelError
from tfasr.models import SpeechModel
from tfasr.pretrained.checkpoint import Checkpoint, Weights, case_normalization, uninitialized_matrices
from tfasr.tokenizers import HuggingFaceTokenizer, Tokenizer

_REQUIRED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_NORMS = {"attention_norm": "norm_self_att", "convolution_norm": "norm_conv", "norm": "norm_out"}


class _Config(Settings):
    """The keys that matter in the checkpoint's config, encoder config and feature settings, with their defaults."""

    model_config = pydantic.ConfigDict(extra="ignore")

    sampling_rate: PositiveInt = 16000
    win_length: PositiveInt = 400
    hop_length: PositiveInt = 160
    preemphasis: float | None = 0.97
    num_mel_bins: PositiveInt = 80
    subsampling_factor: PositiveInt = 8
    subsampling_conv_channels: PositiveInt = 256
    scale_input: bool = True
    hidden_size: PositiveInt = 1024
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 8
    intermediate_size: PositiveInt = 4096
    conv_kernel_size: PositiveInt = 9
    attention_bias: bool = True
    convolution_bias: bool = True
    dropout: float = 0.1
    decoder_hidden_size: PositiveInt = 640
    num_decoder_layers: PositiveInt = 2
    durations: tuple[int, ...] = (0, 1, 2, 3, 4)
    max_symbols_per_step: PositiveInt = 10


def load(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> SpeechModel:
    """Builds the model. With a `tokenizer` of the caller's, the head is left untrained."""
    encoder_config = checkpoint.section(checkpoint.config, "encoder_config")
    checkpoint.require(encoder_config, _REQUIRED)
    config = _Config.parse(checkpoint.features | checkpoint.config | encoder_config, source=str(checkpoint.name))
    checkpoint.require(checkpoint.features, {"n_fft": 1 << (config.win_length - 1).bit_length()})
    is_ctc = checkpoint.config["model_type"] == "parakeet_ctc"
    rows = None
    if tokenizer is None:
        tokenizer = _tokenizer(checkpoint, "pad_token_id" if is_ctc else "blank_token_id")
        rows = tokenizer.source_ids
    try:
        model = SpeechModel(
            tokenizer,
            encoder=_encoder_settings(config),
            heads=["ctc"] if is_ctc else {"transducer": _transducer_settings(checkpoint, config)},
            sample_rate=config.sampling_rate,
            decoding={} if is_ctc else {"max_symbols_per_frame": config.max_symbols_per_step},
        )
    except ConfigError as error:
        raise ModelError(f"The config.json of {checkpoint.name} describes an unsupported model: {error}") from error
    with checkpoint.open_weights() as weights:
        with uninitialized_matrices() if rows else contextlib.nullcontext():
            model.make()
        _copy_subsampling(weights, model.encoder.subsampling, config)
        blocks = {f"encoder.layers.{index}": block for index, block in enumerate(model.encoder.blocks)}
        with ThreadPoolExecutor(2) as pool:  # one thread reads while the other transposes
            list(pool.map(lambda key: _copy_block(weights, key, blocks[key], config), blocks))
        if rows and is_ctc:
            _copy_ctc_head(weights, model.heads["ctc"], rows)
        elif rows:
            _copy_transducer_head(weights, model.heads["transducer"], rows)
        weights.check_all_read("" if rows else "encoder.")
    return model


def _tokenizer(checkpoint: Checkpoint, blank_key: str) -> HuggingFaceTokenizer:
    if not (definition := checkpoint.read_json("tokenizer.json")):
        raise ModelError(f"{checkpoint.name} has no tokenizer.json. Save the model's processor in the same folder.")
    try:
        tokenizer = HuggingFaceTokenizer(definition, blank_id=checkpoint.config.get(blank_key))
    except ModelError as error:
        raise ModelError(f"tokenizer.json of {checkpoint.name}: {error}") from error
    checkpoint.require(checkpoint.config, {"vocab_size": tokenizer.vocab_size})
    if normalization := case_normalization([piece.decode(errors="ignore") for piece in tokenizer.piece_bytes]):
        return HuggingFaceTokenizer.from_config({**tokenizer.get_config(), "normalization": normalization})
    return tokenizer


def _encoder_settings(config: _Config) -> dict[str, Any]:
    return {
        "width": config.hidden_size,
        "blocks": config.num_hidden_layers,
        "attention_heads": config.num_attention_heads,
        "kernel_size": config.conv_kernel_size,
        "feed_forward_ratio": config.intermediate_size / config.hidden_size,
        "dropout": config.dropout,
        "norm": "frozen_batch",  # the few clips of a fine-tuning batch would give poor statistics
        "subsampling": {
            "factor": config.subsampling_factor,
            "channels": config.subsampling_conv_channels,
            "depthwise": True,
        },
        "front_end": {
            "mels": config.num_mel_bins,
            "window_seconds": config.win_length / config.sampling_rate,
            "hop_seconds": config.hop_length / config.sampling_rate,
            "preemphasis": config.preemphasis or 0.0,
            "centered": True,
            "symmetric_window": True,
            "mel_scale": "slaney",
            "power_floor": 2**-24,
            "normalization": "unbiased",
        },
    }


def _transducer_settings(checkpoint: Checkpoint, config: _Config) -> dict[str, Any]:
    settings = {
        "prediction_width": config.decoder_hidden_size,
        "prediction_layers": config.num_decoder_layers,
        "joint_width": config.decoder_hidden_size,
        "joint_activation": checkpoint.config.get("hidden_act", "relu"),
    }
    return settings | {"durations": config.durations} if checkpoint.config["model_type"] == "parakeet_tdt" else settings


def _copy_subsampling(weights: Weights, subsampling: Any, config: _Config) -> None:
    key, channels = "encoder.subsampling", config.subsampling_conv_channels
    first, *separable = subsampling.convolutions
    # Reversing PyTorch's axes puts frequency before time.
    first.kernel.assign(tf.transpose(weights.read(f"{key}.layers.0.weight", (3, 3, 1, channels)), [1, 0, 2, 3]))
    first.bias.assign(weights.read(f"{key}.layers.0.bias", (channels,)))
    for index, layer in enumerate(separable):
        depthwise, pointwise = f"{key}.layers.{3 * index + 2}", f"{key}.layers.{3 * index + 3}"
        kernel = weights.read(f"{depthwise}.weight", (3, 3, 1, channels))
        layer.depthwise_kernel.assign(tf.transpose(kernel, [1, 0, 3, 2]))
        layer.pointwise_kernel.assign(weights.read(f"{pointwise}.weight", (1, 1, channels, channels)))
        # The depthwise bias passes through the pointwise kernel, and so becomes part of its bias.
        passed = weights.read(f"{depthwise}.bias", (channels,)).numpy() @ layer.pointwise_kernel.numpy()[0, 0]
        layer.bias.assign(weights.read(f"{pointwise}.bias", (channels,)) + passed)

    # NeMo flattens channels before frequencies, and may scale the result by the root of the width.
    projection, scale = subsampling.projection, config.hidden_size**0.5 if config.scale_input else 1.0
    kernel = weights.read(f"{key}.linear.weight", projection.kernel.shape)
    kernel = tf.transpose(tf.reshape(kernel, [channels, -1, config.hidden_size]), [1, 0, 2])
    projection.kernel.assign(scale * tf.reshape(kernel, projection.kernel.shape))
    projection.bias.assign(scale * weights.read(f"{key}.linear.bias", projection.bias.shape))


def _copy_block(weights: Weights, key: str, block: Any, config: _Config) -> None:
    def copy_dense(layer: keras.layers.Dense, *names: str, has_bias: bool, taps: tuple[int, ...] = ()) -> None:
        """Several `names` are joined side by side. A pointwise convolution's kernel has an axis of one tap."""
        shape = (layer.kernel.shape[0], layer.units // len(names))
        kernels = [weights.read(f"{key}.{name}.weight", (*taps, *shape)) for name in names]
        layer.kernel.assign(tf.reshape(tf.concat(kernels, -1), layer.kernel.shape))
        if has_bias:
            layer.bias.assign(tf.concat([weights.read(f"{key}.{name}.bias", shape[1:]) for name in names], 0))

    for attribute, name in _NORMS.items():
        weights.copy(f"{key}.{name}", getattr(block, attribute))
    for number, feed_forward in enumerate((block.first_feed_forward, block.second_feed_forward), 1):
        weights.copy(f"{key}.norm_feed_forward{number}", feed_forward.norm)
        copy_dense(feed_forward.expand, f"feed_forward{number}.linear1", has_bias=config.attention_bias)
        copy_dense(feed_forward.project, f"feed_forward{number}.linear2", has_bias=config.attention_bias)

    attention, width, heads = block.attention, config.hidden_size, config.num_attention_heads
    copy_dense(attention.query_key_value, *(f"self_attn.{part}_proj" for part in "qkv"), has_bias=config.attention_bias)
    copy_dense(attention.project, "self_attn.o_proj", has_bias=config.attention_bias)
    # NeMo's position features alternate between sine and cosine. Here all the sines come first.
    kernel = weights.read(f"{key}.self_attn.relative_k_proj.weight", (width, width))
    attention.position.kernel.assign(tf.gather(kernel, np.r_[0:width:2, 1:width:2]))
    for bias, name in ((attention.content_bias, "bias_u"), (attention.position_bias, "bias_v")):
        bias.assign(weights.read(f"{key}.self_attn.{name}", (width // heads, heads)).numpy().T.ravel())

    convolution, norm = block.convolution, block.convolution.norm
    copy_dense(convolution.expand, "conv.pointwise_conv1", has_bias=config.convolution_bias, taps=(1,))
    copy_dense(convolution.project, "conv.pointwise_conv2", has_bias=config.convolution_bias, taps=(1,))
    kernel = weights.read(f"{key}.conv.depthwise_conv.weight", (config.conv_kernel_size, 1, width))
    convolution.kernel.assign(tf.squeeze(kernel, 1))
    if config.convolution_bias:
        convolution.bias.assign(weights.read(f"{key}.conv.depthwise_conv.bias", (width,)))
    names = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    for weight, name in zip(norm.weights, names, strict=True):
        weight.assign(weights.read(f"{key}.conv.norm.{name}", weight.shape))
    # With a low count, the first steps with `norm: batch` would replace the imported statistics.
    norm.batches.assign(max(norm.batches.numpy(), 1 / (1 - norm.momentum)))


def _copy_ctc_head(weights: Weights, head: Any, rows: Sequence[int]) -> None:
    """`rows[i]` is the checkpoint's id for id `i`."""
    kernel, bias = head.projection.kernel, head.projection.bias
    kernel.assign(tf.gather(weights.read("ctc_head.weight", (1, *kernel.shape))[0], rows, axis=1))
    bias.assign(tf.gather(weights.read("ctc_head.bias", bias.shape), rows))


def _copy_transducer_head(weights: Weights, head: Any, rows: Sequence[int]) -> None:
    """`rows[i]` is the checkpoint's id for id `i`."""
    prediction, width, tokens = head.prediction, head.settings.prediction_width, len(rows)
    embeddings = tf.transpose(weights.read("decoder.embedding.weight", (width, tokens)))
    prediction.embedding.embeddings.assign(tf.gather(embeddings, rows))
    for index, lstm in enumerate([prediction.lstm, *prediction.upper_lstms]):
        cell = lstm.cell
        cell.kernel.assign(weights.read(f"decoder.lstm.weight_ih_l{index}", cell.kernel.shape))
        cell.recurrent_kernel.assign(weights.read(f"decoder.lstm.weight_hh_l{index}", cell.recurrent_kernel.shape))
        cell.bias.assign(sum(weights.read(f"decoder.lstm.bias_{to}_l{index}", cell.bias.shape) for to in ("ih", "hh")))

    # The joint adds the two projections, so one bias serves both.
    weights.copy("decoder.decoder_projector", prediction.projection)
    weights.copy("encoder_projector", head.projection)
    head.projection.bias.assign_add(weights.read("decoder.decoder_projector.bias", (width,)))

    outputs = tokens + len(head.settings.durations)
    kernel, bias = weights.read("joint.head.weight", (width, outputs)), weights.read("joint.head.bias", (outputs,))
    head.joint.kernel.assign(tf.gather(kernel, rows, axis=1))
    head.joint.bias.assign(tf.gather(bias, rows))
    if outputs > tokens:
        head.duration.kernel.assign(kernel[:, tokens:])
        head.duration.bias.assign(bias[tokens:])
