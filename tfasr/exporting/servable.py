"""What an export needs to know of a model, and what it stores about itself."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfasr.decoding import Emissions
from tfasr.errors import ModelError
from tfasr.tokenizers import Tokenizer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Servable:
    """A live model, as functions of its inputs. Only a `SpeechModel` has `emit`, and so token times."""

    tokenizer: Tokenizer
    sample_rate: int
    input_specs: Mapping[str, tf.TensorSpec]
    recognize: Callable[[dict[str, tf.Tensor]], tf.Tensor]
    emit: Callable[[dict[str, tf.Tensor]], Emissions] | None = None
    frame_seconds: float | None = None

    def metadata(self) -> str:
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "sample_rate": self.sample_rate,
                "frame_seconds": self.frame_seconds,
                # A piece may be part of a character, so each is stored as its UTF-8 bytes in hexadecimal.
                "vocabulary": [piece.hex() for piece in self.tokenizer.piece_bytes],
                "unknown_id": self.tokenizer.unknown_id,
                "normalization": self.tokenizer.normalization,
            }
        )


def parse_metadata(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        metadata = json.loads(text)
        version = int(metadata["format_version"])
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"The description inside {source} is damaged. Export the model again.") from None
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{source} has format version {version}, but this tfasr reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return metadata
