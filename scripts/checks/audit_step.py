"""Audits a traced training step for GPUs and TPUs, on a machine that has neither.

Usage: python -m scripts.checks.audit_step      prints the table of docs/distribution.md

The ordinary TensorFlow wheel lists its GPU and XLA kernels even with no such device, and the real `TPUStrategy` traces
over a resolver that discovers nothing. The tests use the same functions.
"""

import collections
import functools
import graphlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import function_def_to_graph, kernels

import tfasr

# They have no kernel, because the TPU's compiler consumes them, or because only its own wheel has one.
TPU_ONLY_OPS = {"TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput", "CrossReplicaSum", "AllToAll"}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}


class _NoDiscovery(tf.distribute.cluster_resolver.ClusterResolver):
    """Describes a TPU of two cores without asking anyone."""

    tpu_hardware_feature = None

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec({})

    def master(self, *args: Any, **kwargs: Any) -> str:
        return ""

    def get_tpu_system_metadata(self) -> Any:
        devices = [types.SimpleNamespace(name=f"/job:localhost/replica:0/task:0/device:TPU:{core}") for core in (0, 1)]
        return types.SimpleNamespace(devices=devices, num_cores=2, num_hosts=1, num_of_cores_per_host=2, topology=None)


def tracing_tpu_strategy() -> tf.distribute.TPUStrategy:
    """The real class, with its variables on two logical CPUs. Its steps can be traced, but not run."""
    strategy = tf.distribute.TPUStrategy(_NoDiscovery())
    strategy.extended._tpu_devices = np.array([[f"/job:localhost/replica:0/task:0/device:CPU:{i}"] for i in (0, 1)])
    return strategy


def traced_graph(model: tfasr.BaseModel, step: str, batch: Any) -> tf.Graph:
    """The graph of the model's "train", "test" or "predict" step, which is not run."""
    runner = model.runner(step)
    return runner.trace(runner.feeder.prepare(batch).on_device).graph


def missing_xla_kernels(graph: tf.Graph) -> set[str]:
    """The ops in the TPU's part of a graph for which XLA has no kernel of their types."""
    replicated = [op for op in graph.get_operations() if "_tpu_replicate" in op.node_def.attr]
    if not replicated:
        raise ValueError("The graph has no part for a TPU.")
    ops = (op for op in with_nested_ops(replicated) if op.type not in TPU_ONLY_OPS)
    return {op.type for op in ops if not _kernel(op, "XLA_CPU_JIT")}


