"""Whole runs of a recipe."""

import json
import re
import shutil
import signal
import subprocess
import sys

import keras
import pytest
import tensorflow as tf
import yaml
from typer.testing import CliRunner

import tfasr
from tests.support import ROOT, TINY_TRANSDUCER, assert_close, python, write_recipe
from tfasr import cli, training
from tfasr.config.recipe import read_recipe
from tfasr.data.shards import write_shards
from tfasr.errors import ConfigError, StorageError, TfasrError
from tfasr.training import assembly
from tfasr.training.run_folder import open_run

pytestmark = pytest.mark.slow

SETTINGS = {
    "training": {
        "epochs": 3,
        "accumulate_steps": 2,
        "ema_decay": 0.9,
        "training_wer": True,
        "freeze_encoder_steps": 1,
        "checkpoints": {"every_steps": 1, "keep": 4},
        "log": {"every_steps": 1, "profile_steps": [2, 2]},
    },
    "decoding": {"train_lm": {"order": 2}},
}


@pytest.fixture(scope="module")
def finished(tones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    (folder / "empty.jsonl").write_text("")
    sets = {"validation": {"near": str(tones), "none": str(folder / "empty.jsonl")}}
    recipe = write_recipe(folder / "recipe.yaml", tones, data=sets, **SETTINGS)
    training.train(recipe)
    return recipe, folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "run")


def summaries(run_dir):
    found = {}
    for file in (run_dir / "tensorboard").glob("events.*.v2"):
        for event in tf.compat.v1.train.summary_iterator(str(file)):
            for value in event.summary.value:
                found.setdefault(value.tag, {})[event.step] = tf.make_ndarray(value.tensor).item()
    return found


def test_a_run_leaves_all_that_it_promises(finished):
    _, run = finished
    names = {"config.yaml", "train.log", "history.jsonl", "tensorboard", "checkpoints", "best.keras", "last.keras"}
    assert {path.name for path in run.iterdir()} - {".lock"} == names
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["encoder"]["feed_forward_ratio"] == 4
    log = (run / "train.log").read_text()
    assert all(words in log for words in ("empty.jsonl is empty", "s of audio a second", "% reading", "at step 6"))
    assert "Trying the costliest validation batch" in log
    assert re.search(r"Training on [CG]PU:0.*, in float32", log.splitlines()[0])
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    board = summaries(run)
    assert board["validation/near_wer"] == pytest.approx({row["step"]: row["val_near_wer"] for row in history})
    assert board["validation/best_score"][6] == pytest.approx(min(row["val_near_wer"] for row in history))
    for tag in (
        "loss",
        "wer",
        "learning_rate_encoder",
        "learning_rate_heads",
        "gradient_norm",
        "loss_scale",
        "skipped_steps",
    ):
        assert sorted(board[f"train/{tag}"]) == [1, 2, 3, 4, 5, 6]
    assert board["samples"][6].startswith(b"    truth: a\n    heard:")
    assert list(run.glob("tensorboard/plugins/profile/*/*.pb"))
    best = tfasr.load(run)
    assert (best.compiled, best.beam_size, best.decoding.lm.endswith("ngram.arpa")) == (False, 8, True)


def test_a_run_killed_inside_a_checkpoint_write_ends_with_the_same_weights(finished, tmp_path):
    recipe, unbroken = finished
    arguments = ["train", "-c", str(recipe), "-o", f"run_dir={tmp_path}"]
    script = f"""
import os, sys
from tfasr.cli import main
from tfasr.training import checkpoint_files
write = checkpoint_files.append_state
checkpoint_files.append_state = lambda at, state: os.kill(os.getpid(), 9) if "04.keras" in at else write(at, state)
sys.argv[1:] = {arguments}
main()
"""
    assert python("-c", script).returncode == -signal.SIGKILL
    resumed = python("-m", "tfasr", *arguments)
    assert (resumed.returncode, resumed.stdout) == (0, "")
    assert "Resuming from step 3" in resumed.stderr
    noise = re.findall(r".*(?:absl|cuda|XLA|oneDNN|\.py\b).*", resumed.stderr)
    if int(tf.__version__.split(".")[1]) < 22:  # its notices of the first XLA compilation obey no log level
        noise = [line for line in noise if not re.search("XLA service|using XLA!|absl::InitializeLog", line)]
    assert not noise
    for name in ("last.keras", "best.keras"):
        assert_close(tfasr.load(tmp_path / name).get_weights(), tfasr.load(unbroken / name).get_weights())
    assert all(path.suffix == ".keras" for path in (tmp_path / "checkpoints").iterdir())


