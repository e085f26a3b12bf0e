"""What a model's steps share: the objective, the updater, the metrics, and the functions that Keras' loops call."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfasr import keras_private
from tfasr.corpora import Manifest
from tfasr.errors import ConfigError, DataError, ModelError
from tfasr.layers import MaskedBatchNorm
from tfasr.losses.objective import Objective
from tfasr.metrics.collection import MetricCollection
from tfasr.metrics.latest import Outputs
from tfasr.metrics.ratios import Ratio
from tfasr.models import batches, workers
from tfasr.models.batches import Tensors
from tfasr.models.feeding import is_dataset_iterator
from tfasr.models.runner import Host, StepRunner, plain_data_errors
from tfasr.optimization.update import Updater, strategy_scope

logger = logging.getLogger(__name__)

_CHECKS = "tfasr_checks"  # among the outputs that a step hands to the host


class Steps:
    """One model's compiled state. It is a plain object, so Keras neither tracks nor saves what it holds."""

    objective: Objective

    def __init__(self, model: Any) -> None:
        self.model = model
        self.host, self.metrics, self.unalignable = Host(), MetricCollection(), UnalignableClips()
        self.jit_compile: bool | str = False
        self.recomputes = False  # activations, in the backward pass
        self.logs_each_batch = True  # whether a callback of the current `fit` looks at them
        self._updater: Updater | None = None
        self._runners: dict[str, tuple[Any, StepRunner]] = {}  # each beside what it was traced for

    def set_up(
        self,
        optimizer: keras.optimizers.Optimizer,
        objective: Objective,
        jit_compile: bool | str,
        auto_scale_loss: bool,
        accumulate_steps: int,
    ) -> None:
        use_loss_scale = self.model.use_loss_scale
        if accumulate_steps < 1:
            raise ConfigError(f"accumulate_steps must be at least 1, not {accumulate_steps}.")
        if fault := self.jit_compile_fault(jit_compile):
            raise ConfigError(fault)
        if use_loss_scale and not auto_scale_loss:
            logger.warning("auto_scale_loss=False has no effect: float16 always trains with a loss scale.")
        self.objective = objective
        self._updater = Updater(
            optimizer, self.statistics, accumulate_steps=accumulate_steps, use_loss_scale=use_loss_scale
        )
        self.metrics.track_losses(objective.log_names)

    def require_updater(self) -> Updater:
        if self._updater is None:
            raise ModelError("Call compile() before training.")
        return self._updater

    def statistics(self) -> list[keras.Variable]:
        """The weights that a forward pass may change by itself, such as BatchNorm's moving statistics."""
        layers = keras_private.layers_by_key(self.model).values()
        frozen = {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}
        frozen.update(map(id, self.model._adapters.frozen if self.model._adapters else ()))
        candidates = self.model.non_trainable_weights
        return [weight for weight in candidates if id(weight) not in frozen and "float" in weight.dtype]

    def forget_traces(self) -> None:
        self._runners.clear()

    # XLA

    def set_jit_compile(self, mode: bool | str) -> None:
        if fault := self.jit_compile_fault(mode):
            raise ConfigError(fault)
        self.jit_compile = False if mode == "auto" else mode
        self._runners.clear()

    def jit_compile_fault(self, mode: Any) -> str | None:
        strategy = self.model.distribute_strategy
        if not (isinstance(mode, bool) or mode in ("auto", "step")):
            return f'jit_compile must be True, False, "auto" or "step", not {mode!r}.'
        if strategy.num_replicas_in_sync == 1 or isinstance(strategy, tf.distribute.TPUStrategy):
            return None
        if mode == "step":
            return 'jit_compile="step" needs one device or a TPU. On several replicas use jit_compile=True.'
        layers = keras_private.layers_by_key(self.model).values() if mode is True else ()
        if any(isinstance(layer, MaskedBatchNorm) and layer.uses_batch_statistics for layer in layers):
            return "Replicas cannot share BatchNorm's statistics under jit_compile. Use norm: layer."
        return None

    def jitted(self, step: Callable[[Tensors, Tensors], Any]) -> Callable[[Tensors, Tensors], Any]:
        # Keras would drop `jit_compile` under a strategy, so the function is compiled here.
        if self.jit_compile is not True:
            return step
        compiled = tf.function(step, jit_compile=True, autograph=False)
        return lambda *batch: compiled(*map(batches.without_strings, batch))

    # Metrics and text

    def add_metric(self, metric: keras.metrics.Metric, *, training: bool) -> None:
        # Variables made outside the strategy's scope would count only this worker's rows.
        strategy = self.model.distribute_strategy
        variables = getattr(metric, "variables", ()) if strategy.num_replicas_in_sync > 1 else ()
        if not all(strategy.extended.variable_created_in_scope(variable.value) for variable in variables):
            if isinstance(metric, Ratio) and len(metric.variables) == 2:
                with strategy_scope(strategy):
                    metric.recreate_variables()
            elif workers.worker_count(strategy) > 1:
                raise ConfigError(
                    f"The metric '{metric.name}' would count only this worker's rows. "
                    "Create it inside `with model.distribute_strategy.scope():`."
                )
        self.metrics.add(metric, training=training)
        self._runners.clear()

    def logged_metrics(self, *, training: bool) -> list[keras.metrics.Metric]:
        return [*self.metrics.logged(training=training), *keras_private.metrics_of_layers(self.model)]

    def logs(self, *, training: bool) -> dict[str, tf.Tensor]:
        logs = {}
        for metric in self.logged_metrics(training=training):
            result = metric.result()
            logs.update(result if isinstance(result, dict) else {metric.name: result})
        return logs

    def measure(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors, *, training: bool) -> None:
        """Updates the metrics: first those that XLA can compile, and then, on the host, those that read text."""
        # A skipped step stays out of the training loss. In evaluation a NaN is the truth, and shows.
        logged = y_pred["counted"] & tf.math.is_finite(y_pred["loss"]) if training else y_pred["counted"]
        self.metrics.update(y_true, {**y_pred, "counted": logged}, training=training, on_host=False)
        if self.metrics.needs_text(training=training):
            y_pred = {**y_pred, **self._greedy_tokens(inputs, y_pred)}
        # A user's own `compute_loss` may change the outputs before a loss reads them.
        read_by_ctc = () if self.model._overrides("compute_loss") else self.objective.read_by_ctc(y_pred)
        checks = {"counted": y_pred["counted"], "sizes": [batches.longest_and_frames(*pair) for pair in read_by_ctc]}
        if self.metrics.needs_host(training=training):
            measure = functools.partial(self._measure_on_host, training=training)
            self.host.run(measure, inputs, y_true, {**y_pred, _CHECKS: checks})
        else:
            self.host.run(self._check_on_host, inputs, y_true, checks, can_wait=True)

    def _check_on_host(self, inputs: Tensors, y_true: Tensors, checks: Tensors) -> None:
        self.unalignable.note(y_true, checks["counted"])
        for sizes in checks["sizes"]:
            batches.assert_lengths_fit(sizes)

    def _measure_on_host(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors, *, training: bool) -> None:
        self._check_on_host(inputs, y_true, y_pred.pop(_CHECKS))
        if self.metrics.needs_text(training=training):
            references, hypotheses = self._texts(inputs, y_true, y_pred)
            if self.model.tokenizer.normalization:  # as the references were; a pretrained model writes otherwise
                hypotheses = tf.ensure_shape(tf.numpy_function(self._normalized, [hypotheses], tf.string), [None])
            y_true, y_pred = {**y_true, "text": references}, {**y_pred, "text": hypotheses}
        self.metrics.update(y_true, y_pred, training=training, on_host=True)

    def _normalized(self, texts: np.ndarray) -> np.ndarray:
        return np.array([self.model.tokenizer.normalize(text).encode() for text in as_python_strings(texts)], object)

    def text_rows(self, inputs: Tensors, y_true: Tensors) -> tf.Tensor:
        def on_host(inputs: Tensors, y_true: Tensors, y_pred: Tensors) -> tf.Tensor:
            references, greedy = self._texts(inputs, y_true, y_pred)
            beam = self.model.recognize_beam(inputs) if self.model.beam_size else tf.fill(tf.shape(greedy), "")
            return tf.boolean_mask(tf.stack([references, greedy, beam], axis=1), y_true["weight"] > 0)

        return self.host.run(on_host, inputs, y_true, self._greedy_tokens(inputs))

    def _greedy_tokens(self, inputs: Tensors, y_pred: Tensors | None = None) -> Tensors:
        """Ids can be decoded on the device. A user's own `recognize` gives text, and so has to wait for the host."""
        if self.model._overrides("recognize"):
            return {}
        return {"tokens": self.model._engine().greedy(inputs, y_pred).tokens}

    def _texts(self, inputs: Tensors, y_true: Tensors, y_pred: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        """The references, as given where the batch has them, and the greedy hypotheses."""
        model, detokenize = self.model, self.model.tokenizer.detokenize
        greedy = model.recognize(inputs) if model._overrides("recognize") else detokenize(y_pred["tokens"])
        if "text" in y_true:
            return y_true["text"], greedy
        if "labels" not in y_true:
            return tf.fill(tf.shape(greedy), ""), greedy
        real = tf.sequence_mask(y_true["labels_length"], tf.shape(y_true["labels"])[1])
        return detokenize(tf.where(real, y_true["labels"], 0)), greedy

    # Keras' loops

    def runner(self, name: str, force: bool = False) -> StepRunner:
        """What runs the "train", "test" or "predict" step. Freezing weights or changing `decoding` makes a new one."""
        model = self.model
        frozen = tuple(map(id, model.non_trainable_weights)) if name == "train" and model.built else ()
        key, known = (frozen, model.decoding), self._runners.get(name)
        if force or known is None or known[0] != key:
            self._runners[name] = known = key, StepRunner(model, name, self.host)
        return known[1]

    def keras_function(self, name: str, force: bool) -> Callable[[Iterable[Any]], Any]:
        """What Keras' loop calls with its next batches."""
        runner, training = self.runner(name, force), name == "train"

        def predictions(next_batches: Iterable[Any]) -> Any:
            parts = [part for batch in next_batches for part in self._rows_of_all_workers(runner.run(batch))]
            return tf.nest.map_structure(_concatenated, *parts)

        def logs(next_batches: Iterable[Any]) -> dict[str, Any]:
            count = len(runner.take(next_batches, self.model.steps_per_execution))
            if not count:
                raise StopIteration
            if training:
                self.require_updater().note_batches(math.inf if self.model._overrides("train_step") else count)
                if is_dataset_iterator(next_batches) and not self.logs_each_batch:
                    return keras_private.UnreadLogs(functools.partial(self.read_logs, runner))
            return self.read_logs(runner)

        return predictions if name == "predict" else logs

    def read_logs(self, runner: StepRunner) -> dict[str, Any]:
        """The logs of the runner's latest step. Reading them waits for the devices, and involves every worker."""
        runner.run_postponed()
        # A replica's logs know only its own rows. Read from here, the metrics sum over all of them.
        return {**(runner.latest_results[0] or {}), **self.logs(training=runner.name == "train")}

    def predict_batch(self, batch: Any) -> Any:
        parts = self.runner("predict").run(batch)
        return as_python_strings(tf.nest.map_structure(lambda *rows: _concatenated(*rows).numpy(), *parts))

    @plain_data_errors()
    def on_batch(self, run: Callable[[], Any], return_outputs: bool) -> Any:
        if return_outputs and Outputs.default_name not in self.metrics.named():
            self.add_metric(Outputs(), training=True)
        losses = run()
        return (losses, self.metrics.named()[Outputs.default_name].result()) if return_outputs else losses

    def distribute(self, data: Any) -> Any:
        """Divides `data` among the replicas, where Keras would do that badly."""
        if isinstance(data, Manifest | str | os.PathLike):
            raise DataError(
                f"Keras' loops take batches, not a {type(data).__name__}. Use tfasr.make_dataset(manifest, tokenizer), "
                "or tfasr.Recognizer(model).transcribe(path) for a recording."
            )
        strategy = self.model.distribute_strategy
        workers.refuse_several_hosts(strategy)
        if workers.worker_count(strategy) > 1 and hasattr(data, "spread"):
            return data.spread(strategy)  # `make_dataset`'s own way, by which a worker decodes only its share
        if workers.is_distributed(strategy) and isinstance(data, tf.data.Dataset):
            # The feeder checks a batch on the host, and then copies it. A TPU can hold no text anyway.
            on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
            return strategy.experimental_distribute_dataset(data, on_host)
        return data

    def _rows_of_all_workers(self, local_parts: list[Any]) -> list[Any]:
        """Every replica's rows of a batch, in order. `tf.distribute` deals a batch's parts to the workers by turns."""
        strategy = self.model.distribute_strategy
        if workers.worker_count(strategy) == 1:
            return local_parts
        by_worker = workers.gather(strategy, [as_python_strings(rows.numpy()).tolist() for rows in local_parts])
        parts = [part for turn in zip(*by_worker, strict=True) for part in turn]
        return [tf.reshape(tf.constant(part, tf.string), [-1, local_parts[0].shape[1]]) for part in parts]


class UnalignableClips:
    """Counts and names the clips whose labels did not fit their frames."""

    def __init__(self) -> None:
        self.count = 0
        self._named: set[str] = set()

    def note(self, y_true: Tensors, counted: tf.Tensor) -> None:
        left_out = (y_true["weight"] > 0) & ~counted
        names = y_true["id"] if "id" in y_true else tf.strings.as_string(tf.range(tf.size(counted)))

        def report(names: np.ndarray) -> bool:
            self.count += len(names)
            for name in (raw.decode() if isinstance(raw, bytes) else str(raw) for raw in names):
                if name not in self._named:
                    self._named.add(name)
                    clip = name if "id" in y_true else f"Row {name} of a batch"
                    logger.warning("%s is left out of the loss: its labels cannot be aligned to so few frames.", clip)
            return True

        tf.cond(
            tf.reduce_any(left_out),
            lambda: tf.reshape(tf.numpy_function(report, [tf.boolean_mask(names, left_out)], tf.bool), ()),
            lambda: tf.constant(False),
        )


def as_python_strings(rows: Any) -> Any:
    if not isinstance(rows, np.ndarray) or rows.dtype != object:  # from a subclass's own `predict_step`
        return rows
    return np.frompyfunc(lambda text: text.decode(errors="replace"), 1, 1)(rows)


def _concatenated(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, 0)
