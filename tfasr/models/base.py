"""`BaseModel`: a Keras model that trains on, scores and recognizes speech."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfasr import exporting, keras_private, storage
from tfasr.config.decoding import DecodingSettings
from tfasr.config.keywords import Arguments, accepted
from tfasr.config.lora import LoraSettings
from tfasr.corpora import Manifest
from tfasr.encoders import Encoder
from tfasr.errors import ConfigError
from tfasr.heads import Head
from tfasr.layers.recomputing import recomputing
from tfasr.losses import CTC
from tfasr.losses.objective import Objective
from tfasr.models import batches, callbacks, engine, frame_clock, lora, saving, weights
from tfasr.models.batches import Tensors
from tfasr.models.runner import plain_data_errors
from tfasr.models.signatures import make_servable
from tfasr.models.steps import Steps, as_python_strings
from tfasr.optimization.optimizers import default_optimizer
from tfasr.optimization.update import Updater, strategy_scope
from tfasr.tokenizers import Tokenizer


class BaseModel(keras_private.ModelOverrides, keras.Model):
    """Subclass it and write `call(inputs, training)`, which returns {"logits": [B,T,V], "logits_length": [B]}.

    A batch is `(inputs, y_true)`: `audio` [B,N] and `audio_length` [B], then `labels` [B,U] and `labels_length` [B].
    A `call` that also takes `y_true=None` gets the labels whenever a loss follows.

    Args:
        tokenizer: turns text into labels and back. It is saved with the model.
        sample_rate: of the audio that the model takes, in Hz.
        decoding: `DecodingSettings`, or a dict of them. They are saved with the model.
        beam_size: a short way to give that one setting. 0 is greedy.
        **kwargs: those of `keras.Model`.
    """

    registry_kind: ClassVar[str] = "model"
    _arguments: Arguments
    _adapters: lora.Adapters | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        keras_private.set_untracked(model, _arguments=Arguments(cls, args, kwargs))
        return model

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
        self._step_runner = Steps(self)
        self._engine_cache = engine.EngineCache(tokenizer)
        self._lm_files = saving.LanguageModelFiles()

    # Setting up

    def make(self, shapes: Mapping[str, Any] | None = None) -> None:
        """Creates the weights.

        Args:
            shapes: a shape or `tf.TensorSpec`, batch first, for each input that is extra or of a fixed size.
        """
        if shapes:
            self.input_specs = MappingProxyType(batches.input_specs(shapes))
        if not self.built:
            with strategy_scope(self.distribute_strategy):
                self._create_weights()

    def _create_weights(self) -> None:
        inputs, y_true = batches.example(self.input_specs, self.sample_rate)
        if self._takes_labels():
            with contextlib.suppress(KeyError):  # `call` reads a key of the user's own, which the example lacks
                self._forward(inputs, y_true, training=False)
                return
        self(inputs, training=False)

    def enable_lora(
        self, rank: int = 8, *, alpha: float | None = None, layers: Sequence[str] = (), train: Sequence[str] = ()
    ) -> None:
        """Freezes the model, and adds low-rank adapters to train in its place. Call it before `compile`.

        Args:
            rank: of each adapter.
            alpha: the adapters are scaled by `alpha / rank`, and by default by 1.
            layers: the names of the layers to adapt, or of layers that hold them, with `*` for any text. By default
                every dense layer that is not frozen.
            train: the names of layers that train in full, such as a new head.
        """
        settings = LoraSettings.parse({"rank": rank, "alpha": alpha, "layers": layers, "train": train}, source="lora")
        self.make()
        self._add_adapters(lora.choose_layers(self, settings))

    def merge_lora(self) -> None:
        """Adds the adapters, if there are any, to the weights. The model is then an ordinary one, and not compiled."""
        if self._adapters:
            self._adapters.merge()
            keras_private.set_untracked(self, _adapters=None, optimizer=None, compiled=False)
            self._forget_traces()

    def _add_adapters(self, config: Mapping[str, Any]) -> None:
        if self._adapters:
            raise ConfigError("This model has adapters already. To train new ones, call merge_lora() first.")
        with strategy_scope(self.distribute_strategy):
            keras_private.set_untracked(self, _adapters=lora.Adapters(self, **config))
        self._forget_traces()

    def _forget_traces(self) -> None:
        self._step_runner.forget_traces()
        self._engine_cache.clear()

    def make_loss(self) -> Any:
        """The loss for a recipe, and for a `compile` that names none. Unless overridden, it is CTC.

        Returns:
            Anything that `compile` takes as `loss`.
        """
        return CTC()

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
        recompute_activations: bool = False,
    ) -> None:
        """Keras' `compile`, with defaults for speech. The arguments that are not listed are Keras' own.

        Args:
            optimizer: by default AdamW with warm-up and clipping.
            loss: called as `loss(y_true, y_pred)` to give [B], or a dict of such losses. By default `make_loss()`.
            jit_compile: True compiles `gradient_step` with XLA, and "step" the whole step, as a TPU does.
            accumulate_steps: the batches that make one update.
            recompute_activations: runs each encoder block again in the backward pass, which saves memory.
        """
        steps = self._step_runner
        steps.recomputes = recompute_activations
        with strategy_scope(self.distribute_strategy):
            optimizer = default_optimizer() if optimizer is None else keras.optimizers.get(optimizer)
            objective = Objective(self.make_loss() if loss is None else loss, loss_weights)
            steps.set_up(optimizer, objective, jit_compile, auto_scale_loss, accumulate_steps)
            # XLA and loss scaling stay out of Keras' hands, since it gets both wrong on several replicas.
            super().compile(
                self.updater.optimizer,
                run_eagerly=run_eagerly,
                steps_per_execution=steps_per_execution,
                jit_compile=False,
                auto_scale_loss=False,
            )
        keras_private.set_untracked(self, loss=objective.loss)
        self.jit_compile = False if self.run_eagerly else jit_compile
        for metric in tf.nest.flatten([metrics or [], weighted_metrics or []]):
            self.add_metric(metric)

    def add_metric(self, metric: keras.metrics.Metric, *, training: bool = True) -> None:
        """Adds a metric, or replaces the one of its name.

        Args:
            metric: one whose `update_state` takes `(y_true, y_pred)`.
            training: False limits it to evaluation.
        """
        self._step_runner.add_metric(metric, training=training)

    @property
    def named_metrics(self) -> Mapping[str, keras.metrics.Metric]:
        return MappingProxyType(self._step_runner.metrics.named())

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return self._step_runner.logged_metrics(training=False)

    @property
    def evaluation_only_metrics(self) -> frozenset[str]:
        return frozenset(self._step_runner.metrics.evaluation_only)

    def reset_metrics(self) -> None:
        for metric in (*self.named_metrics.values(), *self.metrics):
            metric.reset_state()

    @property
    def jit_compile(self) -> bool | str:
        return self._step_runner.jit_compile

    @jit_compile.setter
    def jit_compile(self, mode: bool | str) -> None:
        self._step_runner.set_jit_compile(mode)

    @property
    def use_loss_scale(self) -> bool:
        return self.compute_dtype == "float16"

    @property
    def updater(self) -> Updater:
        """Sums, clips and applies gradients. It holds the loss scale and the latest gradient norm as variables."""
        return self._step_runner.require_updater()

    @property
    def step(self) -> int:
        """The optimizer updates made so far."""
        return self.updater.read_step()

    @property
    def skipped_steps(self) -> int:
        """The updates left out because their loss or gradient was not finite."""
        return int(self.updater.skipped_steps.numpy())

    @property
    def unalignable_clips(self) -> int:
        """How often this process has left a clip out of a loss."""
        return self._step_runner.unalignable.count

    # One step, on one replica

    def gradient_step(self, inputs: Tensors, y_true: Tensors) -> tuple[tf.Tensor, Tensors, list[tf.Tensor | None]]:
        """Runs the forward and the backward pass.

        Args:
            inputs: the batch's audio.
            y_true: its labels.

        Returns:
            The mean loss, the outputs, and that loss's gradient for each of `trainable_weights`.
        """
        with tf.GradientTape() as tape, recomputing() if self._step_runner.recomputes else contextlib.nullcontext():
            loss, y_pred = self._loss_and_outputs(inputs, batches.weighted(inputs, y_true), training=True)
        return loss, y_pred, self.updater.gradients(tape, loss, self.trainable_weights)

    def compute_loss(
        self, x: Tensors, y: Tensors, y_pred: Tensors, sample_weight: Any = None, training: bool = True
    ) -> tf.Tensor:
        """Applies the compiled loss.

        Args:
            x: the batch's inputs.
            y: its labels.
            y_pred: the outputs of `call`, which are completed in place: floats become float32, and `counted` [B] and
                each `<name>_loss` [B] are added.
            sample_weight: multiplies each row's loss.
            training: unused, and there for subclasses.

        Returns:
            The mean over the rows that count, plus `self.losses`.
        """
        y_pred.update(tf.nest.map_structure(lambda t: tf.cast(t, tf.float32) if t.dtype.is_floating else t, y_pred))
        loss, per_row = self._step_runner.objective(batches.weighted(x, y, sample_weight), y_pred)
        y_pred.update(per_row)
        for extra in self.losses:
            loss += tf.reduce_sum(tf.cast(extra, tf.float32))
        return loss

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Trains on one replica's share of a batch. The updater sums the shares, and then clips, skips or applies.

        Args:
            data: `(inputs, y_true)`.

        Returns:
            The logs.
        """
        steps, (inputs, y_true) = self._step_runner, batches.unpack(data)
        undo_statistics_unless_finite = self.updater.note_statistics()
        loss, y_pred, gradients = steps.jitted(self.gradient_step)(inputs, y_true)
        undo_statistics_unless_finite([loss, *gradients])
        loss = tf.cast(loss, tf.float32)
        counted = y_pred.get("counted", y_true["weight"] > 0)  # a user's own `gradient_step` may not give it
        steps.measure(inputs, y_true, {**y_pred, "loss": loss, "counted": counted}, training=True)
        self.updater.submit(loss, gradients, tf.reduce_sum(tf.cast(counted, tf.float32)), self.trainable_weights)
        return steps.logs(training=True)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Scores one replica's share of a batch.

        Args:
            data: `(inputs, y_true)`.

        Returns:
            The logs.
        """
        inputs, y_true = batches.unpack(data)
        loss, y_pred = self._loss_and_outputs(inputs, y_true, training=False)
        self._step_runner.measure(inputs, y_true, {**y_pred, "loss": loss}, training=False)
        return self._step_runner.logs(training=False)

    def predict_step(self, data: Any) -> tf.Tensor:
        """Recognizes one replica's share of a batch.

        Args:
            data: `inputs`, or `(inputs, y_true)`.

        Returns:
            tf.string [B,3]: the truth, the greedy text and the beam's text, without filler rows.
        """
        return self._step_runner.text_rows(*batches.unpack(data))

    def _forward(self, inputs: Tensors, y_true: Tensors, *, training: bool) -> Tensors:
        return self(inputs, **accepted(self.call, y_true=batches.without_strings(y_true)), training=training)

    def _takes_labels(self) -> bool:
        return bool(accepted(self.call, y_true=None))

    def _loss_and_outputs(self, inputs: Tensors, y_true: Tensors, *, training: bool) -> tuple[tf.Tensor, Tensors]:
        outputs = self._forward(inputs, y_true, training=training)
        batches.check_outputs(outputs)
        if type(self.loss) is CTC and not self._overrides("compute_loss"):
            batches.check_logits(outputs, self.tokenizer.vocab_size, "For another loss, override make_loss().")
        y_pred = {**outputs, "counted": y_true["weight"] > 0}
        return self.compute_loss(inputs, y_true, y_pred, training=training), y_pred

    def _overrides(self, method: str) -> bool:
        """Whether a user has replaced this method, so that tfasr must call it and can take no shortcut."""
        return not getattr(getattr(self, method), "__module__", "").startswith("tfasr.")

    # Keras' loops

    @plain_data_errors()
    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras' `fit`.

        Args:
            x: batches, such as those of `make_dataset`.
            **kwargs: Keras' own. `validation_data` may also be a dict of datasets, logged as `val_<name>_...`.

        Returns:
            The history.
        """
        kwargs = callbacks.with_own_callbacks(self, kwargs)
        self._step_runner.logs_each_batch = len(args) > 3 or callbacks.read_batch_logs(kwargs)  # `verbose` comes fourth
        if isinstance(x, tf.data.Dataset | tf.distribute.DistributedDataset):
            kwargs.setdefault("shuffle", False)  # Keras would warn that it ignores its own default
        if "validation_data" in kwargs:
            kwargs["validation_data"] = self._step_runner.distribute(kwargs["validation_data"])
        with callbacks.ending_if_stopped(self, kwargs["callbacks"]):
            super().fit(self._step_runner.distribute(x), *args, **kwargs)
        return self.history

    @plain_data_errors()
    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras' `evaluate`, which here compiles with the defaults if need be."""
        if not self.compiled:
            self.compile()
        return super().evaluate(self._step_runner.distribute(x), *args, **kwargs)

    @plain_data_errors()
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        """Keras' `predict`.

        Args:
            x: batches, with or without labels.

        Returns:
            str [N,3]: each utterance's truth, greedy text and beam text. What is not there is "".
        """
        return as_python_strings(super().predict(self._step_runner.distribute(x), *args, **kwargs))

    def predict_on_batch(self, x: Any) -> np.ndarray:
        """`predict` for one batch."""
        return self._step_runner.predict_batch(x)

    def train_on_batch(self, *args: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Keras' own. With `return_outputs` it gives `(losses, y_pred)`, the outputs as NumPy arrays."""
        return self._step_runner.on_batch(functools.partial(super().train_on_batch, *args, **kwargs), return_outputs)

    def test_on_batch(self, *args: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Keras' own. With `return_outputs` it gives `(losses, y_pred)`, the outputs as NumPy arrays."""
        return self._step_runner.on_batch(functools.partial(super().test_on_batch, *args, **kwargs), return_outputs)

    def make_train_function(self, force: bool = False) -> None:
        self.train_function = self._step_runner.keras_function("train", force)

    def make_test_function(self, force: bool = False) -> None:
        self.test_function = self._step_runner.keras_function("test", force)

    def make_predict_function(self, force: bool = False) -> None:
        self.predict_function = self._step_runner.keras_function("predict", force)

    def runner(self, name: str) -> Any:
        return self._step_runner.runner(name)

    # Recognition

    @property
    def decoding(self) -> DecodingSettings:
        """The stored settings or, while a `Recognizer` calls this model, that call's."""
        return engine.settings_of_call(self) or self._stored_decoding

    @decoding.setter
    def decoding(self, settings: DecodingSettings) -> None:
        self._stored_decoding = settings

    @property
    def beam_size(self) -> int:
        return self.decoding.beam_size

    @beam_size.setter
    def beam_size(self, size: int) -> None:
        self.decoding = self.decoding.replace(beam_size=size)

    def recognize(self, inputs: Tensors) -> tf.Tensor:
        """Decodes greedily. Override it for a model whose `logits` are not CTC's.

        Args:
            inputs: a batch's audio.

        Returns:
            The texts, tf.string [B].
        """
        return self.tokenizer.detokenize(self._engine().greedy(inputs).tokens)

    def recognize_beam(self, inputs: Tensors) -> tf.Tensor:
        """Runs a beam search with the `decoding` settings. Override it for a model whose `logits` are not CTC's.

        Args:
            inputs: a batch's audio.

        Returns:
            The texts, tf.string [B].
        """
        return self._engine().beam_texts(inputs)

    @functools.cached_property
    def frame_seconds(self) -> float | None:
        """The time from one frame to the next. Unless you set it, it is measured from `logits_length`."""
        clock = frame_clock.measure(self)
        return clock and clock.hop / self.sample_rate

    def can_align(self, samples: int, labels: Sequence[int]) -> bool:
        """Whether this much audio gives enough frames for these labels, as far as can be told without the loss."""
        is_ctc = isinstance(self.loss if self.compiled else self.make_loss(), CTC) and not self._takes_labels()
        clock = frame_clock.measure(self) if is_ctc and not self._overrides("compute_loss") else None
        return clock is None or self._decoding_head(self.decoding).min_frames(labels) <= clock.frames(samples)

    def _engine(self, settings: DecodingSettings | None = None) -> engine.LiveEngine:
        return engine.LiveEngine(self, settings or self.decoding)

    # What the engine asks of a model. A `SpeechModel` answers with its encoder and heads.

    def _decoding_head(self, settings: DecodingSettings, *, prefer: str | None = None) -> Head:
        return self._engine_cache.logits_head

    def _scoring_head(self, head: Head) -> Head | None:
        """Another head that scores the frames of `head` as CTC does."""
        return None

    def _frames(self, inputs: Tensors, head: Head, y_pred: Tensors | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """What `head` decodes, and its lengths. They come from a step's `y_pred`, unless labels went into that."""
        outputs = self(inputs, training=False) if y_pred is None or self._takes_labels() else y_pred
        batches.check_outputs(outputs)
        remedy = "Or decode in your own way: override recognize(), and recognize_beam() for a beam."
        batches.check_logits(outputs, self.tokenizer.vocab_size, remedy)
        return outputs["logits"], outputs["logits_length"]

    def _streaming_parts(self, settings: DecodingSettings) -> tuple[Encoder, Head] | None:
        return None

    def _longest_seconds(self) -> float | None:
        samples = self.input_specs["audio"].shape[1]
        return samples and samples / self.sample_rate

    # Storing

    def export(
        self,
        filepath: storage.PathLike,
        format: str | None = None,
        *,
        signatures: Any = None,
        quantize: bool = False,
        data: Manifest | storage.PathLike | None = None,
        max_seconds: float | None = None,
        **decoding: Any,
    ) -> exporting.ExportReport:
        """Writes a model that needs no tfasr, once it has given the same text as this one.

        Args:
            filepath: a path or URL.
            format: "savedmodel", "litert" or "onnx". By default it follows from the name.
            signatures: further SavedModel signatures by name, each a `tf.function` with an input signature.
            quantize: int8, for LiteRT and ONNX.
            data: a corpus on which to compare both models' WER.
            max_seconds: the longest clip that the export takes. A SavedModel refuses longer ones, by default past 120.
            **decoding: decoding settings in place of the stored ones. The export is greedy unless these name a beam
                size, a language model, a word bonus or phrases.

        Returns:
            The export's size, and the comparison.
        """
        self.make()
        options: dict[str, Any] = {"quantize": quantize, "data": data, "max_seconds": max_seconds}
        if self._adapters and not signatures:  # further signatures call this very model
            return saving.merged_copy(self).export(filepath, format, **options, **decoding)
        # TensorFlow cannot trace a TPU's variables into a SavedModel, and a TPU rounds float32 products.
        on_tpu = isinstance(self.distribute_strategy, tf.distribute.TPUStrategy)
        stored, exported = self._engine(), self._engine(self.decoding.for_export(**decoding))
        format = exporting.choose_format(filepath, format)
        with exported._lending_settings(), keras_private.copied_to_cpu(self) if on_tpu else contextlib.nullcontext():
            servable = make_servable(exported, stored, in_graph=format == "savedmodel")
            return exporting.export(servable, filepath, format=format, signatures=signatures, **options)

    def save(self, filepath: storage.PathLike, overwrite: bool = True, include_optimizer: bool = True) -> None:
        """Writes weights, settings, tokenizer and language models to one file.

        Args:
            filepath: a path or URL that ends in `.keras`.
            overwrite: whether an existing file may be replaced.
            include_optimizer: whether training can go on from the file. Without that, adapters are merged.
        """
        saving.warn_unless_registered(self, filepath)
        with saving.staged(self, filepath, ".keras", overwrite, include_optimizer) as staged:
            keras.saving.save_model(self, staged)

    def save_weights(self, filepath: storage.PathLike, overwrite: bool = True, include_optimizer: bool = True) -> None:
        """Writes the weights alone. The arguments are those of `save`, but the name ends in `.weights.h5`."""
        with saving.staged(self, filepath, ".weights.h5", overwrite, include_optimizer) as staged:
            super().save_weights(staged)

    def load_weights(
        self, filepath: storage.PathLike, by_name: bool = False, skip_mismatch: bool = False
    ) -> weights.WeightReport:
        """Reads weights, and the optimizer's state if this model is compiled. A weight that does not fit is an error.

        Args:
            filepath: a `.weights.h5` or `.keras` file, at a path or URL.
            by_name: copy the weights that match, list the rest, and leave the optimizer alone.
            skip_mismatch: the same.

        Returns:
            What was done with each weight.
        """
        return saving.load_weights(self, filepath, strict=not (by_name or skip_mismatch))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        saving.save_counters(self, store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
        saving.load_counters(self, store)

    save_assets = saving.save_language_models
    load_assets = saving.load_language_models
    get_config = saving.get_config
    from_config = classmethod(saving.from_config)  # type: ignore[var-annotated]
    get_build_config = saving.get_build_config
    build_from_config = saving.build_from_config
    get_compile_config = saving.get_compile_config
    compile_from_config = saving.compile_from_config