def test_resuming_from_a_chosen_checkpoint_says_what_changed_and_records_a_fault(copy, caplog):
    def fail(*_):
        raise RuntimeError("<b>broken</b>")

    with pytest.raises(RuntimeError):
        training.train(
            copy / "config.yaml",
            [f"run_dir={copy}", "training.epochs=4", "training.validation.max_batches=1"],
            resume_from=copy / "checkpoints/step-00000004.keras",
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fail)],
        )
    assert "training.epochs: 3 -> 4" in caplog.text
    assert "the best score and the patience start anew" in caplog.text
    assert "Resuming from step 4" in caplog.text
    assert {path.name for path in copy.glob("set_aside/*/*")} == {
        "best.keras",
        "step-00000005.keras",
        "step-00000006.keras",
    }
    assert b"\n    RuntimeError: <b>broken</b>" in summaries(copy)["exception"][6]


@pytest.mark.parametrize(
    "change",
    [
        "model.encoder.width=32",
        "seed=1",
        "tokenizer.type=sentencepiece",
        "training.optimizer.type=sgd",
        "training.encoder_optimizer.type=adam",
    ],
)
def test_what_cannot_change_is_refused(finished, copy, change):
    before = (copy / "config.yaml").read_text()
    with pytest.raises(ConfigError, match=f"cannot change: {change.split('=')[0]}"):
        training.train(finished[0], [f"run_dir={copy}", change])
    assert (copy / "config.yaml").read_text() == before


def test_a_noisy_transducer_with_batch_norm_resumes_exactly_from_shards(tones, tmp_path):
    write_shards(tfasr.Manifest.read(tones), tmp_path / "shards", shard_seconds=2)
    transducer = {**TINY_TRANSDUCER, "dropout": 0.1, "noise_from_step": 0}
    recipe = write_recipe(
        tmp_path / "a.yaml",
        tmp_path / "shards",
        model={"encoder": {"norm": "batch"}, "heads": {"transducer": transducer}},
        data={"validation": None},
        training={"steps": 3, "accumulate_steps": 2, "checkpoints": {"every_steps": 1}},
    )
    averages = [training.MovingAverage(decay=0.1) for _ in range(2)]  # as a user's own stateful callback
    unbroken = training.train(recipe, callbacks=averages[:1])
    first = tmp_path / "run/checkpoints/step-00000001.keras"
    resumed = training.train(recipe, [f"run_dir={tmp_path}/again"], resume_from=first, callbacks=averages[1:])
    assert_close(*(average.get_state()["averages"] for average in averages), 1e-6)
    assert resumed.step == 3
    assert_close(resumed.get_weights(), unbroken.get_weights(), 1e-6)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_the_librispeech_recipes_give_a_model_and_an_optimizer(head):
    recipe = read_recipe(ROOT / f"configs/librispeech_{head}.yaml")
    assert getattr(recipe.model.resolve().heads, head)
    assert float(assembly.build_optimizer(recipe.training, width=240, last_step=10**6).learning_rate) > 0


def test_two_runs_cannot_share_a_folder(finished, copy):
    with open_run(str(copy), writes=True), pytest.raises(StorageError, match="Another run is using"):
        training.train(finished[0], [f"run_dir={copy}"])


