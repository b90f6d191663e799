"""From the gradients of all replicas to those that this replica applies."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from orbitlite._placement.placement import Placement
from orbitlite._update import gradients
from orbitlite._update.gradients import Gradient, Part, Replacement


class Reducer(Protocol):
    """Knows which share of the gradient a replica holds, and so how to judge the whole. Traced."""

    def reduce(self, part: Part, rows: tf.Tensor) -> tuple[Part, tf.Tensor]:
        """Returns what this replica applies, and the rows of all. Every replica must call it."""

    def norm(self, grads: Sequence[Gradient]) -> tf.Tensor:
        """Returns the norm of the whole gradient, which is finite only if all of it is."""


class AllReduce(Reducer):
    """Gives every replica the whole sum, so that equal updates keep their copies equal."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def reduce(self, part: Part, rows: tf.Tensor) -> tuple[Part, tf.Tensor]:
        values = {i: g.value for i, g in enumerate(part.gradients) if isinstance(g, Replacement)}
        others = [None if i in values else g for i, g in enumerate(part.gradients)]
        # Each replica fills a row of its own, so the one sum also gathers the replacements.
        part, rows, stacks = self._placement.all_sum(
            (
                part._replace(gradients=others),
                tf.cast(rows, tf.float32),
                tf.nest.map_structure(self._in_own_row, values),
            )
        )
        for i, stack in stacks.items():
            part.gradients[i] = Replacement(tf.reduce_max(stack, axis=0))
        return part, rows

    def _in_own_row(self, value: tf.Tensor) -> tf.Tensor:
        if (count := self._placement.num_replicas) == 1:
            return tf.expand_dims(value, 0)
        ids = tf.reshape(tf.range(count), [count, *[1] * value.shape.rank])
        return tf.where(ids == self._placement.replica_id(), value, tf.zeros_like(value))

    def norm(self, grads: Sequence[Gradient]) -> tf.Tensor:
        return gradients.norm(grads)
