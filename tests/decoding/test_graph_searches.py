"""The searches and scorers inside the graph, against those in Python, which are tested against brute force."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.every_model import ENCODERS, HEADS
from tests.support import RATE
from tfasr.config.decoding import DecodingSettings
from tfasr.language_models import make_scorer, train_ngram
from tfasr.language_models.graph_scorers import GraphScorers
from tfasr.models.signatures import make_servable

pytestmark = pytest.mark.slow

SENTENCES = ["a cab", "bab a cab", "ac ba", "c c ab", "Abba, é好 ça", "a Cab."]
TOKENIZERS = {
    "letters": tfasr.CharacterTokenizer.train(SENTENCES[:4]),
    "cased": tfasr.CharacterTokenizer.train(SENTENCES),
    "bytes": tfasr.SentencePieceTokenizer.train(SENTENCES[:4] * 3, vocab_size=272, byte_fallback=True),
}
PHRASES = [["cab", "a cab", "bab a cab ac", "ABBA", "é好", "好", "ça"], [], ["c", "ab-ba", "C c"]]


@pytest.mark.parametrize("unit", ["words", "tokens"])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_rows_scores_and_spelling_are_pythons(name, unit, tmp_path):
    tokenizer, random = TOKENIZERS[name], np.random.default_rng(0)
    train_ngram(SENTENCES[:4], tmp_path / "lm", order=3, tokenizer=tokenizer if unit == "tokens" else None)
    settings = DecodingSettings(lm=tmp_path / "lm", lm_weight=0.7, word_bonus=0.4, phrases=["ac ba"])
    scorers = GraphScorers(make_scorer(settings, tokenizer), settings, tokenizer)
    lists = tf.ragged.constant(PHRASES, tf.string).to_tensor()
    scorer = scorers.for_batch(tf.constant(3), lists)
    references = [make_scorer(settings.replace(phrases=own or settings.phrases), tokenizer) for own in PHRASES]

    words = ["cab", "a", "bab", "ac", "ba", "c", "ab", "abba", "Cab.", "Abba,", "é好", "ça", "bbb", "bab a cab ac"]
    texts = [" ".join(random.choice(words, 12)) for _ in range(24)]
    tokens, rows = np.array([tokenizer.encode(text)[:20] for text in texts], np.int32), tf.range(24) % 3
    state = tf.nest.map_structure(lambda part: tf.gather(part, rows), scorer.start())
    states = [references[row].start() for row in rows]
    for column in tokens.T:
        state, gains = scorer.step(state, tf.constant(column), rows)
        steps = [references[row].step(own, token) for row, own, token in zip(rows, states, column, strict=True)]
        states, expected = zip(*steps, strict=True)
        np.testing.assert_allclose(gains, expected, atol=1e-3)
    expected = [references[row].finish(own) for row, own in zip(rows, states, strict=True)]
    np.testing.assert_allclose(scorer.finish(state, rows), expected, atol=1e-3)
    for three in np.reshape(texts[:9], (3, 3)).tolist():
        expected = [reference.respell(text) for reference, text in zip(references, three, strict=True)]
        assert [text.decode() for text in scorer.respell(tf.constant(three)).numpy()] == expected


@functools.cache
def talkative(*heads):
    """Random weights, sharpened so that the model says different things for different audio."""
    keras.utils.set_random_seed(1)
    heads = {name: own for head in heads for name, own in HEADS[head].items()}
    model = tfasr.SpeechModel(TOKENIZERS["letters"], encoder=ENCODERS["conformer"], heads=heads, sample_rate=RATE)
    model.make()
    for weight in model.weights:
        if "encoder" not in weight.path and weight.ndim == 2:
            weight.assign(weight * 3)
    return model


@pytest.mark.parametrize("heads", [*((head,) for head in HEADS), ("attention", "ctc")], ids="+".join)
def test_a_batch_in_the_graph_gives_each_rows_best_path_in_python(heads, tmp_path):
    model, random = talkative(*heads), np.random.default_rng(0)
    train_ngram(SENTENCES[:4], tmp_path / "lm", order=2)
    choices = {"head": next(iter(HEADS[heads[0]])), "beam_size": 4, "lm": tmp_path / "lm", "lm_weight": 0.3}
    engine = model._engine(model.decoding.override(**choices, word_bonus=1.0, max_symbols_per_frame=2))
    search = tf.function(make_servable(engine, engine, in_graph=True).searching, autograph=False)
    levels = np.exp(random.uniform(-6, 0, (6, 12))).repeat(400, 1)
    audio, lengths = np.float32(random.normal(size=levels.shape) * levels), np.int32([4800, 3000, 0, 4000, 900, 4800])
    lists = [["cab", "bab a"], [], ["c"], ["abba"], [], ["a b c"]]
    found = search({"audio": audio, "audio_length": lengths, "phrases": tf.ragged.constant(lists).to_tensor()})

    texts = set()
    for row, phrases in enumerate(lists):
        inputs = {"audio": audio[row, None], "audio_length": lengths[row, None]}
        (expected,) = engine.with_settings(phrases=phrases).decode(inputs)
        count = len(expected.tokens)
        assert found["text"][row].numpy().decode() == expected.text
        assert tuple(np.trim_zeros(found["tokens"][row].numpy(), "b")) == tuple(expected.tokens)
        # Random weights leave some alignments of a text nearly tied, and the two searches may keep different ones.
        shifts = np.abs(found["token_times"][row, :count] - expected.times) / model.frame_seconds
        assert np.all(shifts < 1.01) and np.sum(shifts > 0.01) <= 2
        same = shifts < 0.01
        np.testing.assert_allclose(found["token_scores"][row, :count][same], np.array(expected.scores)[same], atol=1e-3)
        texts.add(expected.text)
    assert len(texts) > 2
