"""Speech recognition for people who train and serve on TensorFlow.

Names resolve on first use, so that commands which need no model never import TensorFlow.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Augmentation": "config.data",
    "BaseModel": "models",
    "CharacterTokenizer": "tokenizers",
    "Manifest": "corpora",
    "Recognizer": "inference",
    "SentencePieceTokenizer": "tokenizers",
    "SpeechModel": "models",
    "TfasrError": "errors",
    "Transcript": "inference",
    "load": "loading",
    "make_dataset": "data",
}
_PACKAGES = ("data", "errors", "layers", "losses", "metrics", "optimization", "scoring", "training")

__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"tfasr.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"tfasr.{name}")
    raise AttributeError(f"module 'tfasr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
