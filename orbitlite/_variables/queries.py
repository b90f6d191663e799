"""Small questions about one variable or tensor, such as its size or purpose."""

import tensorflow as tf

_MAX_SEED_SIZE = 3


def bytes_of(array: tf.Variable | tf.Tensor) -> int:
    """Returns the bytes in a `tf.Variable` or a tensor, or 0 if its shape is not known."""
    return (array.shape.num_elements() or 0) * array.dtype.size


def is_seed(variable: tf.Variable) -> bool:
    """Whether a variable is a tiny integer one: a counter or RNG state, not a quantised kernel."""
    return variable.dtype.is_integer and (variable.shape.num_elements() or 0) <= _MAX_SEED_SIZE


def is_sum(variable: tf.Variable) -> bool:
    """Whether a variable looks like a metric's accumulator: non-trainable and aggregated by sum."""
    return variable.aggregation == tf.VariableAggregation.SUM and not variable.trainable


def is_metric_state(variable: tf.Variable) -> bool:
    """Whether a variable is a metric's accumulator, of which each replica has its own."""
    return is_sum(variable) and variable.synchronization == tf.VariableSynchronization.ON_READ


def has_nan(value: tf.Tensor) -> bool:
    with tf.device("CPU:0"):
        return value.dtype.is_floating and bool(tf.reduce_any(tf.math.is_nan(value)))
