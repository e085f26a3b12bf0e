"""Word and character error rates."""

from tfasr.scoring.counts import ErrorCounts, align_words, character_errors, word_errors

__all__ = ["ErrorCounts", "align_words", "character_errors", "word_errors"]
