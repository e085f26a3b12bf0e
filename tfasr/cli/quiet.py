"""Keeping TensorFlow's start-up noise off standard error."""

import contextlib
import importlib.machinery
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "GCSFS_NO_TELEMETRY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}


def silence_libraries() -> None:
    """A user who has set TF_CPP_MIN_LOG_LEVEL sees what it lets through."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
        sys.meta_path.insert(0, _QuietImport())
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    for noisy in ("tensorflow", "absl"):
        logging.getLogger(noisy).addFilter(lambda record: record.levelno >= logging.CRITICAL)


class _QuietImport:
    """TensorFlow announces oneDNN before it has read its log level, so its import, whenever it comes, is muted."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _QuietLoader(name, spec.origin)
        return spec


class _QuietLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _muted():
            super().exec_module(module)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drops what is written to standard error, by C++ too, unless an exception follows."""
    sys.stderr.flush()
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(terminal, held.read())
            raise
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
