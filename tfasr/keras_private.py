"""Where tfasr leans on what Keras does not promise. tests/test_keras_private.py fails if Keras changes it."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope
from keras.src.saving import saving_lib

_SAVING = threading.RLock()


class UnreadLogs(dict[str, Any]):
    """Empty logs for a batch at which no callback looks. Keras would copy real ones from the device at every step."""

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self.read = read


class ModelOverrides:
    def __dir__(self) -> list[str]:
        """Keras reads every listed attribute when it saves a model, and reading this one may run the model."""
        return [name for name in super().__dir__() if name != "frame_seconds"]

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras' own consumes a batch, and fails on text, on uneven splits and across workers. `make` replaces it."""

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        """Keras makes an epoch's logs from those of its last batch."""
        return super()._get_metrics_result_or_logs(logs.read() if isinstance(logs, UnreadLogs) else logs)  # type: ignore[misc]


class DecayInUpdateStep:
    """For optimizers whose `update_step` decays the weight too. Keras' own pass traces the schedule for every weight.

    `update_step` then gets `shared_terms(learning_rate)`, computed once, in place of the rate.
    """

    def _apply_weight_decay(self, variables: Any) -> None:
        pass

    def _backend_update_step(self: Any, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        super()._backend_update_step(grads, trainable_variables, self.shared_terms(learning_rate))  # type: ignore[misc]

    def decays(self: Any, weight: Any) -> bool:
        return bool(self.weight_decay) and self._use_weight_decay(weight)


@contextlib.contextmanager
def gradients_already_summed(optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    """Inside, `optimizer.apply` does not all-reduce its gradients over the replicas."""
    vars(optimizer)["_all_reduce_sum_gradients"] = lambda pairs: pairs
    try:
        yield
    finally:
        del vars(optimizer)["_all_reduce_sum_gradients"]


def undecayed(optimizer: keras.optimizers.Optimizer, weights: list[keras.Variable]) -> list[int]:
    """The indices of the weights exempt from decay, which Keras leaves out of an optimizer's config."""
    return [index for index, weight in enumerate(weights) if optimizer._is_excluded_from_weight_decay(weight)]


def adam_slots(optimizer: keras.optimizers.Adam, weight: Any) -> tuple[keras.Variable, keras.Variable]:
    """A weight's first and second moments."""
    index = optimizer._get_variable_index(weight)
    return optimizer._momentums[index], optimizer._velocities[index]


def rate_of(optimizer: keras.optimizers.Optimizer) -> Any:
    """The schedule or variable behind `learning_rate`, which itself gives only the current value."""
    return optimizer._learning_rate


def set_untracked(layer: keras.layers.Layer, **attributes: Any) -> None:
    """Sets attributes past Keras' tracking, which would refuse a dict on a built layer, and save what it holds."""
    vars(layer).update(attributes)


def delete_untracked(layer: keras.layers.Layer, *names: str) -> None:
    for name in names:
        vars(layer).pop(name, None)


@contextlib.contextmanager
def replaced(layer: keras.layers.Layer, **attributes: Any) -> Iterator[None]:
    """Inside, the layer has these attributes or methods."""
    before = {name: value for name, value in vars(layer).items() if name in attributes}
    set_untracked(layer, **attributes)
    try:
        yield
    finally:
        delete_untracked(layer, *attributes)
        set_untracked(layer, **before)


def hidden(model: keras.Model, *names: str) -> contextlib.AbstractContextManager[None]:
    """Inside, these attributes are None, so that Keras does not save them."""
    return replaced(model, **dict.fromkeys(names))


@contextlib.contextmanager
def weights_staged_on_disk() -> Iterator[None]:
    """Inside, Keras writes a large model's weights through a file. If memory is free, it would hold them all there."""
    with _SAVING:
        is_memory_sufficient = saving_lib.is_memory_sufficient
        saving_lib.is_memory_sufficient = lambda model: model.count_params() < 50_000_000
        try:
            yield
        finally:
            saving_lib.is_memory_sufficient = is_memory_sufficient


def own_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    """A layer's weights without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def base_kernel(layer: Any) -> keras.Variable:
    """The kernel without its adapter."""
    return layer._kernel


def add_lora_factors(layer: Any, rank: int, alpha: float) -> None:
    """Keras' `enable_lora`, with the factors in the kernel's scope, by which an optimizer's groups are told apart."""
    layer.enable_lora(rank, alpha)
    for factor in (layer.lora_kernel_a, layer.lora_kernel_b):
        factor._path = layer._kernel.path.removesuffix(layer._kernel.name) + factor.name


def remove_lora_factors(layer: Any) -> None:
    for name in ("lora_kernel_a", "lora_kernel_b"):
        layer._untrack_variable(getattr(layer, name))
        delattr(layer, name)
    layer.lora_enabled, layer.lora_rank = False, None


@contextlib.contextmanager
def rnn_loops_wrapped(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, the loop over time of each of Keras' recurrent layers is `wrap(loop)`."""
    loops = {cls: vars(cls)["inner_loop"] for cls in (keras.layers.RNN, keras.layers.GRU, keras.layers.LSTM)}
    try:
        for cls, loop in loops.items():
            cls.inner_loop = wrap(loop)
        yield
    finally:
        for cls, loop in loops.items():
            cls.inner_loop = loop


def metrics_of_layers(model: keras.Model) -> list[keras.metrics.Metric]:
    """Those that the model and its layers hold as attributes, without the compiled ones."""
    return keras.layers.Layer.metrics.fget(model)


def seed_states(model: keras.layers.Layer) -> list[keras.Variable]:
    """The state of every random layer, which is all that Keras lists among the variables but not the weights."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def stored_values(variables: list[keras.Variable]) -> list[Any]:
    """The variables' values in their own precision. Inside a layer's call, Keras would give the layer's."""
    with AutocastScope(None):
        return [tf.convert_to_tensor(variable.value) for variable in variables]


@contextlib.contextmanager
def copied_to_cpu(model: keras.Model) -> Iterator[None]:
    """Inside, a distributed model's variables are plain ones on the CPU, with the same values."""
    originals = [(variable, variable._value) for variable in model.variables]
    try:
        with tf.device("CPU:0"):
            for variable, value in originals:
                plain_class = type(model.distribute_strategy.experimental_local_results(value)[0])
                variable._value = plain_class(value.numpy(), trainable=value.trainable, name=variable.name)
            yield
    finally:
        for variable, value in originals:
            variable._value = value


def sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer and all the layers inside it."""
    return layer._flatten_layers()


def declare_steps(distributed_dataset: Any, steps: int) -> None:
    """Tells Keras an epoch's length. TensorFlow would count a step once for each of a worker's replicas."""
    distributed_dataset._cardinality = steps


def layers_by_key(model: keras.Model) -> dict[str, keras.layers.Layer]:
    """Each layer by its group in a Keras weights file, parents first. Keys come from attribute and class names."""
    found: dict[str, keras.layers.Layer] = {}
    seen: set[int] = set()

    def visit(node: Any, key: str) -> None:
        if id(node) in seen:
            return
        if isinstance(node, keras.layers.Layer):
            seen.add(id(node))
            found[key] = node
        for name, child in _children(node):
            visit(child, f"{key}/{name}".lstrip("/"))

    visit(model, "")
    return found


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, keras.layers.Layer):
        if isinstance(node, keras.Sequential | keras.Function):
            yield "layers", node.layers
        for name in sorted(set(dir(node)) - _base_attributes(), key=lambda name: (name.startswith("_"), name)):
            try:
                yield name, getattr(node, name)
            except (AttributeError, ValueError, RuntimeError):  # properties that do not apply to this layer
                continue
    elif isinstance(node, list | tuple | dict):
        counts: dict[str, int] = {}
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, keras.layers.Layer | list | tuple | dict):
                name = _snake_case(type(child).__name__) if isinstance(child, keras.layers.Layer) else "container"
                counts[name] = counts.get(name, -1) + 1
                yield f"{name}_{counts[name]}" if counts[name] else name, child


@functools.cache
def _base_attributes() -> set[str]:
    return {*dir(keras.layers.Layer(name="reference")), "_self_unconditional_dependency_names"}


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()
