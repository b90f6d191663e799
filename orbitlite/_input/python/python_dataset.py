"""Makes a `tf.data.Dataset` that asks Python for each batch, only when a step wants one."""

import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest


def dataset_from(fetch: Callable[[], list[np.ndarray] | None], spec: Nest) -> tf.data.Dataset:
    """Returns the batches of `spec` whose arrays the bound method `fetch` gives, until None.

    It avoids `Dataset.from_generator`, which slows all later steps: see `pipelines.dataset_of`.
    """
    weak = weakref.WeakMethod(fetch)
    parts = [part for part in tf.nest.flatten(spec, expand_composites=True) if part is not None]

    def next_arrays() -> list[np.ndarray]:  # TensorFlow keeps this function for good.
        method = weak()
        arrays = method() if method else None
        blanks = (np.zeros(0, part.dtype.as_numpy_dtype) for part in parts)
        return [np.array(arrays is not None), *(blanks if arrays is None else arrays)]

    def read(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.numpy_function(next_arrays, [], [tf.bool, *(p.dtype for p in parts)]))

    def assemble(_: tf.Tensor, *tensors: tf.Tensor) -> Nest:
        shaped = map(tf.ensure_shape, tensors, (part.shape for part in parts))
        return tf.nest.map_structure(
            lambda part: None if part is None else next(shaped), spec, expand_composites=True
        )

    plain = tf.autograph.experimental.do_not_convert
    has_batch = plain(lambda flag, *_: tf.reshape(flag, []))
    with tf.device("CPU:0"):
        reads = tf.data.Dataset.from_tensors(0).repeat().map(plain(read))
        return reads.take_while(has_batch).map(plain(assemble))
