"""Reads and writes one variable. Nothing else in this package touches a variable's value."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf


def read(variable: tf.Variable) -> tf.Tensor:
    """Returns the whole value, on the host. Later updates leave it alone.

    Every worker calls this for every variable, in the same order, so it may be a collective. On
    a CPU nothing is copied yet: TensorFlow does that at the next update, if the value still lives.
    """
    if isinstance(variable, tf.experimental.dtensor.DVariable):
        with tf.device("CPU:0"):
            return tf.constant(variable.numpy())
    value = variable.read_value()
    is_averaged = variable.aggregation == tf.VariableAggregation.MEAN
    if is_averaged and variable.synchronization == tf.VariableSynchronization.ON_READ:
        value = _without_rounding(value, variable)
    with tf.device("CPU:0"):
        return tf.identity(value)


def write(variable: tf.Variable, load: Callable[[], tf.Tensor]) -> None:
    """Sets a variable to the whole value that `load` reads from disk. It may be a collective."""
    variable.assign(load())


def _without_rounding(mean: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    """The mean of three equal copies can differ from them in its last bits."""
    strategy = getattr(variable, "distribute_strategy", None)
    if strategy is None or not mean.dtype.is_floating or mean.dtype == tf.bfloat16:
        return mean
    copy = strategy.experimental_local_results(variable)[0].read_value()
    rounding = np.finfo(mean.dtype.as_numpy_dtype).eps * strategy.num_replicas_in_sync
    return tf.where(tf.abs(mean - copy) <= rounding * tf.abs(copy), copy, mean)
