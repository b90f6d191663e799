"""Cuts batches into shards, one for each replica, and shards into micro-batches."""

from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.keras_utils import slice_arrays


class Shard(NamedTuple):
    """One replica's rows of a batch. The first `rows` are real, and any others are padding."""

    batch: Nest
    rows: tf.Tensor
    total: tf.Tensor | None = None  # The batch's rows on all replicas, for `Window.totals`.


class OwnRows(NamedTuple):
    """A global batch of which this worker has read only the rows that `own_span` names.

    `extent` is an empty array of shape `[rows of the global batch, 0]`. It comes first, so
    `count_rows` and `static_rows` give the length of the global batch.
    """

    extent: tf.Tensor
    batch: Nest

    @classmethod
    def of(cls, batch: Nest, total: int | tf.Tensor) -> "OwnRows":
        """Wraps `batch`, a worker's rows of a global batch of `total` rows."""
        return cls(tf.zeros([total, 0], tf.bool), batch)


def own_span(total: Any, shard: tf.distribute.InputContext) -> tuple[Any, Any]:
    """Returns the `(start, stop)` of the rows that a worker reads of a global batch of `total`.

    These are the rows that `split` gives to its replicas. If there are none, it reads the batch's
    last row, which no replica gets: padding needs an example, and a transform may need one too.
    """
    replicas, worker = shard.num_replicas_in_sync, shard.input_pipeline_id
    size = (total + replicas - 1) // replicas * (replicas // shard.num_input_pipelines)
    least = tf.minimum if tf.is_tensor(total) else min
    return least(worker * size, total - 1), least((worker + 1) * size, total)


def unwrapped(batch: Nest) -> Nest:
    """Returns the arrays of a batch or of an element spec, which may be `OwnRows`."""
    return batch.batch if isinstance(batch, OwnRows) else batch


def static_rows(batch: Nest) -> int | None:
    """Returns the first array's length in a batch or element spec, or None if it is dynamic."""
    leaf = _first_array(batch)
    return 1 if leaf is None else leaf.shape[0]


def count_rows(batch: Nest) -> int | tf.Tensor:
    """Returns the length of the batch's first array, as an int if that is known while tracing."""
    if (static := static_rows(batch)) is not None:
        return static
    leaf = _first_array(batch)
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def count_bytes(batches: Nest) -> int:
    leaves = (leaf for leaf in tf.nest.flatten(batches, expand_composites=True) if leaf is not None)
    return sum(
        int(tf.reduce_sum(tf.strings.length(leaf)))
        if leaf.dtype == tf.string
        else leaf.shape.num_elements() * leaf.dtype.size
        for leaf in leaves
    )


def split(
    batch: Nest, index: int, parts: int, worker: tf.distribute.InputContext | None = None
) -> Shard:
    """Returns shard `index` of a batch cut by rows into `parts`. The last may be short or empty.

    For `OwnRows`, `worker` is the one that read them, and `index` is one of its replicas.
    """
    total = count_rows(batch)
    if parts == 1:
        return Shard(batch, tf.convert_to_tensor(total))
    size = (total + parts - 1) // parts
    least = min if isinstance(total, int) else tf.minimum
    start, stop = least(index * size, total), least((index + 1) * size, total)
    if isinstance(batch, OwnRows):
        first, _ = own_span(total, worker)
        batch, start, stop = batch.batch, start - first, stop - first
    return Shard(between(batch, start, stop), tf.convert_to_tensor(stop - start))


def microbatch(
    shard: Shard, index: int | tf.Tensor, count: int, groups: int
) -> tuple[Shard, tf.Tensor]:
    """Returns micro-batch `index` of `count`, and the row of the shard at which it starts.

    A static shape stays static if it divides evenly. If the shard is spread over `groups` devices
    of a mesh, each of them then takes its part of the micro-batch from its own rows. Otherwise
    the last micro-batches are short or empty, and only one may fail to divide by `groups`.
    """
    total = count_rows(shard.batch)
    if not isinstance(total, int) or total % (count * groups):
        size = microbatch_size(total, count, groups)
        least = min if isinstance(total, int) and isinstance(index, int) else tf.minimum
        start, stop = least(index * size, total), least((index + 1) * size, total)
        real = tf.minimum(tf.maximum(shard.rows - start, 0), stop - start)
        return Shard(between(shard.batch, start, stop), real), tf.convert_to_tensor(start)

    def cut(leaf: tf.Tensor) -> tf.Tensor:
        if not _is_array(leaf):
            return leaf
        if not isinstance(leaf, tf.Tensor) or not leaf.shape.is_fully_defined():
            return slice_arrays(leaf, rows, contiguous=False)
        stacked = tf.reshape(leaf, [groups, count, size, *leaf.shape[1:]])
        own = stacked[:, index] if isinstance(index, int) else tf.gather(stacked, index, axis=1)
        return tf.reshape(own, [groups * size, *leaf.shape[1:]])

    size = total // (count * groups)
    first = [group * count * size + row for group in range(groups) for row in range(size)]
    rows = tf.constant(first) + index * size
    real = tf.reduce_sum(tf.cast(rows < shard.rows, tf.int32))
    if tf.get_static_value(shard.rows) == total:
        real = tf.constant(groups * size)
    return Shard(tf.nest.map_structure(cut, shard.batch), real), tf.convert_to_tensor(index * size)


