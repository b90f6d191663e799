"""Hashes the values of tensors and variables."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from orbitlite._variables import lazy

_ROWS_AT_ONCE = 1024


def of_variable(variable: tf.Variable) -> str | None:
    """Returns a hash of a variable's value, or None if it is not yet allocated or is on a mesh."""
    if lazy.is_empty(variable) or isinstance(variable, tf.experimental.dtensor.DVariable):
        return None
    with tf.device("CPU:0"):
        return of_tensor(variable.read_value())


def of_tensor(tensor: tf.Tensor) -> str:
    if tensor.dtype == tf.string and not tensor.shape.num_elements():
        return str(tensor.shape)  # The fingerprint of no strings differs at each call.
    return f"{tensor.shape}{tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes().hex()}"


def unboxed(boxes: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yields hashable forms of `boxes`, a variant tensor of datasets or ragged or sparse values."""
    boxes = tf.reshape(boxes, [-1])
    try:
        tf.raw_ops.DatasetCardinality(input_dataset=boxes[0])
    except tf.errors.InvalidArgumentError:
        for start in range(0, len(boxes), _ROWS_AT_ONCE):
            yield tf.io.serialize_tensor(boxes[start : start + _ROWS_AT_ONCE])
        return
    for box in boxes:
        with contextlib.suppress(tf.errors.OpError):  # It has state outside, or is too large.
            yield tf.raw_ops.DatasetFingerprint(input_dataset=box)
