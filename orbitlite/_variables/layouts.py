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
    """A region of a variable, the workers that hold it, and on those a function that reads it."""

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
        """Gives the variable a new value, of which this process reads only its `regions`."""
        self.variable.assign(read(self.regions())[0])

    def partition(self, num_workers: int) -> list[HeldRegion]:
        """Returns regions that cover the variable once. Every worker must call this, in step."""
        read: Callable[[], tf.Tensor] = self.read_whole
        if not isinstance(self.variable, tf.distribute.DistributedValues):  # Each has its own.
            return [HeldRegion(WHOLE, [0], read)]
        if self.variable.synchronization == tf.VariableSynchronization.ON_READ:  # A collective.
            read = functools.partial(tf.identity, read())
        return [HeldRegion(WHOLE, [*range(num_workers)], read)]

    def read_whole(self) -> tf.Tensor:
        """Returns the whole value, which later updates leave alone. It may be a collective.

        Nothing is copied yet: TensorFlow does that at the next update, if the value still lives.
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
        """Returns the size of a region of the variable."""
        if region == WHOLE:
            return bytes_of(self.variable)
        return math.prod(map(len, region)) * self.variable.dtype.size


def layout_of(variable: tf.Variable) -> VariableLayout:
    """Returns the layout of a variable, in any of Keras's wrappers."""
    variable = stored_variable(variable)
    return getattr(type(variable), "layout_class", VariableLayout)(variable)


def _without_rounding(mean: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    """The mean of three equal copies can differ from them in its last bits."""
    strategy = getattr(variable, "distribute_strategy", None)
    if strategy is None or not mean.dtype.is_floating or mean.dtype == tf.bfloat16:
        return mean
    copy = strategy.experimental_local_results(variable)[0].read_value()
    rounding = np.finfo(mean.dtype.as_numpy_dtype).eps * strategy.num_replicas_in_sync
    return tf.where(tf.abs(mean - copy) <= rounding * tf.abs(copy), copy, mean)
