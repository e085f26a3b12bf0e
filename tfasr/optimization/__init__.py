"""Optimizers, schedules, and the update that applies them."""

from tfasr.optimization.optimizers import Adam, AdamW, Muon, default_optimizer, learning_rates, with_encoder_optimizer
from tfasr.optimization.schedules import Cosine, Exponential, FrozenAtFirst, Transformer

__all__ = [
    "Adam",
    "AdamW",
    "Cosine",
    "Exponential",
    "FrozenAtFirst",
    "Muon",
    "Transformer",
    "default_optimizer",
    "learning_rates",
    "with_encoder_optimizer",
]
