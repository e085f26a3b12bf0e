import gzip
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr.errors import ConfigError, DataError
from tfasr.language_models import load_lm, measure_perplexity, train_ngram


def total_probability(model, context):
    words = set(model.ids.values()) - {model.ids[b"<s>"]}
    return sum(math.exp(model.score(context, word)[1]) for word in words)


@given(st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=6), min_size=1, max_size=30), st.integers(1, 5))
def test_every_context_sums_to_one_on_any_tiny_corpus(tmp_path_factory, sentences, order):
    path = tmp_path_factory.mktemp("lm") / "lm.arpa"
    train_ngram(map(" ".join, sentences), path, order=order)
    model = load_lm(path)
    context = model.start
    for word in [*sentences[0], "z", *sentences[-1]]:
        assert total_probability(model, context) == pytest.approx(1, abs=1e-5)
        context, _ = model.score(context, model.ids.get(word.encode(), 0))


def test_a_bigram_worked_by_hand(tmp_path):
    train_ngram(["a b", "<s> a b </s>", "", "b"], tmp_path / "lm.arpa.gz", order=2)
    assert gzip.decompress((tmp_path / "lm.arpa.gz").read_bytes()).startswith(b"\\data\\\nngram 1=5\nngram 2=4\n")
    model = load_lm(tmp_path / "lm.arpa.gz")
    # a, b and </s> follow 1, 2 and 1 different words. Half of that is discounted, and shared with <unk>.
    b = (2 - 1) / 4 + 0.5 / 4
    assert math.exp(model.score((), model.ids[b"b"])[1]) == pytest.approx(b, rel=1e-5)
    assert math.exp(model.score(model.start, model.ids[b"b"])[1]) == pytest.approx((1 - 0.5) / 3 + 0.5 * b, rel=1e-5)


def test_estimated_discounts_give_a_distribution_that_predicts_unseen_text(tmp_path):
    random = np.random.default_rng(0)
    # Each word is a small step from the one before, which only a model with context can use.
    texts = [" ".join(f"w{word}" for word in random.zipf(2, 8).cumsum()) for _ in range(600)]
    perplexities = []
    for order in (1, 2):
        train_ngram(texts[:500], tmp_path / "lm", order=order)
        perplexities.append(measure_perplexity(tmp_path / "lm", texts[500:]).per_word)
    model = load_lm(tmp_path / "lm")
    assert total_probability(model, model.start) == pytest.approx(1, abs=1e-5)
    assert perplexities[1] < perplexities[0] / 2


def test_the_order_shrinks_to_the_longest_sentence(tmp_path, caplog):
    train_ngram(["one", "two"], tmp_path / "lm", order=5)
    assert load_lm(tmp_path / "lm").order == 3
    assert "the order is 3" in caplog.text


@pytest.mark.parametrize(
    ("texts", "order", "error"), [(["", " "], 3, DataError), (["a"], 0, ConfigError), ("a b", 3, ConfigError)]
)
def test_bad_input_leaves_no_file(tmp_path, texts, order, error):
    with pytest.raises(error):
        train_ngram(texts, tmp_path / "lm", order=order)
    assert not list(tmp_path.iterdir())
