"""Judging a model on a corpus: scores, a report, and the centres of its tokens."""

from tfasr.evaluation.centers import Centers, find_centers
from tfasr.evaluation.results import Evaluation
from tfasr.evaluation.running import evaluate

__all__ = ["Centers", "Evaluation", "evaluate", "find_centers"]
