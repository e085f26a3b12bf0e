"""Running the costliest batches before step 1, so that too large a batch fails at once and not hours in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from tfasr.data import Batches
from tfasr.errors import DataError
from tfasr.keras_private import seed_states
from tfasr.models import BaseModel
from tfasr.models.lora import changing_weights
from tfasr.models.runner import plain_data_errors
from tfasr.training.state import assign, values_of

logger = logging.getLogger(__name__)

_TRAINING = "batch", "data.max_duration; training.accumulate_steps makes up for smaller batches"
_VALIDATION = "validation batch", "split the longest clips"


def try_costliest(model: BaseModel, batches: Batches, *, training: bool = True, first: int | None = None) -> None:
    """Takes a real step on the costliest of all batches, or of the `first` few, and then restores every variable."""
    what, remedy = _TRAINING if training else _VALIDATION
    runner = model.runner("train" if training else "test")
    with _restoring_variables(model), plain_data_errors():
        for number in batches.costliest(first):
            described = batches.describe(number)
            # Logged first: a system that runs out of memory may kill the process without an error.
            logger.info("Trying the costliest %s: %s.", what, described)
            dataset = batches.spread(tf.data.Dataset.range(number, number + 1), model.distribute_strategy)
            try:
                runner.take(dataset, 1)
                runner.run_postponed()
            except (tf.errors.ResourceExhaustedError, MemoryError):
                raise DataError(
                    f"Out of memory on the costliest {what}: {described}. Lower data.batch_seconds or {remedy}."
                ) from None


@contextmanager
def _restoring_variables(model: BaseModel) -> Iterator[None]:
    updater = model.updater
    updater.build(model.trainable_weights)
    variables = [*changing_weights(model), *seed_states(model), *updater.optimizer.variables, *updater.variables]
    values = values_of(variables)
    yield
    assign(variables, values)
