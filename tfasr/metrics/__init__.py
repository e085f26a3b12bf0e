"""Metrics over the two dicts of a batch, for `BaseModel.add_metric`."""

from tfasr.metrics.latest import Labels, Logits, LogitsLength
from tfasr.metrics.ratios import CER, WER, StepLoss

__all__ = ["CER", "WER", "Labels", "Logits", "LogitsLength", "StepLoss"]
