import dataclasses
import importlib
import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
import soundfile
import tensorflow as tf
from typer.testing import CliRunner

import tfasr
from tests.support import servable_of, tiny_model, write_tones
from tfasr import exporting, storage
from tfasr.cli import app
from tfasr.errors import ConfigError, DataError, ModelError
from tfasr.exporting import onnx_model
from tfasr.inference.runner import pad
from tfasr.loading import load_any
from tfasr.runtime import WHOLE
from tfasr.runtime.formats import MODULES

pytestmark = pytest.mark.slow


class Says(tfasr.BaseModel):
    """Says what `words()` gives when it is traced."""

    def __init__(self, words):
        super().__init__(tfasr.CharacterTokenizer.train(["a"]))
        self.words = words

    def call(self, inputs, training=False):
        return {"logits": tf.zeros([1, 1, 2]), "logits_length": inputs["audio_length"]}

    def recognize(self, inputs):
        return tf.fill(tf.shape(inputs["audio_length"]), self.words())


def said(path):
    return load_any(path).decode(pad([np.zeros(9)]))[0].text


def test_a_failed_check_leaves_nothing_and_spares_the_old_export(tmp_path):
    fickle = Says(lambda: "live" if tf.executing_eagerly() else "traced")
    with pytest.raises(ModelError, match=r"traced.*live.*nothing was written"):
        fickle.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    Says(lambda: "old").export(tmp_path / "out")
    with pytest.raises(ModelError):
        fickle.export(tmp_path / "out")
    assert said(tmp_path / "out") == "old" and len(list(tmp_path.iterdir())) == 1


def test_a_model_that_says_nothing_cannot_pass_with_other_weights(make_model, tmp_path):
    models = [make_model("plain") for _ in range(2)]
    for model, blank in zip(models, (50, 51), strict=True):
        model.heads["ctc"].projection.bias.assign(np.eye(model.tokenizer.vocab_size)[0] * blank)
    servable, other = (servable_of(model) for model in models)
    right, wrong = servable.signatures[WHOLE], other.signatures[WHOLE]
    mixed = dataclasses.replace(right, function=lambda x: (right if tf.executing_eagerly() else wrong).function(x))
    with pytest.raises(ModelError, match="frame_scores that differ from the live model's by 1"):
        exporting.export(
            dataclasses.replace(servable, signatures={WHOLE: mixed}), tmp_path / "out", format="savedmodel"
        )
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_be_traced_is_an_error_of_ours(tmp_path):
    with pytest.raises(ModelError, match="cannot be exported as savedmodel"):
        Says(lambda: tf.constant("a").numpy()).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["memory://exports/1", "ram://exports/1"])
def test_urls(url):
    for words in ("first", "second"):
        Says(lambda words=words: words).export(url)
    assert said(url) == "second"
    storage.remove(url)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out", {"format": "onxx"}, "Did you mean 'onnx'"),
        ("out", {"format": "onnx"}, r"must end in \.onnx"),
        ("out.onnx", {"format": "savedmodel"}, "Give that format"),
        ("out", {"quantize": True}, "cannot be quantized"),
        ("out.tflite", {"signatures": tf.function(abs, input_signature=[tf.TensorSpec([])])}, "for the format saved"),
        ("mine", {}, "is not an export"),
        ("mine/notes.txt", {}, "is not an export"),
    ],
)
def test_refusals_write_nothing(live, tmp_path, name, options, message):
    storage.write_text(tmp_path / "mine/notes.txt", "keep")
    with pytest.raises(ModelError, match=message):
        live("plain").export(tmp_path / name, **options)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "notes.txt"]


