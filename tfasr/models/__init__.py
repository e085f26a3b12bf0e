"""`BaseModel`, and the `SpeechModel` built on it."""

from tfasr.models.base import BaseModel
from tfasr.models.speech import SpeechModel

__all__ = ["BaseModel", "SpeechModel"]
