"""Choosing the precision in which layers are made."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from tfasr.errors import ConfigError


@contextlib.contextmanager
def precision_scope(precision: Any) -> Iterator[None]:
    """Layers created inside compute in `precision`. "float16" and "bfloat16" are mixed: weights stay float32."""
    if isinstance(precision, str):
        name = precision.removeprefix("mixed_")
        if name not in ("float32", "float16", "bfloat16"):
            raise ConfigError(f"The precision must be float32, mixed_float16 or mixed_bfloat16, not {precision!r}.")
        precision = name if name == "float32" else f"mixed_{name}"
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
