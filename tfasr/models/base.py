"""`BaseModel`: a Keras model that trains on, scores and recognizes speech."""

import functools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import keras
import tensorflow as tf

from tfasr import exporting, storage
from tfasr.config.decoding import DecodingSettings
from tfasr.corpora import Manifest
from tfasr.decoding import Emissions, ctc_greedy
from tfasr.errors import ConfigError
from tfasr.losses import CTC
from tfasr.losses.objective import Objective
from tfasr.models import batches, beams
from tfasr.models.batches import Tensors
from tfasr.models.loops import LoopingModel
from tfasr.optimization.optimizers import default_optimizer
from tfasr.optimization.update import strategy_scope
from tfasr.tokenizers import Tokenizer


class BaseModel(LoopingModel):
    """Subclass it and write `call(inputs, training)`, which returns {"logits": [B,T,V], "logits_length": [B]}.

    A batch is `(inputs, y_true)`: `audio` [B,N] and `audio_length` [B], then `labels` [B,U] and `labels_length` [B].
    What meets Keras' loops is inherited from `LoopingModel`, and storing from `SavableModel`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        sample_rate: int = 16000,
        decoding: DecodingSettings | Mapping[str, Any] | None = None,
        beam_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Without `autocast=False`, Keras would round the audio to half precision.
        super().__init__(**{"autocast": False, **kwargs})
        if not isinstance(tokenizer, Tokenizer):
            raise ConfigError(f"`tokenizer` must be one of tfasr's tokenizers, not {tokenizer!r}.")
        self.tokenizer = tokenizer
        self.sample_rate = sample_rate
        self.decoding = DecodingSettings.parse(decoding or {}, source="decoding").override(beam_size=beam_size)
        self.input_specs = MappingProxyType(batches.INPUT_SPECS)
        self._scorers = beams.ScorerCache(tokenizer)

    # Setting up

    def make(self, shapes: Mapping[str, Any] | None = None) -> None:
        """Creates the weights. `shapes` gives a shape or `tf.TensorSpec`, batch first, for fixed or extra inputs."""
        if shapes:
            self.input_specs = MappingProxyType(batches.input_specs(shapes))
        if not self.built:
            with strategy_scope(self.distribute_strategy):
                self._create_weights()

    def _create_weights(self) -> None:
        self(batches.example_inputs(self.input_specs, self.sample_rate), training=False)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Iterable[keras.metrics.Metric] | None = None,
        weighted_metrics: Iterable[keras.metrics.Metric] | None = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        accumulate_steps: int = 1,
    ) -> None:
        """Keras' `compile`, defaulting to CTC and to AdamW with warm-up and clipping.

        `jit_compile=True` compiles `gradient_step` with XLA, and "step" the whole step, as a TPU does.
        `accumulate_steps` batches make one update.
        """
        with strategy_scope(self.distribute_strategy):
            self._set_up_steps(
                default_optimizer() if optimizer is None else keras.optimizers.get(optimizer),
                Objective(CTC() if loss is None else loss, loss_weights),
                run_eagerly=run_eagerly,
                steps_per_execution=steps_per_execution,
                jit_compile=jit_compile,
                auto_scale_loss=auto_scale_loss,
                accumulate_steps=accumulate_steps,
            )
        for metric in tf.nest.flatten([metrics or [], weighted_metrics or []]):
            self.add_metric(metric)

    def add_metric(self, metric: keras.metrics.Metric, *, training: bool = True) -> None:
        """Adds a metric, or replaces the one of its name. With `training=False` it runs only in evaluation."""
        self._metric_collection.add(self._distributed(metric), training=training)
        self._forget_traces()

    @property
    def named_metrics(self) -> Mapping[str, keras.metrics.Metric]:
        return MappingProxyType(self._metric_collection.named())

    @property
    def use_loss_scale(self) -> bool:
        return self.compute_dtype == "float16"

    @property
    def beam_size(self) -> int:
        return self.decoding.beam_size

    @beam_size.setter
    def beam_size(self, size: int) -> None:
        self.decoding = self.decoding.replace(beam_size=size)

    # Steps

    def gradient_step(self, inputs: Tensors, y_true: Tensors) -> tuple[tf.Tensor, Tensors, list[tf.Tensor | None]]:
        """The batch's mean loss, the outputs, and that loss's gradient for each of `trainable_weights`."""
        with tf.GradientTape() as tape:
            loss, y_pred = self._loss_and_outputs(*batches.unpack((inputs, y_true)), training=True)
        return loss, y_pred, self.updater.gradients(tape, loss, self.trainable_weights)

    def compute_loss(
        self, x: Tensors, y: Tensors, y_pred: Tensors, sample_weight: Any = None, training: bool = True
    ) -> tf.Tensor:
        """The compiled loss's mean over the rows that count, plus `self.losses`.

        It completes `y_pred` in place: floats become float32, and `counted` [B] and each `<name>_loss` [B] are added.
        """
        y_pred.update(tf.nest.map_structure(lambda t: tf.cast(t, tf.float32) if t.dtype.is_floating else t, y_pred))
        loss, per_row = self._objective(batches.unpack((x, y, sample_weight))[1], y_pred)
        y_pred.update(per_row)
        for extra in self.losses:
            loss += tf.reduce_sum(tf.cast(extra, tf.float32))
        return loss

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """One replica's share of a batch. The updater sums the shares, and then clips, skips or applies."""
        inputs, y_true = batches.unpack(data)
        undo_statistics_unless_finite = self.updater.note_statistics()
        loss, y_pred, gradients = self._jitted(self.gradient_step)(inputs, y_true)
        undo_statistics_unless_finite([loss, *gradients])
        loss = tf.cast(loss, tf.float32)
        counted = y_pred.get("counted", y_true["weight"] > 0)  # a user's own `gradient_step` may not give it
        self._measure(inputs, y_true, {**y_pred, "loss": loss, "counted": counted}, training=True)
        self.updater.submit(loss, gradients, tf.reduce_sum(tf.cast(counted, tf.float32)), self.trainable_weights)
        return self._logs(training=True)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        inputs, y_true = batches.unpack(data)
        loss, y_pred = self._loss_and_outputs(inputs, y_true, training=False)
        self._measure(inputs, y_true, {**y_pred, "loss": loss}, training=False)
        return self._logs(training=False)

    def predict_step(self, data: Any) -> tf.Tensor:
        """tf.string [B,3]: the truth, the greedy text and the beam's text, without filler rows."""

        def text_rows(inputs: Tensors, y_true: Tensors, y_pred: Tensors) -> tf.Tensor:
            truth, greedy = self._texts(inputs, y_true, y_pred)
            beam = self.recognize_beam(inputs) if self.beam_size else tf.fill(tf.shape(greedy), "")
            return tf.boolean_mask(tf.stack([truth, greedy, beam], axis=1), y_true["weight"] > 0)

        inputs, y_true = batches.unpack(data)
        y_pred = {} if self._has_own_recognize else {"tokens": self._greedy(self(inputs, training=False)).tokens}
        return self._host.run(text_rows, inputs, y_true, y_pred)

    def _forward(self, inputs: Tensors, y_true: Tensors, training: bool) -> Tensors:
        return self(inputs, training=training)

    def _loss_and_outputs(self, inputs: Tensors, y_true: Tensors, *, training: bool) -> tuple[tf.Tensor, Tensors]:
        outputs = self._forward(inputs, y_true, training)
        plain_ctc = type(self.loss) is CTC and not self._has_own_loss
        batches.check_outputs(outputs, ctc_width=self.tokenizer.vocab_size if plain_ctc else None)
        y_pred = {**outputs, "counted": y_true["weight"] > 0}
        return self.compute_loss(inputs, y_true, y_pred, training=training), y_pred

    @property
    def _has_own_loss(self) -> bool:
        """A subclass's `compute_loss` may change the outputs before a loss reads them."""
        return type(self).compute_loss is not BaseModel.compute_loss

    # Metrics

    def _measure(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors, *, training: bool) -> None:
        metrics = self._metric_collection
        # A skipped step stays out of the training loss. In evaluation a NaN is the truth, and shows.
        logged = y_pred["counted"] & tf.math.is_finite(y_pred["loss"]) if training else y_pred["counted"]
        metrics.update(y_true, {**y_pred, "counted": logged}, training=training, on_host=False)
        if metrics.needs_text(training=training) and not self._has_own_recognize:
            y_pred = {**y_pred, "tokens": self._greedy(y_pred).tokens}
        self._host.run(functools.partial(self._measure_on_host, training=training), inputs, y_true, y_pred)

    def _measure_on_host(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors, *, training: bool) -> None:
        self._unalignable.note(y_true, y_pred["counted"])
        for logits, length in () if self._has_own_loss else self._objective.read_by_ctc(y_pred):
            batches.assert_lengths_fit(logits, length)
        if self._metric_collection.needs_text(training=training):
            truth, greedy = self._texts(inputs, y_true, y_pred)
            y_true, y_pred = {**y_true, "text": truth}, {**y_pred, "text": greedy}
        self._metric_collection.update(y_true, y_pred, training=training, on_host=True)

    def _texts(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """The references, as given where the batch has them, and the greedy hypotheses."""
        greedy = self.recognize(inputs) if self._has_own_recognize else self.tokenizer.detokenize(y_pred["tokens"])
        if "text" in y_true:
            return y_true["text"], greedy
        if "labels" not in y_true:
            return tf.fill(tf.shape(greedy), ""), greedy
        real = tf.sequence_mask(y_true["labels_length"], tf.shape(y_true["labels"])[1])
        return self.tokenizer.detokenize(tf.where(real, y_true["labels"], 0)), greedy

    # Recognition

    def recognize(self, inputs: Tensors) -> tf.Tensor:
        """The greedy text, tf.string [B]. Unless overridden, `logits` are read as CTC's."""
        return self.tokenizer.detokenize(self._greedy(self(inputs, training=False)).tokens)

    def recognize_beam(self, inputs: Tensors) -> tf.Tensor:
        """The text of a beam search with the `decoding` settings, tf.string [B]."""
        y_pred = self(inputs, training=False)
        return beams.texts(beams.search_logits, y_pred["logits"], y_pred["logits_length"], self.decoding, self._scorers)

    def _greedy(self, y_pred: Tensors) -> Emissions:
        return ctc_greedy(y_pred["logits"], y_pred["logits_length"])

    @property
    def _has_own_recognize(self) -> bool:
        return getattr(self.recognize, "__func__", None) is not BaseModel.recognize

    # Export

    def export(
        self,
        filepath: storage.PathLike,
        format: str | None = None,
        *,
        signatures: Any = None,
        quantize: bool = False,
        data: Manifest | storage.PathLike | None = None,
    ) -> exporting.ExportReport:
        """Writes a model that needs no tfasr to a path or URL, once it has given the same text as this one.

        `signatures` maps further SavedModel signature names to `tf.function`s that have an input signature.
        `format` is "savedmodel", "litert" or "onnx", by default as the name suggests. The last two take
        `quantize=True` for int8 weights. With `data=`, a corpus, the report has both models' WER on it.
        """
        self.make()
        servable = self._servable()
        return exporting.export(servable, filepath, format=format, signatures=signatures, quantize=quantize, data=data)

    def _servable(self) -> exporting.Servable:
        return exporting.Servable(self.tokenizer, self.sample_rate, self.input_specs, self.recognize, self.beam_size)
