import gzip
import json
import math

import pytest

from tfasr.errors import DataError
from tfasr.language_models.arpa import read_arpa
from tfasr.language_models.ngram import UNKNOWN_ID

ARPA = """\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-99\t<s>\t-0.5
-1\t</s>
-0.25\ta\t-2
-0.75\t10\u00a0000

\\2-grams:
-0.125\t<s> a
-0.5\ta 10\u00a0000

\\end\\
"""


def log10_scores(model, words):
    context, scores = model.start, []
    for word in words:
        context, score = model.score(context, model.ids.get(word.encode(), UNKNOWN_ID))
        scores.append(score / math.log(10))
    return scores


def test_scores_equal_those_of_kenlm(test_data):
    words, scores = zip(
        *json.loads((test_data / "samples/reference/kenlm_scores.json").read_text())["words"], strict=True
    )
    model = read_arpa(test_data / "samples/arpa/kenlm/test.arpa")
    assert log10_scores(model, words) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "sentence", "expected"),
    [
        ("an4/an4.lm", "YES </s>", [-2.0253, -2.0253]),
        ("kaldi/input.arpa", "a b </s>", [-1.3049, -0.34958, -0.2394]),
        ("kaldi/missing_backoffs.arpa", "a b </s>", [-1.3049, -0.34958, -0.2394]),
        ("kenlm/test_nounk.arpa", "unheard", [-100.4149733]),
    ],
)
def test_files_of_other_toolkits(test_data, name, sentence, expected):
    assert log10_scores(read_arpa(test_data / "samples/arpa" / name), sentence.split()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "data",
    [
        ARPA.encode(),
        gzip.compress(ARPA.encode()),
        ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
        ("Made by hand.\n" + ARPA.replace("\t", "  ").replace("=", " = ")).encode(),
    ],
)
def test_backs_off_however_the_file_was_saved(tmp_path, data):
    (tmp_path / "lm").write_bytes(data)
    scores = log10_scores(read_arpa(tmp_path / "lm"), ["a", "a", "10\u00a0000", "</s>"])
    assert scores == pytest.approx([-0.125, -2.25, -0.5, -1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 1=4", "ngram 1=many", "line 2: expected 'ngram 1=COUNT'"),
        ("ngram 2=2", "ngram 3=2", "line 3: expected 'ngram 2=COUNT'"),
        ("ngram 1=4", "ngram 1=99999999999", "line 11: the header promises 99999999999 1-grams, but there are 4"),
        ("-0.25", "-0,25", "line 8: expected a log10 probability"),
        ("-0.25", "0.25", "line 8: expected a log10 probability"),
        ("-0.25", "nan", "line 8: expected a log10 probability"),
        ("a\t-2", "a\tnan", "line 8: expected a log10 probability"),
        ("<s> a", "a", "line 12: expected .* 2 word"),
        ("<s> a", "<s> b", "line 12: 'b' is not among the 1-grams"),
        ("\\2-grams:", "\\3-grams:", r"line 11: expected '\\2-grams:'"),
        ("</s>", "end", "line 11: the 1-grams end without </s>"),
        ("\\end\\", "", "line 15: .* cut short"),
        ("\\data\\", "", "is not a language model"),
    ],
)
def test_a_malformed_file_names_its_line(tmp_path, old, new, message):
    (tmp_path / "bad.arpa").write_text(ARPA.replace(old, new), encoding="utf-8")
    with pytest.raises(DataError, match=rf"bad\.arpa {message}"):
        read_arpa(tmp_path / "bad.arpa")


@pytest.mark.parametrize("characters", [1, 4, 9])
def test_scores_and_line_numbers_hold_wherever_the_blocks_end(tmp_path, monkeypatch, characters):
    monkeypatch.setattr("tfasr.storage.text_files._BLOCK_CHARACTERS", characters)
    monkeypatch.setattr("tfasr.language_models.arpa._JOINED_BLOCKS", 2)
    (tmp_path / "lm").write_text(ARPA, encoding="utf-8")
    scores = log10_scores(read_arpa(tmp_path / "lm"), ["a", "a", "10\u00a0000", "</s>"])
    assert scores == pytest.approx([-0.125, -2.25, -0.5, -1])
    (tmp_path / "lm").write_text(ARPA.replace("\ta 10", "\tb 10"), encoding="utf-8")
    with pytest.raises(DataError, match="line 13: 'b' is not among the 1-grams"):
        read_arpa(tmp_path / "lm")


def test_a_repeated_entry_is_reported_and_the_first_is_used(tmp_path, caplog):
    (tmp_path / "lm").write_text(ARPA.replace("-0.5\ta 10\u00a0000", "-3\t<s> a"), encoding="utf-8")
    assert log10_scores(read_arpa(tmp_path / "lm"), ["a"]) == pytest.approx([-0.125])
    assert "repeats 1" in caplog.text


@pytest.mark.parametrize("size", [1, 30, 3000])
def test_every_ngram_is_found_whatever_the_size_of_the_index(tmp_path, size):
    unigrams = "".join(f"{-1 - index / 1024}\tw{index}\n" for index in range(size))
    header = f"\\data\\\nngram 1={size + 2}\nngram 2=0\n\\1-grams:\n-99\t<s>\n-1\t</s>\n"
    (tmp_path / "lm").write_text(f"{header}{unigrams}\\2-grams:\n\\end\\\n")
    scores = log10_scores(read_arpa(tmp_path / "lm"), [f"w{index}" for index in range(size)])
    assert scores == pytest.approx([-1 - index / 1024 for index in range(size)])


def test_iarpa_gains_the_share_of_its_lower_orders(tmp_path):
    def entry(probability, words, backoff=1.0):
        return f"{math.log10(probability)} {words} {math.log10(backoff)}"

    lines = ["iARPA", "\\data\\", "ngram 1=3", "ngram 2=2", "ngram 3=1", "\\1-grams:"]
    lines += [entry(1e-9, "<s>", 0.5), entry(0.6, "</s>"), entry(0.4, "a", 0.7), "\\2-grams:"]
    lines += [entry(0.5, "<s> a", 0.2), entry(0.3, "a a"), "\\3-grams:", entry(0.8, "<s> a a"), "\\end\\"]
    (tmp_path / "lm").write_text("\n".join(lines))
    model = read_arpa(tmp_path / "lm")
    expected = [0.5 + 0.5 * 0.4, 0.8 + 0.2 * (0.3 + 0.7 * 0.4)]
    assert [10**score for score in log10_scores(model, ["a", "a"])] == pytest.approx(expected)
    assert sum(10 ** log10_scores(model, ["a", word])[1] for word in ("a", "</s>")) == pytest.approx(1)
    (tmp_path / "lm").write_text("\n".join(["qARPA 3 256 256 256", *lines[1:]]))
    with pytest.raises(DataError, match="quantized"):
        read_arpa(tmp_path / "lm")
