"""Matches labels, losses, weights and metrics with the outputs of a model."""

from collections.abc import Mapping

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite.keras_utils._sample_weights import per_output


def for_each_output(model: Model, outputs: Nest, values: Nest, setting: str) -> list[Nest]:
    """Returns the entry of `values` for each of `tf.nest.flatten(outputs)`, or None.

    A value that is no list, tuple or dict serves all outputs. A dict may use the output names of
    a functional model that returns a tensor or a list.
    """
    names = getattr(model, "output_names", None)
    if isinstance(values, Mapping) and not isinstance(outputs, Mapping) and names:
        values = list(per_output(dict.fromkeys(names), values, setting).values())
        outputs = tf.nest.flatten(outputs)
    return _matched(outputs, values, setting)


def _matched(outputs: Nest, values: Nest, setting: str) -> list[Nest]:
    if not tf.nest.is_nested(outputs):
        return [values]
    entries = per_output(outputs, values, setting)
    keys = sorted(entries)  # The order of `tf.nest`.
    return [value for key in keys for value in _matched(outputs[key], entries[key], setting)]


def widened(value: Nest) -> Nest:
    """Returns a tensor of bfloat16 or float8 in float32, and anything else as it is.

    NumPy has no such types of its own: `np.save` writes them as raw bytes, and JSON refuses them.
    """
    dtype = tf.as_dtype(value.dtype) if tf.is_tensor(value) else tf.float32
    if not dtype.is_floating or dtype in (tf.float16, tf.float32, tf.float64):
        return value
    with tf.device("CPU:0"):  # All of a prediction's batches are held, so not on a GPU.
        return tf.cast(value, tf.float32)
