"""Parquet files that Hugging Face's `datasets` wrote, by scripts/fixtures/make_parquet.py."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import tfasr
from tests.support import RATE, TOKENIZER, mine
from tfasr.corpora import parquet
from tfasr.corpora.checking import check_corpus
from tfasr.corpora.recordings import find_recordings
from tfasr.data import Batches
from tfasr.errors import DataError

FOLDER = Path(__file__).parent / "parquet"
TRAIN = str(FOLDER / "data/train-*.parquet")


def tone(number):
    return 0.25 * np.sin(2 * np.pi * 250 * (number + 1) * np.arange(3200 + 800 * number) / 8000)


def test_each_row_has_its_own_recording_in_any_order_and_after_conversion(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CACHE_BYTES", 1)
    corpus = tfasr.Manifest.read(TRAIN)
    assert [(row.id, row.text, row.speaker) for row in corpus[:2]] == [("clip0", "a", "0"), ("clip1", "b c", "1")]
    assert corpus[1].extra["recorded"] == "2020-01-02" and corpus[1].offset is None
    corpus.write(tmp_path / "all.jsonl")
    for manifest in (corpus, tfasr.Manifest.read(tmp_path / "all.jsonl")):
        for number in (4, 0, 2, 1, 3):
            np.testing.assert_allclose(manifest[number].load(RATE), tone(number), atol=1e-4)
    assert not check_corpus([corpus]).problems


def test_it_trains_alone_and_beside_files_and_is_transcribed(tones):
    for corpora, count in ((TRAIN, 5), ([TRAIN, tones], 17)):
        batches = Batches(corpora, TOKENIZER, sample_rate=RATE, batch_size=4, training=True)
        rows = [batches.batch(number) for number in range(len(batches))]
        lengths = [length for inputs, _ in rows for length in inputs["audio_length"]]
        assert len(lengths) == count and set(range(3200, 6401, 800)) <= set(lengths)
        assert len(batches) <= 7
    recordings = [recording.source for recording in find_recordings([TRAIN])]
    transcripts = tfasr.Recognizer(mine()).transcribe(recordings, channel="each")
    assert [transcript.duration for transcript in transcripts] == pytest.approx([0.4, 0.5, 0.6, 0.7, 0.8])


def test_a_folder_is_one_set_or_else_names_its_sets(tmp_path):
    with pytest.raises(DataError, match=r"several sets.*test-\*\.parquet, train-\*\.parquet"):
        tfasr.Manifest.read(FOLDER / "data")
    shutil.copytree(FOLDER / "data", tmp_path / "data", ignore=shutil.ignore_patterns("test*"))
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert len(tfasr.Manifest.read(tmp_path)) == 5


def test_rows_without_bytes_name_files_beside_the_table(tmp_path):
    for number in range(2):
        soundfile.write(tmp_path / f"clip{number}.flac", tone(number), RATE)
    corpus = tfasr.Manifest.read(shutil.copy(FOLDER / "named.parquet", tmp_path))
    np.testing.assert_allclose(corpus[1].load(RATE), tone(1), atol=1e-4)


def test_rows_without_text_are_left_out_but_can_be_labelled(tmp_path):
    table = pq.read_table(FOLDER / "data/test-00000-of-00001.parquet")
    pq.write_table(table.set_column(1, "sentence", pa.array([None, "b"])), path := tmp_path / "some.parquet")
    assert tfasr.Manifest.read(path).texts == ["b"]
    pq.write_table(table.select(["audio"]), path)
    assert len(find_recordings([str(path)])) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((FOLDER / "named.parquet").read_bytes()[:-30], "damaged"),
        (pa.table({"audio": [{"array": [0.0], "sampling_rate": 8000}], "text": ["a"]}), "bare samples"),
        (pa.table({"left": [b"a"], "right": [b"b"], "text": ["a"]}), "Name one 'audio'"),
        (pa.table({"audio": [b"a"], "words_said": ["a"]}), "no 'text'"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    path = tmp_path / "bad.parquet"
    path.write_bytes(content) if isinstance(content, bytes) else pq.write_table(content, path)
    with pytest.raises(DataError, match=f"bad.parquet.*{message}"):
        tfasr.Manifest.read(path)
