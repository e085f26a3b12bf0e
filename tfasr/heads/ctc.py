"""The CTC head: one projection from frames to tokens."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr import decoding
from tfasr.config.decoding import DecodingSettings
from tfasr.config.heads import CtcSettings
from tfasr.decoding import Emissions, Hypothesis, Scorer
from tfasr.heads.base import Head
from tfasr.losses import CTC, Loss
from tfasr.losses.ctc import ConsistentCTC


class CtcHead(Head):
    """Gives `logits`, float32 [B,T,V], and `logits_length`."""

    def __init__(self, settings: CtcSettings, vocab_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.projection = keras.layers.Dense(vocab_size, dtype="float32", name="projection")

    def build(self, encoded_shape: Sequence[int | None]) -> None:
        self.projection.build(encoded_shape)

    def call(
        self,
        encoded: tf.Tensor,
        length: tf.Tensor,
        labels: tf.Tensor | None = None,
        labels_length: tf.Tensor | None = None,
        step: tf.Tensor | None = None,
        training: bool = False,
    ) -> dict[str, tf.Tensor]:
        return {"logits": self.projection(encoded), "logits_length": length}

    def make_loss(self) -> Loss:
        return ConsistentCTC(self.settings.consistency) if self.settings.consistency else CTC()

    def min_frames(self, labels: Sequence[int]) -> int:
        return len(labels) + sum(int(left == right) for left, right in pairwise(labels))

    def greedy(self, encoded: tf.Tensor, length: tf.Tensor, settings: DecodingSettings) -> Emissions:
        return decoding.ctc_greedy(self.projection(encoded), length)

    def frame_logits(self, encoded: tf.Tensor) -> tf.Tensor:
        return self.projection(encoded)

    def log_probs(self, encoded: np.ndarray) -> np.ndarray:
        """One utterance's frames [T,D] to log-probabilities [T,V]."""
        return tf.nn.log_softmax(self.projection(encoded)).numpy()

    def search(self, encoded: np.ndarray, settings: DecodingSettings, scorer: Scorer | None) -> list[Hypothesis]:
        return decoding.ctc_beam_search(self.log_probs(encoded), settings, scorer)

    def align(self, encoded: np.ndarray, labels: Sequence[int]) -> Hypothesis:
        return decoding.ctc_align(self.log_probs(encoded), labels)
