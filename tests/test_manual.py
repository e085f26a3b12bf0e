"""The manual's examples run as they are written, on tiny models and stand-ins for the files that they name."""

import functools
import json
import os
import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import fsspec
import numpy as np
import pytest
import soundfile
import typer
from typer.testing import CliRunner

import tfasr
from scripts.reference import surface
from tests.support import RATE, ROOT, TEXTS, TINY, tiny_model, write_manifest, write_tones
from tfasr.cli import app
from tfasr.config.model import PRESETS, merged
from tfasr.config.recipe import Recipe, read_recipe
from tfasr.config.yaml_files import read_yaml
from tfasr.language_models import train_ngram

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_ELSEWHERE = ["running-exports.md"]  # by tests/exporting/test_manual.py, with no tfasr to import
TUTORIAL = ROOT / "docs/adapting.md"
# These are run by tests/test_own_models.py, tests/server and tests/corpora/test_downloads.py.
RUN_BY_OTHER_TESTS = re.compile(r"--import|serve|data download")
SLOW = re.compile(r"train|export|transcribe model.onnx|average runs/|benchmark .*--profile")
RUN_SLOW = bool(os.environ.get("TFASR_WHOLE_MANUAL"))  # by scripts/checks/manual.sh
SHORT_RUN = ["training.epochs=2", "training.steps_per_epoch=1", "training.checkpoints.keep_best=5"]
SMALLEST_RECIPE = {"run_dir": "run", "data": {"train": "train.jsonl"}, "training": {"epochs": 1}}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub("```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def command_lines(page):
    """The arguments of each `tfasr` in the shell examples, without comments and redirections."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("RECIPE", "fsdd_ctc")
    found = re.findall(r"(?:^|\| |&& )(?:python -m )?tfasr ([^>|&\n]*)", lines, re.MULTILINE)
    return [shlex.split(off_the_cloud(line), comments=True) for line in found]


def off_the_cloud(text):
    return re.sub(r"\b(s3|gs)://", "memory://manual-", text)


def on_pages(having=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(having, PAGES)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    rows = [json.loads(line) for line in write_tones(folder, TEXTS[-4:]).read_text().splitlines()]
    rows = [{**row, "speaker": "ana"} for row in rows]
    for name in ("train", "dev", "test", "old_hyps"):
        write_manifest(folder / f"{name}.jsonl", rows)
        place(f"{name}.csv").write_text("path,text\n" + "".join(f"{r['audio_filepath']},{r['text']}\n" for r in rows))
    place("transcripts.tsv").write_text("PATH\tDURATION\tTRANSCRIPT\n0.wav\t0.65\ta b\n")
    tfasr.Manifest.read(folder / "test.jsonl").write(place("data/CORPUS/test.jsonl"))
    for name in ("train", "dev"):
        tfasr.Manifest.read(folder / "test.jsonl").write(place(f"data/fsdd/{name}.jsonl"))
    shutil.copy(folder / "test.csv", folder / "new.csv")
    shutil.copy(folder / "transcripts.tsv", folder / "dev.tsv")
    place("cv-corpus/en/train.tsv").write_text("client_id\tpath\tsentence\tage\nana\t0.wav\ta b\tforties\n")
    shutil.copy(folder / "0.wav", place("cv-corpus/en/clips/0.wav"))
    place("kaldi/data/train/wav.scp").write_text(f"one {folder / '0.wav'}\n")
    place("kaldi/data/train/text").write_text("one a b\n")
    place("recipe.yaml").write_text(json.dumps({**SMALLEST_RECIPE, "model": {"preset": "conformer_tiny"}}))
    for name in ("text.txt", "chapter.txt", "names.txt"):
        place(name).write_text("a b\nc a\n")
    for name in ("lm.arpa", "words.arpa", "other.arpa"):
        train_ngram(TEXTS, folder / name, order=2)

    sound = np.tile(soundfile.read(folder / "0.wav")[0], 2)
    for name in ("clip.wav", "talk.wav", "talk.mp3", "chapter.mp3"):
        soundfile.write(folder / name, sound, RATE)
    soundfile.write(folder / "day.flac", np.stack([sound, sound], 1), RATE)

    tiny_model().save(folder / "model.keras")
    for name in ("a", "b", "tuned", "runs/a/best", "runs/mine/best", "runs/digits/best", "runs/fsdd_ctc/best"):
        shutil.copy(folder / "model.keras", place(f"{name}.keras"))
    streams = tiny_model(streaming={}, front_end={"mels": 12, "normalization": "fixed"})
    streams.save(place("runs/fsdd_streaming/best.keras"))
    for name in ("facebook/wav2vec2-base-960h", "path/to/xls-r"):  # a local folder comes before the Hub
        shutil.copytree(ROOT / "tests/loading/wav2vec2/base", folder / name)
    shutil.copytree(ROOT / "tests/pretrained/parakeet/tdt", folder / "nvidia/parakeet-tdt-0.6b-v3")
    shutil.copytree(ROOT / "tests/pretrained/whisper/multilingual", folder / "openai/whisper-base")
    shutil.copy(folder / "talk.wav", place("meetings/monday/talk.wav"))
    shutil.copytree(ROOT / "configs", folder / "configs")
    return folder


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, TINY)
    bucket = fsspec.filesystem("memory")
    bucket.pipe("manual-bucket/serving/1/saved_model.pb", b"")
    yield
    bucket.rm("manual-bucket", recursive=True)


@on_pages(lambda page: blocks(page, "python") and page.name not in RUN_ELSEWHERE)
def test_python_examples_run(page, workplace, monkeypatch):
    examples = blocks(page, "python")
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.tfasr, module.microphone = tfasr, np.split(np.random.default_rng(0).normal(0, 0.1, 44100), 10)
    for example in examples:
        exec(compile(off_the_cloud(example), page.name, "exec"), vars(module))


@on_pages(functools.partial(blocks, language="yaml"))
def test_yaml_examples_are_valid(page, tmp_path):
    module = types.ModuleType("manual")
    for example in filter(lambda code: "@tfasr.register" in code, blocks(page, "python")):
        exec(example, vars(module))
    for example in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(example)
        Recipe.parse(merged(SMALLEST_RECIPE, read_yaml(tmp_path / "example.yaml")))


@on_pages(command_lines)
def test_commands_parse_and_the_quick_ones_run(page, workplace):
    for arguments in command_lines(page):
        command, rest = typer.main.get_command(app), arguments[2 * (arguments[0] == "--import") :]
        while hasattr(command, "commands"):
            command = command.commands[rest.pop(0)]
        values = command.make_context(" ".join(arguments), rest).params
        if arguments[0] == "train" and page != TUTORIAL:
            read_recipe(values["config"], values["overrides"] or ())
        line = " ".join(arguments)
        if not (RUN_BY_OTHER_TESTS.match(line) or page == TUTORIAL or (SLOW.match(line) and not RUN_SLOW)):
            result = CliRunner().invoke(app, shortened(arguments), input=bytes(8000), catch_exceptions=False)
            assert result.exit_code == 0, f"tfasr {shlex.join(arguments)}\n{result.output}"


def shortened(arguments):
    """A run of two steps, on a stand-in with two blocks."""
    if arguments[0] == "train":
        shutil.rmtree("runs/mine" if "run_dir=runs/mine" in arguments else "runs/fsdd_ctc")
        overrides = SHORT_RUN + ["model.encoder.frozen_blocks=1"] * ("an4_wav2vec2" in arguments)
        return [*arguments, *(f"--override={override}" for override in overrides)]
    return [{"1000-5000": "1-2", "5": "2"}.get(word, word) if arguments[0] == "average" else word for word in arguments]


def test_the_tutorial_runs_from_raw_recordings_to_the_report(workplace):
    """The tiny Parakeet has random weights and two blocks, so its own text is the transcript, and it is never sure."""
    shutil.copy("talk.mp3", "lecture.mp3")
    heard = tfasr.Recognizer("nvidia/parakeet-tdt-0.6b-v3").transcribe("lecture.mp3")
    Path("lecture.srt").write_text(tfasr.format_transcript(heard, "srt"))
    Path("calls.csv").write_text("path,text,speaker\n0.wav,a b,ana\n1.wav,cab,bo\n2.wav,c a,cy\n")
    Path("adapt.yaml").write_text(blocks(TUTORIAL, "yaml")[0].replace("frozen_blocks: 16", "frozen_blocks: 1"))
    for arguments in command_lines(TUTORIAL):
        arguments = ["0" if argument == "0.97" else argument for argument in arguments]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"tfasr {shlex.join(arguments)}\n{result.output}"
    assert "WER before" in Path("report.html").read_text() and Path("serving/2/saved_model.pb").exists()


@on_pages(lambda page: True)
def test_only_public_names_are_taught(page):
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"(?<![\w./])tfasr\.(?!json\b|plugins\b|__version__)([\w.]*\w)", text)
    for package, names in re.findall(r"^from tfasr\.?([\w.]*) import ([\w, ]+)", text, re.MULTILINE):
        named += [f"{package}.{name.strip()}".lstrip(".") for name in names.split(",")]
    public = tuple(f"{name}." for name, _ in surface.public_names())
    assert {name for name in named if name not in tfasr.__all__ and not f"{name}.".startswith(public)} == set()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@on_pages()
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
