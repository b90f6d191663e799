"""Loops that DTensor can compile. It has no `TensorArray`, so they write into plain tensors.

A stack has the loop's iterations as its first axis, and the batch as its second. What enters or
leaves a loop has a fixed layout: where DTensor guesses, it fails.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.dtensor._layouts import Layouts

Tensors = list[tf.Tensor]


def repeated(body: Callable[..., Nest], count: int, start: Sequence[Tensors]) -> Nest:
    """Loops `body(index, *state)` for `count` iterations from `start`, and returns the state."""

    def counted(index: tf.Tensor, *groups: Tensors) -> Nest:
        results = body(index, *groups)
        tf.nest.map_structure(lambda new, old: new.set_shape(old.shape), results, groups)
        return index + 1, *results

    loop_vars = (tf.constant(0), *start)
    return tf.while_loop(lambda i, *_: i < count, counted, loop_vars, parallel_iterations=1)[1:]


def blank(layouts: Layouts, slices: Tensors, length: int) -> Tensors:
    """Returns, for each slice, a stack of `length` zero tensors of its shape."""
    return [layouts.by_rows(tf.zeros([length, *like.shape], like.dtype), 1) for like in slices]


def read(layouts: Layouts, stacks: Tensors, index: tf.Tensor) -> Tensors:
    """Returns a slice of each stack."""
    return [layouts.by_rows(tf.gather(layouts.by_rows(stack, 1), index)) for stack in stacks]


def written(layouts: Layouts, stacks: Tensors, index: tf.Tensor, slices: Tensors) -> Tensors:
    """Returns the stacks with one slice of each replaced."""

    def one(stack: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        place, row = tf.reshape(index, [1, 1]), tf.expand_dims(layouts.by_rows(new), 0)
        return tf.tensor_scatter_nd_update(layouts.by_rows(stack, 1), place, row)

    return [layouts.by_rows(one(*pair), 1) for pair in zip(stacks, slices, strict=True)]
