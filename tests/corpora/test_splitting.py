"""`tfasr data split`."""

import numpy as np
import pytest
from typer.testing import CliRunner

import tfasr
from tests.support import write_manifest
from tfasr.cli import app
from tfasr.corpora.splitting import split_corpus
from tfasr.errors import ConfigError, DataError


def corpus(speakers):
    return tfasr.Manifest(
        tfasr.Utterance(f"u{at}", f"/{at // 2}.wav", "a", duration=1.0 + at % 5, speaker=speaker)
        for at, speaker in enumerate(speakers)
    )


def test_no_speaker_is_shared_whatever_the_order_and_case_and_the_shares_are_met(tmp_path):
    names = np.random.default_rng(0).integers(0, 60, 2000)
    whole = corpus([f"{'Ss'[at % 2]}{name}" for at, name in enumerate(names)])
    for name, rows in (("forward", whole), ("backward", whole[::-1])):
        rows.write(tmp_path / "all.jsonl")
        assert (
            CliRunner().invoke(app, ["data", "split", str(tmp_path / "all.jsonl"), str(tmp_path / name)]).exit_code == 0
        )
    sets = {name: tfasr.Manifest.read(tmp_path / f"forward/{name}.jsonl") for name in ("train", "dev", "test")}
    assert sorted(row.id for rows in sets.values() for row in rows) == sorted(row.id for row in whole)
    assert sum(len({row.speaker.lower() for row in rows}) for rows in sets.values()) == 60
    assert [sum(row.duration for row in rows) / 6000 for rows in sets.values()] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.01
    )
    assert set(sets["test"]) == set(tfasr.Manifest.read(tmp_path / "backward/test.jsonl"))


def test_three_speakers_fill_three_sets_and_the_largest_trains():
    sets = split_corpus(corpus("a" * 20 + "bbbbbbbccccccc"))
    assert {row.speaker for row in sets["train"]} == {"a"} and len(sets["dev"]) == len(sets["test"]) == 7


def test_without_speakers_it_keeps_recordings_together_and_says_so(caplog):
    sets = split_corpus(corpus([None] * 40))
    assert sum(len({row.audio_filepath for row in rows}) for rows in sets.values()) == 20
    assert "names no speakers" in caplog.text


@pytest.mark.parametrize(
    ("speakers", "options", "message"),
    [
        ("ab", {}, "three values of 'speaker'"),
        (["a", "b", None], {}, "u2 has no 'speaker'"),
        ("abc", {"by": "speeker"}, "Did you mean 'speaker'"),
        ("abc", {"dev": 10}, "shares"),
    ],
)
def test_a_split_that_cannot_keep_its_promise_is_refused(speakers, options, message):
    with pytest.raises((DataError, ConfigError), match=message):
        split_corpus(corpus(speakers), **options)


def test_it_does_not_overwrite_its_input(tmp_path):
    path = write_manifest(tmp_path / "train.jsonl", [{"audio_filepath": f"{n}.wav", "text": "a"} for n in "abc"])
    before = path.read_text()
    result = CliRunner().invoke(app, ["data", "split", str(path), str(tmp_path)])
    assert "would be overwritten" in str(result.exception) and path.read_text() == before


def test_sets_that_it_would_change_are_kept_as_copies(tmp_path):
    corpus("abc").write(tmp_path / "all.jsonl")
    (folder := tmp_path / "sets").mkdir()
    (folder / "test.jsonl").write_text("the official set")
    for _ in range(2):
        assert CliRunner().invoke(app, ["data", "split", str(tmp_path / "all.jsonl"), str(folder)]).exit_code == 0
    assert {path.name: path.read_text() for path in folder.glob("*.bak")} == {"test.jsonl.bak": "the official set"}
