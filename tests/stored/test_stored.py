"""What an earlier release stored opens, whole, in this one. What a later one stored is refused in plain words."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import tfasr
from tests.stored.make import (
    EXPORTS,
    IMPORTED,
    MODELS,
    NEURAL_LMS,
    frames_of,
    lm_score,
    text_of,
    transcribe_into_folder,
)
from tests.support import RATE, TEXTS
from tfasr.errors import TfasrError
from tfasr.runtime.saved_model import METADATA_FILE

pytestmark = pytest.mark.slow

FOLDERS = sorted(Path(__file__).parent.glob("v[0-9]*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """Enters a copy of one release's files, and gives what they gave then."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


since_v2 = pytest.mark.parametrize("stored", FOLDERS[1:], ids=lambda folder: folder.name, indirect=True)


def test_shards_hold_their_clips(stored, tones):
    originals = {each.id: each for each in tfasr.Manifest.read(tones)}
    shards = tfasr.Manifest.read("shards")
    assert sorted(shards.texts) == sorted(TEXTS)
    for clip in shards:
        np.testing.assert_array_equal(clip.load(RATE), originals[clip.id].load(RATE))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_same_frames(stored, name):
    np.testing.assert_allclose(frames_of(tfasr.load(name)), stored["frames"][name], atol=2e-3)


@pytest.mark.parametrize("name", ["ctc.keras", "transducer.keras", *EXPORTS])
def test_a_model_or_export_still_knows_its_training_set(stored, tones, name):
    paths = [each.audio_filepath for each in tfasr.Manifest.read(tones)]
    assert [each.text for each in tfasr.Recognizer(name).transcribe(paths)] == TEXTS


def test_a_model_keeps_its_beam_and_language_model(stored):
    model = tfasr.load("ctc.keras")
    assert model.beam_size == 8
    assert "\\2-grams:" in Path(model.decoding.lm).read_text()


def test_weights_fit_a_new_model(stored):
    model = tfasr.load("transducer.keras")
    weights = model.get_weights()
    model.set_weights([np.zeros_like(each) for each in weights])
    model.load_weights("transducer.weights.h5")
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.parametrize("name", NEURAL_LMS)
def test_a_neural_lm_gives_the_same_score(stored, name):
    assert lm_score(name, tfasr.load("transducer.keras").tokenizer) == pytest.approx(stored["lm_scores"][name], 1e-4)


def assert_resumes(run, expected, caplog):
    assert tfasr.training.train(f"{run}/config.yaml").step == expected["last_step"]
    assert "Resuming from step" in caplog.text
    assert "Changed since" not in caplog.text
    history = [json.loads(line) for line in Path(run, "history.jsonl").read_text().splitlines()]
    assert history == [pytest.approx(row, rel=1e-2) for row in expected["history"]]


def test_a_run_resumes_from_its_config_and_checkpoint(stored, caplog):
    assert_resumes("run", stored, caplog)


@since_v2
def test_a_lora_run_with_an_extended_vocabulary_resumes_from_its_small_checkpoint(stored, caplog):
    assert_resumes("lora", stored["lora"], caplog)


@since_v2
def test_a_model_keeps_its_adapters_and_added_letters(stored):
    model = tfasr.load("adapters.keras")
    np.testing.assert_allclose(frames_of(model), stored["adapted_frames"], atol=2e-3)
    assert any("lora" in weight.name for weight in model.trainable_weights)
    assert model.tokenizer.decode(model.tokenizer.encode("ça")) == "ça"


@since_v2
@pytest.mark.parametrize("name", IMPORTED)
def test_an_imported_model_gives_the_same_frames_and_text(stored, name):
    model, expected = tfasr.load(name), stored["imported"][name]
    np.testing.assert_allclose(frames_of(model), expected["frames"], atol=2e-3)
    assert text_of(model) == expected["text"] != ""


@since_v2
def test_a_whisper_export_searches_in_the_language_and_task_of_a_call(stored):
    assert text_of("whisper.onnx", language="de", task="translate", beam_size=2) == stored["translation"] != ""


