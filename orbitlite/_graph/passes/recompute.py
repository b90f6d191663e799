"""Rewires a traced backward pass to read copies of forward ops, so that their results can be freed.

A copy is the same op on the same inputs, so the gradients stay what they were. Ops with state are
never copied, and their results are kept: so are masks, indices and whatever is small.
"""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._graph.passes.interface import Context, LayerSpan, Pass

_SMALL = 64  # Elements.
_UNKNOWN_LENGTH = 32
# A segment ends once it frees this many times what later layers read, which has to be kept.
_WORTH_A_CUT = 8


class Recompute(Pass):
    """Recomputes the activations of the chosen layers, each when its gradient has arrived."""

    def after_backward(self, graph: tf.Graph, context: Context) -> None:
        spans = [s for s in context.layer_spans or () if s.graph is graph and s.gradient_position]
        if not (spans := [span for span in spans if not span.is_recomputed]):
            return
        ops = _Ops(spans)
        readers: list[tf.Operation] = []
        for segment in reversed([*ops.segments()]):
            readers = _Replay(ops, segment, after=readers).rewire() or readers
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
        """Returns a segment's ops, without those of other replicas that a layer waited for."""
        return [
            op
            for op in self._all[segment[0].start : segment[-1].stop]
            if op.device == segment[0].device
        ]

    def is_read_later(self, tensor: tf.Tensor, segment: Sequence[LayerSpan]) -> bool:
        """Whether the forward pass reads `tensor` after the segment."""
        stop = segment[-1].stop
        return any(
            self.position.get(op, -1) >= stop and self._is_forward(op) for op in _readers(tensor)
        )

    def _is_forward(self, op: tf.Operation) -> bool:
        # The gradients of the losses come before any layer's, and only their names tell them.
        return self.position[op] < self.turn and "gradient_tape/" not in op.name

    def segments(self) -> Iterator[list[LayerSpan]]:
        """Joins calls that follow each other, as the layers of a flat model's block do."""
        segment: list[LayerSpan] = []
        for span in self._spans:
            between = self._all[segment[-1].stop : span.start] if segment else ()
            if any(op.type == "ReadVariableOp" for op in between) or (
                segment and self._is_enough(segment)
            ):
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


class _Replay:
    """The copies of one segment's ops. They wait for its gradient, and for the ops `after`."""

    def __init__(self, ops: _Ops, segment: Sequence[LayerSpan], after: list[tf.Operation]) -> None:
        self._ops = ops
        self._segment = segment
        self._own = ops.of(segment)
        self._arrival = min(segment, key=lambda span: span.gradient_position)
        self._after = [op for op in after if ops.position[op] < self._arrival.gradient_position]
        self._copies: dict[tf.Operation, tf.Operation] = {}
        self._delayed: dict[object, tf.Tensor] = {}

    def rewire(self) -> list[tf.Operation]:
        """Gives the backward pass the copies. Returns the ops that read one."""
        position, start = self._ops.position, self._arrival.gradient_position
        again = {t.ref() for op in self._own for t in op.outputs if self._is_repeated(t)}
        reads = [
            (reader, tensor)
            for tensor in (t for op in self._own for t in op.outputs if t.ref() in again)
            for reader in _readers(tensor, or_late=True)
            if position.get(reader, -1) >= start
        ]
        needed = {tensor.op for _, tensor in reads}
        for op in reversed(self._own):
            if op in needed:
                needed.update(tensor.op for tensor in op.inputs if tensor.ref() in again)
        with tf.name_scope("recomputed"), tf.device(self._segment[0].device):
            for op in filter(needed.__contains__, self._own):
                self._copy(op, again)
        for reader, tensor in reads:
            graphs.replace_input(reader, tensor, self._copy_of(tensor))
        return [reader for reader, _ in reads]

    def _is_repeated(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        # What a loop stores for its own gradient is of the type `variant`.
        is_large = _is_activation(tensor) or tensor.dtype == tf.variant
        if not is_large or not any(given.dtype.is_floating for given in op.inputs):
            return False
        return graphs.is_pure(op) and not self._ops.is_read_later(tensor, self._segment)

    def _copy(self, op: tf.Operation, again: set[object]) -> None:
        inputs = [self._copy_of(t) if t.ref() in again else t for t in op.inputs]
        if not any(tensor.ref() in again for tensor in op.inputs):
            floats = [i for i, tensor in enumerate(inputs) if tensor.dtype.is_floating]
            first = max(floats, key=lambda i: (not _is_weight(inputs[i]), _size(inputs[i])))
            inputs[first] = self._delay(inputs[first])
        self._copies[op] = graphs.copy_op(op, inputs)

    def _copy_of(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._copies[tensor.op].outputs[tensor.value_index]

    def _delay(self, tensor: tf.Tensor) -> tf.Tensor:
        """Adds a zero that comes from the gradient.

        Grappler and XLA would otherwise merge the copies with the originals, or run them as early.
        Neither can tell that it is zero.
        """
        if not self._delayed:
            with tf.control_dependencies(self._after):
                peak = tf.cast(tf.reduce_max(self._arrival.gradient), tf.float32)
            self._delayed[None] = peak > peak + 1
        if tensor.ref() not in self._delayed:
            self._delayed[tensor.ref()] = tensor + tf.cast(self._delayed[None], tensor.dtype)
        return self._delayed[tensor.ref()]


def _readers(tensor: tf.Tensor, or_late: bool = False) -> list[tf.Operation]:
    """Returns the ops that need a tensor's values, and with `or_late` delayed shape readers."""
    return [
        op
        for op in dict.fromkeys(tensor.consumers())
        if op.type not in graphs.SHAPE_READERS or (or_late and op.control_inputs)
    ]


def _is_activation(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and _size(tensor) >= _SMALL


def _is_weight(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "ReadVariableOp"


def _size(tensor: tf.Tensor) -> int:
    lengths = [None] * 2 if tensor.shape.rank is None else tensor.shape
    return tf.TensorShape([_UNKNOWN_LENGTH if n is None else n for n in lengths]).num_elements()
