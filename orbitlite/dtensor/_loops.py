"""Graph loops that DTensor can compile: over a chunked loss's tokens, and over an RNN's steps."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._graph import graphs
from orbitlite._placement.chunk_loop import ChunkLoop, OnChunk, Size
from orbitlite.dtensor._layouts import TensorLayouts, Tensors
from orbitlite.dtensor._variables import earlier_reads, whole_reads


class MeshChunkLoop(ChunkLoop):
    """A chunked loss's loop on a mesh. Pins every layout, since DTensor fails to infer them."""

    def __init__(self, layouts: TensorLayouts) -> None:
        self._layouts = layouts

    def _count_groups(self, shape: Sequence[Size]) -> int:
        return self._layouts.groups_of(shape[0])

    def _reshaped(self, array: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        return self._layouts.by_rows(tf.reshape(self._layouts.by_rows(array), shape))

    def _to_stack(self, rows: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        count, groups, *rest = shape
        return self._layouts.by_rows(_swapped(self._reshaped(rows, [groups, count, *rest])), 1)

    def _from_stack(self, stack: tf.Tensor) -> tf.Tensor:
        return _swapped(self._layouts.by_rows(stack, 1))

    @contextlib.contextmanager
    def _body(
        self, function: OnChunk, traced: tf.types.experimental.ConcreteFunction
    ) -> Iterator[OnChunk]:
        # Weights are gathered once. DTensor can also crash if a called function's loop reads any.
        with earlier_reads.set_to({id(v): v.read_value() for v in traced.variables}):
            yield function

    def _initial(self, like: Tensors, count: Size, zeros: Tensors) -> tuple[Tensors, Tensors]:
        return self._layouts.blank(like, count), [*map(self._layouts.whole, zeros)]

    def _read(self, stacks: Tensors, index: tf.Tensor) -> Tensors:
        return self._layouts.read(stacks, index)

    def _write(self, stacks: Tensors, index: tf.Tensor, values: Tensors) -> Tensors:
        return [*map(_shaped_like, self._layouts.written(stacks, index, values), stacks)]

    def _added(self, total: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
        return _shaped_like(self._layouts.whole(total + term), total)


@tf.autograph.experimental.do_not_convert
def rnn(
    layouts: TensorLayouts,
    keras_rnn: Callable[..., Nest],
    step_function: Callable[[Nest, Nest], Nest],
    inputs: Nest,
    initial_states: Nest,
    **settings: Any,
) -> Nest:
    """Keras's backend `rnn`, for DTensor. Leaves unrolling and dynamic shapes to `keras_rnn`."""
    shapes = [tensor.shape for tensor in tf.nest.flatten([inputs, initial_states])]
    is_ragged = tf.is_tensor(settings.get("input_length"))
    if settings.get("unroll") or is_ragged or not all(s.is_fully_defined() for s in shapes):
        return keras_rnn(step_function, inputs, initial_states, **settings)

    def swapped(tensor: tf.Tensor) -> tf.Tensor:
        return tensor if settings.get("time_major") else _swapped(tensor)

    mask, constants = settings.get("mask"), tuple(settings.get("constants") or ())
    masks = [] if mask is None else [tf.cast(mask, tf.bool)]
    sequences = [swapped(tensor) for tensor in tf.nest.flatten(inputs) + masks]
    if settings.get("go_backwards"):
        sequences = [tensor[::-1] for tensor in sequences]
    states = [tf.convert_to_tensor(state) for state in tf.nest.flatten(initial_states)]

    def cell(states: Tensors, slices: Tensors) -> Nest:
        given = tf.nest.pack_sequence_as(inputs, slices[: len(slices) - len(masks)])
        return step_function(given, (*tf.nest.pack_sequence_as(initial_states, states), *constants))

    def step(carried: Tensors, slices: Tensors) -> Tensors:
        """Runs a time step. `carried` is the last states and outputs, which masked rows repeat."""
        output, new_states = cell(carried[: len(states)], slices)
        new = tf.nest.flatten([new_states, output])
        if not masks:
            return new
        if settings.get("zero_output_for_mask"):
            carried = [*carried[: len(states)], *map(tf.zeros_like, carried[len(states) :])]
        return [_chosen(slices[-1], *pair) for pair in zip(new, carried, strict=True)]

    # Weights are gathered before the loop, and whole, since a cell cuts them into gates.
    with whole_reads.set_to(dict(whole_reads.value or {})):
        # As in Keras, a step before the loop makes the masks of dropout, and shows the shapes.
        first = cell(states, [tensor[0] for tensor in sequences])
        carried = states + [tf.zeros_like(output) for output in tf.nest.flatten(first[0])]
        specs = [tf.TensorSpec(tensor.shape[1:], tensor.dtype) for tensor in sequences]
        traced = graph_function(step).get_concrete_function(carried, specs)
    if not all(map(graphs.is_pure, traced.graph.get_operations())):
        taken = [first]  # A step with state cannot be computed again, so the graph holds each.
        return keras_rnn(
            lambda *args: taken.pop() if taken else step_function(*args),
            *(inputs, initial_states),
            **settings | {"unroll": True},
        )

    wants_all = settings.get("return_all_outputs", True)
    last, stacked = _scan(layouts, traced, carried, sequences, len(states), wants_all)
    outputs = stacked or [tf.expand_dims(output, 0) for output in last[len(states) :]]
    return (
        tf.nest.pack_sequence_as(first[0], last[len(states) :]),
        tf.nest.pack_sequence_as(first[0], [swapped(output) for output in outputs]),
        tuple(tf.nest.pack_sequence_as(initial_states, last[: len(states)])),
    )


def _scan(
    layouts: TensorLayouts,
    step: tf.types.experimental.ConcreteFunction,
    first: Tensors,
    sequences: Tensors,
    num_states: int,
    wants_all: bool,
) -> tuple[Tensors, Tensors]:
    """Like `tf.scan`: calls `step` on each time slice of `sequences`, in a differentiable loop.

    TensorFlow's gradient of a loop needs tensor lists, which DTensor lacks. This loop writes each
    step's states into plain tensors, and its backward pass recomputes each step from them.

    Args:
        step: Maps the carried tensors and one time slice to new carried tensors. It must be pure.
        first: `num_states` states, and then the outputs, which a step may pass on but not read.
        sequences: Tensors with time as their first axis, and the batch as their second.

    Returns:
        The last carried tensors and, if `wants_all`, the outputs of all steps.
    """
    length = sequences[0].shape[0]
    captured = _floats([*filter(tf.is_symbolic_tensor, step.captured_inputs)])

    def by_rows(tensors: Tensors, row_axis: int = 0) -> Tensors:
        return [layouts.by_rows(tensor, row_axis) for tensor in tensors]

    read, written = layouts.read, layouts.written
    first, sequences = by_rows(first), by_rows(sequences, 1)

    def forward(time: tf.Tensor, carried: Tensors, states: Tensors, outputs: Tensors) -> Nest:
        new = by_rows(step(by_rows(carried), read(sequences, time)))
        states = written(states, time, carried[:num_states])
        return new, states, written(outputs, time, new[num_states:] if wants_all else [])

    def backward(states: Tensors, of_last: Tensors, of_outputs: Tensors) -> Nest:
        def back(done: tf.Tensor, onward: Tensors, of_sequences: Tensors, sums: Tensors) -> Nest:
            time = length - 1 - done
            carried = read(states, time) + by_rows(_zeros(first[num_states:]))
            slices = read(sequences, time)
            watched = [_floats(carried), _floats(slices), captured]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                new = _floats(step(carried, slices))
            kept = len(onward) - len(of_outputs)
            upstream = by_rows(onward[:kept] + _added(onward[kept:], read(of_outputs, time)))
            found = tape.gradient(new, watched, upstream, tf.UnconnectedGradients.ZERO)
            onward, of_slices, more = tf.nest.map_structure(tf.convert_to_tensor, found)
            sums = [*map(layouts.whole, _added(sums, more))]
            return by_rows(onward), written(of_sequences, time, of_slices), sums

        sums = [*map(layouts.whole, _zeros(captured))]
        start = by_rows(of_last), by_rows(_zeros(_floats(sequences)), 1), sums
        return _repeated(back, length, start)

    @tf.custom_gradient
    def scanned(*_: tf.Tensor) -> Nest:
        stacked = first[:num_states], first[num_states:] if wants_all else []
        start = first, *(layouts.blank(slices, length) for slices in stacked)
        last, states, outputs = _repeated(forward, length, start)

        def gradient(*upstream: tf.Tensor | None) -> Tensors:
            given = [
                _zeros([result])[0] if g is None else tf.convert_to_tensor(g)
                for g, result in zip(upstream, last + outputs, strict=True)
                if result.dtype.is_floating
            ]
            count = len(_floats(last))
            return tf.nest.flatten(backward(states, given[:count], by_rows(given[count:], 1)))

        return [tf.stop_gradient(result) for result in last + outputs], gradient

    results = scanned(*_floats(first), *_floats(sequences), *captured)
    return results[: len(first)], results[len(first) :]


def _repeated(body: Callable[..., Nest], count: int, start: Sequence[Tensors]) -> Nest:

    def counted(index: tf.Tensor, *groups: Tensors) -> Nest:
        results = tf.nest.map_structure(_shaped_like, body(index, *groups), groups)
        return index + 1, *results

    loop_vars = (tf.constant(0), *start)
    return tf.while_loop(lambda i, *_: i < count, counted, loop_vars, parallel_iterations=1)[1:]


def _zeros(tensors: Tensors) -> Tensors:
    return [tf.zeros(tensor.shape, tensor.dtype) for tensor in tensors]


def _added(first: Tensors, second: Tensors) -> Tensors:
    return [one + other for one, other in zip(first, second, strict=True)]


def _floats(tensors: Tensors) -> Tensors:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


def _shaped_like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    new.set_shape(old.shape)
    return new


def _swapped(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])


def _chosen(mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    while mask.shape.rank < new.shape.rank:
        mask = tf.expand_dims(mask, -1)
    return tf.where(mask, new, old)
