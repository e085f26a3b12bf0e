"""Judging a model on a corpus: scores, a report, and the centres of its tokens."""
