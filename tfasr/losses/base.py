"""Losses over the two dicts of a batch."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf


class Loss(keras.losses.Loss):
    """`loss(y_true, y_pred)` gives float32 [B], one value an utterance. Subclasses write `call`.

    An utterance whose labels cannot be aligned gets +inf and a zero gradient; `BaseModel` leaves it out.
    """

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name, reduction=None, dtype="float32")

    def __call__(self, y_true: Mapping[str, Any], y_pred: Mapping[str, Any]) -> tf.Tensor:
        # Keras' own would cast every entry to float32, which fails on text.
        return self.call(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


@keras.saving.register_keras_serializable(package="tfasr")
class FromOutput(Loss):
    """A loss that the model has computed itself, as `y_pred[key]`."""

    def __init__(self, key: str, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.key = key

    def call(self, y_true: Mapping[str, Any], y_pred: Mapping[str, Any]) -> tf.Tensor:
        return tf.cast(y_pred[self.key], tf.float32)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "key": self.key}
