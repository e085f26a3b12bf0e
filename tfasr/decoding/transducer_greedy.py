"""Greedy transducer decoding of a batch, inside the graph, in ops that LiteRT and ONNX also have."""

from collections.abc import Callable

import tensorflow as tf

from tfasr.decoding.result import Emissions

State = dict[str, tf.Tensor]

# Frames tried at once for the next token. Most frames are blank, so this saves most turns of the loop.
_WINDOW = 4


@tf.autograph.experimental.do_not_convert
def transducer_greedy(
    frames: tf.Tensor,
    length: tf.Tensor,
    state: State,
    *,
    predict: Callable[[tf.Tensor, State], tuple[tf.Tensor, State]],
    join: Callable[[tf.Tensor], tf.Tensor],
    max_symbols_per_frame: int,
) -> tuple[Emissions, State]:
    """Decodes frames [B,T,J], T >= 1. Passing on the state it returns continues the same utterances.

    `state` holds `token`, int32 [B], the latest token; the rest, [B,N] each, is the prediction network's memory
    from before that token. `predict(token, memory)` gives a prediction [B,J] and the next memory.
    `join` turns sums of a frame and a prediction, [K,J], into logits [K,V].
    """
    batch, most, width = tf.shape(frames)[0], tf.shape(frames)[1], frames.shape[2]
    length = tf.minimum(tf.cast(length, tf.int32), most)
    flat_frames = tf.reshape(frames, [-1, width])
    row, offset = tf.range(batch), tf.range(_WINDOW)
    slot = tf.expand_dims(tf.range(most * max_symbols_per_frame), 0)

    def body(frame: tf.Tensor, symbols: tf.Tensor, count: tf.Tensor, state: State, found: tuple) -> tuple:
        prediction, memory = predict(state["token"], {key: state[key] for key in state if key != "token"})
        window = _column(frame) + offset
        sums = tf.gather(flat_frames, _column(row * most) + tf.minimum(window, most - 1))
        log_probs = tf.nn.log_softmax(join(tf.reshape(sums + tf.expand_dims(prediction, 1), [-1, width])))
        best = tf.argmax(log_probs, 1, output_type=tf.int32)
        is_token = (tf.reshape(best, [-1, _WINDOW]) > 0) & (window < _column(length))
        blanks = _WINDOW - tf.reduce_max(tf.cast(is_token, tf.int32) * (_WINDOW - offset), 1)
        emits = blanks < _WINDOW
        chosen = row * _WINDOW + tf.minimum(blanks, _WINDOW - 1)
        token, score = tf.gather(best, chosen), tf.gather(tf.reduce_max(log_probs, 1), chosen)
        frame += blanks

        written = _column(emits) & tf.equal(slot, _column(count))
        found = tuple(tf.where(written, _column(x), old) for x, old in zip((token, frame, score), found, strict=True))
        moved = {key: tf.where(_column(emits), value, state[key]) for key, value in memory.items()}
        moved["token"] = tf.where(emits, token, state["token"])
        emitted = tf.cast(emits, tf.int32)
        symbols = symbols * tf.cast(tf.equal(blanks, 0), tf.int32) + emitted
        full = tf.cast(symbols >= max_symbols_per_frame, tf.int32)
        return frame + full, symbols * (1 - full), count + emitted, moved, found

    zeros = tf.zeros_like(length)
    empty = tf.zeros([batch, most * max_symbols_per_frame], tf.int32)
    start = (zeros, zeros, zeros, dict(state), (empty, empty, tf.cast(empty, tf.float32)))
    any_batch = tf.nest.map_structure(lambda each: tf.TensorShape([None, *each.shape[1:]]), start)
    *_, count, state, found = tf.while_loop(
        lambda frame, *_: tf.reduce_sum(tf.cast(frame < length, tf.int32)) > 0, body, start, shape_invariants=any_batch
    )
    longest = tf.reduce_max(tf.pad(count, [[0, 1]], constant_values=1))  # LiteRT cannot return [B,0]
    tokens, starts, scores = (each[:, :longest] for each in found)
    return Emissions(tokens, starts, starts + tf.cast(tokens > 0, tf.int32), scores), state


def _column(values: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(values, 1)
