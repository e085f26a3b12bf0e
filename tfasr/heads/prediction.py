"""The transducer's prediction networks, which run over whole transcripts and one token at a time."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from tfasr.config.settings import Settings
from tfasr.layers import Dropout

Memory = dict[str, Any]


class PredictionSettings(Settings):
    prediction: Literal["lstm", "stateless"] = "lstm"
    prediction_width: PositiveInt = 320
    prediction_layers: int = Field(default=1, ge=1, le=16)  # of the LSTM
    context: PositiveInt = 2  # the tokens that a stateless network sees
    joint_width: PositiveInt = 320
    dropout: float = Field(default=0.1, ge=0, lt=1)  # on the prediction network's output
    noise_from_step: NonNegativeInt | None = None  # variational noise starts here; None is never
    noise_deviation: NonNegativeFloat = 0.075
    noise_seed: int = Field(default=0, ge=0, lt=2**31)


class Ops(NamedTuple):
    """Lets one piece of code serve the graph's greedy decoder and the searches in NumPy."""

    read: Callable  # a Keras weight to an array
    matrix: Callable  # a Keras weight to what stands on the right of `@`
    gather: Callable
    concat: Callable
    reshape: Callable
    tanh: Callable
    relu: Callable


class _Strips:
    """A large matrix as narrow strips. For the few rows of a beam, NumPy multiplies these twice as fast."""

    __array_ufunc__ = None  # so that `array @ strips` comes here
    WIDTH, LEAST_SIZE = 32, 1 << 20

    def __init__(self, matrix: np.ndarray) -> None:
        whole = matrix.shape[1] // self.WIDTH * self.WIDTH
        self._strips = matrix[:, :whole].reshape(len(matrix), -1, self.WIDTH).transpose(1, 0, 2).copy()
        self._rest = matrix[:, whole:].copy()

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return np.hstack([(rows @ self._strips).transpose(1, 0, 2).reshape(len(rows), -1), rows @ self._rest])


def _array(weight: Any) -> np.ndarray:
    return np.asarray(tf.convert_to_tensor(weight))  # `.numpy()` would copy it


TENSORFLOW = Ops(tf.convert_to_tensor, tf.convert_to_tensor, tf.gather, tf.concat, tf.reshape, tf.tanh, tf.nn.relu)
NUMPY = Ops(
    read=_array,
    matrix=lambda weight: _Strips(array) if (array := _array(weight)).size >= _Strips.LEAST_SIZE else array,
    gather=lambda table, rows: table[rows],
    concat=np.concatenate,
    reshape=np.reshape,
    tanh=np.tanh,
    relu=lambda values: np.maximum(values, 0),
)


