"""Tracing a stack of like layers once. Tracing each is most of the wait for a deep model's first step or text."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from tfasr.keras_private import stored_values, sublayers
from tfasr.layers.normalization import MaskedBatchNorm
from tfasr.layers.recomputing import call_block, will_recompute

LEAST_SHARED = 3  # fewer layers are traced sooner one by one


def is_under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


class SharedTraces:
    """Calls layers of one structure through one pair of traced functions. Use it within one call of a model."""

    def __init__(self, layers: Sequence[keras.layers.Layer]) -> None:
        self._structures = {id(layer): _structure(layer) for layer in layers if _can_share(layer)}
        self._counts = collections.Counter(self._structures.values())
        self._traces: dict[Hashable, _Trace] = {}
        self._forward_passes: dict[Hashable, Any] = {}

    def call(self, layer: keras.layers.Layer, x: tf.Tensor, **options: Hashable) -> tf.Tensor:
        """`layer(x, **options)[0]`. No gradient flows into the options."""
        structure = self._structures.get(id(layer))
        if self._counts[structure] < LEAST_SHARED:
            return call_block(layer, x, **options)
        weights, others = stored_values(layer.trainable_variables), stored_values(layer.non_trainable_variables)
        key = (structure, *options.items())
        if not options.get("training"):
            if key not in self._forward_passes:
                self._forward_passes[key] = _forward_pass(layer, options)
            return self._forward_passes[key](x, weights, others)
        if key not in self._traces:
            self._traces[key] = _Trace(layer, x, weights, others, options)
        output, updates = self._traces[key].call([x, *weights], others, recompute=will_recompute(layer))
        for index, value in updates.items():
            layer.non_trainable_variables[index].assign(value)
        return output


def _forward_pass(layer: keras.layers.Layer, options: dict[str, Any]) -> Any:
    """A layer's output as a function of its input and its variables.

    It is not inlined, so it is optimized once, and no layer's work on its weights starts early and is held in memory.
    """

    def forward(x: tf.Tensor, weights: list[tf.Tensor], others: list[tf.Tensor]) -> tf.Tensor:
        (output, *_), _ = layer.stateless_call(weights, others, x, **options)
        return output

    return tf.function(forward, autograph=False, experimental_attributes={"_noinline": True})


class _Trace:
    """A layer's forward and backward pass, as functions of its input and its variables.

    Both are cut from one graph. The gradient of a `tf.function` would keep twice the tensors, many only for a shape.
    """

    def __init__(
        self, layer: keras.layers.Layer, x: tf.Tensor, weights: list[Any], others: list[Any], options: dict[str, Any]
    ) -> None:
        traced: list[Any] = []

        def both_passes(sources: list[tf.Tensor], others: list[tf.Tensor]) -> None:
            with tf.GradientTape() as tape:
                tape.watch(sources)
                (output, *_), updated = layer.stateless_call(sources[1:], others, sources[0], **options)
            updates = {index: value for index, value in enumerate(updated) if value is not others[index]}
            upstream = tf.compat.v1.placeholder(output.dtype, output.shape)
            gradients = tape.gradient(output, sources, upstream, tf.UnconnectedGradients.ZERO)
            traced.extend([[*sources, *others], output, updates, upstream, list(map(tf.convert_to_tensor, gradients))])

        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, ([x, *weights], others))
        tf.function(both_passes, autograph=False).get_concrete_function(*specs)
        inputs, output, updates, upstream, gradients = traced
        backward = _ops_between(upstream, gradients)
        captured = {tensor.ref() for tensor in upstream.graph.internal_captures}
        read = {tensor.ref(): tensor for op in backward for tensor in op.inputs if tensor.op not in backward}
        saved = [tensor for key, tensor in read.items() if key not in captured and tensor.op.type != "Const"]
        self._forward = _cut(inputs, (output, updates, saved))
        self._backward = _cut([upstream, *saved], gradients)

    def call(
        self, sources: list[tf.Tensor], others: list[tf.Tensor], *, recompute: bool
    ) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
        """The output, which has a gradient for each of `sources`, and the new values among `others`, by index."""
        with record.stop_recording():  # or a tape would derive the function's gradient as well
            output, updates, saved = self._forward(*sources, *others)

        def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
            if not recompute:
                return self._backward(upstream, *saved)
            with tf.control_dependencies([upstream]):  # or it would run at once, or be merged with the first pass
                _, _, recomputed = self._forward(*sources, *others)
            return self._backward(upstream, *recomputed)

        return tf.custom_gradient(lambda *_: (output, gradient))(*sources), updates


def _ops_between(start: tf.Tensor, ends: list[tf.Tensor]) -> dict[tf.Operation, None]:
    """The ops that depend on `start` and on which `ends` depend, in order."""
    later = {start.op: None}
    for op in _ancestors(ends, stop_at=[]):
        if any(tensor.op in later for tensor in op.inputs):
            later[op] = None
    return later


def _ancestors(tensors: list[tf.Tensor], *, stop_at: list[tf.Tensor]) -> list[tf.Operation]:
    """The ops that compute `tensors`, given those of `stop_at`, in order."""
    given = {tensor.ref() for tensor in stop_at}
    needed = {tensor.op for tensor in tensors if tensor.ref() not in given}
    ops = tensors[0].graph.get_operations()  # in the order of creation, so inputs come first
    for op in reversed(ops):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs if tensor.ref() not in given)
    return [op for op in ops if op in needed]


def _cut(inputs: list[tf.Tensor], outputs: Any) -> Any:
    """A graph's ops between `inputs` and `outputs`, as a function. It is not inlined, so its kernels are made once."""
    source = inputs[0].graph

    def part(*values: tf.Tensor) -> Any:
        graph = tf.compat.v1.get_default_graph()
        for function in source._functions.values():
            graph._add_function_recursive(function)
        pairs = [*zip(values, inputs, strict=True), *source.captures]
        copies = {original.ref(): value for value, original in pairs}
        for op in _ancestors(tf.nest.flatten(outputs), stop_at=[original for _, original in pairs]):
            results = arguments = [copies[tensor.ref()] for tensor in op.inputs]
            if op.type not in ("Identity", "IdentityN"):
                attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
                dtypes = [tensor.dtype for tensor in op.outputs]
                results = graph.create_op(op.type, arguments, dtypes, name=op.name, attrs=attributes).outputs
            for tensor, result in zip(op.outputs, results, strict=True):
                copies.setdefault(tensor.ref(), result)
        return tf.nest.map_structure(lambda tensor: copies[tensor.ref()], outputs)

    function = tf.function(part, autograph=False, experimental_attributes={"_noinline": True})
    return function.get_concrete_function(*(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs))


def _can_share(layer: keras.layers.Layer) -> bool:
    # Replicas cannot meet inside a function, as BatchNorm has them do.
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    norms = [part for part in sublayers(layer) if isinstance(part, MaskedBatchNorm)]
    meets_replicas = has_replicas and any(norm.uses_batch_statistics for norm in norms)
    return tf.inside_function() and not meets_replicas


def _structure(layer: keras.layers.Layer) -> Hashable:
    """Equal for layers that compute the same function of their variables."""
    parts: list[Hashable] = [
        (type(part), part.trainable, part.dtype_policy.name, getattr(part, "rate", 0), getattr(part, "momentum", 0))
        for part in sublayers(layer)
    ]
    return tuple(parts), tuple((tuple(variable.shape), variable.trainable) for variable in layer.variables)
