"""Finds the tensors that a traced step holds at its peak, by simulating the order of its ops."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._graph import graphs

# Each output of these is the input in its place, or the first, under another name.
_ALIASES = {"Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient"}
_ALIASES |= {"EnsureShape", "PreventGradient", "Bitcast", "TensorListStack"}
# The outputs of these take no new memory: weights, constants, the batch.
_FREE = {"Const", "Placeholder", "ReadVariableOp", "TensorListPopBack", "TensorListGetItem"}
# These read their input while they write, so their output never takes its place.
_NOT_IN_PLACE = ("MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise", "Transpose", "Gather")
_LOOPS = {"While", "StatelessWhile"}
_LIST_WRITERS = {"TensorListPushBack", "TensorListSetItem"}
_CROSSENTROPIES = {"SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"}


@dataclasses.dataclass(eq=False)
class Buffer:
    """The bytes behind a tensor and its aliases. `shape` is () while no static shape is known."""

    size: int
    shape: tuple[int, ...] = ()


@dataclasses.dataclass
class Peak:
    """The peak memory of a graph, without its inputs and its results.

    Attributes:
        ops: How many ops the graph has, those that it calls included.
        classes: The number of classes in the logits of each of its cross-entropy ops.
    """

    buffers: list[Buffer] = dataclasses.field(default_factory=list)
    ops: int = 0
    classes: set[int] = dataclasses.field(default_factory=set)

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers)


def peak_of(results: Sequence[tf.Tensor], counts_results: bool = False) -> Peak:
    """Finds the peak memory of computing `results`, whose own bytes count if `counts_results`."""
    order, peak, behind = _in_order(results), Peak(), dict[object, Buffer]()
    inside: dict[tf.Operation, Peak] = {}
    for op in order:
        bodies = graphs.bodies_with_shapes(op)
        peaks = [peak_of(body.outputs, counts_results=True) for body in bodies]
        inside[op] = max(peaks, key=lambda one: one.size, default=Peak())
        peak.ops += 1 + sum(one.ops for one in peaks)
        peak.classes.update(*(one.classes for one in peaks))
        if op.type in _CROSSENTROPIES and op.inputs[0].shape.rank:
            peak.classes.add(op.inputs[0].shape[-1])
        for output in op.outputs:
            behind[output.ref()] = _buffer_of(output, behind, bodies)

    def read_by(op: tf.Operation) -> set[Buffer]:
        return set() if op.type in graphs.SHAPE_READERS else {behind[t.ref()] for t in op.inputs}

    kept = {behind[result.ref()] for result in results}
    readers = collections.Counter(buffer for op in order for buffer in read_by(op))
    readers.update(kept)
    live, made, most = set[Buffer](), set() if counts_results else set(kept), 0
    for op in order:
        new = {behind[output.ref()] for output in op.outputs} - made
        readers.subtract(read := read_by(op))
        done = {buffer for buffer in read & live if not readers[buffer]}
        if not op.type.startswith(_NOT_IN_PLACE) and not inside[op].buffers:
            sizes = {buffer.size for buffer in new}
            live -= {next((buffer for buffer in done if buffer.size in sizes), None)}
        # A call's own peak has its results in it. A loop's has those of one iteration.
        is_call = inside[op].buffers and op.type not in _LOOPS
        held = [*live, *(() if is_call else new), *inside[op].buffers]
        if (size := sum(buffer.size for buffer in held)) > most:
            most, peak.buffers = size, held
        made |= new
        live = (live - done) | {buffer for buffer in new if readers[buffer] and buffer.size}
    return peak


def _in_order(results: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Orders the needed ops as traced, but a recomputed op just before its first reader."""
    needed, order = graphs.ancestors(*results), dict[tf.Operation, None]()
    for root in results[0].graph.get_operations() if results else ():
        waiting = [root] if root in needed else []
        while waiting:
            if missing := [t.op for t in waiting[-1].inputs if t.op not in order]:
                waiting.append(missing[0])
            else:
                order[waiting.pop()] = None
    return list(order)


def _buffer_of(tensor: tf.Tensor, behind: dict[object, Buffer], bodies: list[tf.Graph]) -> Buffer:
    op, own = tensor.op, _own_buffer(tensor)
    if op.type in _ALIASES:
        buffer = behind[op.inputs[tensor.value_index].ref()]
        if own and buffer.size and not buffer.shape:
            buffer.size, buffer.shape = own.size, own.shape
        return buffer
    if op.type in _FREE or tensor.dtype in (tf.resource, tf.string):
        return Buffer(0)
    if op.type in _LOOPS:
        return _carried(tensor, bodies[0], behind[op.inputs[tensor.value_index].ref()])
    if tensor.dtype == tf.variant and not bodies:
        return Buffer(0)
    if bodies and (returned := bodies[0].outputs[tensor.value_index :]):  # A call or a branch.
        *_, source = _through_aliases(returned[0])
        if source.op.type in _FREE:
            return Buffer(0)
        if source.op.type in _LOOPS:
            return _carried(source, graphs.bodies_with_shapes(source.op)[0], Buffer(0))
    return own or Buffer(max((behind[t.ref()].size for t in op.inputs), default=0))


def _carried(tensor: tf.Tensor, body: tf.Graph, given: Buffer) -> Buffer:
    """Sizes a while loop's output: as its input `given`, or for a TensorList, an item per trip."""
    *_, last = _through_aliases(body.outputs[tensor.value_index])
    if last.op.type not in _LIST_WRITERS:
        return given if given.size or last.op.type in _FREE else _own_buffer(tensor) or given
    *_, item = _through_aliases(last.op.inputs[-1])
    is_a_state = item.op.type == "Placeholder" and not _is_invariant(item, body)
    if item.op.type in _FREE and not is_a_state:
        return Buffer(0)
    iterations = _iterations(tensor.op)
    if one := _own_buffer(item):
        return Buffer(iterations * one.size, (iterations, *one.shape))
    # An item of unknown shape is taken for one like the loop's state.
    return Buffer(iterations * max(one.size for one in map(_own_buffer, tensor.op.outputs) if one))


def _iterations(loop: tf.Operation) -> int:
    lengths = [tf.get_static_value(loop.inputs[1])]
    for maker in (tensor.op for tensor in loop.inputs):
        if maker.type == "TensorListFromTensor" and maker.inputs[0].shape.rank:
            lengths.append(maker.inputs[0].shape[0])
        elif maker.type == "TensorListReserve":
            lengths.append(tf.get_static_value(maker.inputs[1]))
    return max(1, *(int(length or 0) for length in lengths))


def _is_invariant(argument: tf.Tensor, body: tf.Graph) -> bool:
    place = next(i for i, tensor in enumerate(body.inputs) if tensor is argument)
    return any(tensor is argument for tensor in _through_aliases(body.outputs[place]))


def _through_aliases(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    yield tensor
    while tensor.op.type in _ALIASES:
        yield (tensor := tensor.op.inputs[tensor.value_index])


def _own_buffer(tensor: tf.Tensor) -> Buffer | None:
    if not tensor.shape.is_fully_defined() or tensor.dtype in (tf.variant, tf.resource, tf.string):
        return None
    return Buffer(tensor.shape.num_elements() * tensor.dtype.size, tuple(tensor.shape))
