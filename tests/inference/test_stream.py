"""Streamed = whole, live."""

import itertools

import keras
import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import tfasr
from tfasr import Recognizer
from tfasr.cli import app
from tfasr.decoding.beam import links_of
from tfasr.errors import AudioError, ConfigError, ModelError
from tfasr.inference.runner import pad

pytestmark = pytest.mark.slow

RATE, CHUNK = 8000, 1280
ENCODER = {
    "width": 32,
    "blocks": 2,
    "kernel_size": 7,
    "subsampling": {"channels": 4},
    "front_end": {"mels": 20, "normalization": "fixed"},
    "streaming": {"chunk_frames": 4, "left_chunks": 2},
}


def random_model(heads, **encoder):
    keras.utils.set_random_seed(1)
    tokenizer = tfasr.CharacterTokenizer(["", "", " ", "a", "好", "。"])
    model = tfasr.SpeechModel(tokenizer, encoder={**ENCODER, **encoder}, heads=heads, sample_rate=RATE)
    model.make()
    return model


@pytest.fixture(scope="module")
def model():
    model = random_model({"ctc": {}, "transducer": {"prediction_width": 16, "joint_width": 16}})
    model.heads["transducer"].joint.bias.assign([-0.5, 0, -0.5, 0, 0, 0])  # or it says little but spaces
    return model


@pytest.fixture(scope="module")
def tones(tone_model):
    """The model that reads tones, in chunks of 4 frames."""

    class Streaming(type(tone_model.encoder)):
        chunk_samples = 640

        def start_stream(self, rows):
            return {}

        def stream(self, audio, audio_length, state):
            encoded, length = self(audio, audio_length)
            return encoded[:, :4], length, {}

    model = tfasr.SpeechModel(tone_model.tokenizer, sample_rate=RATE)
    model.encoder = Streaming()
    model.make()
    model.heads["ctc"].set_weights(tone_model.heads["ctc"].get_weights())
    return model


