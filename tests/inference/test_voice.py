"""The voice detector and the cuts that it leads to, on real speech."""

import numpy as np
import pytest
import tensorflow as tf

from scripts.benchmarks.joining import RATE, join
from tests.support import TOKENIZER
from tfasr import BaseModel, Manifest, Recognizer, audio
from tfasr.inference.voice import VoiceDetector
from tfasr.inference.windows import Cutter, cut_windows


@pytest.fixture(scope="module")
def digits(test_data):
    return [digit.load(RATE) for digit in Manifest.read(test_data / "speech/fsdd/train.jsonl")[::160]]


@pytest.mark.parametrize("rate", [8000, 16000, 22050])
def test_frames_do_not_depend_on_the_pieces(digits, rate):
    samples = audio.resample(join(digits[:4], 0, gaps=(0.2, 0.5)).samples, RATE, rate)
    whole, detector = VoiceDetector(rate).add(samples, last=True), VoiceDetector(rate)
    pieces = np.split(samples, np.sort(np.random.default_rng(0).integers(0, len(samples), 60)))
    np.testing.assert_array_equal(
        np.concatenate([*map(detector.add, pieces), detector.add(samples[:0], last=True)]), whole
    )
    assert len(whole) == len(samples) // (rate // 50) and whole["voice"].max() > 0.9 > 0.1 > whole["voice"].min()


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("noise", ["none", "rumble", "music", "clatter"])
def test_loud_and_quiet_words_stay_whole_and_noise_between_them_is_skipped(digits, noise, live):
    samples, _, spans = join(digits, 1, gaps=(2.5, 3), levels=(0, -26), noise=noise, snr=10)
    cutter = Cutter(RATE, 20, live_pause=0.8 if live else None)
    windows = [window for window in cutter.add(samples, last=True) if len(window.samples)]
    for span in spans:
        loud = span.start + np.flatnonzero(np.abs(samples[span]) > 0.5 * np.abs(samples[span]).max())
        assert any(window.start <= loud[0] / RATE and loud[-1] / RATE <= window.end for window in windows)
    assert sum(len(window.samples) for window in windows) < (0.75 if noise == "music" else 0.6) * len(samples)


def test_a_quiet_reply_gets_a_window_of_its_own_even_after_a_short_pause(test_data):
    clips = [clip.load(RATE) for clip in Manifest.read(test_data / "speech/ljspeech")]
    loud, reply, pause = clips[3], clips[1] / 20, np.zeros(RATE // 2, np.float32)
    windows = cut_windows([np.concatenate([loud, pause, reply, pause, loud])], RATE, 12, overlap=True)
    middle = (len(loud) + len(pause) + len(reply) / 2) / RATE
    (window,) = (window for window in windows if window.start < middle < window.end)
    assert len(window.samples) >= len(reply) and np.abs(window.samples).max() == np.abs(reply).max()


@pytest.mark.parametrize("noise", ["rumble", "music"])
def test_a_moment_of_doubt_in_noise_gets_no_window(digits, noise):
    samples, _, spans = join(digits, 1, gaps=(4, 5), noise=noise, snr=10)
    windows = [window for window in cut_windows([samples], RATE, 20, overlap=True) if len(window.samples)]
    empty = [w for w in windows if not any(w.start < span.stop / RATE and span.start / RATE < w.end for span in spans)]
    assert len(empty) <= 3


class GivesUp(BaseModel):
    """Writes one word, 0.6 s into whatever it is given, as if its text ended early."""

    def call(self, inputs, training=False):
        frames = tf.zeros_like(inputs["audio"][:, ::320], tf.int32) + tf.range(tf.shape(inputs["audio"][:, ::320])[1])
        logits = 9 * tf.one_hot(3 * tf.cast(frames == 30, tf.int32), self.tokenizer.vocab_size)
        return {"logits": logits, "logits_length": inputs["audio_length"] // 320}


def test_speech_that_the_model_skips_is_transcribed_again_alone(test_data):
    short = Manifest.read(test_data / "speech/ljspeech")[1].load(RATE)
    samples, _, spans = join([short] * 6, 0, gaps=(0.3, 0.3))
    windows = list(cut_windows([samples], RATE, 12, overlap=True))
    words = Recognizer(GivesUp(TOKENIZER), max_seconds=12).transcribe(samples, sample_rate=RATE).words
    assert len(windows) < 4
    assert [sum(span.start <= word.start * RATE < span.stop for word in words) for span in spans] == [1] * 6
