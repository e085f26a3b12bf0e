"""Commands that read from a server which demands a password and a signature, and write neither down."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from tests import support
from tfasr import cli
from tfasr.language_models import train_ngram

pytestmark = pytest.mark.slow

SECRET = "hunter2"


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    support.write_tones(folder, ["a", "b c", "ab"])
    support.tiny_model().save(folder / "model.keras")
    train_ngram(support.TEXTS, folder / "lm.arpa", order=2)
    return folder


@pytest.fixture
def url(hosted, serve):
    """Gives a file's signed address. `signed.jsonl` lists signed recordings without ids, and one that is missing."""

    def answer(method, path, headers, body):
        name, _, query = path[1:].partition("?")
        if SECRET not in query or "Authorization" not in headers:
            return 403, {}, b""
        return (200, {}, (hosted / name).read_bytes()) if (hosted / name).is_file() else (404, {}, b"")

    def sign(name, signature="a"):
        return f"{server}/{name}?sig=a/{SECRET}{signature}&se={SECRET}"

    server = serve(answer).replace("://", f"://ann:{SECRET}@")
    rows = [
        {"audio_filepath": sign(f"{name}.wav", str(name)[0]), "text": "a", "page": sign("")}
        for name in (0, 1, 2, "gone\x1b")
    ]
    support.write_manifest(hosted / "signed.jsonl", rows)
    return sign


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in an empty folder, and checks all that it printed and wrote."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "silence_libraries", lambda: None)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["tfasr", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = "".join(capfd.readouterr())
        assert ended.value.code == status, printed
        assert SECRET not in printed and "\x1b" not in printed, printed
        assert not [path for path in tmp_path.rglob("*") if SECRET.encode() in bytes(path) + content(path)]
        return printed

    return run


def content(path):
    if path.suffix != ".keras":
        return path.read_bytes() if path.is_file() else b""
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def test_recognition(url, run):
    model, data = url("model.keras"), url("signed.jsonl")
    printed = run(f"evaluate {model} {data} --output hyps.jsonl --report page.html --by page --no-loss")
    assert r"Skipping gone\x1b" in printed and "/signed.jsonl</title>" in Path("page.html").read_text(encoding="utf-8")
    row = json.loads(Path("hyps.jsonl").read_text().splitlines()[0])
    assert row["id"] == "0" and row["audio_filepath"].endswith("/0.wav")
    assert json.loads(run(f"score {data} hyps.jsonl --json --by page").splitlines()[0])["utterances"] == 3
    assert run(f"transcribe {model} {url('1.wav')} --format ctm").startswith("1 1 ")
    run(f"transcribe {model} {url('1.wav')} {url('gone.wav')} --format json --output-dir out", status=1)
    run(f"average {model} -o mean.keras")
    assert "password or signature" in run(f"inspect {model.partition('?')[0]}", status=1)


def test_corpora(url, run, hosted):
    data = url("signed.jsonl")
    assert "4 addresses are written without" in run(f"data convert {data} all.jsonl")
    run(f"data check {data}", status=1)
    run(f"data check {data} --json", status=1)
    run(f"data shard {data} shards")
    run(f"lm train {data} lm.arpa --dev {data}")
    run(f"lm train {data} lm.arpa --dev {data} --json")
    for name, text in {"list.jsonl": json.dumps([[url("0.wav")]]), "list.csv": url("0.wav")}.items():
        (hosted / name).write_text(text)  # messages quote a shortened line, which must be shortened last
        run(f"data check {url(name)}", status=1)


def test_a_run_resumes_with_renewed_signatures(url, run, hosted):
    def train(signature, epochs):
        data = url("signed.jsonl", signature)
        recipe = {
            "run_dir": "run",
            "model": {"init_from": url("model.keras", signature)},
            "data": {"train": data, "validation": data, "batch_size": 3},
            "decoding": {"lm": url("lm.arpa", signature)},
            "training": {"epochs": epochs},
        }
        (hosted / "recipe.yaml").write_text(json.dumps(recipe))
        return run(f"train -c {url('recipe.yaml', signature)}")

    Path("run").mkdir()
    Path("run/config.yaml").write_text("# typed")
    train("old", 1)
    printed = train("new", 2)
    assert "Changed since the checkpoint: training.epochs: 1 -> 2." in printed and "Finished at step 2" in printed
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["init_from"].endswith("/model.keras")
    assert [path.read_text() for path in Path("run").glob("*.bak")] == ["# typed"]

    shutil.rmtree("run/checkpoints")
    assert "would be overwritten" in run("train -c run/config.yaml -o model.init_from=run", status=1)