def babble(samples, seed=0):
    random = np.random.default_rng(seed)
    pitch, level = (np.repeat(random.uniform(*span, samples // 400 + 1), 400)[:samples] for span in ((0, 3), (-6, -1)))
    return (np.exp(level) * (np.sin(np.cumsum(pitch)) + random.normal(0, 0.03, samples))).astype(np.float32)


def pieces(samples, seed=0):
    """Of 0 samples up to several chunks."""
    cuts = np.cumsum(np.exp(np.random.default_rng(seed).uniform(-1, 8.5, len(samples))).astype(int))
    return np.split(samples, cuts[cuts < len(samples)])


def assert_same(streamed, whole):
    assert streamed.text == whole.text
    assert [(w.text, w.start, w.end, w.attached) for w in streamed.words] == [
        (w.text, w.start, w.end, w.attached) for w in whole.words
    ]
    numbers = [[each.duration, each.score, *(word.confidence for word in each.words)] for each in (streamed, whole)]
    np.testing.assert_allclose(*numbers, atol=1e-3)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("samples", [0, 1, 80, 200, 3 * CHUNK - 1, 3 * CHUNK, 3 * CHUNK + 1, 3 * CHUNK + 80, 30000])
def test_any_pieces_give_the_whole_text_and_times(model, head, samples):
    asr, audio = Recognizer(model, head=head), babble(samples, samples)
    stream = asr.stream(sample_rate=RATE)
    texts = [stream.feed(piece).text for piece in pieces(audio)] + [stream.finish().text]
    assert_same(stream.finish(), asr.transcribe(audio, sample_rate=RATE))
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(texts))
    assert not stream.buffers and (samples < CHUNK or texts[-2])


@pytest.mark.parametrize(
    "encoder",
    [
        {"subsampling": {"factor": 8, "channels": 4, "depthwise": True}, "norm": "batch", "kernel_size": 1},
        {"subsampling": {"factor": 2, "channels": 4}, "streaming": {"chunk_frames": 1, "left_chunks": 1}},
        {"front_end": {"mels": 20, "normalization": "fixed", "window_seconds": 0.008}},
    ],
)
def test_other_shapes_of_encoder_stream_too(encoder):
    asr, audio = Recognizer(random_model(["ctc"], blocks=1, **encoder)), babble(13001)
    stream = asr.stream(sample_rate=RATE)
    assert stream.feed(audio).text
    assert_same(stream.finish(), asr.transcribe(audio, sample_rate=RATE))


@pytest.mark.parametrize("rate", [4000, 16000, 44100])
def test_any_rate(model, rate):
    asr, audio = Recognizer(model, head="ctc"), babble(rate + 7)
    stream = asr.stream(sample_rate=rate)
    for piece in pieces(audio):
        stream.feed(piece)
    assert_same(stream.finish(), asr.transcribe(audio, sample_rate=rate))


def test_a_recording_longer_than_max_seconds_is_not_cut(model, tmp_path):
    asr = Recognizer(model, head="ctc", max_seconds=1)
    long = np.concatenate([babble(RATE), np.zeros(RATE, np.float32), babble(RATE, 1)])
    soundfile.write(tmp_path / "long.wav", long, RATE, "FLOAT")
    clips = [babble(4000), long, babble(5000), tmp_path / "long.wav"]
    uncut = Recognizer(model, head="ctc").transcribe(clips, sample_rate=RATE)
    for result, whole in zip(asr.transcribe(clips, sample_rate=RATE), uncut, strict=True):
        assert_same(result, whole)


@pytest.mark.parametrize("level", [0, 0.002])
def test_text_is_held_back_while_all_is_silence(model, level):
    asr, hiss = Recognizer(model), np.random.default_rng(0).normal(0, level, 2 * RATE).astype(np.float32)
    assert model.decode(pad([hiss]))[0].text
    for audio in (hiss, np.concatenate([hiss, babble(4000)])):
        stream = asr.stream(sample_rate=RATE, pause_seconds=0.01)
        assert not (stream.feed(hiss).text or stream.partial.text or stream.utterances)
        stream.feed(audio[len(hiss) :])
        assert_same(stream.finish(), asr.transcribe(audio, sample_rate=RATE))
        assert bool(stream.finish().text) == bool(stream.utterances) == (audio is not hiss)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_nan_weights_are_an_error_and_not_silence(model, head):
    asr, weight = Recognizer(model, head=head), model.heads[head].projection.kernel
    kept = weight.numpy()
    weight.assign(kept * np.nan)
    try:
        with pytest.raises(ModelError, match="not finite"):
            asr.transcribe(babble(CHUNK), sample_rate=RATE)
        with pytest.raises(ModelError, match="not finite"):
            asr.stream(sample_rate=RATE).feed(babble(CHUNK))
    finally:
        weight.assign(kept)


def test_a_chunks_text_comes_with_its_last_sample(tones, say):
    stream = Recognizer(tones).stream(sample_rate=RATE)
    assert [stream.feed([sample]).text for sample in say("a")[:640]] == [""] * 639 + ["a"]


@pytest.mark.parametrize("samples", [12 * 640 - 1, 12 * 640, 12 * 640 + 1])
def test_speech_cut_at_its_last_sample_keeps_its_last_word(tones, say, samples):
    stream = Recognizer(tones).stream(sample_rate=RATE)
    stream.feed(say("ab ab ab c")[:samples])  # the last tone ends at 12 chunks
    assert stream.finish().text == "ab ab ab c"


def test_streams_are_independent_and_survive_a_bad_piece(model):
    asr, clips = Recognizer(model), [babble(9000, seed) for seed in range(2)]
    streams = [asr.stream(sample_rate=RATE) for _ in clips]
    for start in range(0, 9000, 1000):
        for stream, clip in zip(streams, clips, strict=True):
            stream.feed(clip[start : start + 1000])
        with pytest.raises(AudioError, match="NaN"):
            streams[0].feed([np.nan])
    for stream, clip in zip(streams, clips, strict=True):
        assert_same(stream.finish(), asr.transcribe(clip, sample_rate=RATE))


@pytest.mark.parametrize("size", [100, 10**6])
def test_a_pause_ends_an_utterance(tones, say, size):
    stream = Recognizer(tones).stream(sample_rate=RATE, pause_seconds=1.5)
    audio = say("..ab .c.. ba..cc")
    for piece in np.split(audio, range(size, len(audio), size)):
        stream.feed(piece)
    assert ([each.text for each in stream.utterances], stream.partial.text) == (["ab c", "ba"], "cc")
    assert [(word.start, word.end) for word in stream.utterances[1].words] == [(5.5, 5.66)]
    assert stream.finish().text == "ab c bacc"
    assert ([each.text for each in stream.utterances], stream.partial.text) == (["ab c", "ba", "cc"], "")


def test_an_utterance_ends_without_waiting_for_the_next(tones, say):
    stream = Recognizer(tones).stream(sample_rate=RATE, pause_seconds=0.5)
    stream.feed(say("a.")[: RATE // 2])
    assert not stream.utterances
    stream.feed(np.zeros(640))
    assert [each.text for each in stream.utterances] == ["a"]
    with pytest.raises(ConfigError, match="pause_seconds"):
        Recognizer(tones).stream(sample_rate=RATE, pause_seconds=0)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_a_beam_search_gives_stable_text_as_it_goes_in_flat_memory(model, head):
    asr, audio = Recognizer(model, head=head, beam_size=4, phrases=["a好a"]), babble(120 * CHUNK)
    stream, texts, sizes = asr.stream(sample_rate=RATE), [], []
    for piece in pieces(audio):
        texts.append(stream.feed(piece).text)
        sizes += [len(links_of(path)) for _, path in stream._live._decoder.search._paths()]
    assert_same(stream.finish(), asr.transcribe(audio, sample_rate=RATE))
    assert stream.finish().text != Recognizer(model, head=head).transcribe(audio, sample_rate=RATE).text
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise([*texts, stream.finish().text]))
    assert not stream.buffers and len(texts[-1]) > 0.7 * len(stream.finish().text)
    assert max(sizes) < len(stream.finish().text) / 3


def test_what_each_chunk_works_on_does_not_grow(tones, model, say):
    stream, sizes = Recognizer(model).stream(sample_rate=RATE), set()
    for seed in range(20):
        stream.feed(babble(CHUNK, seed))
        sizes.add(sum(each.nbytes for each in (*stream._live._decoder._state.values(), stream._live._waiting)))
    assert len(sizes) == 1 and not stream._kept
    stream = Recognizer(tones).stream(sample_rate=RATE)
    assert len(stream.feed(say("ab " * 100)).words) == 100
    assert len(stream._live._whole.open) <= 3


def test_the_command_prints_a_line_for_each_utterance_of_standard_input(tones, say, monkeypatch, tmp_path):
    monkeypatch.setattr("tfasr.loading.load_any", lambda path, **options: tones)

    def run(*arguments, input=None):
        return (
            CliRunner().invoke(app, ["transcribe", "m", "--stream", *arguments], input, catch_exceptions=False).stdout
        )

    raw = (say("ab c. ba. c", 16000) * 32767).astype("<i2").tobytes()
    assert run("-", "--sample-rate", "16000", input=raw) == "ab c\nba\nc\n"
    assert run("-", "--sample-rate", "16000", "--beam-size", "2", input=raw) == "ab c\nba\nc\n"
    assert run("-", input=b"") == "\n"
    soundfile.write(tmp_path / "a.flac", say("ab c. ba", 22050), 22050)
    assert run(str(tmp_path / "a.flac")) == "ab c ba\n"


def test_channels_in_opposite_phase_are_heard_in_a_stream_and_whole(tone_model, say):
    asr, samples = Recognizer(tone_model), say("ab c")
    stereo, stream = np.stack([samples, -samples], axis=1), asr.stream(sample_rate=RATE)
    for piece in np.split(stereo, [1, 2, 500, 501, 2000]):
        stream.feed(piece)
    assert stream.finish().text == asr.transcribe(stereo, sample_rate=RATE).text == "ab c"
