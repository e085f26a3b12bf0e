"""Audio to log-mel features, inside the model."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr.config.encoders import FrontEndSettings
from tfasr.layers.converting import needs_plain_ops
from tfasr.layers.masking import silence_padding, zero_padding

POWER_FLOOR = 1e-9
# Brings speech at usual levels to about mean 0 and deviation 1 without looking at the utterance.
FIXED_MEAN, FIXED_DEVIATION = -9.0, 5.0


@keras.saving.register_keras_serializable(package="tfasr")
class LogMel(keras.layers.Layer):
    """float32 audio [B,N] and lengths [B] to features [B,T,mels] and their lengths. Always float32.

    A frame is a whole Hann window, so audio shorter than one window has no frames. `settings` has the keys
    of a recipe's `front_end`.
    """

    def __init__(
        self, sample_rate: int, *, settings: FrontEndSettings | Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.sample_rate, self.settings = sample_rate, FrontEndSettings.parse(settings or {}, source="LogMel")
        self.window = round(sample_rate * self.settings.window_seconds)
        self.hop = round(sample_rate * self.settings.hop_seconds)
        self.fft_size = 1 << (self.window - 1).bit_length()
        self.taper = np.hanning(self.window + 1)[:-1].astype(np.float32)
        with tf.init_scope():
            self.mel_matrix = tf.signal.linear_to_mel_weight_matrix(
                self.settings.mels, self.fft_size // 2 + 1, sample_rate, 0.0, sample_rate / 2
            ).numpy()
        self.built = True

    def output_length(self, audio_length: Any) -> Any:
        # Clipped before the division, because ONNX rounds negative integers the other way.
        maximum = tf.maximum if tf.is_tensor(audio_length) else np.maximum
        return maximum(audio_length - self.window + self.hop, 0) // self.hop

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = self.output_length(audio_length)
        frames = self._frames(silence_padding(audio, audio_length))
        mel = self._plain_mel(frames) if needs_plain_ops() else tf.matmul(self._power(frames), self.mel_matrix)
        log_mel = tf.math.log(mel + POWER_FLOOR)
        return zero_padding(self._normalize(log_mel, length), length), length

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sample_rate": self.sample_rate, "settings": self.settings.to_dict()}

    def _frames(self, audio: tf.Tensor) -> tf.Tensor:
        """[B,T,window], from shifted copies of the hops. T is at least 1, so that no later shape is empty."""
        rows, samples = tf.shape(audio)[0], tf.shape(audio)[1]
        frames = tf.maximum(self.output_length(samples), 1)
        spanned = -(-self.window // self.hop)
        needed = (frames + spanned - 1) * self.hop
        audio = tf.pad(audio, [[0, 0], [0, spanned * self.hop]])[:, :needed]
        hops = tf.reshape(audio, [rows, frames + spanned - 1, self.hop])
        return tf.concat([hops[:, shift : shift + frames] for shift in range(spanned)], 2)[:, :, : self.window]

    def _power(self, frames: tf.Tensor) -> tf.Tensor:
        spectrum = tf.signal.rfft(frames * self.taper, [self.fft_size])
        return tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))

    def _plain_mel(self, frames: tf.Tensor) -> tf.Tensor:
        basis = np.fft.rfft(np.diag(self.taper.astype(np.float64)), self.fft_size)
        # int8 would drown the quiet bands. A factor of 1 that is known only at run time keeps quantizers away.
        one = tf.cast(tf.minimum(tf.size(frames), 1), tf.float32)
        parts = (tf.matmul(frames, one * part[None].astype(np.float32)) for part in (basis.real, basis.imag))
        return tf.matmul(sum(map(tf.square, parts)), one * self.mel_matrix[None])

    def _normalize(self, log_mel: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        if self.settings.normalization == "fixed":
            return (log_mel - FIXED_MEAN) / FIXED_DEVIATION
        count = tf.reshape(tf.cast(tf.maximum(length, 1), tf.float32), [-1, 1, 1])
        # Measured from the first frame, a constant band is exactly zero, however long the sum.
        shifted = zero_padding(log_mel - log_mel[:, :1], length)
        centred = zero_padding(shifted - tf.reduce_sum(shifted, 1, keepdims=True) / count, length)
        return centred * tf.math.rsqrt(tf.reduce_sum(tf.square(centred), 1, keepdims=True) / count + 1e-2)
