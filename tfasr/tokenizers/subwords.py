"""Subword tokens, learned by SentencePiece."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import sentencepiece

from tfasr.errors import ConfigError, ModelError
from tfasr.registry import register
from tfasr.tokenizers.base import UNKNOWN_MARK, Tokenizer, training_texts

MOST_SENTENCES = 100_000  # an even sample of a larger corpus gives the same pieces far sooner


@register("sentencepiece")
class SentencePieceTokenizer(Tokenizer):
    """Wraps a serialized SentencePiece model. A control piece at id 0 is the blank. Without one, all ids move up."""

    def __init__(self, model: bytes, *, normalization: Sequence[str] = ()) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(model)
        except (RuntimeError, OSError) as error:
            raise ModelError("This is not a SentencePiece model. Give the .model file, not its .vocab.") from error
        self._shift = 0 if self._processor.is_control(0) else 1
        pieces = [self._surface(index) for index in range(self._processor.get_piece_size())]
        super().__init__([b""] * self._shift + pieces, self._processor.unk_id() + self._shift, normalization)

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        vocab_size: int = 256,
        *,
        algorithm: Literal["bpe", "unigram"] = "bpe",
        byte_fallback: bool = False,
        normalization: Sequence[str] = (),
    ) -> Self:
        """Learns `vocab_size` ids, or fewer where the texts do not hold that many.

        Args:
            texts: the training transcripts.
            vocab_size: the number of ids, blank and unknown included.
            algorithm: how SentencePiece chooses the pieces.
            byte_fallback: whether 256 of the ids spell unseen characters as UTF-8, so that nothing is unknown.
            normalization: the steps to apply before encoding, such as "lower".

        Returns:
            The tokenizer.
        """
        if algorithm not in ("bpe", "unigram"):
            raise ConfigError(f"The tokenizer's algorithm must be 'bpe' or 'unigram', not {algorithm!r}.")
        sentences = training_texts(texts, normalization)
        characters = {" "}.union(*sentences)
        needed = 2 + len(characters) + 256 * byte_fallback
        if vocab_size < needed:
            raise ConfigError(
                f"vocab_size {vocab_size} is too small for the {len(characters)} different characters of the "
                f"transcripts. Raise it to at least {needed}."
            )
        if len(sentences) > MOST_SENTENCES:
            sentences = [*sentences[:: len(sentences) // MOST_SENTENCES + 1], " ".join(sorted(characters))]
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=algorithm,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=byte_fallback,
            character_coverage=1.0,
            normalization_rule_name="identity",  # the default, NFKC, would change the text
            max_sentence_length=1 << 20,
            pad_id=0,
            # Training cuts these two names out of the text, so they hold a space, which no text has by then.
            pad_piece="<no token>",
            unk_piece="<unknown token>",
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,  # more threads make the result depend on the machine
            minloglevel=2,
        )
        return cls(model.getvalue(), normalization=normalization)

    def encode(self, text: str) -> list[int]:
        return [index + self._shift for index in self._processor.encode(self.normalize(text))]

    def _surface(self, index: int) -> bytes:
        piece = self._processor.id_to_piece(index)
        if self._processor.is_control(index):
            return b""
        if self._processor.is_unknown(index):
            return UNKNOWN_MARK.encode()
        if self._processor.is_byte(index):
            return bytes([int(piece[1:-1], 16)])  # "<0x41>"
        return piece.replace("▁", " ").encode()

    def get_config(self) -> dict[str, Any]:
        return {"model": base64.b64encode(self.model).decode(), "normalization": list(self.normalization)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(base64.b64decode(config["model"]), normalization=config["normalization"])
