import itertools
import json

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr.errors import DataError
from tfasr.scoring import ErrorCounts, Pair, Score, character_errors, word_errors
from tfasr.scoring.counts import align_words
from tfasr.scoring.resampling import bootstrap_interval, paired_p_value

sentences = st.lists(st.sampled_from(["a", "b", "ab", "it's", "A", "мир", "你好"]), max_size=8).map(" ".join)


def score_of(references, hypotheses, **options):
    return Score([Pair(str(at), *pair) for at, pair in enumerate(zip(references, hypotheses, strict=True))], **options)


@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=6))
def test_counts_agree_with_jiwer(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    score = score_of(references, hypotheses)
    words, characters = jiwer.process_words(references, hypotheses), jiwer.process_characters(references, hypotheses)
    for ours, theirs in ((score.words, words), (score.characters, characters)):
        length = theirs.hits + theirs.substitutions + theirs.deletions
        assert ours == ErrorCounts(theirs.substitutions, theirs.deletions, theirs.insertions, length)
    assert (score.words.rate, score.characters.rate) == pytest.approx((words.wer, characters.cer))


@given(sentences, sentences)
def test_alignment_is_a_shortest_one(reference, hypothesis):
    # jiwer is built on rapidfuzz too, so the distance is also checked against the textbook recursion.
    row = list(range(len(hypothesis.split()) + 1))
    for said in reference.split():
        above, row = row, [row[0] + 1]
        for at, heard in enumerate(hypothesis.split()):
            row.append(min(above[at] + (said != heard), above[at + 1] + 1, row[at] + 1))
    pairs = align_words(reference, hypothesis)
    assert sum(said != heard for said, heard in pairs) == word_errors(reference, hypothesis).errors == row[-1]
    assert [said for said, _ in pairs if said] == reference.split()
    assert [heard for _, heard in pairs if heard] == hypothesis.split()


def test_published_rates(test_data):
    for case in json.loads((test_data / "samples/reference/wer_jiwer.json").read_text()):
        score = score_of(*([case[side]] if isinstance(case[side], str) else case[side] for side in ("ref", "hyp")))
        assert score.words.rate == pytest.approx(case["wer"])
        assert case["cer"] is None or score.characters.rate == pytest.approx(case["cer"])


@pytest.mark.parametrize(
    ("references", "hypotheses", "wer"),
    [
        (["x", "a b c d e f g h i"], ["y", "a b c d e f g h i"], 0.1),
        (["a b", ""], ["a b", "x"], 0.5),
        (["seven привет мир 123"], ["seven"], 0.75),
        (["a"], ["x y z"], 3),
        (["café  au lait"], [" cafe\u0301 au\tlait"], 0),
        (["Hello, it's"], ["hello its"], 1),
    ],
)
def test_wer_is_total_errors_over_total_words(references, hypotheses, wer):
    assert score_of(references, hypotheses).words.rate == wer


def test_characters_of_any_script():
    assert character_errors("你好世界", "你好世间").rate == 0.25
    assert sum([word_errors("a", "b"), word_errors("a b", "a")]) == ErrorCounts(1, 1, 0, 3)


def test_normalization_applies_to_both_sides_and_is_named():
    summary = score_of(["Hello, world"], ["hello WORLD!"], normalization=["lower", "punctuation"]).summary()
    assert (summary["wer"], summary["normalization"]) == (0, ["lower", "punctuation"])


def test_breakdown_and_confusions():
    speakers = [{"speaker": "ann"}, {"speaker": "ann"}, {"speaker": 7}, {}]
    texts = [("a b", "a x"), ("b c", "x c"), ("a", ""), ("a", "a")]
    score = Score(Pair(str(at), *texts[at], speakers[at]) for at in range(4))
    groups = [(name, each["wer"], each["utterances"]) for name, each in score.breakdown("speaker").items()]
    assert groups == [("7", 1, 1), ("ann", 0.5, 2), ("(none)", 0, 1)]
    assert score.confusions() == {("b", "x"): 2, ("a", ""): 1}
    with pytest.raises(DataError, match="Did you mean 'speaker'"):
        score.breakdown("speakr")


def test_interval_agrees_with_drawing_utterances_one_by_one():
    chance = np.random.default_rng(1)
    lengths = chance.integers(1, 30, 300)
    errors = chance.binomial(lengths, chance.beta(1, 8, 300))
    drawn = chance.integers(300, size=(10_000, 300))
    expected = np.quantile(errors[drawn].sum(1) / lengths[drawn].sum(1), [0.025, 0.975])
    assert bootstrap_interval(errors, lengths) == pytest.approx(expected, abs=0.0015)


@pytest.mark.parametrize("gaps", [[0, 0], [1], [1, 1, 1, 1, 1, 1], [3, -1, 0, 2, 1, 1, -2, 1], [-2, -1, -1, -4, 1]])
def test_p_value_agrees_with_every_possible_swap(gaps):
    swaps = itertools.product([1, -1], repeat=len(gaps))
    exact = np.mean([abs(np.dot(signs, gaps)) >= abs(sum(gaps)) for signs in swaps])
    assert paired_p_value(gaps) == pytest.approx(exact, abs=0.015)


def test_comparing_systems():
    better, worse = score_of(["a b"] * 20, ["a b"] * 20), score_of(["a b"] * 20, ["a x", "a b"] * 10)
    result = better.compare(worse)
    assert (result["wer"], result["difference"]) == (0.25, -0.25)
    assert result["difference_interval"][1] < 0 and result["p_value"] < 0.01
    with pytest.raises(DataError, match="same references"):
        better.compare(score_of(["c"] * 20, ["c"] * 20))