def microbatch_size(total: Any, count: int, groups: int) -> Any:
    """Returns the least multiple of `groups` such that `count` micro-batches hold `total` rows."""
    return (total + count * groups - 1) // (count * groups) * groups


def trimmed(shard: Shard) -> Shard:
    return Shard(between(shard.batch, 0, shard.rows), shard.rows)


def padded(shard: Shard, size: int | tf.Tensor, filler: Nest) -> Shard:
    """Pads `shard` to `size` rows by repeating the first row of the batch `filler`.

    A real example is safer than zeros, on which a model may well give NaN.
    """
    fits = tf.debugging.assert_less_equal(
        shard.rows, size, message="With static shapes, no batch may be larger than the first."
    )
    with tf.control_dependencies([] if fits is None else [fits]):
        rows = tf.minimum(tf.range(size), shard.rows)

    def pad(leaf: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
        if not _is_array(leaf):
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            return slice_arrays(tf.sparse.concat(0, [leaf, fill]), rows, contiguous=False)
        return tf.gather(tf.concat([leaf, fill[:1]], axis=0), rows)

    return Shard(tf.nest.map_structure(pad, shard.batch, filler), shard.rows)


def padded_if_short(shard: Shard, size: int | tf.Tensor) -> Shard:
    """Pads `shard` to `size` rows with its own first row, but copies nothing if it has them."""
    if not tf.is_tensor(size):
        return shard if static_rows(shard.batch) == size else padded(shard, size, shard.batch)
    return tf.cond(shard.rows < size, lambda: padded(shard, size, shard.batch), lambda: shard)


def blank(spec: Nest) -> Nest:
    """Returns a batch of zeros with the element spec `spec`, to stand in for a missing batch."""

    def zeros(leaf: tf.TypeSpec) -> tf.Tensor | None:
        if not hasattr(leaf, "shape"):
            return None
        sizes = [None] if leaf.shape.rank is None else leaf.shape
        dense = tf.zeros([1 if size is None else size for size in sizes], leaf.dtype)
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                dense, ragged_rank=leaf.ragged_rank, row_splits_dtype=leaf.row_splits_dtype
            )
        return tf.sparse.from_dense(dense) if isinstance(leaf, tf.SparseTensorSpec) else dense

    return tf.nest.map_structure(zeros, spec)


def one_blank_row(batch: Nest) -> Nest:
    """Returns one row of zeros for a `batch` that has none, with the same sizes on other axes."""

    def zeros(leaf: Nest) -> Nest:
        if not _is_array(leaf):
            return leaf
        if isinstance(leaf, tf.Tensor):
            return tf.zeros(tf.concat([[1], tf.shape(leaf)[1:]], axis=0), leaf.dtype)
        if isinstance(leaf, tf.RaggedTensor):
            return tf.RaggedTensor.from_row_splits(
                leaf.values, tf.zeros([2], leaf.row_splits.dtype)
            )
        return tf.SparseTensor(leaf.indices, leaf.values, tf.concat([[1], leaf.dense_shape[1:]], 0))

    return tf.nest.map_structure(zeros, batch)


def between(batch: Nest, start: int | tf.Tensor, stop: int | tf.Tensor) -> Nest:
    """Returns the rows of `batch` from `start` to `stop`."""

    def cut(leaf: tf.Tensor) -> tf.Tensor:
        if isinstance(leaf, tf.SparseTensor):
            return slice_arrays(leaf, tf.range(start, stop))
        return leaf[start:stop] if _is_array(leaf) else leaf

    return tf.nest.map_structure(cut, batch)


def _first_array(batch: Nest) -> tf.Tensor:
    return next(filter(_is_array, tf.nest.flatten(batch)), None)


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and leaf.shape.rank != 0