class PredictionNetwork(keras.layers.Layer):
    """Embeds tokens, encodes each one's history, and projects to the joint's width. It is small, so always float32."""

    def __init__(self, settings: PredictionSettings, vocab_size: int) -> None:
        super().__init__(dtype="float32", name="prediction")
        self.settings = settings
        self.embedding = keras.layers.Embedding(
            vocab_size,
            settings.prediction_width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=1.0),
            dtype="float32",
            name="embedding",
        )
        self.dropout = Dropout(settings.dropout, dtype="float32")
        self.projection = keras.layers.Dense(settings.joint_width, use_bias=False, dtype="float32", name="projection")

    def build(self, tokens_shape: Any = None) -> None:
        self.embedding.build()
        self.projection.build((None, self.settings.prediction_width))

    def call(self, tokens: tf.Tensor, step: tf.Tensor | None = None, training: bool = False) -> tf.Tensor:
        """int32 [B,U+1], starting with a blank, to the prediction after each token, [B,U+1,J]."""
        if training and step is not None and self.settings.noise_from_step is not None:
            with keras.StatelessScope(self._noisy_weights(step)):
                hidden = self._encode_history(tokens)
        else:
            hidden = self._encode_history(tokens)
        return self.projection(self.dropout(hidden, training=training))

    def start(self, batch: int | tf.Tensor) -> Memory:
        """The memory before any token, all zeros, each entry [B,N]."""
        raise NotImplementedError

    def stepper(self, ops: Ops) -> Callable[[Any, Memory], tuple[Any, Memory]]:
        """A function from tokens [B] and a memory to predictions [B,J] and the next memory, at current weights."""
        raise NotImplementedError

    def _encode_history(self, tokens: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _noisy_weights(self, step: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Variational noise. As a function of the step it is the same on all replicas, and in a resumed run."""
        step = tf.cast(step, tf.int64)
        deviation = tf.where(step >= self.settings.noise_from_step, self.settings.noise_deviation, 0.0)
        # The projection is the joint network's input layer, so it stays clean, like the biases.
        clean = set(map(id, self.projection.weights))
        matrices = [weight for weight in self.weights if weight.ndim == 2 and id(weight) not in clean]
        noisy = []
        for index, weight in enumerate(matrices):
            seed = tf.stack([tf.constant(self.settings.noise_seed << 8 | index, tf.int64), step])
            noisy.append((weight, weight + deviation * tf.random.stateless_normal(weight.shape, seed)))
        return noisy


class LstmPrediction(PredictionNetwork):
    """A stack of LSTM layers. The memory of the first is `hidden` and `cell`, and then comes `hidden_1` and so on."""

    def __init__(self, settings: PredictionSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self._suffixes = tuple(f"_{index}" if index else "" for index in range(settings.prediction_layers))
        # Keras would pick cuDNN whenever a GPU is visible, and neither XLA nor a TPU has a kernel for that.
        self.lstm, *self.upper_lstms = (
            keras.layers.LSTM(
                settings.prediction_width, return_sequences=True, use_cudnn=False, dtype="float32", name=f"lstm{suffix}"
            )
            for suffix in self._suffixes
        )

    def build(self, tokens_shape: Any = None) -> None:
        super().build()
        for lstm in (self.lstm, *self.upper_lstms):
            lstm.build((None, None, self.settings.prediction_width))

    def start(self, batch: int | tf.Tensor) -> Memory:
        zeros = tf.zeros([batch, self.settings.prediction_width])
        return {key + suffix: zeros for suffix in self._suffixes for key in ("hidden", "cell")}

    def stepper(self, ops: Ops) -> Callable[[Any, Memory], tuple[Any, Memory]]:
        table, projection = ops.read(self.embedding.embeddings), ops.read(self.projection.kernel)
        cells = [lstm.cell for lstm in (self.lstm, *self.upper_lstms)]
        layers = [(ops.matrix(cell.kernel), ops.matrix(cell.recurrent_kernel), ops.read(cell.bias)) for cell in cells]
        width = self.settings.prediction_width

        def sigmoid(values: Any) -> Any:
            return 0.5 + 0.5 * ops.tanh(0.5 * values)  # cannot overflow

        def step(tokens: Any, memory: Memory) -> tuple[Any, Memory]:
            hidden = ops.gather(table, tokens)
            next_memory: Memory = {}
            for suffix, (kernel, recurrent_kernel, bias) in zip(self._suffixes, layers, strict=True):
                gates = hidden @ kernel + memory[f"hidden{suffix}"] @ recurrent_kernel + bias
                input_gate, forget_gate, candidate, output_gate = (
                    gates[:, index * width : (index + 1) * width] for index in range(4)
                )
                cell = sigmoid(forget_gate) * memory[f"cell{suffix}"] + sigmoid(input_gate) * ops.tanh(candidate)
                hidden = sigmoid(output_gate) * ops.tanh(cell)
                next_memory |= {f"hidden{suffix}": hidden, f"cell{suffix}": cell}
            return hidden @ projection, next_memory

        return step

    def _encode_history(self, tokens: tf.Tensor) -> tf.Tensor:
        hidden = self.embedding(tokens)
        for lstm in (self.lstm, *self.upper_lstms):
            hidden = lstm(hidden)
        return hidden


class StatelessPrediction(PredictionNetwork):
    """Sees only the last `context` tokens (Ghodsi et al., 2020)."""

    def __init__(self, settings: PredictionSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.mixer = keras.layers.Dense(settings.prediction_width, activation="tanh", dtype="float32", name="mixer")

    def build(self, tokens_shape: Any = None) -> None:
        super().build()
        self.mixer.build((None, self.settings.context * self.settings.prediction_width))

    def start(self, batch: int | tf.Tensor) -> Memory:
        return {"context": tf.zeros([batch, self.settings.context], tf.int32)}

    def stepper(self, ops: Ops) -> Callable[[Any, Memory], tuple[Any, Memory]]:
        weights = (self.embedding.embeddings, self.mixer.kernel, self.mixer.bias, self.projection.kernel)
        table, kernel, bias, projection = map(ops.read, weights)

        def step(tokens: Any, memory: Memory) -> tuple[Any, Memory]:
            context = ops.concat([memory["context"], ops.reshape(tokens, [-1, 1])], 1)[:, 1:]
            embedded = ops.reshape(ops.gather(table, context), [-1, kernel.shape[0]])
            return ops.tanh(embedded @ kernel + bias) @ projection, {"context": context}

        return step

    def _encode_history(self, tokens: tf.Tensor) -> tf.Tensor:
        context, positions = self.settings.context, tf.shape(tokens)[1]
        embedded = self.embedding(tf.pad(tokens, [[0, 0], [context - 1, 0]]))
        return self.mixer(tf.concat([embedded[:, start : start + positions] for start in range(context)], 2))
