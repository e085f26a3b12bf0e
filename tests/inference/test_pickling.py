"""A recognizer travels as its model's address and its settings."""

import pickle
import re
import shutil

import numpy as np
import pytest
import soundfile

import tfasr
from tests.support import RATE, ROOT, TEXTS, python, tiny_model
from tfasr.errors import ConfigError
from tfasr.inference import addresses
from tfasr.language_models import train_ngram

pytestmark = pytest.mark.slow

CLIPS = [np.random.default_rng(seed).normal(0, 0.2, RATE).astype(np.float32) for seed in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickling")
    tiny_model().save(folder / "model.keras")
    train_ngram(TEXTS, folder / "lm.arpa", order=2)
    return folder


def test_it_holds_no_weights_and_works_from_another_folder(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    asr = tfasr.Recognizer("model.keras", lm="lm.arpa", beam_size=3, max_seconds=7)
    expected, pickled = asr.transcribe(CLIPS, sample_rate=RATE), pickle.dumps(asr)
    assert len(pickled) < 1000
    monkeypatch.chdir(tmp_path)
    opened, open_engine = [], addresses.open_engine
    monkeypatch.setattr(addresses, "open_engine", lambda *given: opened.append(given) or open_engine(*given))
    first, second = pickle.loads(pickled), pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert not opened
    assert first.transcribe(CLIPS, sample_rate=RATE) == second.transcribe(CLIPS, sample_rate=RATE) == expected
    assert (len(opened), second.settings.beam_size, second.max_seconds) == (1, 3, 7)


def test_a_model_in_memory_has_no_address(tone_model):
    with pytest.raises(ConfigError, match="Save the model"):
        pickle.dumps(tfasr.Recognizer(tone_model))


def test_the_manuals_example_on_dask(folder, tmp_path):
    pytest.importorskip("distributed")
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/archives.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    (tmp_path / "meetings").mkdir()
    for index, clip in enumerate(CLIPS):
        soundfile.write(tmp_path / f"meetings/{index}.wav", clip, RATE, "FLOAT")
    texts = tfasr.Recognizer(shutil.copy(folder / "model.keras", tmp_path)).transcribe(CLIPS, sample_rate=RATE)
    result = python("example.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(transcript.text for transcript in texts)
    assert result.stdout.splitlines() == [f"meetings/{index}.wav {text}" for index, text in enumerate(texts)]
