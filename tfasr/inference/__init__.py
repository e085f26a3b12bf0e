"""From recordings to transcripts."""

from tfasr.inference.formats import FORMATS, Format, format_transcript
from tfasr.inference.recognizer import Recognizer
from tfasr.inference.stream import Stream
from tfasr.inference.transcript import Transcript, Word

__all__ = ["FORMATS", "Format", "Recognizer", "Stream", "Transcript", "Word", "format_transcript"]
