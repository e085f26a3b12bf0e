"""What `SpeechModel` needs from an encoder."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf


class Encoder(keras.layers.Layer):
    """Turns audio into frames, front end included. Constructed as `Encoder(settings, sample_rate)`.

    A row's frames never depend on its padding or on the other rows. Audio of any length, even none, is accepted.
    """

    width: int
    frame_seconds: float
    chunk_samples: int | None = None  # what `stream` takes at a time; None if the encoder needs whole utterances

    def __init__(self, **kwargs: Any) -> None:
        # Without this Keras would round the audio to half precision.
        super().__init__(autocast=False, **kwargs)

    def output_length(self, audio_length: Any) -> Any:
        """The frames that this many samples give. Takes an int, a NumPy array or a tensor."""
        raise NotImplementedError

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """float32 [B,N] and int32 [B] to frames [B,T,width], with T >= 1, and their int32 [B] counts."""
        raise NotImplementedError

    def start_stream(self, rows: int) -> dict[str, tf.Tensor]:
        """The state before any audio: zeros of fixed shapes, batch first."""
        raise NotImplementedError

    def stream(
        self, audio: tf.Tensor, audio_length: tf.Tensor, state: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """One chunk [B,chunk_samples] to the frames that `call` gives for it, their counts and the next state.

        Only a stream's last chunk may be short.
        """
        raise NotImplementedError
