"""Runs that start from another model: LoRA, an extended vocabulary, and the untouched model's score."""

import io
import json
import shutil
import zipfile

import numpy as np
import pytest
import sentencepiece

import tfasr
from tests.support import ROOT, TEXTS, assert_close, batch, tiny_model, write_manifest, write_recipe
from tfasr import training
from tfasr.config.recipe import read_recipe
from tfasr.errors import ConfigError, ModelError
from tfasr.tokenizers import ExtendedTokenizer
from tfasr.training.assembly import build_model

pytestmark = pytest.mark.slow

PARAKEET = ROOT / "tests/pretrained/parakeet/tdt"


@pytest.fixture(scope="module")
def lora_run(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    tiny_model(width=64, dropout=0.1, norm="batch").save(folder / "start.keras")
    sections = {
        "training": {
            "ema_decay": 0.9,
            "monitor": "val_loss",
            "recompute_activations": True,
            "early_stopping": {"restore_best_weights": True},
            "checkpoints": {"every_steps": 3, "keep": 9},
        },
        "decoding": {"train_lm": {"order": 2}},
    }
    recipe = write_recipe(folder / "recipe.yaml", tones, **sections)
    overrides = [f"model={{init_from: {folder / 'start.keras'}, lora: {{rank: 1}}}}", "tokenizer=null"]
    return folder, training.train(recipe, overrides)


def test_a_lora_run_has_small_checkpoints_that_load_and_an_ordinary_best_model(lora_run, tmp_path):
    folder, model = lora_run
    best, last, start = (tfasr.load(folder / name) for name in ("run/best.keras", "run/last.keras", "start.keras"))
    assert best.count_params() == start.count_params() and len(best.trainable_weights) == len(start.trainable_weights)
    assert_close(last.get_weights(), model.get_weights(), 0)
    assert last.decoding.lm and last.step == model.step
    assert_close(*([one(batch()[0])["logits"]] for one in (best, model)))
    stored = [
        zipfile.ZipFile(folder / "run" / name).getinfo("model.weights.h5") for name in ("last.keras", "best.keras")
    ]
    assert stored[0].file_size < stored[1].file_size - 2 * start.count_params()
    averaged = training.average(sorted((folder / "run/checkpoints").iterdir())[-2:])
    assert averaged.count_params() == start.count_params()
    with pytest.raises(ModelError, match=r"Copy frozen-\w+\.weights\.h5"):
        tfasr.load(shutil.copy(folder / "run/last.keras", tmp_path))


def test_a_lora_run_resumes_exactly_in_another_folder_without_the_model_that_it_came_from(lora_run, tmp_path):
    folder, unbroken = lora_run
    run = shutil.copytree(folder / "run", tmp_path / "run")
    (folder / "start.keras").rename(folder / "moved.keras")
    try:
        resumed = training.train(
            run / "config.yaml", [f"run_dir={tmp_path / 'new'}"], resume_from=run / "checkpoints/step-00000003.keras"
        )
        with pytest.raises(ConfigError, match=r"model\.lora\.rank: 1 -> 2"):
            training.train(run / "config.yaml", [f"run_dir={run}", "model.lora.rank=2"])
    finally:
        (folder / "moved.keras").rename(folder / "start.keras")
    shutil.rmtree(run)
    assert_close(resumed.get_weights(), unbroken.get_weights(), 0)
    assert_close(tfasr.load(tmp_path / "new/last.keras").get_weights(), unbroken.get_weights(), 0)


def test_best_stays_the_untouched_model_if_training_only_harms_it(tones, tmp_path, caplog):
    (start := tiny_model()).save(tmp_path / "start.keras")
    recipe = write_recipe(tmp_path / "recipe.yaml", tones, training={"monitor": "val_loss", "epochs": 1})
    changes = [
        f"model={{init_from: {tmp_path / 'start.keras'}}}",
        "tokenizer=null",
        "training.optimizer.learning_rate=9",
    ]
    training.train(recipe, changes)
    first, last = map(json.loads, (tmp_path / "run/history.jsonl").read_text().splitlines())
    assert first["step"] == 0 and first["val_loss"] < last["val_loss"]
    assert_close(tfasr.load(tmp_path / "run").get_weights(), start.get_weights(), 0)
    assert "No validation was as good" in caplog.text


def russian(tones, tmp_path):
    rows = [{"audio_filepath": str(tones.parent / "7.wav"), "id": text, "text": text} for text in ("жук", "a ёж")]
    return write_manifest(tmp_path / "russian.jsonl", rows)


@pytest.mark.parametrize("start", [ROOT / "tests/loading/wav2vec2/base", PARAKEET], ids=["ctc", "transducer"])
def test_an_extended_model_says_what_it_said_and_its_new_rows_train_under_lora(start, tones, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", russian(tones, tmp_path))
    model = build_model(read_recipe(recipe, [f"model={{init_from: {start}, lora: {{}}}}", "tokenizer={extend: true}"]))
    old = tfasr.load(start)
    assert model.tokenizer.vocab_size == old.tokenizer.vocab_size + len(model.tokenizer.characters)
    assert model.tokenizer.decode(model.tokenizer.encode("aёжc жук")).lower() == "aёжc жук"
    assert model.tokenizer.encode("a c") == old.tokenizer.encode("a c")
    by_token = [weight for weight in model.weights if model.tokenizer.vocab_size in weight.shape]
    assert len(by_token) >= 2 and all(weight.trainable for weight in by_token)
    model.save(tmp_path / "extended.keras", include_optimizer=False)
    before, after = (
        [result.text for result in tfasr.Recognizer(one).transcribe(tfasr.Manifest.read(tones))]
        for one in (old, tmp_path / "extended.keras")
    )
    assert before == after and any(before)


def test_the_parakeet_recipe_trains_and_fine_tuning_keeps_the_imported_statistics(tones, tmp_path):
    paths = [f"model.init_from={PARAKEET}", f"data.train={tones}", f"data.validation={tones}", f"run_dir={tmp_path}"]
    model = training.train(
        "an4_parakeet", [*paths, "model.lora=null", "model.encoder.frozen_blocks=1", "training.steps=2"]
    )
    for before, after in zip(tfasr.load(PARAKEET).encoder.blocks, model.encoder.blocks, strict=True):
        assert_close(*(block.convolution.norm.get_weights()[2:] for block in (before, after)), 0)
    assert (before.convolution.norm.gamma.numpy() != after.convolution.norm.gamma.numpy()).any()


def test_a_recipe_takes_an_existing_sentencepiece_model_with_its_usual_ids(tones, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=(file := io.BytesIO()), vocab_size=8, minloglevel=2
    )
    (path := tmp_path / "pieces.model").write_bytes(file.getvalue())
    recipe = write_recipe(tmp_path / "recipe.yaml", tones)
    tokenizer = build_model(read_recipe(recipe, [f"tokenizer={{path: {path}}}"])).tokenizer
    theirs = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    np.testing.assert_array_equal(tokenizer.encode("ab x c"), np.add(theirs.encode("ab x c"), 1))
    assert tokenizer.decode(tokenizer.encode("ab x c")) == "ab ⁇ c"
    extended = ExtendedTokenizer.extend(ExtendedTokenizer.extend(tokenizer, ["xy"]), ["z"])
    assert extended.decode(extended.encode("axyb q zx")) == "axyb ⁇ zx" and extended.characters == "xyz"
    with pytest.raises(ConfigError, match=r"recipe\.yaml: This is not a SentencePiece model"):
        build_model(read_recipe(recipe, [f"tokenizer={{path: {recipe}}}"]))


@pytest.mark.parametrize(
    ("value", "message"),
    [("{extend: true}", "model.init_from"), ("{path: a.model, vocab_size: 9}", "'vocab_size' has no use")],
)
def test_settings_that_contradict_each_other_are_refused(tones, tmp_path, value, message):
    with pytest.raises(ConfigError, match=message):
        read_recipe(write_recipe(tmp_path / "recipe.yaml", tones), [f"tokenizer={value}"])
