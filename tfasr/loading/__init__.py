"""Opening a model, wherever it came from."""

from tfasr.loading.saved import load, load_any

__all__ = ["load", "load_any"]
