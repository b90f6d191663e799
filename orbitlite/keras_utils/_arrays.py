"""Takes rows out of NumPy arrays, tensors and pandas objects."""

from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest


def list_to_tuple(x: Nest) -> Nest:
    """Returns `x` as a tuple if it is a list, which `tf.data` would stack, or else unchanged."""
    return tuple(x) if isinstance(x, list) else x


def slice_arrays(arrays: Nest, indices: Any, contiguous: bool = True) -> Nest:
    """Returns the rows `indices` of each array, in the same structure and of the same kind.

    Args:
      arrays: An array, or lists, tuples and dicts of them. Each is a NumPy array, a dense, ragged
        or sparse tensor, a pandas object (taken by position) or None, and all are equally long.
      indices: A sequence, array or tensor of row numbers. Negative ones count from the end. It
        may be empty. If it is known only when a graph runs, every array comes back as a tensor.
      contiguous: Allows a plain slice, which for NumPy is a view, if the indices are a range.

    Raises:
      ValueError: The arrays differ in length, or the indices are not a vector of integers.
      IndexError: An index is out of range.
      tf.errors.InvalidArgumentError: Either fault, where only the running graph can tell.

    Examples:
      >>> orbitlite.keras_utils.slice_arrays({"x": np.arange(10) * 2, "weights": None}, [3, -1])
      {'x': array([ 6, 18]), 'weights': None}
    """
    rows = _as_rows(indices)
    leaves = [leaf for leaf in tf.nest.flatten(arrays) if leaf is not None]
    lengths = [_static_length(leaf) for leaf in leaves]
    known = [length for length in lengths if length is not None]
    if len(set(known)) > 1:
        found = tf.nest.map_structure(lambda x: None if x is None else _static_length(x), arrays)
        raise ValueError(f"All arrays must have the same length, but their lengths are {found}.")

    if known and isinstance(rows, np.ndarray):
        if (outside := rows[(rows < -known[0]) | (rows >= known[0])]).size:
            raise IndexError(f"Index {outside[0]} is out of range for arrays of {known[0]} rows.")
        rows = np.where(rows < 0, rows + known[0], rows)
    checked = span = None
    if len(known) < len(leaves) or (leaves and tf.is_tensor(rows)):
        checked = _checked_in_graph(rows, leaves)
    if contiguous and isinstance(rows, np.ndarray) and rows.size and (np.diff(rows) == 1).all():
        span = slice(int(rows[0]), int(rows[-1]) + 1)

    def take(leaf: Any) -> Any:
        if leaf is None:
            return None
        if not tf.is_tensor(leaf) and not tf.is_tensor(rows):
            return getattr(leaf, "iloc", leaf)[span or rows]
        if isinstance(leaf, tf.SparseTensor):
            return _gather_sparse(leaf, rows if checked is None else checked)
        if checked is not None:
            return tf.gather(leaf if tf.is_tensor(leaf) else np.asarray(leaf), checked)
        return leaf[span] if span else tf.gather(leaf, rows)

    return tf.nest.map_structure(take, arrays)


def _as_rows(indices: Any) -> np.ndarray | tf.Tensor:
    """Returns int64 indices: in NumPy if their values are known now, else in a tensor."""
    # Asking each of a long list's items whether it is a tensor would cost more than the gather.
    items = indices if isinstance(indices, list | tuple) else [indices]
    if any(map(tf.is_tensor, {type(item): item for item in items}.values())):
        indices = tf.convert_to_tensor(indices)
        indices = indices if (static := tf.get_static_value(indices)) is None else static
    if tf.is_tensor(indices):
        if indices.dtype.is_integer and indices.shape.rank in (1, None):
            return tf.ensure_shape(tf.cast(indices, tf.int64), [None])
    else:
        indices = np.asarray(indices)
        if indices.ndim == 1 and (indices.dtype.kind in "iu" or not indices.size):
            return indices.astype(np.int64, copy=False)
    raise ValueError(
        f"indices must be a vector of integers, but have shape {indices.shape} and dtype "
        f"{indices.dtype.name}. For a boolean mask, pass np.flatnonzero(mask)."
    )


def _static_length(leaf: object) -> int | None:
    shape: Any = getattr(leaf, "shape", ())
    if isinstance(shape, tf.TensorShape) and shape.rank is None:
        return None
    if len(shape) == 0:
        raise ValueError(
            f"arrays holds {leaf!r}, which has no rows. A list counts as several arrays, so "
            "convert a list of numbers with np.asarray."
        )
    return shape[0]


def _checked_in_graph(rows: np.ndarray | tf.Tensor, leaves: list[tf.Tensor]) -> tf.Tensor:
    # A gather alone is no check: on a GPU it fills rows that are out of range with zeros.
    sizes = [tf.shape(x, tf.int64)[0] if (n := _static_length(x)) is None else n for x in leaves]
    rows, lengths = tf.convert_to_tensor(rows), tf.convert_to_tensor(sizes, tf.int64)
    length = lengths[0]
    unequal = ["All arrays must have the same length, but their lengths are", lengths]
    outside = ["An index in", rows, "is out of range for arrays of length", length]
    checks = [
        tf.debugging.Assert(tf.reduce_all(tf.equal(lengths, length)), unequal),
        tf.debugging.Assert(tf.reduce_all((rows >= -length) & (rows < length)), outside),
    ]
    with tf.control_dependencies(checks):
        return tf.where(rows < 0, rows + length, rows)


def _gather_sparse(sparse: tf.SparseTensor, rows: np.ndarray | tf.Tensor) -> tf.SparseTensor:
    ordered = tf.sparse.reorder(sparse)
    row_of_entry = ordered.indices[:, 0]
    entries = tf.ragged.range(
        tf.searchsorted(row_of_entry, rows, side="left"),
        tf.searchsorted(row_of_entry, rows, side="right"),
    )
    columns = tf.gather(ordered.indices[:, 1:], entries.values)
    return tf.SparseTensor(
        indices=tf.concat([entries.value_rowids()[:, None], columns], axis=1),
        values=tf.gather(ordered.values, entries.values),
        dense_shape=tf.concat([tf.shape(rows, tf.int64), sparse.dense_shape[1:]], axis=0),
    )
