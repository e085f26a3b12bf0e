"""Exporting: write aside, compare with the live model, and only then put in place."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfasr import storage
from tfasr.errors import ModelError, suggest
from tfasr.exporting import saved_model
from tfasr.exporting.running import ExportedModel, is_export
from tfasr.exporting.servable import Servable

FORMATS = ("savedmodel",)


def export(model: Servable, path: storage.PathLike, *, format: str, signatures: Any = None) -> None:
    format = "savedmodel" if format == "tf_saved_model" else format  # Keras' name for it
    if format not in FORMATS:
        raise ModelError(f"Unknown export format '{format}'. {suggest(format, FORMATS)}")
    if storage.exists(path) and not is_export(path) and (not storage.is_dir(path) or storage.list_dir(path)):
        raise ModelError(f"{path} exists and is not an export, so it is left alone. Choose another path.")
    with storage.staged(path) as staged:
        saved_model.write(model, staged, signatures)
        if signatures is None or (isinstance(signatures, dict) and "serving_default" not in signatures):
            _check(model, ExportedModel(staged, str(path)))


def _check(model: Servable, exported: ExportedModel) -> None:
    inputs = _probe(model)
    live, served = model.recognize(inputs).numpy().tolist(), exported.recognize(inputs).numpy().tolist()
    if live != served:
        raise ModelError(
            f"The export gives {served} where the live model gives {live}, so nothing was written. "
            "Check that recognize() uses only TensorFlow ops and is not random."
        )


def _probe(model: Servable) -> dict[str, tf.Tensor]:
    """Three rows of different lengths of a gliding, pulsing buzz, on which most models say something."""
    rate = model.sample_rate
    samples = model.input_specs["audio"].shape[1] or int(1.7 * rate)
    time = np.arange(samples) / rate
    pitch = np.array([[110.0], [170.0], [230.0]]) * (time + 0.2 * time**2)
    audio = 0.3 * (pitch % 1 - 0.5) * np.sin(np.pi * 2.5 * time) ** 2 + np.random.default_rng(0).normal(
        0, 0.003, pitch.shape
    )
    extras = {
        name: tf.zeros([3, *(n or 1 for n in spec.shape[1:])], spec.dtype) for name, spec in model.input_specs.items()
    }
    lengths = tf.constant([samples, samples * 3 // 5, samples // 4])
    return {**extras, "audio": tf.constant(audio, tf.float32), "audio_length": lengths}
