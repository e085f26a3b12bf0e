"""Edits to converted ONNX graphs. This needs the `onnx` extra, so it is imported late."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, compose, helper, numpy_helper

_SMALL = 256  # constants with fewer elements, shapes among them, stay where they are


def either(whole: Any, stream: Any) -> Any:
    """A graph that runs `stream` if it is given a state, and otherwise `whole`, whose other outputs are then empty."""
    shared = [value.name for value in whole.input]
    state = [value for value in stream.input if value.name not in shared]
    outputs = [_open_sizes(value, value.name) for value in stream.output]
    branches = {}
    for side, graph in (("then", stream), ("else", whole)):
        given = {value.name for value in graph.output}
        reads = [
            helper.make_node(
                "Identity" if each.name in shared else "OptionalGetElement", [each.name], [side + each.name]
            )
            for each in graph.input
        ]
        empties = [_empty(value, side + value.name) for value in outputs if value.name not in given]
        graph = compose.add_prefix_graph(graph, side)
        results = [_open_sizes(value, side + value.name) for value in outputs]
        branches[f"{side}_branch"] = helper.make_graph(
            [*reads, *graph.node], side, [], results, [*graph.initializer, *empties]
        )
    nodes = [
        helper.make_node("OptionalHasElement", [state[0].name], ["streams"]),
        helper.make_node("If", ["streams"], [value.name for value in outputs], **branches),
    ]
    optional = [helper.make_value_info(value.name, helper.make_optional_type_proto(value.type)) for value in state]
    return helper.make_graph(nodes, "tfasr", [*whole.input, *optional], outputs)


def _open_sizes(value: Any, name: str) -> Any:
    tensor = value.type.tensor_type
    return helper.make_tensor_value_info(name, tensor.elem_type, [None] * len(tensor.shape.dim))


def _empty(value: Any, name: str) -> Any:
    tensor = value.type.tensor_type
    return helper.make_tensor(name, tensor.elem_type, [0] * len(tensor.shape.dim), [])


def _graphs(graph: Any) -> Iterator[Any]:
    """The graph, and the branches and loop bodies inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def share_weights(main: Any) -> None:
    """Moves the large constants of all graphs to the main one, each once."""
    weights, names = {}, {}
    for graph in _graphs(main):
        for tensor in [each for each in graph.initializer if np.prod(each.dims) >= _SMALL]:
            graph.initializer.remove(tensor)
            old_name, tensor.name = tensor.name, ""
            tensor.name = names[old_name] = "weight_" + hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]
            weights[tensor.name] = tensor
    for graph in _graphs(main):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    main.initializer.extend(weights.values())


def quantize(graph: Any) -> None:
    """Stores each matrix and kernel as int8, with a scale for each output channel. The arithmetic stays float32."""
    # The front end's matrices are the only ones with a batch axis.
    for tensor in [each for each in graph.initializer if each.data_type == TensorProto.FLOAT]:
        values = numpy_helper.to_array(tensor)
        if values.size < _SMALL or values.ndim < 2 or (values.ndim == 3 and len(values) == 1):
            continue
        others = (0,) if values.ndim == 2 else tuple(range(1, values.ndim))
        scale = np.maximum(np.abs(values).max(others, keepdims=True), 1e-12) / np.float32(127)
        name = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(np.rint(values / scale).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}_scale"))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}_float", f"{name}_scale"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [tensor.name], [f"{name}_float"], to=TensorProto.FLOAT))
