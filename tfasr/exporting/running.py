"""Running an export from tfasr, wherever a live model would do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfasr import storage
from tfasr.decoding import Decoded, Emissions, describe, unbatch
from tfasr.errors import ModelError
from tfasr.exporting.saved_model import METADATA_FILE
from tfasr.exporting.servable import parse_metadata
from tfasr.tokenizers import Tokenizer


class ExportedModel:
    """An export, which decodes greedily. Its `tokenizer` decodes but cannot encode."""

    def __init__(self, folder: str, source: str) -> None:
        if not storage.exists(storage.join(folder, METADATA_FILE)):
            raise ModelError(f"{source} is a SavedModel, but not one that tfasr exported: it has no {METADATA_FILE}.")
        metadata = parse_metadata(storage.read_bytes(storage.join(folder, METADATA_FILE)), source)
        self.sample_rate: int = metadata["sample_rate"]
        self.frame_seconds: float | None = metadata["frame_seconds"]
        pieces = [bytes.fromhex(piece) for piece in metadata["vocabulary"]]
        self.tokenizer = Tokenizer(pieces, metadata["unknown_id"], metadata["normalization"])
        try:
            self._loaded = tf.saved_model.load(folder)
        except Exception as error:  # TensorFlow raises a different kind for each damaged part
            raise ModelError(f"{source} is damaged ({str(error).splitlines()[0]}). Export the model again.") from None

    def recognize(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """tf.string [B]."""
        return self._serve(inputs)["text"]

    def decode(self, inputs: Mapping[str, Any]) -> list[Decoded]:
        """Each utterance's result. The export of a user's own model has text alone."""
        outputs = self._serve(inputs)
        if self.frame_seconds is None or "tokens" not in outputs:
            return [Decoded(text.decode(), (), (), (), (), 0.0) for text in outputs["text"].numpy()]
        starts, ends = (np.rint(outputs[key] / self.frame_seconds) for key in ("token_times", "token_end_times"))
        paths = unbatch(Emissions(outputs["tokens"], starts, ends, outputs["token_scores"]))
        return [describe([path], self.tokenizer, self.frame_seconds) for path in paths]

    def _serve(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        serve = self._loaded.signatures["serving_default"]
        specs = serve.structured_input_signature[1]
        if missing := specs.keys() - inputs.keys():
            raise ModelError(f"This export also needs the inputs {sorted(missing)}.")
        return serve(**{name: tf.cast(inputs[name], spec.dtype) for name, spec in specs.items()})


def is_export(path: storage.PathLike) -> bool:
    return storage.is_dir(path) and storage.exists(storage.join(path, "saved_model.pb"))


def load_export(path: storage.PathLike) -> ExportedModel:
    with storage.local_copy(path) as local:
        return ExportedModel(local, str(path))
