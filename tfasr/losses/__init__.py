"""Losses: each gives float32 [B], one value an utterance."""

from tfasr.losses.base import FromOutput, Loss
from tfasr.losses.ctc import CTC

__all__ = ["CTC", "FromOutput", "Loss"]
