"""Copies a traced function op by op, so that it can be edited without running its Python again."""

import contextlib
import graphlib
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._graph import _private

AttrValue = tf.compat.v1.AttrValue
Tensors = Sequence[tf.Tensor]
# Gets an op and the copies of its inputs. Returns what replaces its outputs, or None to copy it.
Edit = Callable[[tf.Operation, list[tf.Tensor]], Tensors | None]


def inline(graph: tf.Graph, inputs: Tensors, edit: Edit) -> tuple[list[Any], list[tf.Operation]]:
    """Copies a function's ops into the default graph. Returns its results and ops that must run."""
    values = {old.ref(): new for old, new in zip(graph.inputs, inputs, strict=True)}
    done: dict[tf.Operation, list[tf.Operation]] = {tensor.op: [] for tensor in graph.inputs}
    for op in _in_order(graph):
        if op in done:
            continue
        arguments = [values[tensor.ref()] for tensor in op.inputs]
        earlier = [new for old in op.control_inputs for new in done[old]]
        device = tf.device(op.device) if op.device else contextlib.nullcontext()
        with tf.control_dependencies(earlier), device:
            if (outputs := edit(op, arguments)) is None:
                done[op] = [copy(op, arguments)]
                outputs = done[op][0].outputs
            else:
                done[op] = [tf.group(list(outputs))]
        for old, new in zip(op.outputs, outputs, strict=True):
            values[old.ref()] = _described_like(old, new)
    must_run = [new for old in graph.control_outputs for new in done[old]]
    return [values[tensor.ref()] for tensor in graph.outputs], must_run


def copy(op: tf.Operation, inputs: Tensors, **changes: Any) -> tf.Operation:
    """Makes an op like `op` in the default graph. `changes` are new `AttrValue`s."""
    kept = {k: v for k, v in op.node_def.attr.items() if k not in ("_class", "_output_shapes")}
    for value in (value for key, value in kept.items() if key not in changes):
        for name in filter(None, (function.name for function in (value.func, *value.list.func))):
            _private.share_function(name, op.graph)
    return _private.create_op(op.type, inputs, kept | changes)


def with_argument(
    op: tf.Operation,
    name: str,
    place: int,
    spec: tf.TensorSpec,
    body: Callable[[tf.Graph, list[tf.Tensor], tf.Tensor], tuple[Tensors, list[tf.Operation]]],
) -> str:
    """Defines a variant of the function `name` that `op` calls, and returns the variant's name.

    It has one more argument, of `spec`, at index `place`, or last for -1.
    `body` is given the old function's graph,
    the old arguments and the new one, and returns what `inline` does.
    """
    old = _private.function_graph(op.graph, name)

    def build(graph: tf.Graph) -> None:
        placeholder = tf.compat.v1.placeholder
        inputs = [_described_like(each, placeholder(each.dtype)) for each in old.inputs]
        extra = placeholder(spec.dtype, spec.shape)
        end = len(inputs) if place < 0 else place
        graph.inputs = [*inputs[:end], extra, *inputs[end:]]
        outputs, graph.control_outputs = body(old, inputs, extra)
        graph.outputs = [_described_like(tensor, tf.identity(tensor)) for tensor in outputs]

    return _private.define_like(name, op.graph, build)


def by_argument(op: tf.Operation, inputs: Tensors) -> dict[str, list[tf.Tensor]]:
    """Groups the inputs for an op like `op` by the names of its arguments, in their order."""
    groups, rest = {}, list(inputs)
    for argument in op.op_def.input_arg:
        size = op.get_attr(argument.number_attr) if argument.number_attr else 1
        size = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else size
        groups[argument.name], rest = rest[:size], rest[size:]
    return groups


def flat(groups: Mapping[str, Tensors]) -> list[tf.Tensor]:
    return [tensor for group in groups.values() for tensor in group]


def extended(op: tf.Operation, attribute: str, spec: tf.TensorSpec) -> Any:
    """Returns an op's attribute that lists dtypes or shapes, with that of `spec` at its end."""
    value = AttrValue()
    value.CopyFrom(op.node_def.attr[attribute])
    if attribute.endswith("shapes"):
        value.list.shape.append(spec.shape.as_proto())
    else:
        value.list.type.append(spec.dtype.as_datatype_enum)
    return value


def _in_order(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields a graph's ops as they were made, except that none comes before one that it needs."""
    ops = graph.get_operations()
    places = {op: place for place, op in enumerate(ops)}
    needs = {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in ops}
    sorter = graphlib.TopologicalSorter({places[op]: map(places.get, needs[op]) for op in ops})
    sorter.prepare()
    ready: list[Any] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        yield ops[place]


def _described_like(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Gives `new` the static shape of `old`, and what is known of the value behind its handle."""
    new.set_shape(old.shape)
    _private.copy_handle_data(old, new)
    return new