@pytest.mark.parametrize("name", ["out.tflite", "out.onnx"])
def test_what_only_a_saved_model_can_hold_is_refused(make_model, live, tmp_path, monkeypatch, name):
    with pytest.raises(ModelError, match="has no text ops"):
        Says(lambda: "a").export(tmp_path / name)
    with pytest.raises(ModelError, match="computes in float16"):
        make_model("plain", dtype="mixed_float16").export(tmp_path / name)
    for package in ("ai_edge_litert", "onnxruntime"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModelError, match=r"pip install 'tfasr\["):
        live("plain").export(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_stored_beam_and_an_unreadable_clip_are_named_and_the_export_stays(tmp_path, caplog):
    manifest, model = write_tones(tmp_path, ["a", "b"]), Says(lambda: "a")
    (tmp_path / "1.wav").write_bytes(b"junk")
    model.decoding = model.decoding.replace(beam_size=4)
    result = model.export(tmp_path / "out", data=manifest).comparison
    assert (result.utterances, result.exported_wer, said(tmp_path / "out")) == (1, 0, "a")
    assert "Leaving clip1 out" in caplog.text and "decodes greedily" in caplog.text and result.stored_wer is None


def test_a_transducer_that_never_gives_a_blank_ends(babble, tmp_path):
    model = tiny_model(["transducer"])
    model.heads["transducer"].joint.bias.assign(np.eye(model.tokenizer.vocab_size)[0] * -1e4)
    model.export(tmp_path / "out")
    (decoded,) = load_any(tmp_path / "out").decode(pad([babble(4000)]))
    assert len(decoded.tokens) == 5 * model.encoder.output_length(4000)


def test_a_mistyped_model_path_writes_nothing(tmp_path):
    result = CliRunner().invoke(app, ["export", str(tmp_path / "bset.keras"), str(tmp_path / "out")])
    assert isinstance(result.exception, ModelError) and "bset.keras" in str(result.exception)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_int8_is_smaller_and_reports_the_wer_that_evaluate_gives(live, babble, tmp_path, format):
    model = live("wide")
    model.save(tmp_path / "model.keras")
    clips = [babble(2000, seed) for seed in range(3)]
    with open(data := tmp_path / "data.jsonl", "w") as file:
        for index, (clip, decoded) in enumerate(zip(clips, model.decode(pad(clips)), strict=True)):
            soundfile.write(tmp_path / f"{index}.wav", clip, 8000, subtype="FLOAT")
            print(json.dumps({"audio_filepath": f"{index}.wav", "text": f"{decoded.text} b"}), file=file)
    small = tmp_path / ("small.onnx" if format == "onnx" else "small.tflite")
    arguments = ["export", tmp_path / "model.keras", small, "--format", format, "--quantize", "--data", data]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert small.stat().st_size < 0.4 * 4 * model.count_params()
    assert f"{small.stat().st_size / 1e6:.2f} MB" in printed
    assert f": {format}, int8, " in printed.lower() and "matched the live model" in printed
    scores = json.loads(CliRunner().invoke(app, ["evaluate", str(small), str(data), "--json", "--batch-size=1"]).stdout)
    assert re.findall(r"[\d.]+%", printed) == [f"{scores['wer']:.2%}", f"{len(clips) / scores['words']:.2%}"]


@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_a_damaged_export_is_named(exported, tmp_path, format):
    source = exported("transducer", format)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy := tmp_path / source.name)
    file = copy / "saved_model.pb" if copy.is_dir() else copy
    for size in (file.stat().st_size // 2, 0):
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(ModelError, match=f"{copy.name} is damaged"):
            load_any(copy)


@pytest.mark.parametrize("format", ["savedmodel", "litert", "onnx"])
def test_a_newer_export_is_refused_even_if_its_graph_cannot_run_here(exported, tmp_path, monkeypatch, format):
    source = exported("transducer", format)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy := tmp_path / source.name)
    file = copy / "assets.extra/tfasr.json" if copy.is_dir() else copy
    file.write_bytes(file.read_bytes().replace(b'"format_version": 1', b'"format_version": 7'))
    monkeypatch.setattr(MODULES[format], "load", lambda path: pytest.fail("the runtime was asked first"))
    with pytest.raises(ModelError, match=f"{copy.name} has format version 7, but .* up to 1. Upgrade"):
        load_any(copy)


def test_a_foreign_export_is_refused(exported, tmp_path):
    content = exported("transducer", "litert").read_bytes()
    (tmp_path / "model.tflite").write_bytes(content.replace(b"tfasr\0", b"other\0"))
    with pytest.raises(ModelError, match="no vocab"):
        load_any(tmp_path / "model.tflite")


@pytest.mark.parametrize("level", [None, "1"])
def test_an_onnx_export_leaves_tensorflows_log_level_alone(monkeypatch, level):
    import tf2onnx.convert

    monkeypatch.delenv("TF2ONNX_CATCH_ERRORS", raising=False)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    if level:
        monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", level)
    before = dict(os.environ)
    with onnx_model._tf2onnx():
        importlib.reload(tf2onnx.convert)  # as its first import would run
    assert dict(os.environ) == before


def test_an_export_refuses_what_it_cannot_do(exported):
    path = exported("transducer", "onnx")
    with pytest.raises(ConfigError, match="decodes greedily"):
        tfasr.Recognizer(exported("transducer", "savedmodel"), beam_size=4)
    with pytest.raises(ModelError, match="is an export"):
        tfasr.load(path)
    with pytest.raises(DataError, match=r"16000 Hz.*8000 Hz"):
        load_any(path).decode({**pad([np.zeros(9)]), "sample_rate": tf.constant([16000])})


def test_onnx_runtime_is_imported_with_its_telemetry_off(monkeypatch):
    class Refusing:
        def find_spec(self, name, *_):
            if name == "onnxruntime":
                raise ImportError(f"the switch is {os.environ.get('ORT_DISABLE_TELEMETRY')}")

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Refusing(), *sys.meta_path])
    with pytest.raises(ImportError, match="the switch is 1"):
        MODULES["onnx"].load("model.onnx")


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [("m.keras", None, "a Keras file"), ("m.weights.H5", None, "a Keras file"), ("m.tflite", "tflite", "use litert")],
)
def test_a_misleading_name_is_refused(tmp_path, name, format, message):
    with pytest.raises(ModelError, match=message):
        Says(lambda: "a").export(tmp_path / name, format=format)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_versions_names_the_newest(tmp_path):
    for name in ("2/saved_model.pb", "10/saved_model.pb", "11/other"):
        storage.write_bytes(tmp_path / name, b"")
    with pytest.raises(ModelError, match=re.escape(f"such as {tmp_path / '10'}.")):
        load_any(tmp_path)
