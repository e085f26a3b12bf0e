"""Optimizers and learning-rate schedules."""

from tfasr.optimization.optimizers import Adam, AdamW, Muon, learning_rates, with_encoder_optimizer
from tfasr.optimization.schedules import Cosine, Exponential, FrozenAtFirst, Transformer

__all__ = [
    "Adam",
    "AdamW",
    "Cosine",
    "Exponential",
    "FrozenAtFirst",
    "Muon",
    "Transformer",
    "learning_rates",
    "with_encoder_optimizer",
]
