"""Stores the user's arrays for batches to be gathered from: one copy, or none if on disk."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._compat import tensors
from orbitlite._input.arrays import lazy_arrays


@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse array in compressed rows (CSR), whose rows are taken without a search of all.

    The entries of row `i` are `starts[i]:starts[i + 1]` of `columns` and `values`.
    """

    starts: tf.Tensor
    columns: tf.Tensor  # Each entry's indices on the axes after the first.
    values: tf.Tensor
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, sparse: tf.SparseTensor) -> "SparseRows":
        count, *row_shape = sparse.shape
        ordered = tf.sparse.reorder(sparse)
        starts = tf.searchsorted(
            ordered.indices[:, 0], tf.range(count + 1, dtype=tf.int64), out_type=tf.int64
        )
        return cls(starts, ordered.indices[:, 1:], ordered.values, tuple(row_shape))

    @classmethod
    def of_scipy(cls, matrix: Any, dtype: Any) -> "SparseRows":
        """Copies a sparse matrix of SciPy, with its values cast to `dtype`."""
        if not (rows := matrix.tocsr()).has_canonical_format:
            rows = rows.copy()
            rows.sum_duplicates()
        values = lazy_arrays.mapped(lambda values: values.astype(dtype), rows.data)
        with tf.device("CPU:0"):
            starts, columns = tf.constant(rows.indptr, tf.int64), copied(rows.indices[:, None])
            return cls(starts, columns, copied(values), rows.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts) - 1, *self.row_shape

    @property
    def dtype(self) -> tf.DType:
        return self.values.dtype

    def between(self, start: int, stop: int) -> "SparseRows":
        """Returns rows `start:stop`, which share their entries with this array."""
        return dataclasses.replace(self, starts=self.starts[start : stop + 1])

    def take(self, rows: tf.Tensor) -> tf.SparseTensor:
        """Gathers `rows`, a vector of indices. It can be traced."""
        entries = tf.ragged.range(tf.gather(self.starts, rows), tf.gather(self.starts, rows + 1))
        columns = tf.cast(tf.gather(self.columns, entries.values), tf.int64)
        row_shape = tf.constant(self.row_shape, tf.int64)
        return tf.SparseTensor(
            indices=tf.concat([entries.value_rowids()[:, None], columns], axis=1),
            values=tf.gather(self.values, entries.values),
            dense_shape=tf.concat([tf.shape(rows, tf.int64), row_shape], axis=0),
        )

    def __getitem__(self, rows: lazy_arrays.Rows) -> tf.SparseTensor:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.shape[0]))
        return self.take(tf.constant(rows))


def stored(array: Any) -> Any:
    """Returns `array` as a tensor, a ragged tensor or `SparseRows`, unless it is to stay on disk.

    A large memory map or h5py dataset, or a `LazyArray` of one, is returned as it is.
    """
    if isinstance(array, tf.SparseTensor):
        return SparseRows.of(array)
    if isinstance(array, tf.RaggedTensor | SparseRows):
        return array
    if lazy_arrays.is_on_disk(array) and lazy_arrays.is_large(array):
        return array
    return tf.convert_to_tensor(array) if tf.is_tensor(array) else copied(array)


def gather(array: Any, rows: tf.Tensor) -> Any:
    """Gathers `rows` of what `stored` keeps in memory. It can be traced."""
    return array.take(rows) if isinstance(array, SparseRows) else tf.gather(array, rows)


def boxed(array: Any) -> Callable[[], Any]:
    """Returns a function that gives `array`, from `stored`, inside a function of a dataset.

    Before each new dataset is read, `tf.data` rewrites it and copies every tensor that its
    functions capture. It does not copy what a captured optional holds.
    """
    if isinstance(array, SparseRows):
        parts = boxed((array.starts, array.columns, array.values))
        return lambda: SparseRows(*parts(), row_shape=array.row_shape)  # type: ignore[misc]
    if array is None or lazy_arrays.is_on_disk(array):
        return lambda: array
    box = tf.experimental.Optional.from_value(tuple(tf.nest.flatten(array, expand_composites=True)))
    return lambda: tf.nest.pack_sequence_as(array, box.get_value(), expand_composites=True)


def between(array: Any, start: int, stop: int) -> Any:
    """Returns rows `start:stop` of any kind of array, without a copy unless it is a tensor."""
    if isinstance(array, tf.SparseTensor):
        array = SparseRows.of(array)
    if isinstance(array, SparseRows):
        return array.between(start, stop)
    return lazy_arrays.between(array, start, stop)


def copied(array: Any) -> tf.Tensor:
    """Copies `array` into a tensor, a large one in chunks.

    `tf.convert_to_tensor` would first need all of it as one contiguous array of the right dtype,
    which may be a second copy.
    """
    if lazy_arrays.has_plain_rows(array) and lazy_arrays.is_large(array) and tf.executing_eagerly():
        first = np.asarray(lazy_arrays.read(array, slice(1)))
        if first.dtype.kind in "biufc":
            tensor = tf.raw_ops.Empty(shape=array.shape, dtype=tf.as_dtype(first.dtype))
            memory = tensors.memory_of(tensor)
            for rows in lazy_arrays.chunks(array.shape[0], lazy_arrays.bytes_to_read_row(array)):
                memory[rows] = lazy_arrays.read(array, rows)
            return tensor
    return tf.convert_to_tensor(np.asarray(array))
