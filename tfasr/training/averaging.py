"""Averages of weights: over a run's steps as it goes, and over saved checkpoints."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr import storage
from tfasr.errors import ConfigError, ModelError
from tfasr.keras_private import layers_by_key
from tfasr.layers import MaskedBatchNorm
from tfasr.loading import load
from tfasr.models import BaseModel, batches, weights
from tfasr.training.state import assign, values_of


class MovingAverage(keras.callbacks.Callback):
    """Keeps an exponential average of the trainable weights. Unlike Keras' `use_ema`, it never replaces them for good.

    Args:
        decay: The old average's weight. It starts lower, at (1 + step) / (10 + step), to forget the random weights.
    """

    def __init__(self, *, decay: float = 0.999) -> None:
        super().__init__()
        self.decay = decay
        self._averages: list[tf.Variable] = []
        self._seen_step = tf.Variable(0, dtype=tf.int64, trainable=False)

    def on_train_begin(self, logs: Any = None) -> None:
        self.model.make()
        self._seen_step.assign(self.model.step)
        if not self._averages:
            self.set_state({"averages": values_of(self.model.trainable_weights)})

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._update(self.model.optimizer.iterations.value)

    @tf.function(autograph=False)
    def _update(self, iterations: tf.Variable) -> None:
        """Runs on the device. A batch that made no update moves the average by nothing."""
        step = tf.cast(iterations, tf.int64)
        decay = tf.minimum(tf.cast(1 + step, tf.float32) / tf.cast(10 + step, tf.float32), self.decay)
        rate = tf.where(step != self._seen_step, 1 - decay, 0.0)
        self._seen_step.assign(step)
        for mean, weight in zip(self._averages, self.model.trainable_weights, strict=True):
            mean.assign_add(tf.cast(rate, mean.dtype) * (weight.value - mean))

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the model has the averaged weights. The live ones return afterwards."""
        trainable = self.model.trainable_weights
        live = values_of(trainable)
        try:
            assign(trainable, self._averages)
            yield
        finally:
            assign(trainable, live)

    def get_state(self) -> dict[str, Any]:
        return {"averages": values_of(self._averages)}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._averages:
            assign(self._averages, state["averages"])
        else:
            self._averages = [tf.Variable(values, trainable=False) for values in state["averages"]]


def average(paths: Sequence[storage.PathLike], *, decay: float | None = None) -> BaseModel:
    """Averages the weights of stored models.

    Args:
        paths: Models or checkpoints of one run, oldest first.
        decay: With d, the average is exponential: avg = (1 - d) avg + d new. By default it is the mean.

    Returns:
        A model with the averaged weights.
    """
    if not paths:
        raise ConfigError("There are no checkpoints to average.")
    if decay is not None and not 0 < decay <= 1:
        raise ConfigError(f"The decay must be above 0 and at most 1, not {decay}.")
    model = load(paths[0])
    model.merge_lora()  # the mean of the factors is not that of their products
    floats = [weight for weight in model.weights if "float" in weight.dtype]
    means = [weight.numpy().astype(np.float64) for weight in floats]
    for count, path in enumerate(paths[1:], 2):
        other = load(path)
        other.merge_lora()
        if other.tokenizer != model.tokenizer:
            raise ModelError(f"{path} has another vocabulary than {paths[0]}. Average checkpoints of one run.")
        weights.assign_groups(model, weights.groups_of(other), source=str(path), strict=True)
        for mean, weight in zip(means, floats, strict=True):
            mean += (decay or 1 / count) * (weight.numpy() - mean)
    assign(floats, means)
    return model


def batch_norms(model: BaseModel) -> list[keras.layers.Layer]:
    """Those whose statistics follow the training data."""
    kinds = (MaskedBatchNorm, keras.layers.BatchNormalization)
    norms = [layer for layer in layers_by_key(model).values() if isinstance(layer, kinds)]
    return [layer for layer in norms if getattr(layer, "uses_batch_statistics", layer.trainable)]


def refresh_statistics(model: BaseModel, dataset: Iterable[Any], *, max_batches: int | None = None) -> None:
    """Replaces BatchNorm's moving statistics, which averaged weights do not fit, by their mean over a dataset.

    Args:
        model: The model to change.
        dataset, max_batches: The batches, and the most of them to use.
    """
    momenta = {layer: layer.momentum for layer in batch_norms(model)}
    try:
        for seen, batch in enumerate(itertools.islice(dataset, max_batches) if momenta else ()):
            for layer in momenta:
                layer.momentum = seen / (seen + 1)
            model(batches.unpack(batch)[0], training=True)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
