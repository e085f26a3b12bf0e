"""What the built-in metrics share."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

Tensors = Mapping[str, Any]


class BatchMetric(keras.metrics.Metric):
    """A metric that is given whole batches and leaves out rows of weight 0 itself."""

    default_name: str
    needs_text = False  # reads y_true["text"] and y_pred["text"]
    needs_host = False  # cannot run under XLA
    logged = True

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name or self.default_name, dtype="float32")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


def real_rows(y_true: Tensors, like: tf.Tensor) -> tf.Tensor:
    """bool [B]: the rows that are not filler. `like` is any tensor of the batch."""
    return tf.convert_to_tensor(y_true["weight"]) > 0 if "weight" in y_true else tf.ones(tf.shape(like)[:1], tf.bool)
