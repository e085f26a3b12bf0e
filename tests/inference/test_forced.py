import numpy as np
import pytest

from tfasr import CharacterTokenizer, Recognizer
from tfasr.errors import DataError


def align(model, samples, text, **options):
    transcript = Recognizer(model, **options).align(samples, text, sample_rate=model.sample_rate)
    return [(word.text, word.start, word.end, round(word.confidence)) for word in transcript.words]


def test_words_stay_as_written(tone_model, say, caplog):
    assert align(tone_model, say("cab .a b c"), "“Cab,”\n1984 — A-b c!") == [
        ("“Cab,”", 0.0, 0.26, 1),
        ("1984", 0.26, 0.83, 0),
        ("—", 0.83, 1.4, 0),
        ("A-b", 1.4, 1.66, 1),
        ("c!", 1.8, 1.86, 1),
    ]
    assert caplog.messages == ["Words that the model cannot spell get guessed times (1): 1984"]


def test_a_word_that_was_not_said_has_no_confidence(tone_model, say):
    assert [word[3] for word in align(tone_model, say("ab cc ba"), "ab aa ba")] == [1, 0, 1]


@pytest.mark.parametrize("pause", [" .", " . . ."])
def test_a_long_recording_gives_the_times_of_aligning_it_whole(tone_model, say, pause):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), 4)) for _ in range(90)]
    samples = say(pause.join(" ".join(words[first : first + 6]) for first in range(0, 90, 6)))
    words[20], words[41] = words[20][:3] + "!", words[41].upper()
    text = " ".join(words)
    assert align(tone_model, samples, text, max_seconds=10) == align(tone_model, samples, text, max_seconds=1000)


@pytest.mark.parametrize(
    ("spoken", "text", "message"),
    [
        ("a", "abc abc", "from 'abc abc' on is too long for the audio from 0.0 to 0.1 s"),
        ("a", "привет", "cannot spell any word"),
        (".", "a", "no speech from 0.0 to 1.0 s"),
        ("." * 50, "a", "hears no speech"),
    ],
)
def test_what_cannot_be_aligned_is_explained(tone_model, say, spoken, text, message):
    with pytest.raises(DataError, match=f"Cannot align the audio.*{message}"):
        align(tone_model, say(spoken), text)


def test_a_vocabulary_without_a_space(tone_model, say, monkeypatch):
    monkeypatch.setattr(tone_model, "tokenizer", CharacterTokenizer(["", "", "a", "b", "c", "d"]))
    assert align(tone_model, say("ab.c"), "a-b c") == [("a-b", 0.0, 0.16, 1), ("c", 1.2, 1.26, 1)]
