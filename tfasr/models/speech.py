"""`SpeechModel`: an encoder with a CTC head, a transducer head, or both."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfasr import exporting
from tfasr.config.decoding import DecodingSettings
from tfasr.config.model import ModelSettings, preset
from tfasr.decoding import Decoded, Emissions, Hypothesis, describe, unbatch
from tfasr.encoders import Conformer, Wav2Vec2Encoder
from tfasr.errors import ConfigError
from tfasr.heads import CtcHead, Head, TransducerHead
from tfasr.metrics import WER
from tfasr.models import batches, beams
from tfasr.models.base import BaseModel
from tfasr.models.batches import Tensors
from tfasr.models.graphs import Graphs, in_halves
from tfasr.models.precision import precision_scope
from tfasr.models.serving import Serving
from tfasr.tokenizers import Tokenizer

_ENCODERS = {"conformer": Conformer, "wav2vec2": Wav2Vec2Encoder}
_HEADS = {"ctc": CtcHead, "transducer": TransducerHead}


@keras.saving.register_keras_serializable(package="tfasr")
class SpeechModel(BaseModel):
    """`encoder` holds an encoder's settings. `heads` is a list of names, or a dict of each head's settings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        encoder: Any = None,
        heads: Any = ("ctc",),
        sample_rate: int = 16000,
        name: str = "speech_model",
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, sample_rate=sample_rate, name=name, **kwargs)
        self.settings = ModelSettings.parse({"encoder": encoder or {}, "heads": heads, "sample_rate": sample_rate})
        with precision_scope(self.dtype_policy):
            self.encoder = _ENCODERS[self.settings.encoder.type](self.settings.encoder, sample_rate, name="encoder")
            self.heads: dict[str, Head] = {
                name: _HEADS[name](settings, tokenizer.vocab_size, name=name)
                for name, settings in self.settings.heads
                if settings
            }
        self._graphs = Graphs()

    @classmethod
    def from_preset(
        cls,
        name: str,
        *,
        tokenizer: Tokenizer,
        heads: Any = ("ctc",),
        sample_rate: int = 16000,
        decoding: DecodingSettings | Mapping[str, Any] | None = None,
        dtype: Any = None,
        **encoder: Any,
    ) -> Self:
        """A built model. Further keywords replace the preset's encoder settings, such as `dropout=0.0`."""
        model = cls(
            tokenizer,
            encoder=preset(name, encoder),
            heads=heads,
            sample_rate=sample_rate,
            decoding=decoding,
            dtype=dtype,
        )
        model.make()
        return model

    def build(self, input_shape: Any = None) -> None:
        with precision_scope(self.dtype_policy):
            self.encoder.build((None, None))
            for head in self.heads.values():
                head.build((None, None, self.encoder.width))

    def _create_weights(self) -> None:
        self.build(None)

    def call(self, inputs: Tensors, y_true: Tensors | None = None, training: bool = False) -> Tensors:
        """`encoded` [B,T,D], `encoded_length`, and each head's outputs. A transducer needs `y_true` for its loss."""
        audio, ctc, y_pred = (inputs["audio"], inputs["audio_length"]), self.settings.heads.ctc, {}
        if training and ctc and ctc.consistency:
            both, length = self.encoder(*(tf.concat([each, each], 0) for each in audio), training=True)
            (encoded, second), length = tf.split(both, 2), tf.split(length, 2)[0]
            y_pred["second_logits"] = self.heads["ctc"].frame_logits(second)
        else:
            encoded, length = self.encoder(*audio, training=training)
        y_pred.update(encoded=encoded, encoded_length=length)
        labels = {name: y_true[name] for name in batches.LABEL_SPECS} if y_true else {}
        step = self.optimizer.iterations.value if training and self.compiled else None
        for head in self.heads.values():
            y_pred.update(head(encoded, length, **labels, step=step, training=training))
        return y_pred

    def _forward(self, inputs: Tensors, y_true: Tensors, training: bool) -> Tensors:
        # Filler rows get no frames, which keeps them out of BatchNorm's statistics.
        inputs = {**inputs, "audio_length": tf.where(y_true["weight"] > 0, inputs["audio_length"], 0)}
        return self(inputs, y_true={name: y_true[name] for name in batches.LABEL_SPECS}, training=training)

    def compile(
        self, optimizer: Any = None, loss: Any = None, loss_weights: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """`BaseModel.compile`, defaulting to each head's own loss and weight, with WER in evaluation."""
        if loss is None:
            loss = {name: head.make_loss() for name, head in self.heads.items()}
            if loss_weights is None or isinstance(loss_weights, Mapping):
                loss_weights = {
                    **{name: head.settings.weight for name, head in self.heads.items()},
                    **(loss_weights or {}),
                }
            if len(loss) == 1 and isinstance(loss_weights, Mapping) and len(loss_weights) == 1:
                (loss,), (loss_weights,) = loss.values(), loss_weights.values()
        super().compile(optimizer, loss, loss_weights, *args, **kwargs)
        if "wer" not in self.named_metrics:
            self.add_metric(WER(), training=False)

    @property
    def frame_seconds(self) -> float:
        return self.encoder.frame_seconds

    def can_align(self, samples: int, labels: Sequence[int]) -> bool:
        """Whether this much audio gives every head enough frames for these labels."""
        frames = int(self.encoder.output_length(samples))
        return all(head.min_frames(labels) <= frames for head in self.heads.values())

    def head(self, settings: DecodingSettings | None = None) -> Head:
        """The head that decodes: the one that the settings name, or else the transducer, or else CTC."""
        name = (settings or self.decoding).head or ("transducer" if "transducer" in self.heads else "ctc")
        if name not in self.heads:
            raise ConfigError(f"Decoding asks for the {name} head, but this model has only {', '.join(self.heads)}.")
        return self.heads[name]

    def encode(self, inputs: Tensors) -> tuple[np.ndarray, np.ndarray]:
        """The encoder's frames, float32 [B,T,D], and their counts."""
        encoded, length = zip(*self._run("encode", self._encode, inputs), strict=True)
        return np.concatenate(encoded), np.concatenate(length)

    def decode(self, inputs: Tensors, settings: DecodingSettings | None = None) -> list[Decoded]:
        """Each utterance's text, tokens, times and scores, greedy or with a beam as the settings say."""
        settings = settings or self.decoding
        if not settings.beam_size:
            key = ("greedy", settings.head, settings.max_symbols_per_frame)
            parts = self._run(key, functools.partial(self._emit, settings), inputs)
            exporting.check_finite(checksum for _, checksum in parts)
            paths = [path for emissions, _ in parts for path in unbatch(emissions)]
            if not any(path.tokens and np.isfinite(path.score) for path in paths):  # too slow for every batch
                self.check_weights(settings)
            return [self.describe([best]) for best in paths]
        head, scorer = self.head(settings), self._scorers.get(settings)
        rows = zip(*self.encode(inputs), strict=True)
        return [self.describe(head.search(frames[:count], settings, scorer)) for frames, count in rows]

    def check_weights(self, settings: DecodingSettings) -> None:
        """Refuses a missing head, and NaN in the weights, which a ReLU may hide from the outputs."""
        weights = self.encoder.weights + self.head(settings).weights
        exporting.check_finite(tf.reduce_sum(weight.value) for weight in weights)

    def chunk_decoder(self, settings: DecodingSettings | None = None) -> exporting.ChunkDecoder | None:
        """A new greedy stream, or None if the encoder needs whole utterances."""
        if not self.encoder.chunk_samples:
            return None
        self.make()
        settings = settings or self.decoding

        def trace() -> Any:
            signature = Serving(self.encoder, self.head(settings), settings).signatures()[exporting.STREAM]
            graph = tf.function(signature.function, autograph=False).get_concrete_function(signature.specs)
            return graph, exporting.describe_stream(signature)

        graph, description = self._graphs.get(("stream", settings.head, settings.max_symbols_per_frame), trace)
        return exporting.ChunkDecoder(graph, description, self.frame_seconds)

    def describe(self, hypotheses: Sequence[Hypothesis]) -> Decoded:
        """A search's paths, best first, as text and seconds."""
        return describe(hypotheses, self.tokenizer, self.frame_seconds)

    def recognize_beam(self, inputs: Tensors) -> tf.Tensor:
        return beams.texts(self.head().search, *self._encode(inputs), self.decoding, self._scorers)

    def _encode(self, inputs: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        encoded, length = self.encoder(inputs["audio"], inputs["audio_length"], training=False)
        return tf.cast(encoded, tf.float32), length

    def _emit(self, settings: DecodingSettings, inputs: Tensors) -> tuple[Emissions, tf.Tensor]:
        """Also a sum that is not finite unless the frames and the head are, since NaN decodes as silence."""
        head, (encoded, length) = self.head(settings), self._encode(inputs)
        checksum = tf.add_n([tf.reduce_sum(tf.cast(each, tf.float32)) for each in (encoded, *head.weights)])
        return head.greedy(encoded, length, settings), checksum

    def _greedy(self, y_pred: Tensors) -> Emissions:
        return self.head().greedy(tf.cast(y_pred["encoded"], tf.float32), y_pred["encoded_length"], self.decoding)

    def _run(self, key: Hashable, function: Callable[[Tensors], Any], inputs: Tensors) -> list[Any]:
        """The results of `function` on one or two runs of rows, through one trace for all shapes."""
        self.make()
        limits: dict[str, Any] = {"sample_rate": self.sample_rate, "tokenizer": self.tokenizer}
        inputs, _ = batches.check(inputs, batches.INPUT_SPECS, needs_labels=False, **limits)
        specs = batches.INPUT_SPECS
        graph = self._graphs.get(key, lambda: tf.function(function, autograph=False).get_concrete_function(specs))
        return in_halves(graph, {name: inputs[name] for name in specs}, least_samples=4 * self.sample_rate)

    def _servable(self) -> exporting.Servable:
        if self._has_own_recognize:
            return super()._servable()
        return dataclasses.replace(
            super()._servable(),
            signatures=Serving(self.encoder, self.head(), self.decoding).signatures(),
            frame_seconds=self.frame_seconds,
            compute_dtype=self.compute_dtype,
        )

    def get_config(self) -> dict[str, Any]:
        # Every setting is written out, so that a later change of a default cannot change a stored model.
        config = super().get_config()
        return {**config, **{name: value for name, value in self.settings.to_dict().items() if name in config}}
