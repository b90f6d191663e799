"""Which part of a slot or an average a replica holds, when the optimizer is sharded."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._variables import split_variables

# With fewer rows for each replica, rounding up would waste more than another axis does.
_FEW_ROWS = 8


class Share(NamedTuple):
    """A range along one axis of `length`. All shares are equally long, so the last may overlap."""

    axis: int
    start: int
    size: int
    length: int

    @classmethod
    def of(cls, shape: Sequence[int], replica: int, replicas: int) -> "Share | None":
        """Returns that replica's share of an array, or None for one that is too small to split."""
        is_by_rows = len(shape) < 3 or shape[0] >= _FEW_ROWS * replicas  # As tables must be.
        axis = 0 if is_by_rows else list(shape).index(max(shape))
        if replicas == 1 or not shape or (length := shape[axis]) < replicas:
            return None
        size = -(-length // replicas)
        return cls(axis, min(replica * size, length - size), size, length)

    @property
    def key(self) -> tuple[slice, ...]:
        """What selects it from the whole."""
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.size))

    def cut(self, whole: tf.Tensor) -> tf.Tensor:
        """Returns its part of the whole."""
        return whole[self.key]

    def joined(self, parts: tf.Tensor) -> tf.Tensor:
        """Returns the whole, given the parts of all replicas along a new first axis."""
        if self.axis:
            parts = tf.concat(tf.unstack(parts), self.axis)
        else:
            parts = tf.reshape(parts, [-1, *parts.shape[2:]])
        if parts.shape[self.axis] == self.length:
            return parts
        ends = [self.length - self.size, parts.shape[self.axis] - self.length, self.size]
        first, _, last = tf.split(parts, ends, self.axis)
        return tf.concat([first, last], self.axis)


def share_of(copy: tf.Variable) -> Share | None:
    """Returns the share that one replica's copy of a variable holds, unless it holds all."""
    return split_variables.share_of(copy)
