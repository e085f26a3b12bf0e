import gzip
import json
import shutil

import fsspec
import numpy as np
import pytest
import soundfile

from tfasr.corpora import Manifest, Utterance
from tfasr.errors import AudioError, DataError, StorageError

ROW = {"audio_filepath": "a.wav", "text": "yes"}


def write(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def test_fields_are_read_and_others_kept_through_a_move(tmp_path):
    row = {"id": "u", "audio_filepath": "clips/a.wav", "offset": 1.0, "duration": 2.5, "speaker": "s"}
    row |= {
        "text": ' well, "yes"  costs $5 می\u200cخواهم e\u0301\u2028',
        "start": 9,
        "channel": "phone",
        "x": ["\ud800"],
    }
    [utterance] = manifest = Manifest.read(write(tmp_path / "in.jsonl", "", row))
    extra = {"start": 9, "channel": "phone", "x": ["\ud800"]}
    assert utterance == Utterance("u", str(tmp_path / "clips/a.wav"), row["text"], 2.5, 1.0, "s", extra)
    assert utterance.where == f"{tmp_path}/in.jsonl line 2"
    manifest.write(tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8")) == row
    manifest.write(tmp_path / "elsewhere/out.jsonl.gz")
    assert gzip.decompress((tmp_path / "elsewhere/out.jsonl.gz").read_bytes())
    assert list(Manifest.read(tmp_path / "elsewhere/out.jsonl.gz")) == [utterance]


def test_it_is_a_sequence():
    manifest = Manifest([Utterance(name, "/a.wav", name) for name in "abc"], source="mine")
    assert (len(manifest), manifest[-1].id, manifest[1:].texts, manifest[1:].source) == (3, "c", ["b", "c"], "mine")


def test_paths_are_relative_absolute_or_urls(tmp_path):
    paths = ["../b.wav", "c\\d.wav", "/e.wav", "memory://f/g.wav", "{data_root}/h.wav"]
    manifest = Manifest.read(write(tmp_path / "x/m.jsonl", *(ROW | {"audio_filepath": path} for path in paths)))
    expected = [f"{tmp_path}/b.wav", f"{tmp_path}/x/c/d.wav", "/e.wav", "memory://f/g.wav", f"{tmp_path}/x/h.wav"]
    assert [each.audio_filepath for each in manifest] == expected


def test_a_remote_manifest_has_remote_audio():
    fsspec.filesystem("memory").pipe("/corpus/lists/m.jsonl", json.dumps(ROW | {"audio_filepath": "../a.wav"}).encode())
    assert Manifest.read("memory://corpus/lists/m.jsonl")[0].audio_filepath == "memory://corpus/a.wav"


@pytest.mark.parametrize(
    "written", ["corpus/wav/a.wav", "wav/a.wav", "/home/her/corpus/wav/a.wav", "D:\\corpus\\wav\\a.wav"]
)
def test_audio_written_from_another_folder_is_found_with_a_warning(tmp_path, caplog, written):
    write(tmp_path / "corpus/wav/a.wav")
    manifest = Manifest.read(write(tmp_path / "corpus/lists/m.jsonl", ROW | {"audio_filepath": written}))
    assert manifest[0].audio_filepath == str(tmp_path / "corpus/wav/a.wav")
    assert "not where it says" in caplog.text


def test_one_missing_file_does_not_move_the_search(tmp_path):
    write(tmp_path / "a.wav"), write(tmp_path / "set/b.wav")
    manifest = Manifest.read(write(tmp_path / "set/m.jsonl", ROW, ROW | {"audio_filepath": "b.wav"}))
    assert manifest[0].audio_filepath == str(tmp_path / "set/a.wav")


def test_derived_ids_are_unique_and_do_not_depend_on_order(tmp_path):
    rows = [ROW | {"audio_filepath": path} for path in ("x/1.wav", "y/1.wav", "x/2.wav")] + [ROW | {"offset": 1.5}]
    ids = ["x/1", "y/1", "2", "a@1.500"]
    assert [each.id for each in Manifest.read(write(tmp_path / "m.jsonl", *rows))] == ids
    assert [each.id for each in Manifest.read(write(tmp_path / "m.jsonl", *rows[::-1]))] == ids[::-1]
    repeated = Manifest.read(write(tmp_path / "m.jsonl", *[ROW] * 1000, ROW | {"id": "a#2"}, ROW | {"id": "a"}))
    assert len({each.id for each in repeated}) == 1002


def test_duration_is_a_hint_unless_the_row_is_a_segment(tmp_path):
    stereo = np.stack([np.zeros(8000), np.linspace(-1, 1, 8000)], 1).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", stereo, 8000, "FLOAT")
    rows = [{"duration": 0.9}, {"duration": 0.25, "offset": 0.5, "audio_channel": 1}, {"audio_filepath": "gone.wav"}]
    whole, segment, gone = Manifest.read(write(tmp_path / "m.jsonl", *(ROW | row for row in rows)))
    assert whole.load(16000).shape == (16000,)
    np.testing.assert_array_equal(segment.load(8000), stereo[4000:6000, 1])
    with pytest.raises(AudioError, match=r"m.jsonl line 3: .*gone.wav"):
        gone.load(8000)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([ROW]),
        json.dumps([ROW], indent=2),
        json.dumps(ROW, indent=2),
        json.dumps({"version": 1, "data": [ROW]}),
        json.dumps({"a": {"wav": "{data_root}/a.wav", "wrd": "yes"}}, indent=2),
        json.dumps({"audio": {"path": "a.wav", "bytes": None}, "Sentence": "yes"}),
        "// made by hand\n" + json.dumps(ROW | {"duration": "NA"}) + ",",
    ],
)
@pytest.mark.parametrize("name", ["m.json", "list"])
def test_every_shape_of_json(tmp_path, text, name):
    assert list(Manifest.read(write(tmp_path / name, text))) == [Utterance("a", str(tmp_path / "a.wav"), "yes")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_marks_and_windows_line_ends(tmp_path, encoding):
    (tmp_path / "m.jsonl").write_bytes('{"audio_filepath": "a.wav", "text": "你好"}\r\n\r\n'.encode(encoding))
    assert Manifest.read(tmp_path / "m.jsonl").texts == ["你好"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"audio_filepath": "a.wav", "te', "not valid JSON"),
        ('{"audio_filepath": "c:\\a.wav"}', "write /"),
        ('{"audio_filepath": "a.wav", "text": "a", "text": "b"}', "'text' is given twice"),
        ({"audio_filepath": "a.wav"}, "no 'text'"),
        ({"text": "a"}, "no 'audio_filepath'"),
        (ROW | {"text": None}, "must be text"),
        (ROW | {"text": "\ud800"}, "surrogate"),
        (ROW | {"audio_filepath": " "}, "is empty"),
        (ROW | {"duration": -1}, "'duration' must be a number"),
        (ROW | {"offset": 10**400}, "'offset' must be a number"),
        ("7", "a row looks like"),
        pytest.param('{"x": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100", id="deep"),
        pytest.param("[" * 100_000, "nested more than 100", id="very deep"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(DataError, match=f"m.jsonl line 2.*{cause}"):
        Manifest.read(write(tmp_path / "m.jsonl", ROW, row))


def test_what_is_no_corpus_says_so(tmp_path):
    with pytest.raises(StorageError, match=r"gone\.jsonl"):
        Manifest.read(tmp_path / "gone.jsonl")
    with pytest.raises(DataError, match="holds no manifest"):
        Manifest.read(tmp_path)
    with pytest.raises(DataError, match="holds no utterances"):
        Manifest.read(write(tmp_path / "a.jsonl"))
    with pytest.raises(DataError, match="not a list of recordings"):
        Manifest.read(write(tmp_path / "a.wav"))
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    with pytest.raises(DataError, match=r"Name one of them: a\.jsonl, b\.jsonl"):
        Manifest.read(tmp_path)


def test_our_own_keys_count_in_any_case(tmp_path):
    row = ROW | {"ID": "u", "Offset": 3, "Duration": 1.5, "Speaker": "other", "speaker": "s"}
    [utterance] = Manifest.read(write(tmp_path / "m.jsonl", row))
    assert utterance == Utterance("u", str(tmp_path / "a.wav"), "yes", 1.5, 3.0, "s", {"Speaker": "other"})


def test_a_json_list_on_one_line_may_be_longer_than_other_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("tfasr.storage.text_files.MAX_LINE_CHARACTERS", 100_000)
    path = write(tmp_path / "m.json", [ROW | {"text": "word " * 10_000}] * 5)
    assert len(Manifest.read(path)) == 5
    monkeypatch.setattr("tfasr.storage.text_files.MAX_TEXT_CHARACTERS", 200_000)
    with pytest.raises(StorageError, match="longer than 200,000"):
        Manifest.read(path)


@pytest.mark.parametrize("name", ["dev.xlsx", "dev.csv"])
def test_what_excel_saves_by_default_names_the_remedy(tmp_path, name):
    (tmp_path / name).write_bytes("path,text\na.wav,café\n".encode("cp1252"))
    with pytest.raises((DataError, StorageError), match='Save As "CSV UTF-8"'):
        Manifest.read(tmp_path / name)
