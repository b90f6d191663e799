"""The layouts of a chunked loss's loop on a mesh, where each device chunks its own rows."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._placement.chunk_loop import ChunkLoop, OnChunk, Size, Tensors
from orbitlite.dtensor._layouts import TensorLayouts
from orbitlite.dtensor._variables import read_ahead


class MeshChunkLoop(ChunkLoop):
    """Pins the layout of each tensor in the loop, since DTensor fails where it has to guess."""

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
        with read_ahead(traced.variables):
            yield function

    def _initial(self, like: Tensors, count: Size, zeros: Tensors) -> tuple[Tensors, Tensors]:
        return self._layouts.blank(like, count), [*map(self._layouts.whole, zeros)]

    def _read(self, stacks: Tensors, index: tf.Tensor) -> Tensors:
        return self._layouts.read(stacks, index)

    def _write(self, stacks: Tensors, index: tf.Tensor, values: Tensors) -> Tensors:
        return [*map(_shaped_like, self._layouts.written(stacks, index, values), stacks)]

    def _added(self, total: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
        return _shaped_like(self._layouts.whole(total + term), total)


def _shaped_like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    new.set_shape(old.shape)
    return new


def _swapped(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, [1, 0, *range(2, tensor.shape.rank)])
