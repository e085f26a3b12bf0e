"""Encoders: each turns audio into frames."""

from tfasr.encoders.base import Encoder
from tfasr.encoders.conformer import Conformer
from tfasr.encoders.wav2vec2 import Wav2Vec2Encoder

__all__ = ["Conformer", "Encoder", "Wav2Vec2Encoder"]
