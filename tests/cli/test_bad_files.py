"""Every file argument of every command, given every kind of bad file, answers with one message that names it."""

import functools
import gzip
import os
import re
import shutil
import sys
import typing
from pathlib import Path

import keras
import pytest
import soundfile

import tfasr
from tests import support
from tfasr import cli
from tfasr.cli.decoding_flags import FLAGS
from tfasr.language_models import NeuralLmSettings, neural, train_ngram
from tfasr.language_models.neural_training import build_network, named_weights

pytestmark = pytest.mark.slow

# For each command: a line that works, and for each file parameter what it takes and the line with `@` in its place.
DECODING = {"lm": ("lm", "--lm @"), "phrases": ("phrases", "--phrases @")}
COMMANDS = {
    "demo": {"run_dir": ("out folder", "@")},
    "train": {
        "config": ("recipe", "-c @"),
        "resume_from": ("checkpoint", "-c recipe.yaml --resume-from @"),
        "overrides run_dir": ("out folder", "-c recipe.yaml -o run_dir=@"),
        "overrides run_dir dry": ("out folder", "-c recipe.yaml -o run_dir=@ --dry-run"),
        "overrides data.train": ("data", "-c recipe.yaml -o data.train=@"),
        "overrides model.init_from": ("model", "-c recipe.yaml -o tokenizer=null -o model.init_from=@"),
        "overrides decoding.lm": ("lm", "-c recipe.yaml -o decoding.lm=@"),
    },
    "evaluate": {
        "model": ("model or export", "@ all.jsonl --output out/hyps.jsonl"),
        "data": ("data", "model.keras @"),
        "output": ("out file", "model.keras all.jsonl --output @"),
        "baseline": ("model or hypotheses", "model.keras all.jsonl --baseline @"),
        "report": ("out file", "model.keras all.jsonl --report @"),
        **{name: (kind, f"model.keras all.jsonl {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "transcribe": {
        "model": ("model or export", "@ 0.wav --output-dir out"),
        "audio": ("recordings", "model.keras @ --output-dir out"),
        "audio streamed": ("recordings", "streaming.keras @ --stream"),
        "output_dir": ("out folder", "model.keras 0.wav --output-dir @"),
        **{name: (kind, f"model.keras 0.wav {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "serve": {
        "model": ("model or export", "@ --port 0"),
        **{name: (kind, f"model.keras --port 0 {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "align": {
        "model": ("model", "@ 0.wav said.txt"),
        "audio": ("audio", "model.keras @ said.txt"),
        "transcript": ("text", "model.keras 0.wav @"),
    },
    "score": {
        "ref": ("transcripts", "@ all.jsonl"),
        "hyp": ("transcripts", "all.jsonl @"),
        "baseline": ("transcripts", "all.jsonl all.jsonl --baseline @"),
    },
    "export": {
        "model": ("model", "@ out/1"),
        "out": ("out export", "model.keras @"),
        "data": ("data", "model.keras out/1 --data @"),
        **{name: (kind, f"model.keras out/1 {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "average": {
        "sources": ("model", "@ model.keras -o out/mean.keras"),
        "sources run": ("run", "@ -o out/mean.keras"),
        "output": ("out file", "model.keras model.keras -o @"),
        "data": ("data", "model.keras model.keras -o out/mean.keras --data @"),
    },
    "inspect": {"model": ("model", "@")},
    "benchmark": {
        "model": ("model or export", "@ all.jsonl --profile out"),
        "data": ("data", "model.keras @"),
        "profile": ("out folder", "model.keras all.jsonl --profile @"),
        **{name: (kind, f"model.keras all.jsonl {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "centers": {
        "model": ("model", "@ all.jsonl out/centers.npz"),
        "data": ("data", "model.keras @ out/centers.npz"),
        "out": ("out file", "model.keras all.jsonl @"),
    },
    "data label": {
        "model": ("model or export", "@ 0.wav --output out/clips.jsonl"),
        "audio": ("recordings", "model.keras @ --output out/clips.jsonl"),
        "output": ("out file", "model.keras 0.wav --output @"),
        **{name: (kind, f"model.keras 0.wav --output out/a.jsonl {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "data cut": {
        "model": ("model or export", "@ 0.wav said.txt --output out/clips.jsonl"),
        "audio": ("audio", "model.keras @ said.txt --output out/clips.jsonl"),
        "transcript": ("text", "model.keras 0.wav @ --output out/clips.jsonl"),
        "output": ("out file", "model.keras 0.wav said.txt --output @"),
        **{name: (kind, f"model.keras 0.wav said.txt --output a {flag}") for name, (kind, flag) in DECODING.items()},
    },
    "data split": {"data": ("data", "@ out"), "folder": ("out folder", "all.jsonl @")},
    "data convert": {"data": ("data", "@ out/all.jsonl"), "output": ("out file", "all.jsonl @")},
    "data check": {
        "data": ("data", "all.jsonl @"),
        "config": ("recipe", "-c @"),
        "override data.validation": ("data", "-c recipe.yaml -o data.validation=@"),
        "model": ("model", "all.jsonl --model @"),
    },
    "data download": {"folder": ("out folder", "fsdd @ --mirror http://127.0.0.1")},
    "data shard": {"data": ("data", "@ out"), "folder": ("out folder", "all.jsonl @")},
    "lm train": {
        "text": ("sentences", "@ out/lm.arpa"),
        "out": ("out file", "said.txt @"),
        "model": ("model or export", "said.txt out/lm.arpa --model @"),
        "dev": ("sentences", "said.txt out/lm.arpa --dev @"),
    },
    "lm tune": {
        "model": ("model", "@ all.jsonl --save out/tuned.keras"),
        "data": ("data", "model.keras @"),
        "save": ("out file", "model.keras all.jsonl --save @"),
        **{name: (kind, f"model.keras all.jsonl {flag}") for name, (kind, flag) in DECODING.items()},
    },
}
NOT_FILES = {
    "demo": "overrides",  # as for train
    "evaluate": "by normalize",
    "transcribe": "channel part",
    "serve": "host api_key allow_origin",
    "align": "text",
    "score": "by normalize",
    "average": "steps",
    "benchmark": "parts",
    "data label": "channel",
    "data split": "by",
    "data download": "name part mirror",
    "lm train": "normalize",
    "lm tune": "lm_weights word_bonuses phrase_boosts",
}

MODELS = ["model.keras", "step-00000001.keras", "run/best.keras", "hub/config.json", "hub/model.safetensors"]
MODELS += ["hub/vocab.json", "model.tflite", "model.onnx", "serving/saved_model.pb", "serving/assets.extra/tfasr.json"]
MODELS += ["serving/variables/variables.data-00000-of-00001"]
EXPORTS = ["model.tflite", "model.onnx", "serving"]
# For each kind: the good files to spoil, and whole files of other kinds. Cut short, plain text is still plain text.
INPUTS = {
    "model": (MODELS, [*EXPORTS, "all.jsonl", "0.wav", "lm.neural"]),
    "model or export": (MODELS, ["all.jsonl", "0.wav", "lm.neural"]),
    "model or hypotheses": (["model.keras", "all.jsonl"], ["0.wav", "lm.neural"]),
    "run": (["run/checkpoints/step-00000001.keras"], ["serving", "hub", "all.jsonl"]),
    "checkpoint": (["step-00000001.keras"], ["model.keras", "run", "recipe.yaml"]),
    "recipe": (["recipe.yaml"], ["all.jsonl", "said.txt", "model.keras", "0.wav"]),
    "data": (["all.jsonl", "all.csv.gz"], ["said.txt", "recipe.yaml", "lm.arpa", "model.keras", "0.wav", "serving"]),
    "audio": (["0.wav", "0.flac"], ["all.jsonl", "model.keras"]),
    "recordings": (["0.wav", "0.flac"], ["said.txt", "model.keras"]),
    "lm": (["lm.arpa", "lm.arpa.gz", "lm.neural"], ["said.txt", "model.keras", "hub/model.safetensors"]),
    "phrases": (["said.txt.gz"], ["all.jsonl", "lm.arpa", "model.keras", "0.wav"]),
    "text": (["said.txt.gz"], ["all.jsonl", "lm.arpa", "model.keras", "0.wav"]),
    "sentences": (["said.txt.gz", "all.jsonl"], ["lm.arpa", "model.keras", "0.wav"]),
    "transcripts": (["all.jsonl", "all.csv.gz"], ["lm.arpa", "model.keras", "0.wav"]),
}
_UNWRITABLE = ["said.txt/new.keras", f"new/{'x' * 300}.keras"]
OUTPUTS = {
    "out file": [*_UNWRITABLE, "folder.keras"],
    "out folder": [*_UNWRITABLE, "said.txt"],
    "out export": [*_UNWRITABLE, "said.txt", "run", "said.txt/new.onnx"],
}
FAULTS = {
    "missing": lambda path, content: None,
    "empty": lambda path, content: path.touch(),
    "truncated": lambda path, content: path.write_bytes(content[: 30 if path.suffix == ".wav" else len(content) // 2]),
    "junk": lambda path, content: path.write_bytes(bytes(range(256)) * 8),
    "folder": lambda path, content: path.mkdir(),
}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """A folder with one good file of every kind."""
    folder = tmp_path_factory.mktemp("good")
    manifest = support.write_tones(folder, ["a", "b c", "ab"])
    soundfile.write(folder / "0.flac", *soundfile.read(folder / "0.wav"))
    (folder / "said.txt").write_text("a\n")
    (folder / "said.txt.gz").write_bytes(gzip.compress(b"a b c\n" * 9))
    (folder / "all.csv.gz").write_bytes(gzip.compress(b"audio_filepath,text\n0.wav,a\n1.wav,b c\n"))
    (folder / "folder.keras").mkdir()
    for name in ("lm.arpa", "lm.arpa.gz"):
        train_ngram(support.TEXTS, folder / name, order=2)
    network = NeuralLmSettings(type="transformer", width=4, layers=1)
    weights = named_weights(build_network(network, support.TOKENIZER.vocab_size))
    neural.NeuralLm(network, neural.vocabulary_digest(support.TOKENIZER), weights).save(folder / "lm.neural")

    model = support.tiny_model()
    model.save(folder / "model.keras")
    for name in EXPORTS:
        model.export(folder / name)
    streaming = {"streaming": {"chunk_frames": 4}, "front_end": {"mels": 12, "normalization": "fixed"}}
    support.tiny_model(**streaming).save(folder / "streaming.keras")
    shutil.copytree(support.ROOT / "tests/loading/wav2vec2/base", folder / "hub")

    recipe = support.write_recipe(folder / "recipe.yaml", manifest, run_dir="out", training={"epochs": 1})
    tfasr.training.train(recipe, [f"run_dir={folder / 'run'}"])
    (folder / "run/last.keras").unlink()  # or it would stand in for a missing best.keras
    shutil.copy(folder / "run/checkpoints/step-00000001.keras", folder)
    return folder


@pytest.fixture(scope="module")
def spoiled(good):
    """Gives the paths of a good file with each fault. A file inside a folder spoils a copy of that folder."""

    def spoil(name):
        top = Path(name).parts[0]
        for fault, write in FAULTS.items():
            copy = good / fault / name.replace("/", "-")
            if not copy.exists():
                copy.mkdir(parents=True)
                if top != name:
                    shutil.copytree(good / top, copy / top)
                    (copy / name).unlink()
                write(copy / name, (good / name).read_bytes())
            yield str((copy / top).relative_to(good))

    return spoil


@pytest.fixture(scope="module")
def load_once():
    """Loading the good model for each of its bad companions would be most of this file's time."""
    return functools.cache(keras.saving.load_model)


@pytest.fixture
def fault_in(good, load_once, monkeypatch, capfd):
    """Runs a line as the installed command does, and says what is wrong with its answer, if anything."""
    monkeypatch.chdir(good)
    monkeypatch.setattr(cli, "silence_libraries", lambda: None)
    monkeypatch.setattr(keras.saving, "load_model", load_once)
    # Reached only by a command that has begun its long work.
    monkeypatch.setattr("tfasr.corpora.Utterance.read", lambda *_, **__: pytest.fail("the corpus is being read"))
    monkeypatch.setattr("tfasr.corpora.downloads.fetch_and_unpack", lambda *_, **__: pytest.fail("it downloads"))

    def run(line, path):
        monkeypatch.setattr(sys, "argv", ["tfasr", *line.replace("@", path).split()])
        before = set(os.listdir())
        capfd.readouterr()
        with pytest.raises(BaseException) as ended:
            cli.main()
        printed, message = capfd.readouterr()
        message = re.sub(r"\ATraining on .*\n", "", message)  # a run's first line
        left = {each.as_posix() for name in set(os.listdir()) - before for each in (Path(name), *Path(name).rglob("*"))}
        if line.startswith("train"):  # a run makes its folder first, and keeps its log
            left -= {"new", "out", "out/.lock", "out/train.log"}
        for name in ("new", "out"):
            shutil.rmtree(name, ignore_errors=True)
        if ended.type is not SystemExit or ended.value.code != 1:
            return f"ends with {ended.value!r}"
        if printed or len(message.splitlines()) != 1 or not message.startswith("Error: ") or path not in message:
            return f"prints {printed!r} and {message!r}"
        return f"leaves {left}" if left else None

    return run


@pytest.mark.parametrize(("command", "name"), [(command, name) for command in COMMANDS for name in COMMANDS[command]])
def test_a_bad_file_gets_one_message_that_names_it(spoiled, fault_in, command, name):
    kind, line = COMMANDS[command][name]
    if kind in OUTPUTS:
        paths = OUTPUTS[kind]
    else:
        names, others = INPUTS[kind]
        paths = [path for each in names for path in spoiled(each)] + [f"./{each}" for each in others]
    faults = [f"{path}: {fault}" for path in paths if (fault := fault_in(f"{command} {line}", path))]
    assert not faults, "\n".join(faults)


def test_the_sweep_covers_every_parameter_that_could_be_a_file():
    def walk(app, words):
        for group in app.registered_groups:
            yield from walk(group.typer_instance, [*words, group.name])
        for command in app.registered_commands:
            for name, hint in typing.get_type_hints(command.callback).items():
                if re.search(r"\b(str|Path|File\w*)\b", repr(hint)):
                    yield " ".join([*words, command.name or command.callback.__name__]), name

    swept = {(command, name.split()[0]) for command in COMMANDS for name in COMMANDS[command]}
    excused = {(command, name) for command, names in NOT_FILES.items() for name in names.split()}
    settings = FLAGS.keys() - DECODING.keys()
    assert {(command, name) for command, name in walk(cli.app, []) if name not in settings} == swept | excused
