"""Small checkpoints of a model with adapters. The frozen weights are stored once, in a file that they all name.

That file's name holds a checksum of its weights, so a checkpoint cannot be completed with those of another model.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tfasr import keras_private, storage
from tfasr.errors import ModelError
from tfasr.models.lora import changing_weights

CHECKSUM = "frozen_checksum"  # among a small checkpoint's own variables
_MOST_FOLDERS_UP = 3  # from run/set_aside/DATE/ to run/


def save_frozen(model: Any, folder: storage.PathLike) -> int:
    """Writes the frozen weights, unless they are in the folder already, and returns their checksum."""
    changing, digest = set(map(id, changing_weights(model))), hashlib.sha256()
    frozen = [weight for weight in model.weights if id(weight) not in changing]
    for weight in frozen:
        digest.update(weight.numpy().tobytes())
    checksum = int.from_bytes(digest.digest()[:7])
    if not storage.exists(path := storage.join(folder, _file_name(checksum))):
        optimizer_hidden = keras_private.hidden(model, "optimizer", "compiled")
        with storage.staged(path) as local, optimizer_hidden, _leaving_out(model, changing, {}):
            keras.Model.save_weights(model, local)
    return checksum


def without_frozen(model: Any, checksum: int) -> contextlib.AbstractContextManager[None]:
    """Inside, `model.save` writes a small checkpoint."""
    frozen = set(map(id, model.weights)) - set(map(id, changing_weights(model)))
    return _leaving_out(model, frozen, {CHECKSUM: np.int64(checksum)})


def find_frozen(checkpoint: storage.PathLike, checksum: int) -> str:
    """The frozen weights' file, beside the checkpoint or in the run's folder above it."""
    folder = storage.absolute(checkpoint)
    for _ in range(_MOST_FOLDERS_UP):
        folder = storage.parent(folder)
        if storage.exists(path := storage.join(folder, _file_name(checksum))):
            return path
    raise ModelError(
        f"{checkpoint} holds only the weights that a LoRA run trains. Copy {_file_name(checksum)} from that run's "
        "folder beside it, or use the run's best.keras, which is whole."
    )


def _file_name(checksum: int) -> str:
    return f"frozen-{checksum:014x}.weights.h5"


@contextlib.contextmanager
def _leaving_out(model: Any, weight_ids: set[int], notes: Mapping[str, Any]) -> Iterator[None]:
    def save_others(save: Callable[[Any], None], notes: Mapping[str, Any], store: Any) -> None:
        save(values := dict(notes))
        for slot, value in values.items():
            if id(value) not in weight_ids:
                store[slot] = value

    with contextlib.ExitStack() as stack:
        for layer in keras_private.layers_by_key(model).values():
            save = functools.partial(save_others, layer.save_own_variables, notes if layer is model else {})
            stack.enter_context(keras_private.replaced(layer, save_own_variables=save))
        yield
