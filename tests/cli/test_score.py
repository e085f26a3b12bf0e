import json
import subprocess
import sys

import pytest

from tfasr.cli.score import score


@pytest.fixture
def files(tmp_path):
    contents = {
        "ref.csv": 'id,speaker,text\na,ann,"Hello, world"\nb,bob,one two\nc,bob,three\n',
        "new.txt": "b one two\na hello world\nz stray\n",
        "old.tsv": "a\thello\nb\tone to\nc\ttree\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    return [str(tmp_path / name) for name in contents]


def test_the_published_librispeech_result_without_tensorflow(test_data):
    paths = [str(test_data / f"samples/reference/wer_librispeech/test-clean.{side}.tsv") for side in ("ref", "hyp")]
    command = [sys.executable, "-X", "importtime", "-m", "tfasr", "score", *paths, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    summary = json.loads(done.stdout)
    assert (summary["errors"], summary["words"], summary["utterances"]) == (1921, 52576, 2620)
    assert summary["substitutions"] + summary["deletions"] + summary["insertions"] == 1921
    assert "tensorflow" not in done.stderr


def test_json_with_a_breakdown_and_a_baseline(files, capsys):
    ref, new, old = files
    score(ref, new, as_json=True, normalize="lower,punctuation", by=["speaker"], baseline=old)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["wer"], summary["missing_ids"], summary["extra_ids"]) == (0.2, ["c"], ["z"])
    assert {name: group["wer"] for name, group in summary["by"]["speaker"].items()} == {"bob": 1 / 3, "ann": 0}
    assert (summary["baseline"]["wer"], summary["baseline"]["difference"]) == (0.6, -0.4)


def test_text_names_the_normalization_and_what_was_unmatched(files, capsys):
    score(*files[:2], by=["speaker"], baseline=files[2])
    printed = " ".join(capsys.readouterr().out.split())
    for part in ("WER 40.00%", "Normalization none", "1 without a hypothesis", "-40.00 points", "50.00% 1 2 1 ann"):
        assert part in printed


def test_references_may_be_a_corpus_folder(tmp_path, capsys):
    (tmp_path / "text").write_text("a one two\n")
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    (tmp_path / "hyp").write_text("a one\n")
    score(str(tmp_path), str(tmp_path / "hyp"), as_json=True)
    assert json.loads(capsys.readouterr().out)["wer"] == 0.5


@pytest.mark.parametrize(
    ("heard", "normalize", "hinted"), [("yes", "none", True), ("no", "none", False), ("yes", "lower", False)]
)
def test_errors_of_case_and_punctuation_get_a_hint(tmp_path, capsys, caplog, heard, normalize, hinted):
    (tmp_path / "ref.txt").write_text("a Yes.\n")
    (tmp_path / "hyp.txt").write_text(f"a {heard}\n")
    score(str(tmp_path / "ref.txt"), str(tmp_path / "hyp.txt"), normalize=normalize)
    assert ("--normalize lower,punctuation the WER is 0.00%" in caplog.text) == hinted
    assert "1 error in 1 word: 1 substitution, 0 deletions" in capsys.readouterr().out
