"""Tracing for LiteRT's and ONNX's converters, which know fewer ops than TensorFlow."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_PLAIN_OPS = ContextVar("plain_ops", default=False)


@contextlib.contextmanager
def plain_ops() -> Iterator[None]:
    """Layers that are traced inside this avoid what converters cannot handle, such as the FFT."""
    token = _PLAIN_OPS.set(True)
    try:
        yield
    finally:
        _PLAIN_OPS.reset(token)


def needs_plain_ops() -> bool:
    return _PLAIN_OPS.get()
