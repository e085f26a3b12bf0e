import io
import json

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf

import tfasr
from tfasr.errors import DataError, ModelError
from tfasr.inference.runner import pad
from tfasr.loading import load_any

pytestmark = pytest.mark.slow

SCRIPTS = ["می\u200cخواهم بروم", "नमस्ते दुनिया", "你好世界", "Tiếng Việt"]

SESSION = """
import json, numpy as np, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], "serving/1").signature_def
    def run(name, **inputs):
        feeds = {signatures[name].inputs[key].name: value for key, value in inputs.items()}
        return session.run({key: value.name for key, value in signatures[name].outputs.items()}, feeds)
    audio = np.load("audio.npy")
    texts = [run("serving_default", audio=[audio], audio_length=[len(audio)])["text"][0]]
    texts.append(run("wav", wav=[open("clip.wav", "rb").read()])["text"][0])
    about, streamed = json.load(open("serving/1/assets.extra/tfasr.json"))["stream"], b""
    state = {name: np.zeros([1, *spec["shape"]], spec["dtype"]) for name, spec in about["state"].items()}
    for chunk in audio.reshape(-1, about["chunk_samples"]):
        outputs = run("stream", audio=[chunk], audio_length=[len(chunk)], **state)
        state = {name: outputs["next_" + name] for name in state}
        streamed += outputs["text_bytes"][0]
print(json.dumps([text.decode() for text in (*texts, b" ".join(streamed.split()))]))
"""


def wav(samples, rate=8000):
    soundfile.write(file := io.BytesIO(), np.rint(samples * 32768).astype(np.int16), rate, format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def served(exported):
    return tf.saved_model.load(str(exported("transducer", "savedmodel")))


class Mine(tfasr.BaseModel):
    def __init__(self, tokenizer, **kwargs):
        super().__init__(tokenizer=tokenizer, **kwargs)
        self.dense = keras.layers.Dense(tokenizer.vocab_size)

    def call(self, inputs, training=False):
        frames = tf.signal.frame(inputs["audio"], 400, 400) * 9 + tf.reshape(inputs.get("bias", 0.0), [-1, 1, 1])
        return {"logits": self.dense(frames), "logits_length": inputs["audio_length"] // 400}


class Spelling(tfasr.BaseModel):
    """Reads its samples as token ids."""

    def call(self, inputs, training=False):
        return {"logits": tf.zeros([1, 1, 2]), "logits_length": inputs["audio_length"]}

    def recognize(self, inputs):
        return self.tokenizer.detokenize(tf.cast(inputs["audio"], tf.int32))


def test_a_session_without_tfasr_gives_the_live_text_from_every_signature(live, exported, babble, run_without):
    folder, audio = exported("transducer", "savedmodel").parents[1], babble(1280 * 6)
    np.save(folder / "audio.npy", audio)
    (folder / "clip.wav").write_bytes(wav(audio))
    text = live("transducer").decode(pad([audio]))[0].text
    assert text
    assert json.loads(run_without(SESSION, folder)) == [text] * 3


def test_wav_mixes_channels_and_takes_empty_files_beside_others(live, served, babble):
    left, right = babble(9000, 1), babble(9000, 2)
    clips = [(left + right) / 2, left[:0], left[:1], left[:199], left[:5000]]
    files = [wav(np.stack([left, right], 1)), *map(wav, clips[1:])]
    texts = [text.decode() for text in served.signatures["wav"](wav=tf.constant(files))["text"].numpy()]
    assert texts == [decoded.text for decoded in live("transducer").decode(pad(clips))]
    assert texts[0] and texts[1:3] == ["", ""]


def test_no_audio_at_all_gives_no_text(served):
    assert served.signatures["wav"](wav=tf.constant([wav(np.zeros(0))]))["text"].numpy().tolist() == [b""]
    outputs = served.signatures["serving_default"](audio=tf.zeros([2, 0]), audio_length=tf.zeros([2], tf.int32))
    assert outputs["text"].numpy().tolist() == [b"", b""]


def test_wav_refuses_another_rate_and_names_both(served, babble):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)8000 Hz.*16000"):
        served.signatures["wav"](wav=tf.constant([wav(babble(900)), wav(babble(900), 16000)]))


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_every_script_survives(tmp_path, byte_fallback):
    texts = ["plain latin text"] if byte_fallback else SCRIPTS
    tokenizer = tfasr.SentencePieceTokenizer.train(texts, vocab_size=300, byte_fallback=byte_fallback)
    Spelling(tokenizer).export(tmp_path / "out")
    model, inputs = load_any(tmp_path / "out"), pad([np.float32(tokenizer.encode(text)) for text in SCRIPTS])
    assert [decoded.text for decoded in model.decode(inputs)] == SCRIPTS
    assert [model.tokenizer.decode(tokenizer.encode(text)) for text in SCRIPTS] == SCRIPTS


def test_each_weight_is_stored_once_and_no_optimizer_slot(make_model, tmp_path):
    model = make_model("plain")
    model.compile()
    model.optimizer.build(model.trainable_weights)
    model.export(tmp_path / "out")
    stored = tf.train.list_variables(str(tmp_path / "out/variables/variables"))
    assert sorted(tuple(shape) for _, shape in stored if shape) == sorted(tuple(each.shape) for each in model.weights)


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_a_users_own_model_gives_text(tmp_path, babble, dtype):
    keras.mixed_precision.set_global_policy(dtype)
    try:
        model = Mine(tfasr.CharacterTokenizer.train(["abc"]), sample_rate=8000)
        model.export(tmp_path / "out")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert model.dense.compute_dtype == dtype.removeprefix("mixed_")
    transcript = tfasr.Recognizer(tmp_path / "out").transcribe(wav(audio := babble(8000)))
    assert transcript.text == model.recognize(pad([audio])).numpy()[0].decode() != ""


def test_a_speech_model_in_mixed_precision_exports(make_model, babble, tmp_path):
    model, inputs = make_model("plain", dtype="mixed_bfloat16"), pad([babble(4000)])
    model.export(tmp_path / "out")
    assert load_any(tmp_path / "out").decode(inputs)[0].text == model.decode(inputs)[0].text != ""


def test_an_extra_input_joins_the_signature(tmp_path, babble):
    model = Mine(tfasr.CharacterTokenizer.train(["abc"]), sample_rate=8000)
    model.make({"bias": tf.zeros([1])})
    model.export(tmp_path / "out")
    served, inputs = load_any(tmp_path / "out"), {**pad([babble(8000)] * 2), "bias": tf.constant([0.0, 5.0])}
    first, second = served.recognize(inputs).numpy()
    assert [first, second] == model.recognize(inputs).numpy().tolist() and first != second
    with pytest.raises(ModelError, match=r"also needs the inputs \['bias'\]"):
        served.decode(pad([babble(800)]))


def test_signatures_are_added_or_take_the_place_of_ours(tmp_path):
    model = Mine(tfasr.CharacterTokenizer.train(["abc"]))
    model.make()
    logits = tf.function(
        lambda x: {"logits": model.dense(x)}, input_signature=[tf.TensorSpec([None, 1, 400], name="x")]
    )
    frames = tf.ones([2, 1, 400])
    for signatures, name in (({"logits": logits}, "logits"), (logits, "serving_default")):
        model.export(tmp_path / "out", signatures=signatures)
        loaded = tf.saved_model.load(str(tmp_path / "out"))
        assert set(loaded.signatures) == {"serving_default", "wav", name}
        np.testing.assert_allclose(loaded.signatures[name](x=frames)["logits"], model.dense(frames), atol=1e-5)
    with pytest.raises(ModelError, match=r"'bare' must be a tf.function"):
        model.export(tmp_path / "out", signatures={"bare": lambda x: x})


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "FLOAT", "ULAW"])
def test_wav_refuses_what_is_not_16_bit_pcm(served, babble, subtype):
    soundfile.write(file := io.BytesIO(), babble(900), 8000, subtype, format="WAV")
    with pytest.raises(tf.errors.InvalidArgumentError, match="WAV"):
        served.signatures["wav"](wav=tf.constant([file.getvalue()]))


