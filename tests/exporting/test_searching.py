"""Exported = live, for beams, n-grams and phrases."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import tensorflow as tf
from google.protobuf import empty_pb2, unknown_fields
from tensorflow.core.framework.tensor_pb2 import TensorProto
from typer.testing import CliRunner

import tfasr
from tests.support import RATE, python, write_manifest
from tfasr.cli import app
from tfasr.errors import ConfigError, ModelError
from tfasr.inference.runner import pad
from tfasr.language_models import NeuralLmSettings, train_ngram
from tfasr.language_models.neural_training import train_neural_lm

pytestmark = pytest.mark.slow

LISTS = [["abba", "好 é"], [], ["bébé"]]

SESSION = """
import json, numpy as np, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], "serving").signature_def
    def run(name, **inputs):
        feeds = {signatures[name].inputs[key].name: value for key, value in inputs.items()}
        return [text.decode() for text in session.run(signatures[name].outputs["text"].name, feeds)]
    inputs = dict(np.load("batch.npz"))
    lists = [["abba", "好 é"], ["", ""], ["", "bébé"]]
    print(json.dumps([run("serving_default", **inputs), run("boosted", **inputs, phrases=lists)]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("searching")


@pytest.fixture(scope="module")
def choices(folder):
    train_ngram(["ab ba", "é 好 ab", "ba ba bé"], folder / "lm.arpa", order=2)
    lm = {"lm": folder / "lm.arpa", "lm_weight": 0.1, "word_bonus": 1.0}
    return {"beam_size": 4, **lm, "phrases": ["baba"], "phrase_boost": 3.0}


@pytest.fixture(scope="module")
def clips(babble):
    return [babble(samples, samples) for samples in (9000, 5000, 7700)]


@pytest.fixture(scope="module")
def searching(live, folder, choices):
    live("plain").export(folder / "serving", **choices)
    return folder / "serving"


def texts(asr, clips, **choices):
    return [transcript.text for transcript in asr.transcribe(clips, sample_rate=RATE, **choices)]


def test_a_session_without_tfasr_searches_with_each_rows_phrases(live, searching, choices, clips, run_without):
    np.savez(searching.parent / "batch.npz", **pad(clips))
    plain, boosted = json.loads(run_without(SESSION, searching.parent))
    asr = tfasr.Recognizer(live("plain"), **choices)
    assert plain == texts(asr, clips) != texts(tfasr.Recognizer(live("plain")), clips)
    assert boosted == [texts(asr, [clip], phrases=own or None)[0] for clip, own in zip(clips, LISTS, strict=True)]
    assert boosted != plain


def test_a_recognizer_gives_a_saved_model_phrases_and_names_what_is_fixed(live, searching, choices, clips):
    asr, served = tfasr.Recognizer(live("plain"), **choices), tfasr.Recognizer(searching)
    for phrases in (None, ["abba"]):
        expected, found = (each.transcribe(clips[0], sample_rate=RATE, phrases=phrases) for each in (asr, served))
        assert found.text == expected.text
        times = [[(word.start, word.end) for word in each.words] for each in (found, expected)]
        np.testing.assert_allclose(*times, atol=asr.model.frame_seconds + 1e-4)  # nearly tied alignments may differ
    with pytest.raises(ConfigError, match=r"lm_weight is fixed at 0\.1.*--lm-weight"):
        texts(served, clips, lm_weight=0.7)
    with pytest.raises(ConfigError, match="takes 1,000 phrases"):
        texts(served, clips, phrases=[f"{n:b}".replace("0", "a").replace("1", "b") for n in range(1001)])


@pytest.mark.parametrize("shape", [(3, 1001), (2, 1)])
def test_too_many_phrases_or_too_few_rows_are_refused(searching, clips, shape):
    model = tf.saved_model.load(str(searching))
    inputs = {name: tf.constant(value) for name, value in pad(clips).items()}
    with pytest.raises(tf.errors.InvalidArgumentError, match="a row for each clip, of at most 1000"):
        model.signatures["boosted"](**inputs, phrases=tf.fill(shape, "ab"))


def test_the_warm_up_requests_run(searching):
    def field(message, path):
        values = [message]
        for number in path:
            fields = [unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(value)) for value in values]
            values = [one.data for own in fields for one in own if one.field_number == number]
        return values

    model, names = tf.saved_model.load(str(searching)), []
    for log in tf.data.TFRecordDataset(str(searching / "assets.extra/tf_serving_warmup_requests")).as_numpy_iterator():
        # PredictionLog.predict_log = 6, PredictLog.request = 1, and so on, as in TensorFlow Serving's apis/*.proto.
        names += [name.decode() for name in field(log, [6, 1, 1, 3])]
        tensors = (tf.make_ndarray(TensorProto.FromString(each)) for each in field(log, [6, 1, 2, 2]))
        inputs = {key.decode(): tf.constant(x) for key, x in zip(field(log, [6, 1, 2, 1]), tensors, strict=True)}
        assert model.signatures[names[-1]](**inputs)["text"].shape == [1]
    assert sorted(names) == ["boosted", "serving_default", "wav"]


@pytest.mark.parametrize("format", ["litert", "onnx"])
@pytest.mark.parametrize("kind", ["ctc", "transducer", "efficient"])
def test_a_greedy_file_takes_every_setting_whole_and_streamed(live, exported, choices, clips, kind, format):
    asr, served = (tfasr.Recognizer(model, **choices) for model in (live(kind), exported(kind, format)))
    expected = texts(asr, clips)
    assert texts(served, clips) == expected != texts(tfasr.Recognizer(live(kind)), clips)
    stream = served.stream(sample_rate=RATE)
    for piece in np.array_split(clips[0], 7):
        stream.feed(piece)
    assert stream.finish().text == expected[0] and stream.buffers == (kind == "efficient")


@pytest.mark.parametrize("name", ["own.tflite", "own.onnx"])
def test_a_file_keeps_its_search_and_the_command_runs_it_without_tensorflow(live, choices, clips, tmp_path, name):
    shutil.copy(choices["lm"], tmp_path / "lm")
    live("plain").export(tmp_path / name, **{**choices, "lm": tmp_path / "lm"})
    (tmp_path / "lm").unlink()
    soundfile.write(tmp_path / "clip.wav", clips[0], RATE)
    program = "import sys; sys.modules.update(tensorflow=None, keras=None); from tfasr.cli import app; app()"
    done = python("-X", "utf8", "-c", program, "transcribe", tmp_path / name, tmp_path / "clip.wav", encoding="utf-8")
    assert done.stdout.splitlines() == texts(tfasr.Recognizer(live("plain"), **choices), clips[:1]), done.stderr


def test_the_report_gives_the_wer_of_the_stored_search(make_model, choices, clips, tmp_path):
    model = make_model("plain")
    model.decoding = model.decoding.override(**choices)
    model.save(tmp_path / "model.keras")
    soundfile.write(tmp_path / "clip.wav", clips[0], RATE)
    (text,) = texts(tfasr.Recognizer(model), clips[:1])
    corpus = write_manifest(tmp_path / "dev.jsonl", [{"audio_filepath": "clip.wav", "text": text}])
    command = ["export", str(tmp_path / "model.keras"), str(tmp_path / "out.onnx"), "--data", str(corpus)]
    greedy, searched = (
        " ".join(CliRunner().invoke(app, command + flags).stdout.split()) for flags in ([], ["--beam-size", "4"])
    )
    assert "WER 0.00% against" not in greedy and "decodes otherwise than the model, whose own WER is 0.00%" in greedy
    assert "WER 0.00% against 0.00% live" in searched and "otherwise" not in searched


def test_a_neural_lm_is_refused_by_name(live, tmp_path):
    options = {"tokenizer": live("plain").tokenizer, "network": NeuralLmSettings(width=8), "epochs": 1}
    train_neural_lm(["ab ba"] * 4, tmp_path / "lstm.lm", **options)
    for name in ("out", "out.onnx"):
        with pytest.raises(ModelError, match=r"lstm\.lm is a neural LM"):
            live("plain").export(tmp_path / name, lm=tmp_path / "lstm.lm")
