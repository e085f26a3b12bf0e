"""Activation recomputation (Chen et al., 2016): a block keeps only its input, and runs again for its gradient."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from tfasr.keras_private import stored_values

logger = logging.getLogger(__name__)

_RECOMPUTED: ContextVar[list[Any] | None] = ContextVar("recomputed", default=None)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    """Around a forward pass: its recomputable blocks will run again in the backward pass."""
    token = _RECOMPUTED.set([])
    try:
        yield
        if not _RECOMPUTED.get():
            logger.warning("recompute_activations has no effect. Call this model's blocks by tfasr.layers.call_block.")
    finally:
        _RECOMPUTED.reset(token)


def will_recompute(block: keras.layers.Layer) -> bool:
    """Whether the caller is to recompute this block."""
    if (blocks := _RECOMPUTED.get()) is not None:
        blocks.append(block)
    return blocks is not None


def call_block(block: keras.layers.Layer, x: tf.Tensor, **options: Any) -> tf.Tensor:
    """Calls a block so that `recompute_activations` applies to it.

    Args:
        block: a layer that maps a tensor to a tensor, or to several of which the first counts.
        x: its input.
        **options: its other arguments, such as `training`. No gradient flows into them.

    Returns:
        The block's output.
    """
    if not (block.built and will_recompute(block)):
        return tf.nest.flatten(block(x, **options))[0]
    # Both passes start from the same seeds and statistics, so they draw the same dropout. Only the first moves them on.
    weights, state = stored_values(block.trainable_variables), stored_values(block.non_trainable_variables)
    next_states = []

    def forward(x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
        outputs, next_state = block.stateless_call(list(weights), state, x, **options)
        next_states.append(next_state)
        return tf.nest.flatten(outputs)[0]

    output = tf.recompute_grad(forward)(x, *weights)
    for variable, before, after in zip(block.non_trainable_variables, state, next_states[0], strict=True):
        if after is not before:
            variable.assign(after)
    return output
