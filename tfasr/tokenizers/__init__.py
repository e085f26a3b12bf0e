"""Text to token ids and back."""

from tfasr.tokenizers.base import Tokenizer
from tfasr.tokenizers.characters import CharacterTokenizer
from tfasr.tokenizers.subwords import SentencePieceTokenizer

__all__ = ["CharacterTokenizer", "SentencePieceTokenizer", "Tokenizer"]
