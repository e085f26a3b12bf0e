"""Word and character error rates: of one transcript, of a corpus, and of one system against another."""

from tfasr.scoring.counts import ErrorCounts, align_words, character_errors, word_errors  # noqa: F401
from tfasr.scoring.scores import Pair, Score
from tfasr.scoring.summary import format_summary  # noqa: F401
from tfasr.scoring.transcripts import Transcripts  # noqa: F401

__all__ = ["ErrorCounts", "Pair", "Score"]
