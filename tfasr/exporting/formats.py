"""The three formats, and which of them a path holds."""

import importlib.util
from types import ModuleType

from tfasr import storage
from tfasr.errors import ModelError
from tfasr.exporting import litert, onnx_model, saved_model

MODULES = {"savedmodel": saved_model, "litert": litert, "onnx": onnx_model}
SUFFIXES = {"litert": ".tflite", "onnx": ".onnx"}


def format_by_name(path: storage.PathLike) -> str:
    name = storage.name(path).lower()
    return next((format for format, suffix in SUFFIXES.items() if name.endswith(suffix)), "savedmodel")


def module_for(format: str) -> ModuleType:
    """The module that writes and reads a format, once it is known that its libraries are there."""
    module = MODULES[format]
    if missing := [name for name in getattr(module, "PACKAGES", ()) if not importlib.util.find_spec(name)]:
        raise ModelError(f"The {format} format needs {', '.join(missing)}. Run: pip install 'tfasr[{format}]'")
    return module
