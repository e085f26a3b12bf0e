"""The Conformer (Gulati et al., 2020). Efficient, Fast and streaming Conformers are settings of it."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tfasr.config.encoders import ConformerSettings
from tfasr.encoders.base import Encoder
from tfasr.layers import Dropout, LogMel, SpecAugment
from tfasr.layers.attention import AttentionView, RelativeAttention
from tfasr.layers.converting import needs_plain_ops
from tfasr.layers.convolution import ConvolutionModule, Subsampling, halved, swish, swish_with_dropout
from tfasr.layers.masking import Layout, fold, frame_mask
from tfasr.layers.normalization import LayerNorm
from tfasr.layers.tracing import SharedTraces, is_under_xla
from tfasr.registry import register

_WIDE = 512  # from this width on, a block is so much work that calling it as a function costs nothing


class FeedForward(keras.layers.Layer):
    """The half-step feed-forward module, with its layer norm and residual connection."""

    def __init__(self, width: int, settings: ConformerSettings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = LayerNorm()
        self.expand = keras.layers.Dense(width * settings.feed_forward_ratio)
        self.project = keras.layers.Dense(width)
        self.dropout = Dropout(settings.dropout)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.norm.build(x_shape)
        self.expand.build(x_shape)
        self.project.build((None, self.expand.units))

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        hidden = self.expand(self.norm(x, training=training))
        hidden = swish_with_dropout(hidden, self.dropout) if training and self.dropout.rate else swish(hidden)
        return _add(x, 0.5 * self.dropout(self.project(hidden), training=training))


class ConformerBlock(keras.layers.Layer):
    """One block over frames [N,width]. With `next_width`, it halves the frame rate and changes to that width."""

    def __init__(self, width: int, next_width: int | None, settings: ConformerSettings, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_width = next_width or width
        self.first_feed_forward = FeedForward(width, settings)
        self.attention_norm = LayerNorm()
        self.attention = RelativeAttention()
        self.convolution_norm = LayerNorm()
        self.convolution = ConvolutionModule(
            self.output_width,
            kernel_size=settings.kernel_size,
            stride=2 if next_width else 1,
            norm=settings.norm,
            causal=settings.streaming is not None,
        )
        self.strided_residual = keras.layers.Dense(next_width) if next_width else None
        self.second_feed_forward = FeedForward(self.output_width, settings)
        self.norm = LayerNorm()
        self.dropout = Dropout(settings.dropout)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        for layer in (self.first_feed_forward, self.attention_norm, self.attention, self.convolution_norm):
            layer.build(x_shape)
        self.convolution.build(x_shape)
        if self.strided_residual is not None:
            self.strided_residual.build(x_shape)
        for layer in (self.second_feed_forward, self.norm):
            layer.build((None, self.output_width))

    def call(
        self,
        x: tf.Tensor,
        *,
        view: AttentionView,
        attention_past: tf.Tensor | None = None,
        convolution_past: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the frames, the attention cache and the convolution cache. A stream passes the caches back in."""
        x = self.first_feed_forward(x, training=training)
        normed = self.attention_norm(x, training=training)
        attended, memory = self.attention(normed, view=view, past=attention_past)
        x = _add(x, self.dropout(attended, training=training))
        normed = self.convolution_norm(x, training=training)
        convolved, context = self.convolution(normed, layout=view.layout, past=convolution_past, training=training)
        if self.strided_residual is not None:
            x = view.layout.unfold(x)[:, ::2]
            x = self.strided_residual(Layout(x, halved(view.layout.length), packed=view.layout.packed).fold(x))
        x = _add(x, self.dropout(convolved, training=training))
        return self.norm(self.second_feed_forward(x, training=training), training=training), memory, context


