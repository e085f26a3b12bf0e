"""Reading, checking and fetching speech corpora."""

from tfasr.corpora.manifest import Manifest
from tfasr.corpora.utterance import Utterance

__all__ = ["Manifest", "Utterance"]
