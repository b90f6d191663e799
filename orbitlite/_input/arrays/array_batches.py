"""Builds the `tf.data` pipeline that gathers batches from arrays, epoch after epoch."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._input import shards
from orbitlite._input.arrays import array_storage, lazy_arrays

NO_END = 2**62
_MAX_BYTES_COPIED = 32 << 20


class Order(NamedTuple):
    """The seeds that shuffle the first epoch that is read, and all later ones. None: unshuffled."""

    first: Any
    later: Any


class ArrayBatches:
    """Makes datasets of batches of `arrays`, which are nested results of `array_storage.stored`.

    A dataset starts at a cursor, the count of examples taken over all epochs. It is endless with
    `repeat`, and else ends with that epoch. Arrays in memory are gathered by TensorFlow, and those
    on disk by NumPy, for as long as this object lives. Each kind of dataset is traced once, as that
    takes as long as hundreds of training steps.
    """

    def __init__(self, arrays: Nest, batch_size: int, repeat: bool) -> None:
        self.arrays, self._batch_size, self._repeat = arrays, batch_size, repeat
        leaves = tf.nest.flatten(arrays)
        self._count = next(leaf for leaf in leaves if leaf is not None).shape[0]
        self._on_disk = [leaf for leaf in leaves if lazy_arrays.is_on_disk(leaf)]
        self.reads_disk = bool(self._on_disk)
        is_numeric = all(isinstance(x, tf.Tensor) and x.dtype != tf.string for x in leaves)
        # Starting a `map` takes 10 ms, which would be much of a short epoch. So a small epoch is
        # gathered at once, and then cut into batches.
        self.copies_epochs = (
            is_numeric
            and not repeat
            and self._count * sum(map(lazy_arrays.row_bytes, leaves)) <= _MAX_BYTES_COPIED
        )
        self._traces: dict[object, Callable[..., tf.data.Dataset]] = {}

    def for_engine(
        self,
        cursor: int,
        order: Order,
        shard: tf.distribute.InputContext | None,
        moved: np.ndarray | None,
    ) -> tf.data.Dataset:
        """Returns the batches for a `Source`. With `shard`, they are that worker's `OwnRows`.

        With `moved`, the first epoch reads row `moved[i]` in place of row `i`.
        """
        is_shuffled, is_uniform = [seed is not None for seed in order], order.first == order.later
        # An epoch's order may well be as large as narrow arrays are.
        dtype = tf.int32 if self._count < 2**31 - 1 else tf.int64

        def build(cursor: tf.Tensor, rows: tf.Tensor, *seeds: tf.Tensor) -> tf.data.Dataset:
            first, later = (s if used else None for s, used in zip(seeds, is_shuffled, strict=True))
            order = Order(first, first if is_uniform else later)
            return self._build(cursor, order, dtype, shard, None if moved is None else rows)

        key = (*is_shuffled, is_uniform, shard and repr(shard), moved is None)
        rows = 0 if moved is None else moved
        return self._traced(key, build, cursor, rows, *(seed or 0 for seed in order))

    def for_user(self, cursor: int, seed: int | Callable[[], tf.Tensor] | None) -> tf.data.Dataset:
        """Returns batches for further stages. `seed` may be a function that reads it in a graph.

        Checkpoints hold the serialized iterators of these, with their int64 row numbers.
        """

        def build(cursor: tf.Tensor, fixed: tf.Tensor) -> tf.data.Dataset:
            each = fixed if isinstance(seed, int) else seed
            return self._build(cursor, Order(each, each), tf.int64, None)

        is_fixed = isinstance(seed, int)
        return self._traced("fixed" if is_fixed else seed, build, cursor, seed if is_fixed else 0)

    def _traced(self, key: object, build: Callable[..., Any], *numbers: Any) -> tf.data.Dataset:
        with tf.device("CPU:0"):
            tensors = [tf.constant(number, tf.int64) for number in numbers]
            if key not in self._traces:
                specs = map(tf.TensorSpec.from_tensor, tensors)
                self._traces[key] = graph_function(build).get_concrete_function(*specs)
            return self._traces[key](*tensors)

    def _build(
        self,
        cursor: tf.Tensor,
        order: Order,
        dtype: tf.DType,
        shard: tf.distribute.InputContext | None,
        moved: tf.Tensor | None = None,
    ) -> tf.data.Dataset:
        first, offset = cursor // self._count, cursor % self._count

        def shuffled(seed: Any, epoch: tf.Tensor) -> tf.Tensor:
            rows = tf.range(self._count, dtype=dtype)
            if seed is None:
                return rows
            both = tf.stack([seed() if callable(seed) else seed, epoch])
            return tf.random.experimental.stateless_shuffle(rows, both)

        def rows_of(epoch: tf.Tensor) -> tf.Tensor:
            if order.first is order.later:
                rows = shuffled(order.first, epoch)
            else:
                branches = (lambda seed=seed: shuffled(seed, epoch) for seed in order)
                rows = tf.cond(epoch == first, *branches)
            if moved is not None:
                rows = tf.where(epoch == first, tf.gather(tf.cast(moved, dtype), rows), rows)
            return rows[tf.where(epoch == first, offset, tf.zeros_like(offset)) :]

        def batch_of(rows: tf.Tensor) -> Nest:
            arrays = tf.nest.map_structure(lambda unbox: unbox(), boxes)
            if shard is None:
                return self._gather(arrays, rows)
            start, stop = shards.own_span(total := shards.count_rows(rows), shard)
            return shards.OwnRows.of(self._gather(arrays, rows[start:stop]), total)

        size = self._batch_size if self._repeat else min(self._batch_size, self._count)
        if self.copies_epochs and shard is None and not callable(order.first):
            epoch = self._gather(self.arrays, rows_of(first))
            return tf.data.Dataset.from_tensors(epoch).rebatch(size)
        boxes = tf.nest.map_structure(array_storage.boxed, self.arrays)
        epochs = tf.data.Dataset.range(first, NO_END if self._repeat else first + 1)
        return epochs.map(rows_of).rebatch(size, drop_remainder=self._repeat).map(batch_of)

    def _gather(self, arrays: Nest, rows: tf.Tensor) -> Nest:
        from_disk = iter(self._gather_from_disk(rows) if self.reads_disk else ())

        def take(leaf: Any) -> Any:
            if lazy_arrays.is_on_disk(leaf):
                return tf.ensure_shape(next(from_disk), [rows.shape[0], *leaf.shape[1:]])
            return None if leaf is None else array_storage.gather(leaf, rows)

        return tf.nest.map_structure(take, arrays)

    def _gather_from_disk(self, rows: tf.Tensor) -> list[tf.Tensor]:
        # TensorFlow keeps the function for good, which must not keep the files open.
        read = weakref.WeakMethod(self._read)
        dtypes = [tf.as_dtype(array.dtype) for array in self._on_disk]
        # Only an iterator without stateful ops can be serialized.
        batch = tf.numpy_function(lambda rows: read()(rows), [rows], dtypes, stateful=False)  # type: ignore[misc]
        return tf.nest.flatten(batch)

    def _read(self, rows: np.ndarray) -> list[np.ndarray]:
        rows = rows.astype(np.int64)
        batch = (np.asarray(lazy_arrays.read(array, rows)) for array in self._on_disk)
        # `numpy_function` would encode text as ASCII.
        return [np.char.encode(x) if x.dtype.kind == "U" else x for x in batch]
