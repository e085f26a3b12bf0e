"""A user's own models and parts, taken from the manual as they are written, get all that tfasr's own do."""

import json
import re
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from typer.testing import CliRunner

import tfasr
from tests.support import HOP, RATE, ROOT, TEXTS, TOKENIZER, Mine, batch, mine, python, tiny_model, write_recipe
from tfasr import registry
from tfasr.cli import app
from tfasr.config.recipe import read_recipe
from tfasr.errors import ConfigError, DataError, ModelError
from tfasr.inference.runner import pad
from tfasr.language_models import train_ngram
from tfasr.testing import check_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """A folder with the files that the manual's examples name in their first lines."""
    folder = tmp_path_factory.mktemp("own")
    for page in ("own-model.md", "own-parts.md"):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        for name, code in re.findall(r"^```\w+\n# ([\w.]+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            with open(folder / name, "a", encoding="utf-8") as file:
                file.write(code)
    for name in ("my_models", "my_parts"):
        registry.import_code(str(folder / f"{name}.py"))
    return types.SimpleNamespace(folder=folder, models=sys.modules["my_models"], parts=sys.modules["my_parts"])


@pytest.fixture
def digits(manual, test_data, monkeypatch):
    """Enters the manual's folder, where train.jsonl and dev.jsonl then hold one speaker's zeros and ones."""
    monkeypatch.chdir(manual.folder)
    clips = tfasr.Manifest.read(test_data / "speech/fsdd/train.jsonl")
    clips = [clip for clip in clips if clip.speaker == clips[0].speaker and clip.text.lower() in ("zero", "one")]
    tfasr.Manifest(clips[::2]).write("train.jsonl")
    tfasr.Manifest(clips[1::8]).write("dev.jsonl")
    return tfasr.Manifest.read("dev.jsonl")


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("name", "code", "export"),
    [
        ("gru", "my_models.py", "gru.tflite"),
        ("speller", "my_models.py", "speller"),
        ("convolutions", "my_parts.py", "convolutions.onnx"),
        ("commands", "my_parts", "commands.tflite"),
    ],
)
def test_the_manuals_models_learn_digits_from_the_command_line(digits, name, code, export):
    short = ["data.batch_size=8", "training.epochs=1", "training.steps_per_epoch=100", "data.cache_megabytes=10"]
    run("--import", code, "train", "-c", f"{name}.yaml", *(word for setting in short for word in ("-o", setting)))
    scores = json.loads(run("--import", code, "evaluate", f"runs/{name}", "dev.jsonl", "--json", "--no-loss"))
    assert scores["wer"] < 0.35
    run("--import", code, "export", f"runs/{name}", export)
    run("--import", code, "transcribe", f"runs/{name}", digits[0].audio_filepath)
    live, exported = (tfasr.Recognizer(path).transcribe(digits) for path in (f"runs/{name}", export))
    assert [result.text for result in exported] == [result.text for result in live]
    assert {result.text for result in live} >= set(digits.texts)


def test_a_fresh_process_says_what_to_import_and_finds_plugins(manual, tmp_path):
    manual.models.Gru(TOKENIZER, units=4, sample_rate=RATE).save(path := tmp_path / "gru.keras")
    refused = python("-m", "tfasr", "inspect", path)
    assert refused.returncode == 1 and "from the module my_models" in refused.stderr and "--import" in refused.stderr
    (info := manual.folder / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tfasr.plugins]\nmine = my_models\nbroken = no_such_module\n")
    found = python(
        "-c", f"import sys; sys.path.append({str(manual.folder)!r}); import tfasr.cli as c; c.main()", "inspect", path
    )
    assert found.returncode == 0 and "units: 4" in found.stdout and "'broken' is left out" in found.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model={type: gru, unit: 8}", r"unknown key 'model\.unit'\. Did you mean 'units'"),
        ("model={type: gru, units: many}", r"'model\.units' should be a valid integer"),
        ("model={type: gru, heads: [ctc]}", r"unknown key 'model\.heads'"),
        ("model={type: grue}", "unknown model type 'grue'. Did you mean 'gru'.*--import"),
        ("model={type: os.system}", "unknown model type"),
        ("model.encoder={type: convolution}", "unknown encoder type 'convolution'. Did you mean 'convolutions'"),
        ("model.encoder={type: convolutions, layer: 2}", r"'model\.encoder\.layer'\. Did you mean 'layers'"),
        ("model.heads={command: {dropuot: 0}}", "Did you mean 'dropout'"),
        ("model.heads=[comand]", "unknown head type 'comand'. Did you mean 'command'"),
        ("tokenizer={type: words, mots: 3}", r"'tokenizer\.mots'\. Did you mean 'most'"),
    ],
)
def test_settings_are_the_constructors_keywords(manual, override, message):
    with pytest.raises(ConfigError, match=message):
        read_recipe("fsdd_ctc", ["model.preset=null", override])