def test_wav_reads_the_headers_that_recorders_and_ffmpeg_write(served, babble):
    samples = babble(4000)
    plain = wav(samples)
    head, body = plain[:36], plain[44:]
    soundfile.write(extensible := io.BytesIO(), np.tile(samples[:, None], 3), 8000, "PCM_16", format="WAVEX")
    soundfile.write(large := io.BytesIO(), samples, 8000, "PCM_16", format="RF64")
    files = [
        plain,
        b"RIFF\xff\xff\xff\xff" + head[8:] + b"LIST\4\0\0\0INFO" + b"data\xff\xff\xff\xff" + body,  # from a pipe
        head + b"data\0\0\0\0" + body + b"\1",  # no size, and cut within a sample
        head[:12] + b"bext\3\0\0\0abc\0" + plain[12:] + b"LIST\4\0\0\0data",
        head + b"note\3\0\0\0abc" + plain[36:],  # without the byte of padding
        extensible.getvalue(),
        large.getvalue(),
        wav(np.stack([samples, -samples], 1)),
    ]
    scores = served.signatures["wav"](wav=tf.constant(files))["frame_scores"].numpy()
    expected = served.signatures["serving_default"](audio=tf.constant(samples[None]), audio_length=tf.constant([4000]))
    np.testing.assert_allclose(scores, np.tile(expected["frame_scores"], (len(files), 1)), atol=1e-4)
    for damaged in (b"", b"not audio at all", plain[:40], plain[:22] + b"\0\0" + plain[24:], head + bytes(99_999)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="16-bit PCM WAV"):
            served.signatures["wav"](wav=tf.constant([damaged]))


def test_audio_past_the_stated_limit_is_refused(served, exported):
    serve, long = served.signatures["serving_default"], np.zeros((1, 120 * 8000 + 1), np.float32)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"up to 120 s.*--max-seconds"):
        serve(audio=tf.constant(long), audio_length=tf.constant([long.size]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="up to 120 s"):
        served.signatures["wav"](wav=tf.constant([wav(long[0])]))
    description = exported("transducer", "savedmodel") / "assets.extra/tfasr.json"
    assert json.loads(description.read_text())["max_seconds"] == 120


def test_a_chosen_limit_holds_in_the_comparison_and_in_the_recognizer(tmp_path, babble, caplog):
    model = Mine(tfasr.CharacterTokenizer.train(["abc"]), sample_rate=8000)
    (path := tmp_path / "long.wav").write_bytes(wav(babble(8000 * 600)))
    rows = [tfasr.Utterance("fits", str(path), "a", duration=130, offset=0), tfasr.Utterance("lecture", str(path), "a")]
    report = model.export(tmp_path / "out", data=tfasr.Manifest(rows), max_seconds=130)
    assert report.comparison.utterances == 1 and "Leaving lecture out" in caplog.text
    asr = tfasr.Recognizer(tmp_path / "out", max_seconds=1000)
    assert [transcript.duration for transcript in asr.transcribe(rows)] == [130, 600]
    with pytest.raises(DataError, match="up to 130 s"):
        asr.model.decode(pad([babble(8000 * 131)]))
    with pytest.raises(ModelError, match="max_seconds must be a number from 1"):
        model.export(tmp_path / "out", max_seconds=float("nan"))