@since_v2
@pytest.mark.parametrize("name", ["searching", "transducer.tflite", "transducer.onnx"])
def test_an_export_searches_with_the_phrases_of_a_call(stored, tones, name):
    results = tfasr.Recognizer(name).transcribe(tfasr.Manifest.read(tones), phrases=["cab"])
    assert [result.text for result in results] == TEXTS


@since_v2
def test_an_ngram_as_arrays_gives_the_score_of_its_arpa_file(stored):
    assert lm_score("ngram.safetensors", tfasr.load("ctc.keras").tokenizer) == pytest.approx(stored["ngram_score"])


@since_v2
def test_rows_still_point_into_their_parquet_file(stored):
    for row, original in zip(*map(tfasr.Manifest.read, ("parquet.jsonl", "clips.parquet")), strict=True):
        np.testing.assert_array_equal(row.load(RATE), original.load(RATE))


@since_v2
def test_a_transcript_that_tfasr_wrote_is_replaced_without_a_copy(stored, tones):
    assert Path("transcripts/0.txt").read_text() != "a\n"
    assert transcribe_into_folder("transducer.onnx", tones.with_name("0.wav")).exit_code == 0
    assert {path.name: path.read_text() for path in Path("transcripts").glob("0*")} == {"0.txt": "a\n"}


def in_member(member):
    def raise_version(path):
        with zipfile.ZipFile(path) as archive:
            contents = {name: archive.read(name) for name in archive.namelist()}
        contents[member] = re.sub(rb'("format_version": )\d', rb"\g<1>9", contents[member])
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in contents.items():
                archive.writestr(name, content)

    return raise_version


def in_bytes(before):
    return lambda path: path.write_bytes(re.sub(b"(" + before + rb")\d", rb"\g<1>9", path.read_bytes()))


def in_weights(path):
    with h5py.File(path, "r+") as file:
        file["vars/format_version"][()] = 9


def resume(_):
    tfasr.training.train("run/config.yaml")


@pytest.mark.parametrize(
    ("pattern", "raise_version", "use"),
    [
        ("ctc.keras", in_member("config.json"), tfasr.load),
        ("*.weights.h5", in_weights, lambda path: tfasr.load("transducer.keras").load_weights(path)),
        ("*.tflite", in_bytes(b'"format_version": '), tfasr.Recognizer),
        ("saved_model", lambda path: in_bytes(b'"format_version": ')(path / METADATA_FILE), tfasr.Recognizer),
        ("transducer.onnx", in_bytes(b'"format_version": '), tfasr.Recognizer),
        ("lstm.*", in_bytes(rb'version\\": '), lambda path: lm_score(path, tfasr.load("transducer.keras").tokenizer)),
        ("run/config.yaml", in_bytes(b"version: "), resume),
        ("run/checkpoints/*", in_member("training_state.json"), resume),
        ("shards/manifest.jsonl", in_bytes(b"shard_v"), resume),
    ],
    ids=["model", "weights", "litert", "savedmodel", "onnx", "neural LM", "config", "checkpoint", "shards"],
)
def test_a_newer_version_is_refused(stored, pattern, raise_version, use):
    (path,) = Path().glob(pattern)
    raise_version(path)
    with pytest.raises(TfasrError, match=rf"(?is){re.escape(path.name)}.*upgrade"):
        use(path)


def rerun(_):
    raise transcribe_into_folder("transducer.onnx", "shards").exception


@since_v2
@pytest.mark.parametrize(
    ("name", "before", "use"),
    [
        ("ngram.safetensors", rb'version\\": ', lambda path: lm_score(path, tfasr.load("ctc.keras").tokenizer)),
        ("parquet.jsonl", b"parquet_v", lambda path: tfasr.Manifest.read(path)[0].load(RATE)),
        ("transcripts/.tfasr-transcripts", b'"format_version": ', rerun),
    ],
    ids=["n-gram", "parquet", "transcripts"],
)
def test_a_newer_version_of_a_later_format_is_refused(stored, name, before, use):
    in_bytes(before)(Path(name))
    with pytest.raises(TfasrError, match=rf"(?is){re.escape(name)}.*upgrade"):
        use(name)
