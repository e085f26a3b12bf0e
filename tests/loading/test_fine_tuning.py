"""The wav2vec 2.0 recipe, on the tiny checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import tfasr
from tests.support import assert_close, values
from tfasr.config.recipe import read_recipe
from tfasr.training import train
from tfasr.training.assembly import build_model

pytestmark = pytest.mark.slow

BASE = Path(__file__).parent / "wav2vec2/base"
RECIPE = Path(__file__).parents[2] / "configs/an4_wav2vec2.yaml"


@pytest.fixture
def overrides(tmp_path):
    soundfile.write(tmp_path / "clip.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 16000)
    rows = [json.dumps({"id": text, "audio_filepath": "clip.wav", "text": text}) for text in ("ab c", "cab")]
    (tmp_path / "data.jsonl").write_text("\n".join(rows))
    data = [f"data.{part}={tmp_path / 'data.jsonl'}" for part in ("train", "validation")]
    return [*data, f"run_dir={tmp_path / 'run'}", "model.encoder.frozen_blocks=1", "training.steps_per_epoch=12"]


def test_the_recipe_trains_the_top_blocks_only_and_the_result_exports(overrides, tmp_path):
    train(RECIPE, [*overrides, f"model.init_from={BASE}"])
    before, after = tfasr.load(BASE), tfasr.load(tmp_path / "run")
    assert after.tokenizer == before.tokenizer
    pairs = zip(before.weights, after.weights, strict=True)
    moved = {id(new) for old, new in pairs if (old.numpy() != new.numpy()).any()}
    assert moved == set(map(id, after.encoder.blocks[1].weights + after.heads["ctc"].weights))

    after.export(tmp_path / "export")
    live, exported = (tfasr.Recognizer(each).transcribe(tmp_path / "clip.wav") for each in (after, tmp_path / "export"))
    assert exported.text == live.text != ""


def test_a_checkpoint_without_a_head_takes_a_new_vocabulary(overrides, tmp_path):
    folder = shutil.copytree(BASE, tmp_path / "headless", ignore=shutil.ignore_patterns("vocab.json"))
    model = build_model(read_recipe(RECIPE, [*overrides, f"model.init_from={folder}", "tokenizer.type=characters"]))
    assert model.tokenizer.pieces == ("", "", " ", "a", "b", "c")
    np.testing.assert_array_equal(
        model.encoder.projection.kernel.numpy(), tfasr.load(BASE).encoder.projection.kernel.numpy()
    )


def test_a_run_with_dropout_and_time_masks_resumes_exactly(overrides, tmp_path):
    changes = [
        *overrides,
        f"model.init_from={BASE}",
        "model.encoder.dropout=0.2",
        "model.encoder.time_mask_fraction=0.5",
        "training.steps=4",
        "training.checkpoints={every_steps: 1, keep: 4}",
    ]
    unbroken = train(RECIPE, changes)
    second = tmp_path / "run/checkpoints/step-00000002.keras"
    resumed = train(RECIPE, [*changes, f"run_dir={tmp_path / 'again'}"], resume_from=second)
    assert resumed.step == 4
    assert_close(resumed.get_weights(), unbroken.get_weights(), 1e-7)
    assert_close(values(resumed.optimizer.variables), values(unbroken.optimizer.variables), 1e-5)
    kernels = (model.encoder.blocks[1].expand.kernel.numpy() for model in (resumed, tfasr.load(second)))
    assert np.abs(np.subtract(*kernels)).max() > 1e-5
