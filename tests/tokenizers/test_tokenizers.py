import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr import CharacterTokenizer, SentencePieceTokenizer
from tfasr.errors import ConfigError, DataError

TEXTS = [
    "می\u200cخواهم بروم",
    "नमस्ते दुनिया",
    "你好，世界",
    "Tiếng Việt",
    'Well, "yes" costs $5',
    "ﬁ ² ＡＢ",
    "a\u00a0b <unk> <blank>",
]
TOKENIZERS = {
    "characters": CharacterTokenizer.train(TEXTS),
    "bpe": SentencePieceTokenizer.train(TEXTS, vocab_size=100),
    "unigram": SentencePieceTokenizer.train(TEXTS, vocab_size=100, algorithm="unigram"),
    "bytes": SentencePieceTokenizer.train(["plain text"], vocab_size=300, byte_fallback=True),
}


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("text", [*TEXTS, ""])
def test_text_survives_in_python_in_the_graph_and_in_a_config(name, text):
    tokenizer = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(TOKENIZERS[name]))
    ids, expected = tokenizer.encode(text), text.replace("\u00a0", " ")
    assert 0 not in ids
    assert tokenizer.decode(ids) == expected
    assert tokenizer.detokenize([[0, *ids, 0]]).numpy()[0].decode() == expected


@given(st.lists(st.integers(0, TOKENIZERS["bytes"].vocab_size - 1), max_size=12))
def test_both_decoders_agree_even_on_broken_utf8(ids):
    tokenizer = TOKENIZERS["bytes"]
    assert tokenizer.detokenize([[0, *ids]]).numpy()[0].decode() == tokenizer.decode(ids)


@pytest.mark.parametrize("kind", [CharacterTokenizer, SentencePieceTokenizer])
def test_only_nfc_applies_unless_more_is_asked(kind):
    tokenizer = kind.train(["Café, b"])
    assert tokenizer.decode(tokenizer.encode("Cafe\u0301, z")) == "Café, ⁇"
    lower = kind.train(["Café, b"], normalization=["lower", "punctuation"])
    assert lower.decode(lower.encode("CAFÉ, B!")) == "café b"


def test_vocab_size_counts_the_blank_and_bad_requests_say_why():
    assert TOKENIZERS["bpe"].vocab_size == 100
    with pytest.raises(ConfigError, match="at least 8"):
        SentencePieceTokenizer.train(["abcde"], vocab_size=7)
    assert SentencePieceTokenizer.train(["abcde"], vocab_size=8).vocab_size == 8
    with pytest.raises(DataError, match="no text"):
        CharacterTokenizer.train(["", " "])
