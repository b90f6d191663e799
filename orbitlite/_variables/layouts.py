"""Which regions of a variable each device holds, and how to read and fill only those.

`VariableLayout` itself is that of a replicated variable. To add a layout, subclass it and name
the subclass in the `layout_class` attribute of the variable's class, as `split.py` does for the
sharded optimizer and `dtensor/_variables.py` for a mesh. Checkpoints then save and restore it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.regions import WHOLE, Region, RegionReader
from orbitlite._compat.variables import stored_variable
from orbitlite._variables.queries import bytes_of


class HeldRegion(NamedTuple):
    """A slice of a variable, the ranks of the workers that hold it, and how they `read` it."""

    region: Region
    holders: list[int]
    read: Callable[[], tf.Tensor]


class VariableLayout:
    """How one variable is spread over devices. In this base class, each device holds all of it."""

    def __init__(self, variable: tf.Variable) -> None:
        self.variable = variable

    def regions(self) -> list[Region]:
        """Returns the regions that this process holds: one for each device, if they differ."""
        return [WHOLE]

    def fill(self, read: RegionReader) -> None:
        """Assigns the variable from `read`, which is asked only for this process's `regions()`."""
        self.variable.assign(read(self.regions())[0])

    def partition(self, num_workers: int) -> list[HeldRegion]:
        """Splits the variable into disjoint regions to save. A collective: all workers call it."""
        read: Callable[[], tf.Tensor] = self.read_whole
        if not isinstance(self.variable, tf.distribute.DistributedValues):  # Each has its own.
            return [HeldRegion(WHOLE, [0], read)]
        if self.variable.synchronization == tf.VariableSynchronization.ON_READ:  # A collective.
            read = functools.partial(tf.identity, read())
        return [HeldRegion(WHOLE, [*range(num_workers)], read)]

    def read_whole(self) -> tf.Tensor:
        """Returns a snapshot of the whole value. It may be a collective.

        Nothing is copied yet: TensorFlow copies at the next update, if the snapshot is still alive.
        """
        variable = self.variable
        if isinstance(variable, tf.experimental.dtensor.DVariable):
            with tf.device("CPU:0"):
                return tf.constant(variable.numpy())
        value = variable.read_value()
        is_averaged = variable.aggregation == tf.VariableAggregation.MEAN
        if is_averaged and variable.synchronization == tf.VariableSynchronization.ON_READ:
            return _without_rounding(value, variable)
        return value

    def bytes_in(self, region: Region) -> int:
        if region == WHOLE:
            return bytes_of(self.variable)
        return math.prod(map(len, region)) * self.variable.dtype.size


def layout_of(variable: tf.Variable) -> VariableLayout:
    """Returns how a variable, which Keras may wrap, is spread over devices."""
    variable = stored_variable(variable)
    return getattr(type(variable), "layout_class", VariableLayout)(variable)


def _without_rounding(mean: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    """Returns `mean`, a variable's mean over replicas, or replica 0's value if within rounding."""
    strategy = getattr(variable, "distribute_strategy", None)
    if strategy is None or not mean.dtype.is_floating or mean.dtype == tf.bfloat16:
        return mean
    copy = strategy.experimental_local_results(variable)[0].read_value()
    rounding = np.finfo(mean.dtype.as_numpy_dtype).eps * strategy.num_replicas_in_sync
    return tf.where(tf.abs(mean - copy) <= rounding * tf.abs(copy), copy, mean)
