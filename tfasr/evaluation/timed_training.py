"""The call that times a training step, on a copy of the model."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfasr.errors import ModelError
from tfasr.evaluation.timing import Batch, NoSuchPart, Prepare, samples_of
from tfasr.inference import Recognizer
from tfasr.inference.runner import pad
from tfasr.models import BaseModel
from tfasr.models.precision import precision_scope


def step(recognizer: Recognizer) -> Prepare:
    if not isinstance(recognizer.model, BaseModel):
        raise NoSuchPart("an export cannot be trained")
    model = _compiled_copy(recognizer.model)

    def prepare(batch: Batch) -> Callable[[], Any]:
        rows = [model.tokenizer.encode(each.text) for each in batch]
        width = max(1, *map(len, rows))
        y_true = {
            "labels": tf.constant([[*row, *[0] * (width - len(row))] for row in rows], tf.int32),
            "labels_length": tf.constant(list(map(len, rows)), tf.int32),
            "id": tf.constant([each.id for each in batch]),
        }
        train = functools.partial(model.train_on_batch, pad(samples_of(batch, model)), y_true)
        if model.jit_compile:  # XLA compiles anew for each shape, which is warm-up too
            train()
        return train

    return prepare


def _compiled_copy(model: BaseModel) -> BaseModel:
    """A model with the same weights, precision, loss and kind of optimizer, which shares no variable."""
    model.make()
    try:
        with precision_scope(model.dtype_policy):
            copy = type(model).from_config(model.get_config())
            copy.build_from_config(model.get_build_config())
        copy.set_weights(model.get_weights())
    except (ModelError, TypeError, ValueError) as error:
        raise NoSuchPart(f"only a copy is trained, and get_config() does not give one ({str(error)[:200]})") from None
    if config := model.get_compile_config():
        copy.compile_from_config(config)
    else:
        copy.compile()
    if not copy.compiled:
        raise NoSuchPart("only a copy is trained, and the loss or optimizer is not registered with Keras")
    return copy
