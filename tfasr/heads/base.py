"""What `SpeechModel` needs from a head."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding import Emissions, Hypothesis, Scorer
from tfasr.losses import Loss


class Head(keras.layers.Layer):
    """Turns encoder frames into tokens. Constructed as `Head(settings, vocab_size)`.

    `build` takes the frames' shape and creates every weight, so that decoding works before any training.
    """

    def call(
        self,
        encoded: tf.Tensor,
        length: tf.Tensor,
        labels: tf.Tensor | None = None,
        labels_length: tf.Tensor | None = None,
        step: tf.Tensor | None = None,
        training: bool = False,
    ) -> dict[str, tf.Tensor]:
        """This head's entries of `y_pred`, batch first. Labels are given whenever a loss follows."""
        raise NotImplementedError

    def make_loss(self) -> Loss:
        """The loss that reads this head's entries of `y_pred`."""
        raise NotImplementedError

    def min_frames(self, labels: Sequence[int]) -> int:
        """The fewest frames on which these labels can be aligned."""
        raise NotImplementedError

    def greedy(self, encoded: tf.Tensor, length: tf.Tensor, settings: DecodingSettings) -> Emissions:
        """Decodes a batch [B,T,D] with standard ops, so that it exports."""
        raise NotImplementedError

    def frame_logits(self, encoded: tf.Tensor) -> tf.Tensor:
        """Frames [B,T,D] to each one's logits [B,T,V], as if no token had come before."""
        raise NotImplementedError

    def search(self, encoded: np.ndarray, settings: DecodingSettings, scorer: Scorer | None) -> list[Hypothesis]:
        """Beam search over one unpadded utterance [T,D], best first. T may be 0."""
        raise NotImplementedError

    def align(self, encoded: np.ndarray, labels: Sequence[int]) -> Hypothesis:
        """The best path of known labels through one unpadded utterance [T,D]."""
        raise NotImplementedError