def with_nested_ops(ops: list[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops, and those of the functions that they call."""
    for op in ops:
        yield op
        for body in _bodies(op):
            yield from with_nested_ops([inner for inner in body.get_operations() if inner.type != "Placeholder"])


def host_copies(graph: tf.Graph) -> collections.Counter[str]:
    """The tensors that a GPU would copy to the host in one run, counted by the kind of op that reads them.

    Both branches of a condition count, and a loop's body once. What XLA compiles counts as one op on the GPU.
    """
    copies: collections.Counter[str] = collections.Counter()
    _place(graph, [tensor.dtype not in (tf.int32, tf.string) for tensor in graph.inputs], copies)
    return copies


def _place(graph: Any, inputs_on_gpu: list[bool], copies: collections.Counter[str]) -> list[bool]:
    """Puts each op on the GPU if it has a kernel there, and returns whether each output of the graph lies there."""
    on_gpu = {tensor.name: placed for tensor, placed in zip(graph.inputs, inputs_on_gpu, strict=True)}
    copied: set[str] = set()

    def read_on_host(tensor: tf.Tensor, reader: str) -> None:
        if on_gpu[tensor.name] and tensor.dtype != tf.resource and tensor.name not in copied:
            copied.add(tensor.name)
            copies[reader] += 1

    for op in _in_order(graph):
        placed = [on_gpu[tensor.name] for tensor in op.inputs]
        if op.type == "Placeholder":
            continue
        if "_XlaMustCompile" in op.node_def.attr and op.node_def.attr["_XlaMustCompile"].b:
            outputs = [True] * len(op.outputs)
        elif op.type in CALLS:
            outputs = _place(_bodies(op)[0], placed, copies)
        elif op.type.endswith("If"):
            read_on_host(op.inputs[0], "If")
            outputs = [_place(branch, placed[1:], copies) for branch in _bodies(op)][-1]
        elif op.type.endswith("While"):
            body, condition = _bodies(op)
            copies.update(["While"] * _place(condition, placed, copies)[0])
            outputs = _place(body, placed, copies)
        else:
            kernel = _kernel(op, "GPU") or _kernel(op, "DEFAULT")
            for tensor, name in zip(op.inputs, _argument_names(op, op.op_def.input_arg), strict=True):
                if not kernel or name in kernel.host_memory_arg:
                    read_on_host(tensor, op.type)
            names = _argument_names(op, op.op_def.output_arg)
            outputs = [bool(kernel) and name not in kernel.host_memory_arg for name in names]
        for tensor, is_on_gpu in zip(op.outputs, outputs, strict=True):
            on_gpu[tensor.name] = is_on_gpu and tensor.dtype != tf.string
    return [on_gpu[tensor.name] for tensor in graph.outputs]


def variable_ops_off_gpu(graph: tf.Graph) -> set[str]:
    """The ops on variables that have no GPU kernel, which would pull their variables onto the CPU."""
    ops = [op for op in with_nested_ops(graph.get_operations()) if op.type.endswith("VariableOp")]
    dtypes = {op.get_attr("dtype") for op in ops}
    with tf.Graph().as_default():
        handles = [tf.raw_ops.VarHandleOp(dtype=dtype, shape=()).op for dtype in dtypes]
    off_gpu = [op for op in ops + handles if not (_kernel(op, "GPU") or _kernel(op, "DEFAULT"))]
    return {f"{op.type} {op.get_attr('dtype').name}" for op in off_gpu}


def all_reduces(model: tfasr.BaseModel, batch: Any) -> list[int]:
    """How many numbers each all-reduce of a training step carries. The model must not have been traced."""
    sizes, all_reduce = [], tf.distribute.ReplicaContext.all_reduce

    def counted(replica: Any, operation: Any, values: Any, options: Any = None) -> Any:
        if replica._replica_id == 0:
            sizes.append(sum(np.prod(tensor.shape, dtype=int) for tensor in tf.nest.flatten(values)))
        return all_reduce(replica, operation, values, options)

    with mock.patch.object(tf.distribute.ReplicaContext, "all_reduce", counted):
        traced_graph(model, "train", batch)
    return sizes


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    sources = {op: [tensor.op for tensor in op.inputs] for op in graph.get_operations()}
    return list(graphlib.TopologicalSorter(sources).static_order())


def _bodies(op: tf.Operation) -> list[Any]:
    """The functions that an op calls, in the order of their attributes' names."""
    names = [value.func.name for _, value in sorted(op.node_def.attr.items()) if value.HasField("func")]
    return [_body(name) for name in names]


@functools.lru_cache(64)
def _body(name: str) -> Any:
    return function_def_to_graph.function_def_to_graph(context.context().get_function_def(name))


@functools.cache
def _kernels(device: str) -> dict[str, list[Any]]:
    tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.zeros(1))  # registers XLA's kernels
    by_op = collections.defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.device_type == device and not kernel.label:
            by_op[kernel.op].append(kernel)
    return by_op


def _kernel(op: tf.Operation, device: str) -> Any:
    """The op's kernel for its types on a kind of device, if there is one."""
    attributes = op.node_def.attr
    for kernel in _kernels(device)[op.type]:
        given = [(attributes[rule.name], rule.allowed_values.list.type) for rule in kernel.constraint]
        if all({value.type, *value.list.type} - {0} <= set(allowed) for value, allowed in given):
            return kernel
    return None


def _argument_names(op: tf.Operation, arguments: Any) -> list[str]:
    """The argument to which each input, or each output, belongs."""

    def count(argument: Any) -> int:
        if argument.type_list_attr:
            return len(op.get_attr(argument.type_list_attr))
        return op.get_attr(argument.number_attr) if argument.number_attr else 1

    return [argument.name for argument in arguments for _ in range(count(argument))]


def main() -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    two_replicas, tokenizer = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tfasr.CharacterTokenizer.train(["ab"])
    inputs = {"audio": np.zeros((2, 16000), np.float32), "audio_length": np.full(2, 16000)}
    batch = inputs, {"labels": np.full((2, 3), 2), "labels_length": np.full(2, 3)}

    def build(**settings: Any) -> tfasr.SpeechModel:
        model = tfasr.SpeechModel.from_preset("conformer_tiny", tokenizer=tokenizer, **settings)
        model.compile()
        return model

    for settings in ({"heads": ["ctc"]}, {"heads": ["transducer"]}, {"heads": ["ctc"], "norm": "batch"}):
        for blocks in (2, 16):
            copies = host_copies(traced_graph(build(blocks=blocks, **settings), "train", batch))
            with two_replicas.scope():
                sizes = all_reduces(build(blocks=blocks, **settings), batch)
            print(f"{settings}, {blocks} blocks: {len(sizes)} all-reduces, {copies.total()} copies {dict(copies)}")


if __name__ == "__main__":
    main()
