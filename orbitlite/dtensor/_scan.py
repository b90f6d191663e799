"""A loop over time that DTensor can differentiate, and splits along the batch.

TensorFlow's gradient of a loop keeps its tensors in lists, which DTensor lacks. This loop writes
into plain tensors, and its backward pass computes each step again from the states before it.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.dtensor._layouts import TensorLayouts, Tensors


def scan(
    layouts: TensorLayouts,
    step: tf.types.experimental.ConcreteFunction,
    first: Tensors,
    sequences: Tensors,
    num_states: int,
    wants_all: bool,
) -> tuple[Tensors, Tensors]:
    """Carries tensors through a step for each slice of the sequences. Traced.

    Args:
        layouts: Fixes the layouts of the loop's tensors.
        step: Takes the carried tensors and the slices, and returns the next. It has no state.
        first: The initial states, and then the outputs, which a step may pass on but not read.
        sequences: Tensors with time as their first axis, and the batch as their second.
        num_states: How many of the carried tensors are states.
        wants_all: Whether the outputs of all steps are wanted.

    Returns:
        The last carried tensors, and the outputs of all steps or none.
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
    """Loops `body(index, *state)` for `count` iterations from `start`, and returns the state."""

    def counted(index: tf.Tensor, *groups: Tensors) -> Nest:
        results = body(index, *groups)
        tf.nest.map_structure(lambda new, old: new.set_shape(old.shape), results, groups)
        return index + 1, *results

    loop_vars = (tf.constant(0), *start)
    return tf.while_loop(lambda i, *_: i < count, counted, loop_vars, parallel_iterations=1)[1:]


def _zeros(tensors: Tensors) -> Tensors:
    return [tf.zeros(tensor.shape, tensor.dtype) for tensor in tensors]


def _added(first: Tensors, second: Tensors) -> Tensors:
    return [one + other for one, other in zip(first, second, strict=True)]


def _floats(tensors: Tensors) -> Tensors:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]