@register("conformer")
class Conformer(Encoder):
    def __init__(self, settings: ConformerSettings, sample_rate: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.settings = settings
        self.front_end = LogMel(sample_rate, settings=settings.front_end)
        self.spec_augment = SpecAugment(settings=settings.spec_augment) if settings.spec_augment else None
        self.subsampling = Subsampling(
            settings.width,
            factor=settings.subsampling.factor,
            channels=settings.subsampling.channels or settings.width,
            depthwise=settings.subsampling.depthwise,
        )
        self.dropout = Dropout(settings.dropout)
        next_widths = dict(zip(settings.strided_blocks, settings.later_widths, strict=True))
        width, blocks = settings.width, []
        for index in range(settings.blocks):
            blocks.append(ConformerBlock(width, next_widths.get(index), settings))
            width = next_widths.get(index, width)
        self.blocks = blocks
        self.width = width
        frame_samples = self.front_end.hop * settings.subsampling.factor * 2 ** len(next_widths)
        self.frame_seconds = frame_samples / sample_rate
        # A streaming model prepends one frame and one window's overlap of left context: zeros at first, then the end
        # of the previous chunk. The front end and the subsampling need no other state.
        self.lead_samples = 0
        if settings.streaming:
            self.lead_samples = frame_samples + max(self.front_end.window - self.front_end.hop, 0)
            self.chunk_samples = frame_samples * settings.streaming.chunk_frames

    def build(self, audio_shape: Any = None) -> None:
        self.subsampling.build((None, None, self.settings.front_end.mels))
        width = self.settings.width
        for block in self.blocks:
            block.build((None, width))
            width = block.output_width
        if self.settings.frozen_blocks:
            self.subsampling.trainable = False
        for block in self.blocks[: self.settings.frozen_blocks]:
            block.trainable = False

    def output_length(self, audio_length: Any) -> Any:
        length = self.subsampling.output_length(self.front_end.output_length(audio_length + self.lead_samples))
        for _ in self.settings.strided_blocks:
            length = halved(length)
        return length - 1 if self.lead_samples else length

    def call(self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        if self.lead_samples:
            audio = tf.pad(audio, [[0, 0], [self.lead_samples, self.front_end.hop]])
        packed = bool(training) and not is_under_xla()  # XLA needs static shapes
        x, length = self._embed(audio, audio_length, training, packed=packed)
        view = self._view(x, length, group=self.settings.attention_group, packed=packed)
        is_wide = self.width >= _WIDE and not is_under_xla() and not needs_plain_ops()
        traces = SharedTraces([block for block in self.blocks if (packed or is_wide) and type(block) is ConformerBlock])
        frames = view.layout.fold(x)
        for block in self.blocks:
            frames = traces.call(block, frames, view=view, training=training)
            if block.strided_residual is not None:
                x, length = x[:, ::2], halved(length)  # for its shape alone
                view = self._view(x, length, width=block.output_width, packed=packed)
        return view.layout.unfold(frames, zero_padding=True), length

    def start_stream(self, rows: int) -> dict[str, tf.Tensor]:
        assert self.settings.streaming
        left = self.settings.streaming.chunk_frames * self.settings.streaming.left_chunks
        return {
            "audio_past": tf.zeros([rows, self.lead_samples]),
            "past_frames": tf.zeros([rows], tf.int32),
            "attention_past": tf.zeros([rows, len(self.blocks), left, 2 * self.width]),
            "convolution_past": tf.zeros([rows, len(self.blocks), self.settings.kernel_size - 1, self.width]),
        }

    def stream(
        self, audio: tf.Tensor, audio_length: tf.Tensor, state: Mapping[str, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        assert self.settings.streaming
        chunk, left = self.settings.streaming.chunk_frames, state["attention_past"].shape[2]
        audio = tf.concat([state["audio_past"], audio], 1)
        x, length = self._embed(audio, audio_length, training=False)
        visible = frame_mask(left + length, left + chunk)
        visible &= ~frame_mask(left - state["past_frames"], left + chunk)
        view = self._view(x, length, visible=tf.expand_dims(visible, 1))
        x, memories, contexts = fold(x), [], []
        for index, block in enumerate(self.blocks):
            pasts = {name: state[name][:, index] for name in ("attention_past", "convolution_past")}
            x, memory, context = block(x, view=view, **pasts, training=False)
            memories.append(memory[:, chunk:])
            contexts.append(context[:, chunk:])
        next_state = {
            "audio_past": audio[:, self.chunk_samples :],
            "past_frames": tf.minimum(state["past_frames"] + chunk, left),
            "attention_past": tf.cast(tf.stack(memories, 1), tf.float32),
            "convolution_past": tf.cast(tf.stack(contexts, 1), tf.float32),
        }
        return view.layout.unfold(x, zero_padding=True), length, next_state

    def _embed(
        self, audio: tf.Tensor, audio_length: tf.Tensor, training: bool, *, packed: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features, length = self.front_end(audio, audio_length + self.lead_samples)
        if self.spec_augment is not None:
            features = self.spec_augment(features, length, training=training)
        x, length = self.subsampling(features, length, packed=packed and not tf.config.list_logical_devices("GPU"))
        if self.lead_samples:
            x, length = x[:, 1:], length - 1
        return self.dropout(x, training=training), length

    def _view(
        self,
        x: tf.Tensor,
        length: tf.Tensor,
        *,
        group: int = 1,
        visible: Any = None,
        width: int | None = None,
        packed: bool = False,
    ) -> AttentionView:
        layout = Layout(x, length, packed=packed)
        visible = self._attention_mask(layout.frames, length) if visible is None else visible
        return AttentionView(
            layout, visible, width=width or x.shape[-1], heads=self.settings.attention_heads, group=group
        )

    def _attention_mask(self, frames: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """Returns the attention mask, bool [B,1 or T,T]. Streaming limits it to a frame's chunk and `left_chunks`."""
        visible = tf.expand_dims(frame_mask(length, frames), 1)
        if not self.settings.streaming:
            return visible
        chunk = tf.range(frames) // self.settings.streaming.chunk_frames
        behind = tf.expand_dims(chunk, 1) - chunk
        return visible & (behind >= 0) & (behind <= self.settings.streaming.left_chunks)


def _add(x: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
    # Unlike `+`, this cannot broadcast, so its gradient adds nothing to the graph.
    return tf.add_n([x, branch])
