"""Word and character error rates: of one transcript, of a corpus, and of one system against another."""

from tfasr.scoring.counts import ErrorCounts, align_words, character_errors, word_errors
from tfasr.scoring.scores import Pair, Score
from tfasr.scoring.summary import format_summary
from tfasr.scoring.transcripts import Transcripts

__all__ = [
    "ErrorCounts",
    "Pair",
    "Score",
    "Transcripts",
    "align_words",
    "character_errors",
    "format_summary",
    "word_errors",
]
