import numpy as np
import pytest

from tfasr import audio
from tfasr.errors import AudioError

SAMPLES = np.array([0, 0.5, -0.5, -1, 0.25], np.float32)


@pytest.mark.parametrize(
    "array",
    [
        SAMPLES.astype(np.float64),
        SAMPLES.astype(np.float16),
        SAMPLES.tolist(),
        (SAMPLES * 2**15).astype(np.int16),
        (SAMPLES * 2**15).astype(">i2"),
        (SAMPLES * 2**15).astype(int).tolist(),
        (SAMPLES * 2**31).astype(np.int32),
        (SAMPLES * 128 + 128).astype(np.uint8),
        SAMPLES[None],
        np.stack([0 * SAMPLES, 2 * SAMPLES], axis=1),
        np.stack([0 * SAMPLES, 2 * SAMPLES], axis=0),
    ],
)
def test_usual_types_and_layouts(array):
    np.testing.assert_array_equal(audio.from_array(array), SAMPLES, strict=True)


def test_one_channel_and_no_samples():
    np.testing.assert_array_equal(audio.from_array(np.stack([SAMPLES, -SAMPLES], axis=1), channel=1), -SAMPLES)
    assert audio.from_array(np.zeros((0, 2))).shape == audio.resample(audio.from_array([]), 8000, 16000).shape == (0,)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([0.0, np.nan], "NaN or infinite"),
        ([0.0, 1e300], "NaN or infinite"),
        (np.zeros((2, 2, 9)), "must be shaped"),
        (np.zeros((300, 80)), "must be shaped"),
        (None, "must be shaped"),
        ([[0.0], [0.0, 1.0]], "one array"),
        (["a"], "floats or integers"),
        ([100_000], "scale"),
    ],
)
def test_what_is_not_audio_is_refused(array, message):
    with pytest.raises(AudioError, match=message):
        audio.from_array(array)


def test_resampling_keeps_a_tone_and_removes_what_would_alias():
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate)

    resampled = audio.resample(tone(440, 44100) + tone(5000, 44100), 44100, 8000)
    np.testing.assert_allclose(resampled[200:-200], tone(440, 8000)[200:-200], atol=1e-3)
    with pytest.raises(AudioError, match="not 16"):
        audio.resample(resampled, 16, 8000)


def test_what_may_be_a_batch_is_mixed_with_a_warning(caplog):
    audio.from_array(np.zeros((2, 99))), audio.from_array(np.zeros((99, 3)))
    assert not caplog.text
    audio.from_array(np.zeros((3, 99)))
    assert "pass a list" in caplog.text
