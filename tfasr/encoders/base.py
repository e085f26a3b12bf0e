"""What `SpeechModel` needs from an encoder."""

from typing import Any

import keras
import tensorflow as tf


class Encoder(keras.layers.Layer):
    """Turns audio into frames, front end included. Constructed as `Encoder(settings, sample_rate)`.

    A row's frames never depend on its padding or on the other rows. Audio of any length, even none, is accepted.
    """

    width: int
    frame_seconds: float

    def __init__(self, **kwargs: Any) -> None:
        # Without this Keras would round the audio to half precision.
        super().__init__(autocast=False, **kwargs)

    def output_length(self, audio_length: Any) -> Any:
        """The frames that this many samples give. Takes an int, a NumPy array or a tensor."""
        raise NotImplementedError

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """float32 [B,N] and int32 [B] to frames [B,T,width], with T >= 1, and their int32 [B] counts."""
        raise NotImplementedError
