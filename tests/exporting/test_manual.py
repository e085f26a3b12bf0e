"""Runs the examples of docs/running-exports.md as they stand."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tfasr

pytestmark = pytest.mark.slow

PAGE, SIGNATURES = (
    (Path(__file__).parents[2] / f"docs/{name}.md").read_text(encoding="utf-8")
    for name in ("running-exports", "signatures")
)
NODE_MODULES = Path(sys.prefix, "node_modules")


def examples(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def folder(exported, babble):
    folder = exported("transducer", "savedmodel").parents[1]
    soundfile.write(folder / "clip.wav", babble(9000), 8000)
    return folder


@pytest.fixture(scope="module")
def text(live, folder):
    text = tfasr.Recognizer(live("transducer")).transcribe(folder / "clip.wav").text
    assert text
    return f"{text}\n"


@pytest.mark.parametrize(
    ("heading", "format"), [("TensorFlow", "savedmodel"), ("LiteRT", "litert"), ("ONNX Runtime, streaming", "onnx")]
)
def test_python_examples(exported, folder, text, run_without, heading, format):
    exported("transducer", format)
    assert run_without(examples(heading)[0], folder, *([] if format == "savedmodel" else ["tensorflow"])) == text


@pytest.mark.parametrize("kind", ["plain", "transducer"])
def test_the_first_onnx_example_takes_any_model(exported, live, babble, run_without, kind):
    folder = exported(kind, "onnx").parent
    soundfile.write(folder / "clip.wav", babble(9000), 8000)
    text = tfasr.Recognizer(live(kind)).transcribe(folder / "clip.wav").text
    assert text and run_without(examples("ONNX Runtime")[0], folder, "tensorflow") == f"{text}\n"


@pytest.mark.skipif(not (NODE_MODULES / "onnxruntime-web").exists(), reason=".ci/run installs onnxruntime-web with npm")
def test_a_streaming_model_runs_whole_in_onnxruntime_web(exported, live, folder, text):
    exported("transducer", "onnx")
    (folder / "node_modules").symlink_to(NODE_MODULES)
    samples = soundfile.read(folder / "clip.wav")[0].tolist()
    vocabulary = [piece.hex() for piece in live("transducer").tokenizer.piece_bytes]
    call = f'console.log(await transcribe("model.onnx", Float32Array.from({samples}), {vocabulary}));'
    (folder / "main.mjs").write_text(examples("ONNX Runtime Web")[0] + call)
    done = subprocess.run(["node", "main.mjs"], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.stdout == text, done.stderr[-2000:]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="the C example needs gcc on Linux")
def test_c_api(folder, text):
    program, command = examples("C")
    (folder / "main.c").write_text(program)
    subprocess.run(command, shell=True, cwd=folder, env={**os.environ, "TF": tf.sysconfig.get_lib()}, check=True)
    wav = SavedModel.FromString((folder / "serving/1/saved_model.pb").read_bytes()).meta_graphs[0].signature_def["wav"]
    arguments = [folder / "a.out", wav.inputs["wav"].name, wav.outputs["text"].name]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.stdout == text, done.stderr


def test_the_tables_name_every_input_and_output(exported):
    model = tf.saved_model.load(str(exported("transducer", "savedmodel")))
    for name, signature in model.signatures.items():
        for each in (name, *signature.structured_input_signature[1], *signature.structured_outputs):
            assert f"`{each.removeprefix('next_')}`" in SIGNATURES
