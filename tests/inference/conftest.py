"""A model that reads tones, so that tests know every word and its time without any training."""

import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tfasr.encoders import Encoder

RATE, HOP = 8000, 160
PITCHES = {"a": 500, "b": 1000, "c": 1500, " ": 2000}


class ToneEncoder(Encoder):
    """For each frame, the strength of each pitch."""

    width, frame_seconds = len(PITCHES), HOP / RATE

    def output_length(self, audio_length):
        return audio_length // HOP

    def build(self, _):
        pass

    def call(self, audio, audio_length, training=False):
        frames = tf.signal.frame(tf.pad(audio, [[0, 0], [0, HOP]]), HOP, HOP)
        phases = np.outer(np.arange(HOP), list(PITCHES.values())) * 2 * np.pi / RATE
        parts = [tf.square(frames @ wave(phases).astype(np.float32)) for wave in (np.sin, np.cos)]
        return tf.sqrt(sum(parts)) * 2 / HOP, self.output_length(audio_length)


@pytest.fixture(scope="session")
def tone_model():
    model = tfasr.SpeechModel(tfasr.CharacterTokenizer(["", "", *PITCHES]), sample_rate=RATE)
    model.encoder = ToneEncoder()
    model.make()
    model.heads["ctc"].projection.set_weights([np.eye(4, 6, 2) * 50, np.array([5, -9, 0, 0, 0, 0])])
    return model


@pytest.fixture(scope="session")
def say():
    """Each character is 60 ms of its tone and 40 ms of rest; a full stop is a second of silence."""

    def sound(character, rate):
        if character == ".":
            return np.zeros(rate)
        time = np.arange(rate // 10) / rate
        return 0.25 * np.sin(2 * np.pi * PITCHES[character] * time) * (time < 0.06)

    return lambda text, rate=RATE: np.concatenate([[], *(sound(each, rate) for each in text)]).astype(np.float32)
