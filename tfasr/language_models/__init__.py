"""Scorers for the beam searches, and the training of language models.

Only `neural_training` imports TensorFlow, so it is left for the caller to import.
"""

from tfasr.language_models.fusion import load_lm, make_scorer
from tfasr.language_models.kneser_ney import train_ngram
from tfasr.language_models.neural import NeuralLmSettings
from tfasr.language_models.perplexity import measure_perplexity

__all__ = ["NeuralLmSettings", "load_lm", "make_scorer", "measure_perplexity", "train_ngram"]
