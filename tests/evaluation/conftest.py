import dataclasses

import keras
import numpy as np
import pytest
import soundfile

from tfasr.corpora import Manifest, Utterance
from tfasr.inference import Recognizer
from tfasr.models import SpeechModel
from tfasr.tokenizers import CharacterTokenizer

RATE = 8000


@pytest.fixture(scope="session")
def untrained():
    """Makes a tiny model with random weights."""

    def make(heads, **options):
        keras.utils.set_random_seed(0)
        tokenizer = CharacterTokenizer.train(["a b c d"], normalization=["lower"])
        encoder = {"width": 8, "blocks": 1, "attention_heads": 1, "kernel_size": 3, "front_end": {"mels": 16}}
        model = SpeechModel(tokenizer, encoder=encoder, heads=heads, sample_rate=RATE, **options)
        model.make()
        return model

    return make


@pytest.fixture(scope="session")
def ctc_model(untrained):
    return untrained(["ctc"])


@pytest.fixture(scope="session")
def labelled_by(tmp_path_factory):
    """Five clips of noise, each with the text that a model gives it alone."""
    folder, chance = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    clips = []
    for number, seconds in enumerate([0.9, 0.4, 1.2, 0.6, 0.7]):
        loudness = np.repeat(chance.uniform(0.01, 0.3, round(seconds * 10)), RATE // 10)
        soundfile.write(path := str(folder / f"{number}.wav"), loudness * chance.normal(size=len(loudness)), RATE)
        clips.append(Utterance(f"clip{number}", path, "", speaker=["ann", "bob"][number % 2], extra={"room": "hall"}))

    def label(model):
        recognizer = Recognizer(model)
        return Manifest(
            dataclasses.replace(each, text=recognizer.transcribe(each.audio_filepath).text) for each in clips
        )

    return label
