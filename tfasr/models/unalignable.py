"""Telling the user which clips were left out of a loss."""

import logging

import numpy as np
import tensorflow as tf

from tfasr.models.batches import Tensors

logger = logging.getLogger(__name__)


class Unalignable:
    """Names, once each, the clips whose labels did not fit their frames."""

    def __init__(self) -> None:
        self.count = 0
        self._named: set[str] = set()

    def note(self, y_true: Tensors, counted: tf.Tensor) -> None:
        left_out = (y_true["weight"] > 0) & ~counted
        names = y_true["id"] if "id" in y_true else tf.strings.as_string(tf.range(tf.size(counted)))

        def report(names: np.ndarray) -> bool:
            self.count += len(names)
            for name in (each.decode() if isinstance(each, bytes) else str(each) for each in names):
                if name not in self._named:
                    self._named.add(name)
                    clip = name if "id" in y_true else f"Row {name} of a batch"
                    logger.warning("%s is left out of the loss: its labels cannot be aligned to so few frames.", clip)
            return True

        tf.cond(
            tf.reduce_any(left_out),
            lambda: tf.reshape(tf.numpy_function(report, [tf.boolean_mask(names, left_out)], tf.bool), ()),
            lambda: tf.constant(False),
        )
