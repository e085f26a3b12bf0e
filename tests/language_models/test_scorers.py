"""N-grams, the word bonus and phrases, as `make_scorer` puts them together."""

import re
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding import ctc_beam_search
from tfasr.language_models import Scorers, load_lm, make_scorer, measure_perplexity, train_ngram
from tfasr.language_models.ngram_scorers import SPELLING_COST, is_over_tokens
from tfasr.language_models.perplexity import score_tokens
from tfasr.language_models.phrases import LIMITED_REWARD, spell_phrases
from tfasr.tokenizers import CharacterTokenizer, SentencePieceTokenizer

TEXTS = ["the cat sat", "the cat ran", "a dog sat on the cat", "the café"]
LETTERS = CharacterTokenizer.train([string.ascii_lowercase + "é"])
PIECES = SentencePieceTokenizer.train(TEXTS[:3], 290, byte_fallback=True)
both_tokenizers = pytest.mark.parametrize("tokenizer", [LETTERS, PIECES], ids=["letters", "pieces"])


def score(text, tokenizer=LETTERS, **settings):
    return score_tokens(make_scorer(DecodingSettings.parse(settings), tokenizer), tokenizer.encode(text))


def heard(text, rival=None, **settings):
    """Decodes frames that spell `text`, with those of `rival` nearly as likely."""
    logits = np.zeros((2 * len(text), LETTERS.vocab_size))
    logits[1::2, 0] = 15
    logits[range(0, len(logits), 2), LETTERS.encode(rival or text)] = 14
    logits[range(0, len(logits), 2), LETTERS.encode(text)] = 15
    settings = DecodingSettings.parse({"beam_size": 8, **settings})
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return LETTERS.decode(ctc_beam_search(log_probs, settings, make_scorer(settings, LETTERS))[0].tokens)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "words.arpa"
    train_ngram(TEXTS, path, order=3)
    return path


def test_no_scorer_is_none_and_a_weight_of_zero_reads_no_file():
    assert make_scorer(DecodingSettings(lm="missing.arpa", lm_weight=0), LETTERS) is None


@both_tokenizers
@pytest.mark.parametrize(("text", "unknown_letters"), [("the cat sat", 0), ("a café ran", 0), ("the ca catty", 7)])
def test_a_word_ngram_gives_the_score_of_the_words_however_they_are_spelled(words, tokenizer, text, unknown_letters):
    expected = measure_perplexity(words, [text]).log_probability - SPELLING_COST * unknown_letters
    assert score(text, tokenizer, lm=words, lm_weight=0.3) == pytest.approx(0.3 * expected)


@both_tokenizers
def test_a_token_ngram_is_a_distribution_over_the_vocabulary(tmp_path, tokenizer, caplog):
    train_ngram(TEXTS, tmp_path / "lm", order=4, tokenizer=tokenizer)
    scorer = make_scorer(DecodingSettings(lm=tmp_path / "lm", lm_weight=1), tokenizer)
    state, _ = scorer.step(scorer.start(), tokenizer.encode("the")[0])
    distinct = {tokenizer.piece_bytes[token]: token for token in range(1, tokenizer.vocab_size)}
    scores = [scorer.step(state, token)[1] for token in distinct.values()]
    assert np.exp([*scores, scorer.finish(state)]).sum() == pytest.approx(1, abs=1e-5)
    assert not caplog.text


def test_an_ngram_settles_doubt_but_lets_clear_unknown_words_through(words):
    assert heard("the cot sad", "the cat sat") == "the cot sad"
    assert heard("the cot sad", "the cat sat", lm=words) == "the cat sat"
    assert heard("the zebra sat", "thexzebraxsat", lm=words) == "the zebra sat"


def test_a_model_without_unk_still_has_an_open_vocabulary(test_data):
    assert -40 < score("zebra", lm=test_data / "samples/arpa/kenlm/test_nounk.arpa", lm_weight=1) < -20


def test_an_ngram_in_another_case_is_matched_and_named(tmp_path, words, caplog):
    train_ngram([text.upper() for text in TEXTS], tmp_path / "upper.arpa", order=3)
    expected = score("the cat", lm=words)
    assert not caplog.text
    assert score("the cat", lm=tmp_path / "upper.arpa") == pytest.approx(expected)
    assert "upper.arpa are not in the model's case" in caplog.text


@pytest.mark.parametrize(
    ("texts", "tokenizer", "message"),
    [(["привет мир"], None, "cannot spell most words"), (TEXTS, PIECES, "lacks many")],
)
def test_an_ngram_for_another_alphabet_or_tokenizer_is_named(tmp_path, caplog, texts, tokenizer, message):
    train_ngram(texts, tmp_path / "lm", order=2, tokenizer=tokenizer)
    make_scorer(DecodingSettings(lm=tmp_path / "lm"), LETTERS)
    assert message in caplog.text


@both_tokenizers
@given(data=st.data())
def test_the_word_bonus_counts_words(tokenizer, data):
    tokens = data.draw(st.lists(st.sampled_from(tokenizer.encode("the cat sat on a x"))))
    scorer = make_scorer(DecodingSettings(word_bonus=-2), tokenizer)
    assert score_tokens(scorer, tokens) == -2 * len(tokenizer.decode(tokens).split())


