"""Carries the batches that one iteration of a graph loop has read to the next iteration."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._engine.plans import shapes
from orbitlite._input import shards
from orbitlite._input.feed import Pulled


class Carrier:
    """Converts between the optionals that a feed reads and a loop's variables.

    On a CPU the loop carries the optionals. A GPU loop's variables live on the GPU, but the kernels
    that open an optional prefer the CPU, so a batch inside one would cross over three times. There
    the loop carries plain tensors.
    """

    def __init__(self, is_on_cpu: bool) -> None:
        self._is_on_cpu = is_on_cpu

    def take(self, pull: Callable[[], Pulled]) -> Nest:
        """Calls `pull`, and returns its batches as loop variables."""
        if self._is_on_cpu:
            return pull()
        with tf.device("CPU:0"):
            self._opened = [*map(_opened, pull())]
        return [(one.is_there, shapes.leaves(one.batch)) for one in self._opened]

    def pulled(self, carried: Nest) -> Pulled:
        """Returns the optionals that the loop variables from `take` stand for."""
        if self._is_on_cpu:
            return carried
        return [
            _OpenedOptional(is_there, shapes.packed_like(like.batch, leaves))
            for (is_there, leaves), like in zip(carried, self._opened, strict=True)
        ]


class _OpenedOptional(NamedTuple):
    is_there: tf.Tensor
    batch: Nest

    def has_value(self) -> tf.Tensor:
        return self.is_there

    def get_value(self) -> Nest:
        return self.batch


def _opened(optional: tf.experimental.Optional) -> _OpenedOptional:
    is_there, spec = optional.has_value(), optional.element_spec
    return _OpenedOptional(
        is_there, tf.cond(is_there, optional.get_value, lambda: shards.blank(spec))
    )
