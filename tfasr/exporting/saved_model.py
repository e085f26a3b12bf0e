"""The SavedModel: audio in, text out."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfasr.errors import ModelError
from tfasr.exporting.servable import Servable

METADATA_FILE = "assets.extra/tfasr.json"


def write(model: Servable, folder: str, signatures: Any = None) -> None:
    """Writes `serving_default`, `wav`, and the user's `signatures`, which win where names clash."""
    specs = [tf.TensorSpec(spec.shape, spec.dtype, name=name) for name, spec in model.input_specs.items()]
    serve = _function(lambda *values: _outputs(model, dict(zip(model.input_specs, values, strict=True))), specs)
    functions = {"serving_default": serve}
    if len(specs) == 2:  # a model with extra inputs cannot work from files alone
        wav_spec = tf.TensorSpec([None], tf.string, name="wav")
        functions["wav"] = _function(lambda wav: serve(*_decode_wavs(wav, model.sample_rate)), [wav_spec])
    functions.update(_user_signatures(signatures))
    # Nothing is tracked by hand, so the archive holds just the weights that these functions read.
    archive = keras.export.ExportArchive()
    for name, function in functions.items():
        function.get_concrete_function()
        archive.add_endpoint(name, function)
    archive.write_out(folder, verbose=False)
    os.makedirs(os.path.join(folder, os.path.dirname(METADATA_FILE)))
    with open(os.path.join(folder, METADATA_FILE), "w") as file:
        file.write(model.metadata())


def _function(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, input_signature=specs, autograph=False)


def _user_signatures(signatures: Any) -> dict[str, Any]:
    functions = dict(signatures) if isinstance(signatures, Mapping) else {"serving_default": signatures}
    for name, function in functions.items() if signatures is not None else ():
        if getattr(function, "input_signature", None) is None:
            raise ModelError(f"The signature '{name}' must be a tf.function with an input_signature, not {function!r}.")
    return functions if signatures is not None else {}


def _outputs(model: Servable, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    if model.emit is None:
        return {"text": model.recognize(inputs)}
    emitted = model.emit(inputs)
    return {
        "text": model.tokenizer.detokenize(emitted.tokens),
        "tokens": emitted.tokens,
        "token_times": tf.cast(emitted.frames, tf.float32) * model.frame_seconds,
        "token_end_times": tf.cast(emitted.end_frames, tf.float32) * model.frame_seconds,
        "token_scores": emitted.scores,
    }


def _decode_wavs(files: tf.Tensor, sample_rate: int) -> tuple[tf.Tensor, tf.Tensor]:
    """16-bit WAV files' bytes [B] to mono audio [B,N] and its lengths. Another rate is refused."""

    def decode(file: tf.Tensor) -> tf.Tensor:
        samples, rate = tf.audio.decode_wav(file)
        message = [f"This model takes WAV files at {sample_rate} Hz. Resample the one whose rate is", rate]
        with tf.control_dependencies([tf.debugging.Assert(rate == sample_rate, message)]):
            return tf.reduce_mean(samples, axis=1)

    rows = tf.map_fn(decode, files, fn_output_signature=tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0))
    return rows.to_tensor(), tf.cast(rows.row_lengths(), tf.int32)
