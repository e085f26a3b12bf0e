"""Where `BaseModel` meets Keras' loops: `fit`, `evaluate`, `predict` and their single-batch forms."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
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
from tfasr.models import fit_checks, workers
from tfasr.models.batches import Tensors, without_strings
from tfasr.models.runner import Host, StepRunner, plain_data_errors
from tfasr.models.saving import SavableModel
from tfasr.models.unalignable import Unalignable
from tfasr.models.validation import Validation
from tfasr.optimization.update import Updater, strategy_scope

logger = logging.getLogger(__name__)


class _AlreadyStopped(Exception):
    pass


class _StopAtOnce(keras.callbacks.Callback):
    """Keras looks at `stop_training` only after a batch, so a run that is over already would take one more."""

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model.stop_training:
            raise _AlreadyStopped


class _Runners:
    """Each step's runner, beside what it was traced for."""

    def __init__(self) -> None:
        self.by_step: dict[str, tuple[Any, StepRunner]] = {}


class LoopingModel(keras_private.NoSymbolicBuild, SavableModel):
    """The looping half of `BaseModel`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._host, self._runners, self._unalignable = Host(), _Runners(), Unalignable()
        self._metric_collection, self._updater = MetricCollection(), None
        self._xla_mode: bool | str = False

    @property
    def updater(self) -> Updater:
        """The loss scale, the count of skipped steps and the latest gradient norm, as variables."""
        if self._updater is None:
            raise ModelError("Call compile() before training.")
        return self._updater

    @property
    def step(self) -> int:
        """The optimizer updates made so far."""
        return int(self.updater.optimizer.iterations.numpy())

    @property
    def skipped_steps(self) -> int:
        """The updates left out because their loss or gradient was not finite."""
        return int(self.updater.skipped_steps.numpy())

    @property
    def unalignable_clips(self) -> int:
        """How often this process has left a clip out of a loss."""
        return self._unalignable.count

    @property
    def jit_compile(self) -> bool | str:
        return self._xla_mode

    @jit_compile.setter
    def jit_compile(self, mode: bool | str) -> None:
        if fault := self._jit_compile_fault(mode):
            raise ConfigError(fault)
        self._xla_mode = False if mode == "auto" else mode
        self._forget_traces()

    def _jit_compile_fault(self, mode: Any) -> str | None:
        strategy = self.distribute_strategy
        if not (isinstance(mode, bool) or mode in ("auto", "step")):
            return f'jit_compile must be True, False, "auto" or "step", not {mode!r}.'
        if strategy.num_replicas_in_sync == 1 or isinstance(strategy, tf.distribute.TPUStrategy):
            return None
        if mode == "step":
            return 'jit_compile="step" needs one device or a TPU. On several replicas use jit_compile=True.'
        layers = keras_private.layers_by_key(self).values() if mode is True else ()
        if any(isinstance(layer, MaskedBatchNorm) and layer.trainable for layer in layers):
            return "Replicas cannot share BatchNorm's statistics under jit_compile. Use norm: layer."
        return None

    def _set_up_steps(
        self,
        optimizer: keras.optimizers.Optimizer,
        objective: Objective,
        *,
        jit_compile: bool | str,
        auto_scale_loss: bool,
        accumulate_steps: int,
        **options: Any,
    ) -> None:
        """Keras' `compile`, with XLA, loss scaling and accumulation kept out of its hands."""
        if accumulate_steps < 1:
            raise ConfigError(f"accumulate_steps must be at least 1, not {accumulate_steps}.")
        if fault := self._jit_compile_fault(jit_compile):
            raise ConfigError(fault)
        if self.use_loss_scale and not auto_scale_loss:
            logger.warning("auto_scale_loss=False has no effect: float16 always trains with a loss scale.")
        self._objective = objective
        self._updater = Updater(
            optimizer, self._statistics, accumulate_steps=accumulate_steps, use_loss_scale=self.use_loss_scale
        )
        self._metric_collection.track_losses(objective.log_names)
        super().compile(self._updater.optimizer, jit_compile=False, auto_scale_loss=False, **options)
        keras_private.set_untracked(self, loss=objective.loss)
        self.jit_compile = False if self.run_eagerly else jit_compile

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return self._logged_metrics(training=False)

    @property
    def evaluation_only_metrics(self) -> frozenset[str]:
        return frozenset(self._metric_collection.evaluation_only)

    def reset_metrics(self) -> None:
        for metric in (*self._metric_collection.named().values(), *self.metrics):
            metric.reset_state()

    @plain_data_errors()
    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Keras' `fit`. `validation_data` may also be a dict of datasets, logged as `val_<name>_...`."""
        callbacks = kwargs.get("callbacks")
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            kwargs["callbacks"] = callbacks = [*tf.nest.flatten(callbacks or []), fit_checks.Health(), _StopAtOnce()]
            if isinstance(kwargs.get("validation_data"), Mapping):
                sets, every = kwargs.pop("validation_data"), kwargs.pop("validation_freq", 1)
                callbacks.insert(
                    0, Validation(sets, every_epochs=every, max_batches=kwargs.pop("validation_steps", None))
                )
            fit_checks.check_callbacks(
                self,
                callbacks,
                validates=bool(kwargs.get("validation_split")) or kwargs.get("validation_data") is not None,
            )
        if isinstance(x, tf.data.Dataset | tf.distribute.DistributedDataset):
            kwargs.setdefault("shuffle", False)  # Keras would warn that it ignores its own default
        if "validation_data" in kwargs:
            kwargs["validation_data"] = self._spread(kwargs["validation_data"])
        try:
            return super().fit(self._spread(x), *args, **kwargs)
        except _AlreadyStopped:
            self.history.on_train_begin()  # Keras lists it last, so its turn had not come
            for callback in callbacks:
                callback.on_train_end({})
            return self.history

    @plain_data_errors()
    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled:
            self.compile()
        return super().evaluate(self._spread(x), *args, **kwargs)

    @plain_data_errors()
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        """str [N,3]: each utterance's truth, greedy text and beam text. What is not there is ""."""
        return _decoded(super().predict(self._spread(x), *args, **kwargs))

    def predict_on_batch(self, x: Any) -> np.ndarray:
        return _decoded(
            tf.nest.map_structure(lambda *parts: _concatenated(*parts).numpy(), *self.runner("predict").run(x))
        )

    def train_on_batch(self, *args: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Keras' own. With `return_outputs` it gives `(losses, y_pred)`, the outputs as NumPy arrays."""
        return self._on_batch(super().train_on_batch, args, kwargs, return_outputs)

    def test_on_batch(self, *args: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Keras' own. With `return_outputs` it gives `(losses, y_pred)`, the outputs as NumPy arrays."""
        return self._on_batch(super().test_on_batch, args, kwargs, return_outputs)

    def make_train_function(self, force: bool = False) -> None:
        self.train_function = self._logging_function(self.runner("train", force), training=True)

    def make_test_function(self, force: bool = False) -> None:
        self.test_function = self._logging_function(self.runner("test", force), training=False)

    def make_predict_function(self, force: bool = False) -> None:
        runner = self.runner("predict", force)

        def predict_function(batches: list[Any]) -> Any:
            parts = [part for batch in batches for part in self._of_all_workers(runner.run(batch))]
            return tf.nest.map_structure(_concatenated, *parts)

        self.predict_function = predict_function

    def runner(self, name: str, force: bool = False) -> StepRunner:
        """What runs the "train", "test" or "predict" step. Freezing weights or changing `decoding` makes a new one."""
        frozen = tuple(map(id, self.non_trainable_weights)) if name == "train" and self.built else ()
        key = (frozen, self.decoding)
        known = self._runners.by_step.get(name)
        if force or known is None or known[0] != key:
            self._runners.by_step[name] = known = key, StepRunner(self, name, self._host)
        return known[1]

    def _spread(self, data: Any) -> Any:
        """`data` divided among the replicas, where Keras would do that badly."""
        if isinstance(data, Manifest | str | os.PathLike):
            raise DataError(
                f"Keras' loops take batches, not a {type(data).__name__}. Use tfasr.make_dataset(manifest, tokenizer), "
                "or tfasr.Recognizer(model).transcribe(path) for a recording."
            )
        strategy = self.distribute_strategy
        if workers.worker_count(strategy) > 1 and hasattr(data, "spread"):
            return data.spread(strategy)  # `make_dataset`'s own way, by which a worker decodes only its share
        if isinstance(strategy, tf.distribute.TPUStrategy) and isinstance(data, tf.data.Dataset):
            on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)  # a TPU can hold no text
            return strategy.experimental_distribute_dataset(data, on_host)
        return data

    def _forget_traces(self) -> None:
        self._runners.by_step.clear()

    def _statistics(self) -> list[keras.Variable]:
        """The weights that a forward pass may change by itself, such as BatchNorm's moving statistics."""
        layers = keras_private.layers_by_key(self).values()
        frozen = {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}
        return [each for each in self.non_trainable_weights if id(each) not in frozen and "float" in each.dtype]

    def _jitted(self, step: Callable[[Tensors, Tensors], Any]) -> Callable[[Tensors, Tensors], Any]:
        # Keras would drop `jit_compile` under a strategy, so the function is compiled here.
        if self.jit_compile is not True:
            return step
        compiled = tf.function(step, jit_compile=True, autograph=False)
        return lambda *batch: compiled(*map(without_strings, batch))

    def _distributed(self, metric: keras.metrics.Metric) -> keras.metrics.Metric:
        """Variables made outside the strategy's scope would count only this worker's rows."""
        strategy = self.distribute_strategy
        variables = getattr(metric, "variables", ()) if strategy.num_replicas_in_sync > 1 else ()
        if all(strategy.extended.variable_created_in_scope(each.value) for each in variables):
            return metric
        if isinstance(metric, Ratio) and len(metric.variables) == 2:
            with strategy_scope(strategy):
                metric.renew()
        elif workers.worker_count(strategy) > 1:
            raise ConfigError(
                f"The metric '{metric.name}' would count only this worker's rows. "
                "Create it inside `with model.distribute_strategy.scope():`."
            )
        return metric

    def _logged_metrics(self, *, training: bool) -> list[keras.metrics.Metric]:
        of_layers = keras_private.metrics_of_layers(self)
        return [*self._metric_collection.logged(training=training), *of_layers]

    def _logs(self, *, training: bool) -> dict[str, tf.Tensor]:
        logs = {}
        for metric in self._logged_metrics(training=training):
            result = metric.result()
            logs.update(result if isinstance(result, dict) else {metric.name: result})
        return logs

    def _logging_function(self, runner: StepRunner, *, training: bool) -> Callable[[Iterable[Any]], Any]:
        def function(batches: Iterable[Any]) -> dict[str, Any]:
            results = list(runner.take(batches, self.steps_per_execution))
            if not results:
                raise StopIteration
            if training:
                self.updater.raise_if_stuck()
            # A replica's logs know only its own rows. Read from here, the metrics sum over all of them.
            return {**(results[-1][0] or {}), **self._logs(training=training)}

        return function

    @plain_data_errors()
    def _on_batch(self, run: Callable[..., Any], args: Any, kwargs: Any, return_outputs: bool) -> Any:
        if return_outputs and Outputs.default_name not in self.named_metrics:
            self.add_metric(Outputs())
        losses = run(*args, **kwargs)
        return (losses, self.named_metrics[Outputs.default_name].result()) if return_outputs else losses

    def _of_all_workers(self, own: list[Any]) -> list[Any]:
        """Every replica's rows of a batch, in order. `tf.distribute` deals a batch's parts to the workers by turns."""
        if workers.worker_count(self.distribute_strategy) == 1:
            return own
        by_worker = workers.gather(self.distribute_strategy, [_decoded(rows.numpy()).tolist() for rows in own])
        parts = [part for turn in zip(*by_worker, strict=True) for part in turn]
        return [tf.reshape(tf.constant(part, tf.string), [-1, own[0].shape[1]]) for part in parts]


def _concatenated(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, 0)


def _decoded(rows: Any) -> Any:
    if not isinstance(rows, np.ndarray) or rows.dtype != object:  # a subclass's own `predict_step`
        return rows
    return np.frompyfunc(lambda text: text.decode(errors="replace"), 1, 1)(rows)
