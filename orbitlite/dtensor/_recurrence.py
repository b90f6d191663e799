"""The recurrent layers of either Keras on a mesh: their masks and states, around `scan`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._graph import graphs
from orbitlite.dtensor._layouts import TensorLayouts, Tensors
from orbitlite.dtensor._scan import scan
from orbitlite.dtensor._variables import gathering_once


@tf.autograph.experimental.do_not_convert
def rnn(
    layouts: TensorLayouts,
    keras_rnn: Callable[..., Nest],
    step_function: Callable[[Nest, Nest], Nest],
    inputs: Nest,
    initial_states: Nest,
    **settings: Any,
) -> Nest:
    """Replaces `keras_rnn`, the `rnn` of Keras's backend, and falls back to it where needed."""
    shapes = [tensor.shape for tensor in tf.nest.flatten([inputs, initial_states])]
    is_ragged = tf.is_tensor(settings.get("input_length"))
    if settings.get("unroll") or is_ragged or not all(s.is_fully_defined() for s in shapes):
        return keras_rnn(step_function, inputs, initial_states, **settings)

    def swapped(tensor: tf.Tensor) -> tf.Tensor:
        order = [1, 0, *range(2, tensor.shape.rank)]
        return tensor if settings.get("time_major") else tf.transpose(tensor, order)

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
        """The states are carried, and behind them the outputs, which a masked step may repeat."""
        output, new_states = cell(carried[: len(states)], slices)
        new = tf.nest.flatten([new_states, output])
        if not masks:
            return new
        if settings.get("zero_output_for_mask"):
            carried = [*carried[: len(states)], *map(tf.zeros_like, carried[len(states) :])]
        return [_chosen(slices[-1], *pair) for pair in zip(new, carried, strict=True)]

    with gathering_once():  # Before the loop, and whole, since a cell cuts its weights into gates.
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
    last, stacked = scan(layouts, traced, carried, sequences, len(states), wants_all)
    outputs = stacked or [tf.expand_dims(output, 0) for output in last[len(states) :]]
    return (
        tf.nest.pack_sequence_as(first[0], last[len(states) :]),
        tf.nest.pack_sequence_as(first[0], [swapped(output) for output in outputs]),
        tuple(tf.nest.pack_sequence_as(initial_states, last[: len(states)])),
    )


def _chosen(mask: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    while mask.shape.rank < new.shape.rank:
        mask = tf.expand_dims(mask, -1)
    return tf.where(mask, new, old)