def test_keywords_without_types_and_those_of_a_parent(manual):
    @tfasr.register("child")
    class Child(manual.models.Gru):
        def __init__(self, tokenizer, rate=0.1, count=2, scales=None, **kwargs):
            super().__init__(tokenizer, sample_rate=RATE, **kwargs)

    recipe = read_recipe("fsdd_ctc", ["model={type: child, rate: 1e-3, scales: [0.5, on], units: 3}"])
    expected = {"type": "child", "rate": 0.001, "count": 2, "scales": [0.5, "on"], "units": 3}
    assert recipe.model.resolve().to_dict() == expected


def test_what_cannot_be_registered_or_imported(manual, tmp_path):
    with pytest.raises(ConfigError, match="subclass of BaseModel"):
        tfasr.register("plain")(dict)
    with pytest.raises(ConfigError, match="takes a name"):
        tfasr.register(Mine)
    for name, base in (("ctc", tfasr.Head), ("gru", tfasr.BaseModel)):
        with pytest.raises(ConfigError, match=f"'{name}' is already"):
            tfasr.register(name)(type("Other", (base,), {"__module__": __name__}))
    (tmp_path / "faulty.py").write_text("import os\n1 / 0\n")
    (tmp_path / "json.py").write_text("")
    for name, message in [
        ("faulty.py", r"ZeroDivisionError.*faulty\.py, line 2"),
        ("json.py", "Rename"),
        ("no.py", "no file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            registry.import_code(str(tmp_path / name))


def test_a_run_of_an_own_model_resumes_exactly_and_can_be_started_from(tones, tmp_path):
    tfasr.register("mine")(Mine)

    def train(run_dir, *overrides):
        recipe = write_recipe(tmp_path / "recipe.yaml", tones, run_dir=str(tmp_path / run_dir))
        return tfasr.training.train(recipe, ["model={type: mine, dropout: 0.3, sample_rate: 8000}", *overrides])

    unbroken = train("unbroken", "decoding={train_lm: {order: 2}, beam_size: 3}")
    train("resumed", "training.epochs=1")
    np.testing.assert_equal(train("resumed").get_weights(), unbroken.get_weights())
    start = [f"model={{init_from: {tmp_path / 'unbroken'}}}", "tokenizer=null", "decoding.lm_weight=0.25"]
    for epochs in (1, 2):  # the second resumes
        tuned = train("tuned", *start, f"training.epochs={epochs}")
        assert (type(tuned), tuned.dropout.rate, tuned.beam_size, tuned.decoding.lm_weight) == (Mine, 0.3, 3, 0.25)
        assert tfasr.load(tmp_path / "tuned/last.keras").decoding.lm
        assert "\\2-grams:" in tfasr.storage.read_text(tuned.decoding.lm)


class Tones(tfasr.BaseModel):
    """Hears the letters of the test corpus with no training: each frame's strength at each letter's pitch."""

    def __init__(self, tokenizer, hop=HOP * 3, **kwargs):
        super().__init__(tokenizer, **{"sample_rate": RATE, **kwargs})
        self.hop = hop

    def call(self, inputs, training=False):
        frames = tf.signal.frame(inputs["audio"], self.hop, self.hop, pad_end=True)
        phases = np.outer(np.arange(self.hop), [700, 1400, 2100]) * 2 * np.pi / RATE
        power = sum(tf.square(frames @ wave(phases).astype(np.float32)) for wave in (np.sin, np.cos))
        logits = tf.pad(tf.sqrt(power) * 100 / self.hop, [[0, 0], [0, 0], [3, 0]]) + np.float32([5, -9, -9, 0, 0, 0])
        return {"logits": logits, "logits_length": inputs["audio_length"] // self.hop}


@pytest.mark.parametrize("hop", [77, 240, 441, 1280])
def test_the_frame_rate_is_measured_exactly(hop):
    model = Tones(TOKENIZER, hop)
    assert model.frame_seconds == hop / RATE
    assert [model.can_align(size, [3, 3]) for size in (3 * hop - 1, 3 * hop)] == [False, True]


def test_a_call_alone_gives_times_beams_alignment_and_scores(tones, tmp_path):
    asr, clip = tfasr.Recognizer(Tones(TOKENIZER)), tfasr.Manifest.read(tones)[TEXTS.index("cab")]
    first_tone = (400 + 37 * TEXTS.index("cab")) / RATE
    train_ngram(TEXTS, tmp_path / "lm.arpa", order=2)
    searched = asr.transcribe(clip, lm=tmp_path / "lm.arpa", phrases=["cab"])
    for transcript in (asr.transcribe(clip), searched, asr.align(clip, "cab")):
        (word,) = transcript.words
        assert word.text == "cab"
        assert (word.start - first_tone, word.end - first_tone) == pytest.approx((0.04, 0.56), abs=0.04)
    unboosted = asr.transcribe(clip, lm=tmp_path / "lm.arpa")  # the phrase was for that call alone
    assert searched.score - unboosted.score == pytest.approx(1.5, abs=0.01)
    assert "-->" in tfasr.format_transcript(searched, "srt")
    log_probs = asr.log_probs(clip)
    assert log_probs.shape == (round(clip.duration * RATE) // 240, TOKENIZER.vocab_size)
    np.testing.assert_allclose(np.exp(log_probs).sum(1), 1, 1e-5)


def test_a_manifest_or_its_rows_are_recordings(tones):
    asr, manifest = tfasr.Recognizer(Tones(TOKENIZER)), tfasr.Manifest.read(tones)
    assert [result.text for result in asr.transcribe(manifest)][:9] == TEXTS[:9]
    segment = tfasr.Utterance("x", manifest[7].audio_filepath, "", offset=0.29, duration=0.4)
    assert [result.text for result in asr.transcribe([segment, manifest[0]])] == ["bc", "a"]
    with pytest.raises(DataError, match="utterance gone"):
        asr.transcribe(tfasr.Utterance("gone", "/no/such.wav", ""))


def test_labels_reach_call_only_when_a_loss_follows():
    class Peeking(Mine):
        def call(self, inputs, y_true=None, training=False):
            outputs = super().call(inputs, training=training)
            seen.append(y_true and sorted(y_true))
            return outputs

    seen = []
    model = mine(Peeking)
    model.compile(run_eagerly=True, metrics=[tfasr.metrics.WER()])
    seen.clear()
    inputs, y_true = batch()
    model.test_on_batch(inputs, {**y_true, "id": np.array(list("wxyz"))})
    model.predict_on_batch((inputs, y_true))
    assert seen == [["labels", "labels_length", "weight"], None, None]  # the WER is not of forced outputs


def test_a_refusal_names_the_method_that_is_missing(manual, tmp_path):
    speller = manual.models.Speller(TOKENIZER, units=4, sample_rate=RATE)
    for attempt in (lambda: tfasr.Recognizer(speller, beam_size=2), lambda: speller.recognize_beam(batch()[0])):
        with pytest.raises(ModelError, match=r"override recognize\(\), and recognize_beam\(\) for a beam"):
            attempt()
    with pytest.raises(ModelError, match=r"greedy\(\) of a tfasr.Head"):
        speller.export(tmp_path / "a.onnx")
    commands = tfasr.SpeechModel(TOKENIZER, encoder="convolutions", heads="command", sample_rate=RATE)
    asr, samples = tfasr.Recognizer(commands), batch()[0]["audio"][0]
    assert not asr.has_word_times and asr.stream(sample_rate=RATE).buffers
    for method, attempt in {
        "search": lambda: asr.transcribe(samples, sample_rate=RATE, beam_size=2),
        "align": lambda: asr.align(samples, "a", sample_rate=RATE),
        "log_probs": lambda: asr.log_probs(samples, sample_rate=RATE),
    }.items():
        with pytest.raises(ModelError, match=rf"{method}\(\), which Command does not implement"):
            attempt()


def test_a_speech_models_own_call_is_honoured_as_in_predict():
    class SaysB(tfasr.SpeechModel):
        def call(self, inputs, y_true=None, training=False):
            outputs = super().call(inputs, y_true, training)
            return {**outputs, "logits": outputs["logits"] + [0, 0, 0, 0, 99, 0]}

    streaming = tiny_model(streaming={}, front_end={"mels": 12, "normalization": "fixed"}).settings.encoder
    model, inputs = SaysB(TOKENIZER, encoder=streaming, sample_rate=RATE, beam_size=2), batch(1, samples=3000)[0]
    assert model.predict_on_batch(inputs).tolist() == [["", "b", "b"]]
    for beam_size in (0, 2):
        asr = tfasr.Recognizer(model, beam_size=beam_size)
        (stream := asr.stream(sample_rate=RATE)).feed(inputs["audio"][0])
        assert asr.transcribe(inputs["audio"][0], sample_rate=RATE).text == stream.finish().text == "b"


def test_an_encoders_longest_input_is_kept(manual):
    model = tfasr.SpeechModel(TOKENIZER, encoder={"type": "convolutions", "width": 4}, sample_rate=RATE)
    model.encoder.max_seconds = 2.0
    samples = batch(1, samples=5 * RATE)[0]["audio"][0]
    assert tfasr.Recognizer(model).transcribe(samples, sample_rate=RATE).duration == 5
    assert [model.can_align(seconds * RATE, [3]) for seconds in (2, 3)] == [True, False]
    with pytest.raises(DataError, match="at most 2 s"):
        model.decode(pad([samples]))


def test_a_recognizer_computes_in_the_precision_asked_for():
    model = tiny_model()
    assert tfasr.Recognizer(model, precision="bfloat16").model.encoder.blocks[0].compute_dtype == "bfloat16"
    assert tfasr.Recognizer(model, precision="float32").model is model


def test_the_manuals_models_keep_the_guarantees(manual):
    model = manual.models.Gru(TOKENIZER, units=4, sample_rate=RATE, dtype="float32")
    model.make()
    before = model.get_weights()
    check_model(model, guarantees=["streamed", "exported"], formats="onnx")
    np.testing.assert_equal(model.get_weights(), before)
    encoder = {"type": "convolutions", "width": 4}
    check_model(tfasr.SpeechModel(TOKENIZER, encoder=encoder, heads="command", sample_rate=RATE), formats=[])


class SeesPadding(Mine):
    def call(self, inputs, training=False):
        return super().call({**inputs, "audio": inputs["audio"] - tf.reduce_mean(inputs["audio"] ** 2)}, training)


class ForgetsItsNoise(Mine):
    def call(self, inputs, training=False):
        noise = tf.random.normal(tf.shape(inputs["audio"])) if training else 0
        return super().call({**inputs, "audio": inputs["audio"] + noise}, training)


class SumsItsLoss(Mine):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        rows = tf.cast(tf.size(x["audio_length"]), tf.float32) if training else 1
        return rows * super().compute_loss(x, y, y_pred)


class DiffersInAGraph(Mine):
    def recognize(self, inputs):
        return tf.fill(tf.shape(inputs["audio_length"]), "a" if tf.executing_eagerly() else "b")


@pytest.mark.parametrize(
    ("cls", "broken"),
    [
        (SeesPadding, "batched = single"),
        (ForgetsItsNoise, "resumed = unbroken"),
        (SumsItsLoss, "distributed = one device"),
        (DiffersInAGraph, "exported = live"),
    ],
)
def test_check_model_names_the_broken_guarantee(cls, broken):
    with pytest.raises(AssertionError, match=f'{cls.__name__} breaks "{broken}"'):
        check_model(mine(cls, dropout=0.2))


def test_check_model_finds_a_stream_that_forgets(monkeypatch):
    model = tiny_model(streaming={"chunk_frames": 2}, front_end={"mels": 12, "normalization": "fixed"})
    stream = type(model.encoder).stream
    monkeypatch.setattr(
        type(model.encoder), "stream", lambda self, audio, length, _: stream(self, audio, length, self.start_stream(1))
    )
    with pytest.raises(AssertionError, match="streamed = whole"):
        check_model(model, guarantees="streamed")


def test_masked_and_backward_recurrent_layers_convert(tmp_path):
    class Both(Mine):
        def __init__(self, tokenizer, **kwargs):
            super().__init__(tokenizer, **kwargs)
            self.rnn = keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True))

        def call(self, inputs, training=False):
            outputs = super().call(inputs, training)
            mask = tfasr.layers.frame_mask(outputs["logits_length"], tf.shape(outputs["logits"])[1])
            return {**outputs, "logits": self.rnn(outputs["logits"], mask=mask)[:, :, 1:7]}

    # An export is refused unless its scores are the live model's, on rows of three lengths.
    assert mine(Both).export(tmp_path / "a.tflite").size
