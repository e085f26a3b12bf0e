"""Text to token ids and back."""

from tfasr.tokenizers.base import Tokenizer
from tfasr.tokenizers.characters import CharacterTokenizer
from tfasr.tokenizers.extended import ExtendedTokenizer
from tfasr.tokenizers.hugging_face import HuggingFaceTokenizer
from tfasr.tokenizers.subwords import SentencePieceTokenizer
from tfasr.tokenizers.whisper import WhisperTokenizer

__all__ = [
    "CharacterTokenizer",
    "ExtendedTokenizer",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "Tokenizer",
    "WhisperTokenizer",
]
