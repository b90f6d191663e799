"""Looks into a traced function, for what it writes and what a result needs, and edits it."""

# ruff: noqa: SLF001

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from orbitlite._compat import tf_private

_HARMLESS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert")
SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank")  # They need none of their input's values.
_BODIES = ("body", "f", "then_branch", "else_branch", "branches")
_COLLECTIVES = ("Collective", "CrossReplicaSum", "AllToAll", "Nccl")  # How their ops' names begin.


def written_by(function: Any) -> set[int]:
    """Returns the ids of the handles of all variables that a concrete function may write."""
    read_only = set(tf_private.read_only_inputs(function.graph))
    captured = enumerate(function.captured_inputs[::-1], start=1)
    return {id(handle) for back, handle in captured if len(function.inputs) - back not in read_only}


def has_collective(graph: tf.Graph) -> bool:
    """Whether a graph, or a function that it calls, waits for other replicas."""
    called = (node.op for f in graph._functions.values() for node in f.cached_definition.node_def)
    own = (op.type for op in graph.get_operations())
    return any(name.startswith(_COLLECTIVES) for name in {*own, *called})


def is_repeatable(result: tf.Tensor) -> bool:
    """Whether a tensor can be computed again, to the same value and without changing any state."""
    return all(map(is_pure, ancestors(result)))


def is_pure(op: tf.Operation) -> bool:
    """Whether an op, with all that it calls, changes no state and draws from none."""
    graph = op.graph

    def holds_for(node: Any) -> bool:
        named = [f for value in node.attr.values() for f in (value.func, *value.list.func)]
        called = [graph._get_function(f.name) for f in named if f.name]
        if called:
            return all(holds_for(inner) for f in called for inner in f.cached_definition.node_def)
        return node.op in _HARMLESS or not graph.op_def_for_type(node.op).is_stateful

    return holds_for(op.node_def)


def depends_on(result: tf.Tensor, source: tf.Tensor) -> bool:
    """Whether `source` has to be computed for `result`."""
    return tf.is_symbolic_tensor(result) and source.op in ancestors(result)


def only(result: tf.Tensor, function: Any, args: Sequence[Any]) -> tf.Tensor:
    """Computes one result of a concrete function, with no op that it does not read from. Traced."""
    needed = ancestors(result)
    given = function.function_type.unpack_inputs(function.function_type.bind(*args))
    pairs = zip(function.inputs, [*given, *function.captured_inputs], strict=True)
    copies = {inner.ref(): outer for inner, outer in pairs}
    for op in function.graph.get_operations():
        if op in needed and op.outputs[0].ref() not in copies:
            new = copy(op, [copies[tensor.ref()] for tensor in op.inputs])
            copies.update(zip((old.ref() for old in op.outputs), new.outputs, strict=True))
    return copies[result.ref()]


def copy(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Returns the same op on other inputs, in the graph that is being traced."""
    new = tf.compat.v1.get_default_graph()._create_op_internal(
        op.type,
        list(inputs),
        [tensor.dtype for tensor in op.outputs],
        attrs={name: value for name, value in op.node_def.attr.items() if name != "_class"},
    )
    for old, output in zip(op.outputs, new.outputs, strict=True):
        output.set_shape(old.shape)
        tf_private.copy_handle_data(old, output)
    return new


def replace_input(op: tf.Operation, old: tf.Tensor, new: tf.Tensor) -> None:
    """Has an op that is traced already read another tensor."""
    for index, tensor in enumerate(list(op.inputs)):
        if tensor is old:
            op._update_input(index, new)


def called_by(op: tf.Operation) -> list[tf.Graph]:
    """Returns the body of a loop or a call, or the branches of a condition."""
    attributes = op.node_def.attr
    named = [attributes[name] for name in _BODIES if name in attributes]
    names = [f.name for value in named for f in (value.func, *value.list.func) if f.name]
    is_chosen = any(name in attributes for name in ("then_branch", "branches"))
    given = op.inputs[1:] if is_chosen else op.inputs
    return [tf_private.function_graph(op, [t.shape for t in given], name) for name in names]


def ancestors(*results: tf.Tensor) -> set[tf.Operation]:
    """Returns the ops whose outputs are needed for the results."""
    found, unseen = set(), [result.op for result in results]
    while unseen:
        if (op := unseen.pop()) not in found:
            found.add(op)
            unseen += [tensor.op for tensor in op.inputs]
    return found
