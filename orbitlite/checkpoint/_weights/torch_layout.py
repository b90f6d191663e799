"""Brings PyTorch's kernels into Keras's order of axes."""

from collections.abc import Sequence

import tensorflow as tf

from orbitlite._base import regions
from orbitlite._base.regions import Shape
from orbitlite.checkpoint._weights.stored import LazyArray


def transposed(array: LazyArray, target: Shape | None) -> LazyArray:
    """Turns `[out, in, *window]` into `[*window, in, out]`, for a variable of the shape `target`.

    A depthwise kernel is `[in * multiplier, 1, *window]`, and becomes `[*window, in, multiplier]`.
    """
    if len(array.shape) < 2:
        return array
    order = _order(array.shape)

    def read(wanted: Sequence[regions.Region]) -> list[tf.Tensor]:
        there = [
            tuple(region[order.index(axis)] for axis in range(len(region))) for region in wanted
        ]
        return [tf.transpose(value, order) for value in array.read(there)]

    shape = [array.shape[axis] for axis in order]
    if _is_depthwise(shape, target or ()):
        return LazyArray.of_whole(
            target, array.dtype, lambda: tf.reshape(read([regions.WHOLE])[0], target)
        )
    return array._replace(shape=shape, read=read)


def fits_either_way(path: str, shape: Shape) -> bool:
    """Whether transposing would change a weight's values but not its shape.

    Embeddings have one order in both libraries.
    """
    if sum(size > 1 for size in shape) < 2 or "embedding" in path.rpartition("/")[2]:
        return False
    return [shape[axis] for axis in _order(shape)] == [*shape]


def _order(shape: Shape) -> list[int]:
    return [*range(2, len(shape)), 1, 0]


def _is_depthwise(shape: Shape, target: Shape) -> bool:
    if len(target) < 3 or None in target or target[-2] == 1:
        return False
    return [*shape] == [*target[:-2], 1, target[-2] * target[-1]]
