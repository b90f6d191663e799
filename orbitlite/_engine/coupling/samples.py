"""The rows that the probe runs on: a few of the user's own, and made-up outputs and labels."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input import shards
from orbitlite._input.feed import Feed
from orbitlite.keras_utils import slice_arrays

ROWS, FIRST_PART = 6, 2  # Even, for code that pairs rows up, and unequal, as shards can be.

# Made-up classes, with hits and errors of both kinds, spread unevenly over the two parts.
_LABELS = np.array([0, 1, 1, 1, 0, 1])
_PREDICTED = np.array([1, 0, 1, 0, 0, 1])
_IGNORED = (-100, -1, 255, np.nan)
_MANY_ROWS = 1024
_MAX_BYTES = 4 << 20  # Of a row of an output, for the probe of a loss.


def upcoming_rows(feed: Feed) -> Nest | None:
    """Returns the next batch without using it up, joined to others if it has only one row."""
    batches = [*map(shards.unwrapped, feed.look_ahead(1))]
    if batches and int(shards.count_rows(batches[0])) > 1:
        return batches[0]
    batches = [*map(shards.unwrapped, feed.look_ahead(2))]
    batches = [batch for batch in batches if int(shards.count_rows(batch))][:ROWS]
    return tf.nest.map_structure(_joined, *batches) if batches else None


def spread(batch: Nest, count: int) -> Nest:
    """Returns `count` rows from all over `batch`, in order. A short batch gives some twice."""
    return taken(batch, np.arange(count) * int(shards.count_rows(batch)) // count)


def repeated(columns: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Repeats all rows at least twice, and if they are small, until they make a large batch."""
    rows, size = columns[0].shape[0], 4 * sum(column.shape.num_elements() for column in columns)
    times = np.clip(_MAX_BYTES // max(size, 1), 2, _MANY_ROWS // rows)
    return taken([*columns], np.arange(times * rows) % rows)


def taken(batch: Nest, rows: np.ndarray) -> Nest:
    def take(leaf: Nest) -> Nest:
        return leaf if leaf is None or leaf.shape.rank == 0 else slice_arrays(leaf, rows, False)

    return tf.nest.map_structure(take, batch)


def spec_of(batch: Nest, rows: int | None) -> Nest:
    """Returns the spec of batches that are like `batch`, but have `rows` rows."""

    def spec(leaf: Nest) -> tf.TypeSpec | None:
        if not isinstance(leaf, tf.Tensor) or leaf.shape.rank == 0:
            return None if leaf is None else _any_shape(tf.type_spec_from_value(leaf))
        return tf.TensorSpec([rows, *leaf.shape[1:]], leaf.dtype)

    return tf.nest.map_structure(spec, batch)


def _any_shape(spec: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        shape = [None, *spec.shape[1:]]
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)([None] * spec.shape.rank, spec.dtype)


def thinned(columns: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Keeps only some positions of sequences whose outputs are huge, as a language model's are."""
    sequences = [c for c in columns if isinstance(c, tf.Tensor) and c.shape.rank > 2]
    largest = max(sequences, key=lambda column: column.shape.num_elements(), default=None)
    if largest is None or (row_bytes := largest.shape[1:].num_elements() * 4) <= _MAX_BYTES:
        return [*columns]
    length = largest.shape[1]
    stride = min(-(-row_bytes // _MAX_BYTES), max(length // 4, 1))
    is_long = [isinstance(c, tf.Tensor) and c.shape[1:2] == [length] for c in columns]
    return [c[:, ::stride] if cut else c for c, cut in zip(columns, is_long, strict=True)]


def made_up_labels(labels: Nest) -> Nest:
    """Returns labels of which each row is all 0 or all 1: classes, masks and targets alike.

    A batch's own may hide a coupling, as when it has no positive, or no sequence is padded.
    """

    def made_up(leaf: Nest) -> Nest:
        if not _has_numeric_rows(leaf):
            return leaf
        classes = np.resize(_LABELS, leaf.shape[0]).reshape([-1, *[1] * (leaf.shape.rank - 1)])
        return tf.cast(np.broadcast_to(classes, leaf.shape), leaf.dtype)

    return tf.nest.map_structure(made_up, labels)


def with_ignored_row(labels: Nest) -> list[Nest]:
    """Returns `labels` once for each usual mark of a missing label, with that in the first row."""

    def marked(mark: float, leaf: Nest) -> Nest:
        if not _has_numeric_rows(leaf) or (np.isnan(mark) and not leaf.dtype.is_floating):
            return leaf
        return tf.concat([tf.cast(tf.fill(leaf[:1].shape, mark), leaf.dtype), leaf[1:]], axis=0)

    return [tf.nest.map_structure(functools.partial(marked, mark), labels) for mark in _IGNORED]


def made_up_output(like: tf.Tensor) -> tf.Tensor:
    """Returns numbers in (0, 1) that differ, and that predict class 0 or 1 for each row."""
    values = np.random.default_rng(0).uniform(0.05, 0.45, like.shape)
    for row, predicted in enumerate(np.resize(_PREDICTED, len(values))):
        if values.ndim > 1 and values.shape[-1] > 1:
            values[row, ..., predicted] += 0.5
        else:
            values[row] += 0.5 * predicted
    return tf.cast(values, like.dtype)


def with_nan_row(column: tf.Tensor) -> tf.Tensor:
    """Sets the first row to NaN, which reaches all that depends on it, even through a factor 0."""
    return tf.concat([column[:1] * np.nan, column[1:]], axis=0)


def _has_numeric_rows(leaf: Nest) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype != tf.string


def _joined(*leaves: Nest) -> Nest:
    first = leaves[0]
    if first is None or first.shape.rank == 0:
        return first
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, leaves, expand_nonconcat_dims=True)
    if isinstance(first, tf.RaggedTensor):
        return tf.concat(leaves, axis=0)
    shortest = np.min([leaf.shape[1:] for leaf in leaves], axis=0)
    return tf.concat([leaf[:, *map(slice, shortest)] for leaf in leaves], axis=0)
