"""Real corpora, as their publishers and other toolkits wrote them."""

import csv
import os

import pytest

from tfasr.corpora import Manifest
from tfasr.errors import DataError


@pytest.mark.parametrize(
    ("path", "count", "start", "has_audio"),
    [
        ("samples/manifests/hf-audiofolder", 3, "znowu się duch", False),
        ("samples/manifests/nemo/test_manifest.json", 130, "rubout g m e f", False),
        ("samples/manifests/speechbrain/ASR_train.csv", 2, "the child almost", False),
        ("samples/manifests/speechbrain/ASR_dev.json", 2, "SUNDAY IS THE", False),
        ("samples/manifests/speechbrain/dev-clean.csv", 99, "BUT THE RASHNESS", False),
        ("samples/manifests/speechbrain/ASR_test_librispeech_clean.csv", 16, "THERE WAS NO", False),
        ("samples/manifests/lhotse/libri/cuts.json", 1, "EXAMPLE OF TEXT", True),
        ("samples/manifests/lhotse/ljspeech", 2, "IN EIGHTEEN THIRTEEN", True),
        ("speech/an4", 1078, "RUBOUT G M E F", True),
        ("speech/an4/etc/an4_train.transcription", 948, "YES", True),
        ("speech/commonvoice/ru", 100, "Мы по-прежнему", True),
        ("speech/commonvoice/zh-CN/validated.tsv", 100, "贝弗利大教堂", True),
        ("speech/librispeech/LibriSpeech", 106, "THERE'S IRON", True),
        ("speech/ljspeech", 8, "Printing, in the only", True),
    ],
)
def test_samples_read(test_data, path, count, start, has_audio):
    manifest = Manifest.read(test_data / path)
    assert len({each.id for each in manifest}) == len(manifest) == count
    assert manifest[0].text.startswith(start)
    assert {os.path.exists(each.audio_filepath) for each in manifest} == {has_audio}


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("kaldi", "wav.scp line 1: .*synthesizes"),
        ("kaldi2", "wav.scp line 1: .*synthesizes"),
        ("lhotse/mini_librispeech", "recordings.jsonl.gz line 1: .*synthesizes"),
        ("lhotse/lsmix", "line 1: the cut has no recording"),
        ("lhotse/libri/cuts_no_feats.json", "no transcripts"),
    ],
)
def test_samples_with_no_audio_or_no_text_are_refused(test_data, path, cause):
    with pytest.raises(DataError, match=cause):
        Manifest.read(test_data / "samples/manifests" / path)


@pytest.mark.parametrize(
    ("layout", "manifest"),
    [
        ("an4/etc/an4_test.fileids", "an4/test.jsonl"),
        ("librispeech/LibriSpeech/test-other", "librispeech/test-other.jsonl"),
    ],
)
def test_a_layout_agrees_with_the_manifest_made_from_it(test_data, layout, manifest):
    def rows(path):
        return sorted((u.id, u.audio_filepath, u.text, u.speaker) for u in Manifest.read(test_data / "speech" / path))

    assert rows(layout) == rows(manifest)


def test_common_voice_agrees_with_the_csv_module(test_data):
    with open(test_data / "speech/commonvoice/en/validated.tsv", encoding="utf-8") as file:
        expected = [(row["sentence"], row["client_id"], row["age"]) for row in csv.DictReader(file, delimiter="\t")]
    assert [(u.text, u.speaker, u.extra["age"]) for u in Manifest.read(test_data / "speech/commonvoice/en")] == expected


def test_reading_several_sets_at_once_warns(test_data, caplog):
    Manifest.read(test_data / "speech/librispeech/LibriSpeech")
    assert "read together: test-other, train-clean-5" in caplog.text


@pytest.mark.parametrize(
    ("transcripts", "cause"), [("B (b)\nA (a)\n", r"line 1: .*\(a\)"), ("A (a)\nB (b)\nC (c)", "line 3")]
)
def test_sphinx_lists_out_of_step_are_refused(tmp_path, transcripts, cause):
    (tmp_path / "x.fileids").write_text("s/a\ns/b\n")
    (tmp_path / "x.transcription").write_text(transcripts)
    with pytest.raises(DataError, match=f"x.transcription {cause}"):
        Manifest.read(tmp_path / "x.fileids")
