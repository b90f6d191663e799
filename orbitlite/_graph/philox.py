"""Draws a stretch of Philox's stream of numbers, with the same result with and without XLA.

Philox is a counter: each count gives four 32-bit words, and an array takes its values from them in
row-major order. XLA makes the same words and 32-bit integers as TensorFlow's kernels, but other
floats out of them. So under XLA the floats are made here, from the words, as the kernels make them.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor_util import constant_value_as_shape as static_shape

ALGORITHM = tf.random.Algorithm.PHILOX.value
_MANTISSA_BITS = {tf.bfloat16: 7, tf.float16: 10, tf.float32: 23}
_LEAST_UNIFORM = 1e-7  # Whose logarithm the Box-Muller transform takes.

# Takes `shape`, `key`, `counter` and `alg`, as `tf.raw_ops.StatelessRandomUniformV2` does.
Kernel = Callable[..., tf.Tensor]


def draw(
    kernel: Kernel, shape: tf.Tensor, key: Any, counter: Any, dtype: tf.DType, skip: Any = None
) -> tf.Tensor:
    """Returns the values of `dtype` that `kernel` draws after its first `skip`, an int64."""
    if skip is None:
        return kernel(shape=shape, key=key, counter=counter, alg=ALGORITHM)
    group, known = 2 if dtype.size == 8 else 4, static_shape(shape)
    counter += tf.bitcast(skip // [group, tf.int64.max], tf.uint64)  # Adds 0 to its high half.
    # Whole rows are skipped. If those fill whole counts, nothing has to be cut off.
    if known.rank and math.prod(filter(None, known[1:])) % group == 0:
        return draw(kernel, shape, key, counter, dtype)
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    values = draw(kernel, (size + group)[None], key, counter, dtype)
    return tf.reshape(tf.slice(values, [skip % group], [size]), shape)


def uniform(shape: tf.Tensor, dtype: tf.DType, **state: Any) -> tf.Tensor:
    """The kernel of `StatelessRandomUniformV2`, for XLA: a word's low bits are the mantissa."""
    if dtype == tf.float64:
        high, low = tf.unstack(_words(tf.concat([shape, [2]], 0), state), 2, axis=-1)
        return (tf.cast(high & 0xFFFFF, dtype) * 2.0**32 + tf.cast(low, dtype)) * 2.0**-52
    bits = _MANTISSA_BITS[dtype]
    mantissa = tf.bitcast(_words(shape, state) & (1 << bits) - 1, tf.int32)
    return tf.cast(tf.cast(mantissa, tf.float32) * 2.0**-bits, dtype)


def normal(shape: tf.Tensor, dtype: tf.DType, **state: Any) -> tf.Tensor:
    """The kernel of `StatelessRandomNormalV2`, for XLA: Box-Muller on pairs of neighbours."""
    size, wide = tf.reduce_prod(shape), dtype if dtype == tf.float64 else tf.float32
    first, second = tf.unstack(uniform(tf.stack([(size + 1) // 2, 2]), wide, **state), 2, axis=1)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, _LEAST_UNIFORM)))
    angle = 2 * math.pi * second
    values = tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], axis=1)
    return tf.cast(tf.reshape(tf.reshape(values, [-1])[:size], shape), dtype)


def _words(shape: tf.Tensor, state: dict[str, Any]) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=shape, dtype=tf.uint32, **state)
