"""The Transformer block (Vaswani et al., 2017) of wav2vec 2.0, Whisper and the attention decoder."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.layers import Dense, LayerNormalization

from tfasr.layers.converting import needs_plain_ops
from tfasr.layers.masking import fold, frame_mask
from tfasr.layers.randomness import Dropout
from tfasr.layers.tracing import is_under_xla

_PARALLEL_HEADS = 4
Cache = list[tuple[tf.Tensor, tf.Tensor]]  # each block's keys and values, [B,heads,keys,size]


@dataclass
class Attention:
    """What one attention sublayer reads. The block updates it in place.

    Attributes:
        rows: the number of sequences that the block's input holds, one after another.
        bias: float32, added to the scores [rows,heads,queries,keys]. `attention_bias` makes it from a mask.
        cache: keys and values, [rows,heads,keys,size] each. Self-attention appends its own to them.
        weights: after a call, cross-attention's probabilities [rows,heads,queries,keys].
        by_head: whether self-attention without a bias takes each row's heads in turn. Over a long window, the scores
            of all at once would take longer to allocate than to compute.
    """

    rows: tf.Tensor
    bias: tf.Tensor | None = None
    cache: tuple[tf.Tensor, tf.Tensor] | None = None
    weights: tf.Tensor | None = None
    by_head: bool = False


class TransformerBlock(keras.layers.Layer):
    """Self-attention, cross-attention in a decoder, and a feed-forward layer. Maps [rows*length,width] to the same."""

    def __init__(
        self,
        width: int,
        heads: int,
        feed_forward_width: int,
        *,
        dropout: float,
        pre_norm: bool = True,
        epsilon: float = 1e-5,
        cross_attention: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.heads, self.pre_norm, self.cross_attention = width, heads, pre_norm, cross_attention
        self.query, self.key, self.value, self.merge = (Dense(width) for _ in range(4))
        self.attention_norm = LayerNormalization(epsilon=epsilon)
        if cross_attention:
            self.cross_query, self.cross_key, self.cross_value, self.cross_merge = (Dense(width) for _ in range(4))
            self.cross_norm = LayerNormalization(epsilon=epsilon)
        self.expand = Dense(feed_forward_width)
        self.contract = Dense(width)
        self.feed_forward_norm = LayerNormalization(epsilon=epsilon)
        self.dropout = Dropout(dropout)

    def build(self, x_shape: tuple[Any, ...], encoded_width: int | None = None) -> None:
        for layer in (self.query, self.key, self.value, self.merge, self.attention_norm):
            layer.build(x_shape)
        if self.cross_attention:
            for layer in (self.cross_query, self.cross_merge, self.cross_norm):
                layer.build(x_shape)
            for layer in (self.cross_key, self.cross_value):
                layer.build((None, encoded_width))
        self.expand.build(x_shape)
        self.contract.build((None, self.expand.units))
        self.feed_forward_norm.build(x_shape)

    def call(
        self, x: tf.Tensor, *, own: Attention, cross: Attention | None = None, training: bool = False
    ) -> tf.Tensor:
        def residual(x: tf.Tensor, norm: LayerNormalization, sublayer: Any, *arguments: Any) -> tf.Tensor:
            if self.pre_norm:
                return x + self.dropout(sublayer(norm(x), *arguments), training=training)
            return norm(x + self.dropout(sublayer(x, *arguments), training=training))

        x = residual(x, self.attention_norm, self._attend_to_self, own)
        if cross:
            x = residual(x, self.cross_norm, self._attend_across, cross)
        return residual(x, self.feed_forward_norm, lambda x: self.contract(gelu(self.expand(x))))

    def cross_cache(self, encoded: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys and values of encoder frames [rows*T,D], which are the same at every step of decoding."""
        return self._split(self.cross_key(encoded), rows), self._split(self.cross_value(encoded), rows)

    def _attend_to_self(self, x: tf.Tensor, own: Attention) -> tf.Tensor:
        key, value = self._split(self.key(x), own.rows), self._split(self.value(x), own.rows)
        if own.cache:
            own.cache = key, value = tf.concat([own.cache[0], key], 2), tf.concat([own.cache[1], value], 2)
        query = self._scaled(self.query(x), own.rows)
        mixed = _attend_by_head(query, key, value) if own.by_head else _weights(query, key, own.bias) @ value
        return self.merge(self._join(mixed))

    def _attend_across(self, x: tf.Tensor, cross: Attention) -> tf.Tensor:
        assert cross.cache
        cross.weights = _weights(self._scaled(self.cross_query(x), cross.rows), cross.cache[0], cross.bias)
        return self.cross_merge(self._join(tf.matmul(cross.weights, cross.cache[1])))

    def _scaled(self, query: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return self._split(query, rows) * (self.width // self.heads) ** -0.5

    def _split(self, x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(x, [rows, -1, self.heads, self.width // self.heads]), [0, 2, 1, 3])

    def _join(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, self.width])


class Memory(NamedTuple):
    """The encoder's frames as a decoder reads them. Several hypotheses may share one row of it."""

    cache: Cache
    bias: tf.Tensor | None  # hides padding, [B,1,1,T]


class TransformerDecoder(keras.layers.Layer):
    """Causal blocks over token embeddings and learned positions. The embeddings are also the output's weights."""

    def __init__(
        self,
        vocab_size: int,
        *,
        width: int,
        blocks: int,
        attention_heads: int,
        feed_forward_width: int,
        max_tokens: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.vocab_size, self.width, self.heads, self.max_tokens = vocab_size, width, attention_heads, max_tokens
        self.dropout = Dropout(dropout)
        self.blocks = [
            TransformerBlock(width, attention_heads, feed_forward_width, dropout=dropout, cross_attention=True)
            for _ in range(blocks)
        ]
        self.norm = LayerNormalization(epsilon=1e-5)

    def build(self, encoded_shape: tuple[Any, ...]) -> None:
        if self.built:
            return
        for name, rows in (("embeddings", self.vocab_size), ("positions", self.max_tokens)):
            initializer = keras.initializers.RandomNormal(stddev=self.width**-0.5)
            setattr(self, name, self.add_weight((rows, self.width), initializer, autocast=False, name=name))
        for block in self.blocks:
            block.build((None, self.width), encoded_shape[-1])
        self.norm.build((None, self.width))

    def memory(self, encoded: tf.Tensor, length: tf.Tensor | None) -> Memory:
        """Prepares frames [B,T,D] for cross-attention. Without `length`, all of them are visible."""
        rows, frames = tf.shape(encoded)[0], tf.shape(encoded)[1]
        bias = None if length is None else tf.reshape(attention_bias(frame_mask(length, frames)), [rows, 1, 1, frames])
        return Memory([block.cross_cache(fold(encoded), rows) for block in self.blocks], bias)

    def empty_cache(self, rows: tf.Tensor, room: tf.Tensor) -> Cache:
        """A cache of hidden slots. XLA's loops keep their shapes, so there `room` slots make way for the tokens."""
        slots = room if is_under_xla() else 1  # LiteRT has no empty tensors
        zeros = tf.zeros([rows, self.heads, slots, self.width // self.heads], self.compute_dtype)
        return [(zeros, zeros) for _ in self.blocks]

    def read(self, tokens: tf.Tensor, memory: Memory, training: bool = False) -> tf.Tensor:
        """The outputs [B,U,width] for whole sequences [B,U]."""
        return self.extend(tokens, 0, None, memory, training=training)[0]

    def extend(
        self, tokens: tf.Tensor, start: tf.Tensor | int, cache: Cache | None, memory: Memory, training: bool = False
    ) -> tuple[tf.Tensor, Cache, list[tf.Tensor]]:
        """Reads tokens [B,U] from position `start` on.

        Returns:
            The outputs [B,U,width], the cache with these tokens, and each block's cross-attention [B,heads,U,T].
        """
        rows, count = tf.shape(tokens)[0], tf.shape(tokens)[1]
        position = start + tf.range(count)
        slots = count + tf.shape(cache[0][0])[2] if cache else count
        key_position = tf.expand_dims(start + count - slots + tf.range(slots), 0)
        bias = attention_bias((key_position >= 0) & (key_position <= tf.expand_dims(position, 1)))
        x = _rows(self.embeddings, tokens) + _rows(self.positions, tf.minimum(position, self.max_tokens - 1))
        x = self.dropout(tf.cast(fold(x), self.compute_dtype), training=training)
        after: list[Any] = []
        weights = []
        for index, block in enumerate(self.blocks):
            own = Attention(rows, bias, cache[index] if cache else None)
            cross = Attention(tf.shape(memory.cache[0][0])[0], memory.bias, memory.cache[index])
            x = block(x, own=own, cross=cross, training=training)
            after.append(own.cache and tuple(part[:, :, count:] if is_under_xla() else part for part in own.cache))
            weights.append(cross.weights)
        return tf.reshape(self.norm(x), [rows, count, self.width]), after, weights

    def logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """float32 [...,V] from outputs [...,width]."""
        x, table = tf.cast(fold(outputs), tf.float32), self.embeddings.value
        if needs_plain_ops():  # converters quantize only a right-hand matrix
            logits = tf.matmul(x, table, transpose_b=True)
        else:  # without oneDNN, transposing the table takes ten times as long as the product
            logits = tf.transpose(tf.matmul(table, x, transpose_b=True))
        return logits if outputs.shape.rank == 2 else tf.reshape(logits, [tf.shape(outputs)[0], -1, self.vocab_size])


def _weights(query: tf.Tensor, key: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    scores = tf.cast(tf.matmul(query, key, transpose_b=True), tf.float32)
    return tf.cast(tf.nn.softmax(scores if bias is None else scores + bias), key.dtype)


def _attend_by_head(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(query)
    heads = [tf.reshape(part, [-1, shape[2], query.shape[3]]) for part in (query, key, value)]
    mixed = tf.map_fn(
        lambda head: _weights(head[0], head[1]) @ head[2],
        heads,
        parallel_iterations=None if tf.executing_eagerly() else _PARALLEL_HEADS,
        fn_output_signature=value.dtype,
    )
    return tf.reshape(mixed, shape)


def _rows(table: keras.Variable, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.convert_to_tensor(table.value), indices)


def attention_bias(visible: tf.Tensor) -> tf.Tensor:
    """The float32 term that hides the keys which are not `visible`. It is finite, so a query may see none."""
    return (tf.cast(visible, tf.float32) - 1) * 1e9


def gelu(x: tf.Tensor) -> tf.Tensor:
    # The built-in one does not convert to ONNX. LiteRT recognizes only the first order, and oneDNN only the second.
    doubled_gate = tf.math.erf(x * math.sqrt(0.5)) + 1.0
    return x * 0.5 * doubled_gate if needs_plain_ops() else doubled_gate * 0.5 * x
