"""Samples in memory: scaling, mixing and resampling."""

import logging
import numbers
from typing import Any

import numpy as np
import soxr

from tfasr.errors import AudioError

logger = logging.getLogger(__name__)

MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64


def check_rate(rate: Any) -> int:
    if not isinstance(rate, numbers.Real) or not MIN_RATE <= float(rate) <= MAX_RATE or float(rate) % 1:
        raise AudioError(f"A sample rate is a whole number of hertz from {MIN_RATE} to {MAX_RATE}, not {rate!r}.")
    return int(float(rate))


def to_mono(frames: np.ndarray, channel: int | None) -> np.ndarray:
    """float32 [N,C] to finite float32 [N]: one channel, or the mean of all."""
    channels = frames.shape[1]
    if channel is not None and channel not in range(channels):
        raise AudioError(f"There is no channel {channel}: the audio has {channels}, counted from 0.")
    if channel is not None or channels == 1:
        samples = np.ascontiguousarray(frames[:, channel or 0])
    else:
        with np.errstate(invalid="ignore"):
            samples = frames @ np.full(channels, 1 / channels, np.float32)
    if not np.isfinite(samples).all():
        raise AudioError("Some samples are NaN or infinite.")
    return samples


def _to_float(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)
    if array.dtype.kind not in "iu":
        raise AudioError(f"Samples must be floats or integers, not {array.dtype}.")
    bits = 8 * array.dtype.itemsize
    if bits == 64:  # no recorder makes these: they are a Python list of 16-bit samples
        if array.dtype.kind == "u" or (array.size and not -32768 <= array.min() <= array.max() <= 32767):
            raise AudioError(f"The scale of {array.dtype} samples is unknown. Pass floats from -1 to 1.")
        bits = 16
    return array.astype(np.float32) / np.float32(2 ** (bits - 1)) - np.float32(array.dtype.kind == "u")


def from_array(array: Any, *, channel: int | None = None) -> np.ndarray:
    """[N], [N,C] or [C,N] to float32 [N]. Integers are scaled to -1..1; the shorter axis holds the channels."""
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise AudioError(f"Samples must form one array: {error}") from error
    shape = array.shape
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(shape) > MAX_CHANNELS):
        raise AudioError(f"Samples must be shaped [N], [N,channels] or [channels,N], not {list(shape)}.")
    array = _to_float(array)
    if not array.size:
        return np.zeros(0, np.float32)
    if array.ndim == 1:
        array = array[:, None]
    elif shape[0] < shape[1]:
        if shape[0] > 2 and channel is None:
            logger.warning(
                "An array shaped %s is mixed as %d channels. For several recordings, pass a list.",
                list(shape),
                shape[0],
            )
        array = array.T
    return to_mono(array, channel)


def resample(samples: np.ndarray, from_rate: int, to_rate: int) -> np.ndarray:
    """float32 [N] at another rate."""
    samples = np.asarray(samples, np.float32)
    if check_rate(from_rate) == check_rate(to_rate):
        return samples
    return soxr.resample(samples, from_rate, to_rate)
