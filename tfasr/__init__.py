"""Speech recognition for people who train and serve on TensorFlow.

Names resolve on first use, so that commands which need no model never import TensorFlow.
Only what docs/reference-api.md lists is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

__all__ = [
    "Augmentation",
    "BaseModel",
    "CharacterTokenizer",
    "Decoded",
    "DecodingSettings",
    "Emissions",
    "Encoder",
    "Evaluation",
    "ExportReport",
    "ExportedModel",
    "Head",
    "Hypothesis",
    "Manifest",
    "Recognizer",
    "Scorer",
    "SentencePieceTokenizer",
    "SpeechModel",
    "Stream",
    "StreamEvent",
    "TfasrError",
    "Tokenizer",
    "Transcript",
    "Utterance",
    "WeightReport",
    "Word",
    "data",
    "errors",
    "evaluate",
    "format_transcript",
    "layers",
    "load",
    "load_pretrained",
    "losses",
    "make_dataset",
    "metrics",
    "optimization",
    "register",
    "scoring",
    "testing",
    "training",
]

_HOMES = {
    "Augmentation": "config.data",
    "BaseModel": "models",
    "CharacterTokenizer": "tokenizers",
    "Decoded": "decoding",
    "DecodingSettings": "config.decoding",
    "Emissions": "decoding",
    "Encoder": "encoders",
    "Evaluation": "evaluation",
    "ExportReport": "exporting",
    "ExportedModel": "runtime",
    "Head": "heads",
    "Hypothesis": "decoding",
    "Manifest": "corpora",
    "Recognizer": "inference",
    "Scorer": "decoding",
    "SentencePieceTokenizer": "tokenizers",
    "SpeechModel": "models",
    "Stream": "inference",
    "StreamEvent": "inference",
    "TfasrError": "errors",
    "Tokenizer": "tokenizers",
    "Transcript": "inference",
    "Utterance": "corpora",
    "WeightReport": "models.weights",
    "Word": "inference",
    "evaluate": "evaluation",
    "format_transcript": "inference",
    "load": "loading",
    "load_pretrained": "loading.pretrained",
    "make_dataset": "data",
    "register": "registry",
}

if TYPE_CHECKING:
    from tfasr import data, errors, layers, losses, metrics, optimization, scoring, testing, training
    from tfasr.config.data import Augmentation
    from tfasr.config.decoding import DecodingSettings
    from tfasr.corpora import Manifest, Utterance
    from tfasr.data import make_dataset
    from tfasr.decoding import Decoded, Emissions, Hypothesis, Scorer
    from tfasr.encoders import Encoder
    from tfasr.errors import TfasrError
    from tfasr.evaluation import Evaluation, evaluate
    from tfasr.exporting import ExportReport
    from tfasr.heads import Head
    from tfasr.inference import Recognizer, Stream, StreamEvent, Transcript, Word, format_transcript
    from tfasr.loading import load
    from tfasr.loading.pretrained import load_pretrained
    from tfasr.models import BaseModel, SpeechModel
    from tfasr.models.weights import WeightReport
    from tfasr.registry import register
    from tfasr.runtime import ExportedModel
    from tfasr.tokenizers import CharacterTokenizer, SentencePieceTokenizer, Tokenizer
else:  # a type checker that saw this would accept any mistyped name

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"tfasr.{_HOMES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"tfasr.{name}")
        raise AttributeError(f"module 'tfasr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
