"""The transducer head: a prediction network over the tokens so far, joined with each frame."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from tfasr import decoding
from tfasr.config.decoding import DecodingSettings
from tfasr.decoding import Emissions, Hypothesis, Scorer, TransducerSteps
from tfasr.decoding.graph_paths import GraphScorer
from tfasr.decoding.greedy import transducer_greedy
from tfasr.decoding.transducer_beam import ArraySteps, TransducerSearch
from tfasr.decoding.transducer_graph import transducer_graph_search
from tfasr.heads.base import Head, SearchSteps, StreamedChunk
from tfasr.heads.prediction import (
    NUMPY,
    TENSORFLOW,
    LstmPrediction,
    Ops,
    PredictionSettings,
    StatelessPrediction,
)
from tfasr.losses import FromOutput, Loss, prune_lattice, transducer_loss
from tfasr.losses.lattice import next_labels
from tfasr.registry import register

_SIMPLE_LOSS_WEIGHT = 0.5
_MAX_DURATION = 32


class TransducerSettings(PredictionSettings):
    weight: NonNegativeFloat = 1.0  # of this head's loss
    joint_activation: Literal["tanh", "relu"] = "tanh"
    durations: tuple[NonNegativeInt, ...] = ()  # in frames; with any, this is a token-and-duration transducer
    loss: Literal["exact", "pruned"] = "exact"
    band: int = Field(default=5, ge=2)  # the label positions that the pruned loss keeps at each frame

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        durations = list(self.durations)
        if durations and (durations != sorted(set(durations)) or 1 not in durations or durations[-1] > _MAX_DURATION):
            raise ValueError(
                f"durations must rise, include 1 and be at most {_MAX_DURATION}, as [0, 1, 2, 3, 4] does, "
                f"but are {durations}."
            )
        if durations and durations[0] and self.loss == "pruned":
            raise ValueError("the pruned loss needs 0 among the durations. Add it, or use the exact loss.")
        if self.prediction_layers > 1 and self.prediction != "lstm":
            raise ValueError("a stateless prediction network has one layer. Remove prediction_layers, or use lstm.")
        return self


@register("transducer")
class TransducerHead(Head):
    """A transducer (Graves, 2012), or with `durations` a token-and-duration transducer (Xu et al., 2023).

    Given labels, `call` gives `transducer_loss`, float32 [B]. Without them it gives nothing, since the logits depend on
    the tokens so far. Under mixed precision only the joint's matrix products in the loss are rounded.

    Args:
        settings: the sizes of the prediction and joint networks, the durations, and the kind of loss.
        vocab_size: the number of ids.
    """

    takes_language = True

    def __init__(self, settings: TransducerSettings, vocab_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        network = LstmPrediction if settings.prediction == "lstm" else StatelessPrediction
        self.prediction = network(settings, vocab_size)
        self.projection = keras.layers.Dense(settings.joint_width, dtype="float32", name="projection")
        self.joint = _Output(vocab_size, name="joint")
        if settings.durations:
            self.duration = _Output(len(settings.durations), name="duration")
        if settings.loss == "pruned":
            self.simple_acoustic = keras.layers.Dense(vocab_size, dtype="float32", name="simple_acoustic")
            self.simple_linguistic = keras.layers.Dense(vocab_size, dtype="float32", name="simple_linguistic")

    def build(self, encoded_shape: Any = None) -> None:
        self.prediction.build()
        self.projection.build(encoded_shape)
        self.joint.build((None, self.settings.joint_width))
        if self.settings.durations:
            self.duration.build((None, self.settings.joint_width))
        if self.settings.loss == "pruned":
            self.simple_acoustic.build(encoded_shape)
            self.simple_linguistic.build((None, self.settings.joint_width))

    def call(
        self,
        encoded: tf.Tensor,
        length: tf.Tensor,
        labels: tf.Tensor | None = None,
        labels_length: tf.Tensor | None = None,
        training: bool = False,
        step: tf.Tensor | None = None,
    ) -> dict[str, tf.Tensor]:
        if labels is None:
            return {}
        length, labels_length = tf.cast(length, tf.int32), tf.cast(labels_length, tf.int32)
        targets = (length, labels, labels_length)
        history = tf.pad(next_labels(labels, labels_length)[:, :-1], [[0, 0], [1, 0]])
        predictions = self.prediction(history, step=step, training=training)
        simple_loss, nodes = 0.0, None
        if self.settings.loss == "pruned":
            logits = (self.simple_acoustic(encoded), self.simple_linguistic(predictions))
            simple_loss, nodes = prune_lattice(*logits, *targets, band=self.settings.band)
        kernel, bias = self.joint.kernel, self.joint.bias
        if self.settings.durations:
            kernel, bias = tf.concat([kernel, self.duration.kernel], 1), tf.concat([bias, self.duration.bias], 0)
        loss = transducer_loss(
            self.projection(encoded),
            predictions,
            kernel,
            bias,
            *targets,
            nodes=nodes,
            dtype=self.compute_dtype,
            activation=self.settings.joint_activation,
            durations=self.settings.durations,
        )
        return {"transducer_loss": loss + _SIMPLE_LOSS_WEIGHT * simple_loss}

    def make_loss(self) -> Loss:
        return FromOutput("transducer_loss")

    def min_frames(self, labels: Sequence[int]) -> int:
        shortest = min(self.settings.durations, default=0)
        return shortest * len(labels) + min(len(labels), 1)  # the last frame is left by a blank

    def greedy(self, encoded: tf.Tensor, length: tf.Tensor, settings: DecodingSettings) -> Emissions:
        return self.stream(encoded, length, self.start_stream(tf.shape(encoded)[0]), settings).emissions

    def start_stream(self, rows: int | tf.Tensor) -> dict[str, tf.Tensor]:
        # A duration may reach into later chunks: `skip` counts its frames there, and `hold` those that a token lasts.
        counters = ("token", "skip", "hold") if self.settings.durations else ("token",)
        return {**dict.fromkeys(counters, tf.zeros([rows], tf.int32)), **self.prediction.start(rows)}

    def stream(
        self, encoded: tf.Tensor, length: tf.Tensor, state: dict[str, tf.Tensor], settings: DecodingSettings
    ) -> StreamedChunk:
        length = tf.minimum(tf.cast(length, tf.int32), tf.shape(encoded)[1])
        state = dict(state)
        skip, hold = (state.pop(key, tf.zeros_like(length)) for key in ("skip", "hold"))
        emissions, state, stop = transducer_greedy(
            self.projection(encoded),
            skip,
            length,
            state,
            predict=self.prediction.stepper(TENSORFLOW),
            join=self._joiner(TENSORFLOW),
            durations=self.settings.durations,
            max_symbols_per_frame=settings.max_symbols_per_frame,
            allowed=self.allowed_tokens(settings),
        )
        if self.settings.durations:
            last_end = tf.maximum(hold, tf.reduce_max(emissions.end_frames, 1))
            state |= {"skip": stop - length, "hold": tf.maximum(last_end - length, 0)}
            emissions = emissions._replace(end_frames=tf.minimum(emissions.end_frames, tf.expand_dims(length, 1)))
        return StreamedChunk(emissions, state, tf.minimum(hold, length))

    def frame_logits(self, encoded: tf.Tensor) -> tf.Tensor:
        prediction, _ = self.prediction.stepper(TENSORFLOW)(tf.zeros([1], tf.int32), self.prediction.start(1))
        activation = getattr(TENSORFLOW, self.settings.joint_activation)
        return activation(self.projection(encoded) + prediction) @ self.joint.kernel + self.joint.bias

    def steps(self, encoded: np.ndarray) -> TransducerSteps:
        """The networks over one utterance's frames [T,D], for searches."""
        return self._steps_over(self._search_frames(encoded).numpy())

    def _steps_over(self, search_frames: np.ndarray) -> TransducerSteps:
        memory = {key: value.numpy() for key, value in self.prediction.start(1).items()}
        return ArraySteps(search_frames, memory, self.prediction.stepper(NUMPY), self._joiner(NUMPY))

    def search(self, encoded: np.ndarray, settings: DecodingSettings, scorer: Scorer | None) -> list[Hypothesis]:
        return decoding.transducer_beam_search(
            self.steps(encoded),
            settings,
            scorer,
            durations=self.settings.durations,
            allowed=self.allowed_tokens(settings),
        )

    def graph_search(
        self, encoded: tf.Tensor, length: tf.Tensor, settings: DecodingSettings, scorer: GraphScorer
    ) -> Emissions:
        return transducer_graph_search(
            self._search_frames(encoded),
            length,
            self.prediction.start(tf.size(length)),
            settings,
            scorer,
            predict=self.prediction.stepper(TENSORFLOW),
            join=self._joiner(TENSORFLOW),
            durations=self.settings.durations,
            allowed=self.allowed_tokens(settings),
        )

    def _search_frames(self, encoded: tf.Tensor) -> tf.Tensor:
        return self.projection(encoded)

    def _start_search(self, settings: DecodingSettings, scorer: Scorer | None, horizon: int) -> TransducerSearch:
        allowed, durations = self.allowed_tokens(settings), self.settings.durations
        return TransducerSearch(
            self._steps_over, settings, scorer, durations=durations, allowed=allowed, horizon=horizon
        )

    def _portable_search(self) -> tuple[dict[str, Any], SearchSteps]:
        memory = {key: (value.shape[1], value.dtype.name) for key, value in self.prediction.start(1).items()}

        def predict(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            before = {key: inputs[f"memory_{key}"] for key in memory}
            prediction, after = self.prediction.stepper(TENSORFLOW)(inputs["latest"], before)
            return {"prediction": prediction, **{f"next_memory_{key}": after[key] for key in memory}}

        def join(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            tokens, durations = self._joiner(TENSORFLOW)(inputs["sums"])
            return {"token_logits": tokens, **({} if durations is None else {"duration_logits": durations})}

        specs = {f"memory_{key}": tf.TensorSpec([None, size], dtype) for key, (size, dtype) in memory.items()}
        return {"algorithm": "time_synchronous", "durations": self.settings.durations, "memory": memory}, {
            "predict": (predict, {"latest": tf.TensorSpec([None], tf.int32), **specs}),
            "join": (join, {"sums": tf.TensorSpec([None, self.settings.joint_width])}),
        }

    def align(self, encoded: np.ndarray, labels: Sequence[int]) -> Hypothesis:
        return decoding.transducer_align(self.steps(encoded), labels, durations=self.settings.durations)

    def _joiner(self, ops: Ops) -> Callable[[Any], tuple[Any, Any]]:
        """A function from sums of a frame and a prediction to the logits of the tokens, and of any durations."""
        activation = getattr(ops, self.settings.joint_activation)
        layers = [self.joint, self.duration] if self.settings.durations else [self.joint]
        weights = [(ops.matrix(layer.kernel), ops.read(layer.bias)) for layer in layers]

        def join(sums: Any) -> tuple[Any, Any]:
            hidden = activation(sums)
            tokens, *durations = (hidden @ kernel + bias for kernel, bias in weights)
            return tokens, durations[0] if durations else None

        return join


class _Output(keras.layers.Layer):
    """An output layer's weights. Under mixed precision, a Dense layer's would be rounded when the head reads them."""

    def __init__(self, vocab_size: int, *, name: str) -> None:
        super().__init__(dtype="float32", name=name)
        self.vocab_size = vocab_size

    def build(self, hidden_shape: Sequence[int | None]) -> None:
        self.kernel = self.add_weight(shape=(hidden_shape[-1], self.vocab_size), autocast=False, name="kernel")
        self.bias = self.add_weight(shape=(self.vocab_size,), initializer="zeros", autocast=False, name="bias")
