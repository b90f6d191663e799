"""Rewires a traced backward pass to read copies of forward ops, so that their results can be freed.

A copy is the same op on the same inputs, so the gradients stay what they were. Ops with state are
never copied, and their results are kept: so are masks, indices and whatever is small.
"""

import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._graph.passes.interface import Context, LayerSpan, Pass

_SMALL = 64  # Elements.
_UNKNOWN_LENGTH = 32
# A segment ends once it frees this many times what later layers read, which has to be kept.
_WORTH_A_CUT = 8


class Recompute(Pass):
    """Makes the backward pass recompute chosen layers' activations once their gradient arrives."""

    def after_backward(self, graph: tf.Graph, context: Context) -> None:
        spans = [s for s in context.layer_spans or () if s.graph is graph and s.gradient_position]
        if not (spans := [span for span in spans if not span.is_recomputed]):
            return
        ops = _Ops(spans)
        readers: list[tf.Operation] = []
        for segment in reversed([*ops.segments()]):
            readers = _replay(ops, segment, after=readers) or readers
        for span in spans:
            span.is_recomputed = True


class _Ops:
    """The ops of a graph in the order of tracing. The backward pass starts at position `turn`."""

    def __init__(self, spans: Sequence[LayerSpan]) -> None:
        self._spans = spans
        self._all = spans[0].graph.get_operations()
        self.position = {op: index for index, op in enumerate(self._all)}
        self.turn = min(span.gradient_position for span in spans)

    def of(self, segment: Sequence[LayerSpan]) -> list[tf.Operation]:
        """Returns the ops of consecutive layer calls, without other replicas' interleaved ops."""
        traced = self._all[segment[0].start : segment[-1].stop]
        return [op for op in traced if op.device == segment[0].device]

    def is_read_later(self, tensor: tf.Tensor, segment: Sequence[LayerSpan]) -> bool:
        """Whether the forward pass reads `tensor` after the layer calls in `segment`."""
        # The gradients of the losses come before any layer's, and only their names tell them.
        readers = (op for op in _readers(tensor) if "gradient_tape/" not in op.name)
        return any(segment[-1].stop <= self.position.get(op, -1) < self.turn for op in readers)

    def segments(self) -> Iterator[list[LayerSpan]]:
        """Yields runs of consecutive layer calls, each recomputed from its inputs as a unit."""
        segment: list[LayerSpan] = []
        for span in self._spans:
            between = self._all[segment[-1].stop : span.start] if segment else ()
            is_apart = any(op.type == "ReadVariableOp" for op in between)
            if is_apart or (segment and self._is_enough(segment)):
                yield segment
                segment = []
            segment.append(span)
        yield segment

    def _is_enough(self, segment: Sequence[LayerSpan]) -> bool:
        kept = freed = 0
        for tensor in (t for op in self.of(segment) for t in op.outputs):
            if not _is_activation(tensor) or _is_weight(tensor):
                continue
            if self.is_read_later(tensor, segment):
                kept += _size(tensor)
            elif any(self.position[op] >= self.turn for op in _readers(tensor)):
                freed += _size(tensor)
        return freed > 0 and freed >= _WORTH_A_CUT * kept


def _replay(ops: _Ops, segment: list[LayerSpan], after: list[tf.Operation]) -> list[tf.Operation]:
    """Makes the backward pass recompute the layers in `segment`. Returns the rewired ops.

    It copies their forward ops. The copies wait for the segment's gradient and the ops `after`.
    """
    own, arrival = ops.of(segment), min(segment, key=lambda span: span.gradient_position)
    start = arrival.gradient_position
    outputs = (tensor for op in own for tensor in op.outputs if _is_worth_freeing(tensor))
    freed = {tensor.ref(): tensor for tensor in outputs if not ops.is_read_later(tensor, segment)}
    reads = [
        (reader, tensor)
        for tensor in freed.values()
        for reader in _readers(tensor, or_late=True)
        if ops.position.get(reader, -1) >= start
    ]
    needed = {tensor.op for _, tensor in reads}
    for op in reversed(own):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs if tensor.ref() in freed)

    @functools.cache
    def late_false() -> tf.Tensor:
        with tf.control_dependencies([op for op in after if ops.position[op] < start]):
            peak = tf.cast(tf.reduce_max(arrival.gradient), tf.float32)
        return peak > peak + 1

    # Grappler and XLA would merge the copies with the originals, or run them as early. So an input
    # gets a zero added that comes from the gradient. Neither can tell that it is zero.
    delayed = functools.cache(lambda ref: ref.deref() + tf.cast(late_false(), ref.deref().dtype))
    copies: dict[object, tf.Tensor] = {}
    with tf.name_scope("recomputed"), tf.device(segment[0].device):
        for op in filter(needed.__contains__, own):
            inputs = [copies[t.ref()] if t.ref() in freed else t for t in op.inputs]
            if not any(tensor.ref() in freed for tensor in op.inputs):
                floats = [i for i, tensor in enumerate(inputs) if tensor.dtype.is_floating]
                first = max(floats, key=lambda i: (not _is_weight(inputs[i]), _size(inputs[i])))
                inputs[first] = delayed(inputs[first].ref())
            pairs = zip(op.outputs, graphs.copy_op(op, inputs).outputs, strict=True)
            copies |= {old.ref(): new for old, new in pairs}
    for reader, tensor in reads:
        graphs.replace_input(reader, tensor, copies[tensor.ref()])
    return [reader for reader, _ in reads]


def _is_worth_freeing(tensor: tf.Tensor) -> bool:
    # What a loop stores for its own gradient is of the type `variant`.
    is_large = _is_activation(tensor) or tensor.dtype == tf.variant
    has_float_input = any(given.dtype.is_floating for given in tensor.op.inputs)
    return is_large and has_float_input and graphs.is_pure(tensor.op)


def _readers(tensor: tf.Tensor, or_late: bool = False) -> list[tf.Operation]:
    """Returns `tensor`'s consumers, minus shape ops. `or_late` keeps those with control inputs."""
    ops, of_shapes = dict.fromkeys(tensor.consumers()), graphs.SHAPE_READERS
    return [op for op in ops if op.type not in of_shapes or (or_late and op.control_inputs)]


def _is_activation(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and _size(tensor) >= _SMALL


def _is_weight(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "ReadVariableOp"


def _size(tensor: tf.Tensor) -> int:
    lengths = [None] * 2 if tensor.shape.rank is None else tensor.shape
    return tf.TensorShape([_UNKNOWN_LENGTH if n is None else n for n in lengths]).num_elements()
