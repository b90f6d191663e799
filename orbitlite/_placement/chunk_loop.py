"""The `tf.while_loop` with which a chunked loss processes a batch's tokens a chunk at a time."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest

Tensors: TypeAlias = list[tf.Tensor]
Size: TypeAlias = int | tf.Tensor
# Takes a chunk of each array. Returns per-token arrays to concatenate, and arrays to sum.
OnChunk: TypeAlias = Callable[..., tuple[Tensors, Tensors]]


class ChunkLoop:
    """Cuts arrays into chunks of tokens, calls a function on each, and joins the results.

    The rows form groups, and each chunk takes tokens from every group. On one device there is one
    group. A mesh has one for each device along its batch axis, and overrides the private methods.
    """

    def run(
        self, on_chunk: OnChunk, arrays: Tensors, zeros: Tensors, shape: Sequence[Size], most: int
    ) -> tuple[Tensors, Tensors]:
        """Returns what `on_chunk(*arrays)` would, computed one chunk at a time. Traced.

        Args:
            on_chunk: Gets arrays of unchanged rank, and returns (per-token arrays, terms to sum).
                Padding, which is zero in every array, must add nothing to the terms.
            arrays: Their shapes start with `shape`.
            zeros: The initial value of each sum.
            shape: The number of rows, then the dimensions of the tokens in a row.
            most: The most tokens in a chunk, for each device along a mesh's batch axis.
        """
        axes, groups = len(shape), self._count_groups(shape)
        tokens: Size = math.prod(shape) // groups
        if (is_static := isinstance(tokens, int)) and tokens <= most:
            return on_chunk(*arrays)
        count = (max if is_static else tf.maximum)(-(-tokens // most), 1)
        size = -(-tokens // count)
        width = size if is_static else -1  # So that the loop's body captures no shape.
        in_chunk = [groups, *[1] * (axes - 2), width] if axes > 1 else [groups * width]

        def stacked(array: tf.Tensor) -> tf.Tensor:
            rest = array.shape[axes:].as_list()
            rows = self._reshaped(array, [groups, tokens, *rest])
            rows = tf.pad(rows, [[0, 0], [0, count * size - tokens]] + [[0, 0]] * len(rest))
            return self._to_stack(rows, [count, groups, size, *rest])

        def unstacked(stack: Nest, rest: list[int]) -> tf.Tensor:
            rows = self._reshaped(self._from_stack(stack), [groups, count * size, *rest])
            return self._reshaped(rows[:, :tokens], [*shape, *rest])

        def on_slices(slices: Tensors) -> tuple[Tensors, Tensors]:
            chunk = [self._reshaped(one, [*in_chunk, *one.shape[2:]]) for one in slices]
            values, terms = on_chunk(*chunk)
            return [self._reshaped(v, [groups, width, *v.shape[axes:]]) for v in values], terms

        stacks = [*map(stacked, arrays)]
        specs = [tf.TensorSpec(stack.shape[1:], stack.dtype) for stack in stacks]
        traced = graph_function(on_slices).get_concrete_function(specs)
        like = traced.structured_outputs[0]

        def turn(index: tf.Tensor, joined: list[Nest], sums: Tensors) -> Nest:
            values, terms = body(self._read(stacks, index))
            sums = [self._added(total, term) for total, term in zip(sums, terms, strict=True)]
            return index + 1, self._write(joined, index, values), sums

        with self._body(on_slices, traced) as body:
            start = tf.constant(0), *self._initial(like, count, zeros)
            _, joined, sums = tf.while_loop(lambda i, *_: i < count, turn, start, None, 1)
        return [unstacked(s, [*v.shape[2:]]) for s, v in zip(joined, like, strict=True)], sums

    def _count_groups(self, shape: Sequence[Size]) -> int:
        return 1

    def _reshaped(self, array: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        return tf.reshape(array, shape)

    def _to_stack(self, rows: tf.Tensor, shape: Sequence[Size]) -> tf.Tensor:
        """Rearranges `[groups, chunks * size, ...]` to `shape`: `[chunks, groups, size, ...]`."""
        return tf.reshape(rows, shape)

    def _from_stack(self, stack: Nest) -> tf.Tensor:
        """Joins the loop's per-chunk outputs into one tensor, with each group's tokens in order."""
        return stack.stack()

    def _body(
        self, function: OnChunk, traced: tf.types.experimental.ConcreteFunction
    ) -> contextlib.AbstractContextManager[OnChunk]:
        """Context manager that yields the loop's body: `traced`, or on a mesh `function`."""
        return contextlib.nullcontext(traced)

    def _initial(self, like: Tensors, count: Size, zeros: Tensors) -> tuple[list[Nest], Tensors]:
        return [tf.TensorArray(one.dtype, count, element_shape=one.shape) for one in like], zeros

    def _read(self, stacks: Tensors, index: tf.Tensor) -> Tensors:
        return [tf.gather(stack, index) for stack in stacks]

    def _write(self, stacks: list[Nest], index: tf.Tensor, values: Tensors) -> list[Nest]:
        return [stack.write(index, value) for stack, value in zip(stacks, values, strict=True)]

    def _added(self, total: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
        return total + term