def test_a_dry_run_of_fine_tuning_writes_nothing(finished, tones, tmp_path):
    recipe = write_recipe(
        tmp_path / "a.yaml", tones, model={"init_from": str(finished[1])}, tokenizer={"type": "sentencepiece"}
    )
    model = training.train(recipe, dry_run=True)
    assert isinstance(model.tokenizer, tfasr.SentencePieceTokenizer)
    assert_close(model.encoder.get_weights(), tfasr.load(finished[1]).encoder.get_weights(), 0)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["training.monitor=val_wre"], "Did you mean 'val_wer'"),
        (["training.devices=[GPU:7]"], "asks for GPU:7, but TensorFlow sees"),
        (["training.strategy=multi_worker"], "TF_CONFIG"),
        (["training.strategy=tpu"], "TPU_NAME"),
        (["decoding.head=transducer"], "only ctc"),
    ],
)
def test_faults_show_before_step_one(changes, message, tones, tmp_path, monkeypatch):
    monkeypatch.delenv("TPU_NAME", raising=False)
    with pytest.raises(ConfigError, match=message):
        training.train(write_recipe(tmp_path / "a.yaml", tones), changes, dry_run=True)


def test_a_missing_validation_set_is_named_before_the_model_is_loaded(tones, tmp_path):
    recipe = write_recipe(tmp_path / "a.yaml", tones)
    with pytest.raises(TfasrError, match=r"dve\.jsonl"):
        training.train(recipe, ["model={init_from: absent.keras}", "data.validation=dve.jsonl"], dry_run=True)


def test_the_average_and_inspect_commands(finished, tmp_path):
    run, out = str(finished[1]), str(tmp_path / "mean.keras")
    assert (
        "step-00000005.keras, step-00000006.keras"
        in CliRunner().invoke(cli.app, ["average", run, "-o", out, "--steps", "5-6"]).stdout
    )
    model = tfasr.load(out)
    assert not model.compiled
    shown = yaml.safe_load(CliRunner().invoke(cli.app, ["inspect", out, "--weights"]).stdout)
    assert shown["parameters"]["total"] == model.count_params()
    kernel = model.heads["ctc"].get_weights()[0]
    expected = {
        "shape": [16, 6],
        "mean": pytest.approx(kernel.mean(), rel=1e-3),
        "deviation": pytest.approx(kernel.std(), rel=1e-3),
    }
    assert shown["weights"]["heads/ctc_head/projection/kernel"] == expected
    assert yaml.safe_load(CliRunner().invoke(cli.app, ["inspect", run]).stdout)["run"]["training"]["epochs"] == 3


def test_the_demo_goes_from_its_corpus_to_an_export(tmp_path):
    small = ["training.steps=2", "model.encoder.blocks=1", "model.encoder.width=16"]
    result = CliRunner().invoke(cli.app, ["demo", str(tmp_path), *(f"--override={each}" for each in small)])
    assert result.exit_code == 0, result.exception
    assert "40 unseen sentences of synthetic speech" in result.stdout
    assert result.stdout.count("heard:") == 5
    assert (tmp_path / "saved_model/saved_model.pb").exists()
    assert sum(path.stat().st_size for path in (ROOT / "tfasr/demo").rglob("*")) < 3e6


def test_help_and_bad_input_need_no_tensorflow_and_show_no_traceback():
    command = [sys.executable, "-X", "importtime", "-m", "tfasr"]
    helped = subprocess.run([*command, "--help"], capture_output=True, text=True, cwd=ROOT)
    refused = subprocess.run([*command, "train", "-c", "no.yaml"], capture_output=True, text=True, cwd=ROOT)
    assert (helped.returncode, refused.returncode) == (0, 1)
    assert "tensorflow" not in helped.stderr + refused.stderr
    assert "Traceback" not in refused.stderr
    assert "Error: " in refused.stderr


def test_a_finished_run_says_which_limit_to_raise(finished, copy):
    assert "already finished" not in (copy / "train.log").read_text()
    training.train(finished[0], [f"run_dir={copy}"])
    assert re.search(r"already finished, at step 6\..* raise training\.epochs\.", (copy / "train.log").read_text())
