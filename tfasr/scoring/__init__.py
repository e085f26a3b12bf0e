"""Word and character error rates: of one transcript, of a corpus, and of one system against another."""

from tfasr.scoring.counts import ErrorCounts, character_errors, word_errors
from tfasr.scoring.scores import Pair, Score

__all__ = ["ErrorCounts", "Pair", "Score", "character_errors", "word_errors"]
