"""Walks, queries and edits TensorFlow graphs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._graph import _private
from orbitlite._graph._private import (
    automatic_seeds,
    copy_op,
    on_each_op,
    python_function,
    replace_input,
)

__all__ = ["automatic_seeds", "copy_op", "on_each_op", "python_function", "replace_input"]

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")  # They need none of their input's values.
# Prefixes of the types of ops that write the variable in their first input.
WRITING_OPS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip")
COLLECTIVE_OPS = ("Collective", "CrossReplicaSum", "AllToAll", "Nccl")  # Prefixes too.
# The types of ops that draw random numbers from state in their kernels, which cannot be saved.
KERNEL_RANDOM_OPS = re.compile(
    r"Random(?!Dataset|IndexShuffle)\w+|(Parameterized)?TruncatedNormal|Multinomial"
    r"|SampleDistorted\w+|\w*(Uniform|Unigram)CandidateSampler"
)
_STATEFUL_CALLS = ("If", "Case", "While", "StatefulPartitionedCall")
_READ_ONLY = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert")
_BODIES = ("body", "f", "then_branch", "else_branch", "branches")


def graphs_in(graph: tf.Graph) -> Iterator[tf.Graph]:
    """Yields a graph, and depth first its functions, loop bodies and branches, some repeatedly."""
    yield graph
    for inner in _private.function_graphs(graph):
        yield from graphs_in(inner)


def ops_in(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields each op of a graph and of its functions, loop bodies and branches, once."""
    return (op for inner in dict.fromkeys(graphs_in(graph)) for op in inner.get_operations())


def called_by(op: tf.Operation) -> list[tf.Graph]:
    """Returns the graphs that an op calls directly: a function, a loop's parts, or branches."""
    return [_private.function_graph(op.graph, name) for name in _function_names(op)]


def bodies_with_shapes(op: tf.Operation) -> list[tf.Graph]:
    """Returns copies of an op's body or branches, with shapes inferred from the op's inputs."""
    has_predicate = any(name in op.node_def.attr for name in ("then_branch", "branches"))
    shapes = [tensor.shape for tensor in (op.inputs[1:] if has_predicate else op.inputs)]
    return [_private.specialized_graph(op, shapes, name) for name in _function_names(op, _BODIES)]


def _function_names(op: tf.Operation, keys: Iterable[str] = ()) -> list[str]:
    attributes = op.node_def.attr
    values = [attributes[key] for key in keys or attributes if key in attributes]
    return [f.name for value in values for f in (value.func, *value.list.func) if f.name]


def ancestors(*results: tf.Tensor) -> set[tf.Operation]:
    """Returns the ops that `results` are computed from, without entering called functions."""
    found, unseen = set(), [result.op for result in results]
    while unseen:
        if (op := unseen.pop()) not in found:
            found.add(op)
            unseen += [tensor.op for tensor in op.inputs]
    return found


def has_collective(graph: tf.Graph) -> bool:
    return any(op.type.startswith(COLLECTIVE_OPS) for op in ops_in(graph))


def may_write(op: tf.Operation) -> bool:
    """Whether an op writes a variable, or is a stateful call, loop or branch."""
    return op.type.startswith(WRITING_OPS) or op.type in _STATEFUL_CALLS


def is_plain_convolution(op: tf.Operation) -> bool:
    """Whether a convolution has channels last, no dilation, and no explicit padding."""
    is_channels_last, padding = op.get_attr("data_format") == b"NHWC", op.get_attr("padding")
    return is_channels_last and set(op.get_attr("dilations")) == {1} and padding != b"EXPLICIT"


def is_pure(op: tf.Operation) -> bool:
    """Whether an op, with all that it calls, changes no state and draws no stateful randomness."""
    if called := called_by(op):
        return all(is_pure(inner) for graph in called for inner in graph.get_operations())
    return op.type in _READ_ONLY or not op.op_def.is_stateful


def is_repeatable(result: tf.Tensor) -> bool:
    """Whether a tensor can be computed again, to the same value and without changing any state."""
    return all(map(is_pure, ancestors(result)))


def depends_on(result: tf.Tensor, source: tf.Tensor) -> bool:
    return tf.is_symbolic_tensor(result) and source.op in ancestors(result)


def replace_uses(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`, which must not be computed from `old`."""
    for reader in old.consumers():
        replace_input(reader, old, new)


def only(result: tf.Tensor, function: Any, args: Sequence[Any]) -> tf.Tensor:
    """Computes `result`, a tensor inside `function`, for `args`, inlining only the ops it needs."""
    needed = ancestors(result)
    given = function.function_type.unpack_inputs(function.function_type.bind(*args))
    pairs = zip(function.inputs, [*given, *function.captured_inputs], strict=True)
    copies = {inner.ref(): outer for inner, outer in pairs}
    for op in function.graph.get_operations():
        if op in needed and op.outputs[0].ref() not in copies:
            new = copy_op(op, [copies[tensor.ref()] for tensor in op.inputs])
            copies.update(zip((old.ref() for old in op.outputs), new.outputs, strict=True))
    return copies[result.ref()]
