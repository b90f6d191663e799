"""Hashes the batches of a pipeline that cannot be saved, to check that it repeats them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._placement.replicas import outside_strategy

_BATCHES_KEPT = 1 << 15


class RunningDigest:
    """A hash of all batches of a pass so far. It keeps the latest, as batches are read ahead."""

    def __init__(self) -> None:
        def new_log() -> tf.Variable:
            with tf.init_scope(), tf.device("CPU:0"):
                return tf.Variable(tf.zeros([_BATCHES_KEPT, 2], tf.int64), trainable=False)

        self._log = outside_strategy(new_log)  # Rows of a number of batches, and their hash.

    def watching(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns `dataset` with a last stage that hashes its batches."""

        @tf.autograph.experimental.do_not_convert
        def add(state: tf.Tensor, batch: Nest) -> tuple[tf.Tensor, Nest]:
            state = tf.stack([state[0] + 1, _chained(state[1], batch)])
            self._log.scatter_nd_update([[state[0] % _BATCHES_KEPT]], [state])
            return state, batch

        return dataset.scan(tf.zeros([2], tf.int64), add)

    def after(self, batches: int) -> int | None:
        """Returns the hash of the latest pass's first `batches` batches, or None if it is gone."""
        count, digest = self._log.sparse_read(batches % _BATCHES_KEPT).numpy().tolist()
        return digest >> 1 if batches and count == batches else None

    def clear(self) -> None:
        self._log.assign(tf.zeros_like(self._log))


def of_next(iterator: Iterator[Nest], batches: int) -> int:
    """Reads up to `batches` batches, and returns a hash of them all."""
    with tf.device("CPU:0"):
        start = tf.constant(0, tf.int64)
        return int(functools.reduce(_chained, itertools.islice(iterator, batches), start))


def _chained(digest: tf.Tensor, batch: Nest) -> tf.Tensor:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    hashes = [_hash(x) for x in leaves if tf.is_tensor(x) and x.dtype != tf.variant]
    return _hash(tf.stack([digest, *hashes]))


def _hash(tensor: Any) -> tf.Tensor:
    row = tf.reshape(tensor, [1, -1])
    if row.dtype == tf.string:  # The fingerprint of no strings differs at each call.
        row = tf.concat([row, [[""]]], axis=1)
    return tf.bitcast(tf.fingerprint(row), tf.int64)[0]