@both_tokenizers
@given(
    text=st.text("at ", max_size=20),
    phrases=st.sets(st.from_regex("[at]{1,3}( [at]{1,2})?", fullmatch=True), min_size=1),
)
def test_phrases_earn_their_letters_past_the_third_as_whole_words_and_less_when_repeated(tokenizer, text, phrases):
    expected = 0
    for phrase in phrases:
        if count := len(re.findall(rf"(?=\b{phrase}\b)", tokenizer.normalize(text))):
            reward = 4 * max(len(phrase) - 3, 1) / (3 if f" {phrase}".encode() in tokenizer.piece_bytes else 1)
            expected += reward + (count - 1) * min(reward, LIMITED_REWARD)
    assert score(text, tokenizer, phrases=sorted(phrases), phrase_boost=4) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "phrase", "reward"),
    [
        ("use “TensorFlow”, please", "tensorflow", 7),
        ("C++ code", "C++", 1),
        ("我在北京住", "北京", 3),
        ("café", "caf", 0),
    ],
)
def test_phrases_beside_punctuation_and_in_other_scripts(text, phrase, reward):
    assert score(text, PIECES, phrases=[phrase], phrase_boost=1) == pytest.approx(reward)


def test_a_word_with_a_token_of_its_own_earns_a_third():
    digits = SentencePieceTokenizer.train(["seven three"] * 3, 30)
    assert len(digits.encode("seven")) == 1 < len(digits.encode("seven three"))
    assert score("seven", digits, phrases=["Seven"], phrase_boost=3) == pytest.approx(2)
    assert score("seven", LETTERS, phrases=["Seven"], phrase_boost=3) == pytest.approx(6)
    assert score("seven three", digits, phrases=["seven three"], phrase_boost=3) == pytest.approx(24)


def test_a_model_with_both_cases_writes_a_phrase_as_the_user_did():
    scorer = make_scorer(
        DecodingSettings(phrases=["iPhone", "new YORK"]), CharacterTokenizer.train(["IPhone, New york"])
    )
    assert scorer.respell("Iphone, in New York, iphones") == "iPhone, in new YORK, iphones"
    assert make_scorer(DecodingSettings(phrases=["Cat"]), LETTERS).respell("a cat") == "a cat"


def test_phrases_are_respelled_or_named(caplog):
    assert spell_phrases(["Keras", "Wi-Fi", "cat", " ", "мир"], LETTERS) == ["keras", "wi fi", "wifi", "cat"]
    assert "'Keras' as 'keras', 'Wi-Fi' as 'wi fi' or 'wifi'." in caplog.text
    assert "left out: 'мир'" in caplog.text
    assert spell_phrases(["cat " * 1000, "cat"], LETTERS) == ["cat"] and "over 1000 characters" in caplog.text


@pytest.mark.parametrize("boost", [1.5, 100])
def test_a_phrase_wins_against_the_lm_once_and_only_where_it_was_nearly_heard(words, boost):
    settings = {"lm": words, "phrases": ["Keras", "Wi-Fi", "catastrophe"], "phrase_boost": boost}
    assert heard("the caras sat", "the keras sat", **settings) == "the keras sat"
    assert heard("the cat sat", "the catasat", **settings) == "the cat sat"


def test_a_word_ngram_of_text_without_spaces_is_named(tmp_path, caplog):
    train_ngram(["你好 世界"], tmp_path / "lm", order=2)
    train_ngram(["one", "two"], tmp_path / "lm", order=2)
    assert not caplog.text
    train_ngram(["你好世界", "你好"], tmp_path / "lm", order=2)
    make_scorer(DecodingSettings(lm=tmp_path / "lm"), CharacterTokenizer.train(["你好世界"]))
    assert "Train one over tokens" in caplog.text and "only if the model writes spaces" in caplog.text


def test_marks_for_noise_leave_a_character_ngram_over_tokens(tmp_path):
    train_ngram([" ".join(string.ascii_lowercase) + " | [NOISE] SIL"], tmp_path / "lm", order=2)
    assert is_over_tokens(load_lm(tmp_path / "lm"))


@pytest.mark.parametrize(("weight", "bonus"), [(0.3, -2.0), (0.3, 0.0), (0.0, 1.5)])
def test_other_weights_and_phrases_reload_no_lm(words, weight, bonus):
    scorers = Scorers(LETTERS)
    first = scorers.make(DecodingSettings(lm=words, word_bonus=1, phrases=["rat"]))
    scorer = scorers.make(DecodingSettings(lm=words, lm_weight=weight, word_bonus=bonus))
    assert not weight or scorer.scorers["lm_weight"].model is first.scorers["lm_weight"].model
    expected = weight * measure_perplexity(words, ["a cat ran"]).log_probability + 3 * bonus
    assert score_tokens(scorer, LETTERS.encode("a cat ran")) == pytest.approx(expected)
