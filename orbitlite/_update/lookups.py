"""Gives the sparse gradient of a split step the slices that one device would have had.

Keras squares and clips a sparse gradient slice by slice, and a lookup makes a slice for each id.
Where the ids belong to examples, the shards' slices together are the whole batch's. But the ids of
`tf.range` or `tf.unique` recur in each shard, and the whole batch has one slice for them: the sum.
So a shard's indices become keys, which are equal for slices to be summed, until all shards are in.
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat.patches import PerThread
from orbitlite._compat.variables import backing_variable
from orbitlite._graph import graphs
from orbitlite._input.windows import Window
from orbitlite._update.rows import Rows


class _Origin(enum.IntEnum):
    """Where ids come from. Those computed from several have the largest."""

    FIXED = 1  # The same in each shard, such as positions.
    UNIQUE = 2  # One for each value that the shard has.
    EXAMPLES = 3


_REPEATING = ("Tile", "BroadcastTo", "Fill", "ZerosLike", "OnesLike")  # To give each example ids.
# The results that have an origin of their own, by the op's type and the result's index.
_ORIGINS = {
    **{(op, 0): _Origin.FIXED for op in ("Range", "ReadVariableOp")},
    **{(f"Unique{op}", 0): _Origin.UNIQUE for op in ("", "V2", "WithCounts", "WithCountsV2")},
    **{(f"SparseSegment{op}GradV2", 1): _Origin.UNIQUE for op in ("Sum", "Mean", "SqrtN")},
    **{(op, 0): _Origin.EXAMPLES for op in _REPEATING},
}
_FOLDED_FILLS = ("zeros", "ones")  # The names of the constants that replace a small `Fill`.

# In a split step, the ids of the tables whose gradients have keys. Each replica has a thread.
_keyed: PerThread[set[int] | None] = PerThread(None)


@contextlib.contextmanager
def tracking(window: Window, is_split: bool) -> Iterator[None]:
    """Context manager around a replica's step on `window`. If not `is_split`, nothing is keyed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_keyed.set_to(set() if is_split else None))
        if is_split and tf.executing_eagerly():  # There is no graph to look the origin up in.
            batches = [window.shard(index).batch for index in range(window.size)]
            for tensor in tf.nest.flatten(batches, expand_composites=True):
                if tensor is not None:
                    tensor.orbitlite_origin = _Origin.EXAMPLES
            stack.enter_context(graphs.on_each_op(_mark_outputs))
        yield


def with_keys(slices: tf.IndexedSlices, table: Variable) -> tf.IndexedSlices:
    """Adds multiples of the table's length to those indices of a shard that `merged` is to sum."""
    if _keyed.value is None:
        return slices
    lookups = [(ids, _origin_of(ids)) for ids in _ids_by_lookup(slices.indices)]
    if all(origin is _Origin.EXAMPLES for _, origin in lookups):
        return slices
    _keyed.value.add(id(backing_variable(table)))
    keys = []
    for number, (ids, origin) in enumerate(lookups, start=1):
        tag = 0 if origin is _Origin.EXAMPLES else number
        if origin is _Origin.FIXED:  # They may repeat, as relative positions do.
            tag += tf.range(tf.size(ids, tf.int64), dtype=tf.int64) * len(lookups)
        keys.append(tf.cast(ids, tf.int64) + tag * table.shape[0])
    return tf.IndexedSlices(slices.values, tf.concat(keys, axis=0))


def merged(slices: tf.IndexedSlices, table: Variable) -> tf.IndexedSlices:
    """Sums the slices of all shards that `with_keys` gave one key, and turns keys back to rows."""
    if id(backing_variable(table)) not in (_keyed.value or ()):
        return slices
    keys, length = tf.cast(slices.indices, tf.int64), table.shape[0]
    apart = -1 - tf.range(tf.size(keys, tf.int64), dtype=tf.int64)
    alike = Rows.of(tf.IndexedSlices(slices.values, tf.where(keys < length, apart, keys)))
    rows = tf.where(keys < length, keys, keys % length)
    rows = tf.math.unsorted_segment_max(rows, alike.segments, tf.size(alike.indices))
    return tf.IndexedSlices(alike.sum(slices.values), tf.maximum(rows, -1))


def _ids_by_lookup(indices: tf.Tensor) -> list[tf.Tensor]:
    """Undoes the concatenation by which TensorFlow adds the gradients of a table's lookups."""
    parts = getattr(indices, "orbitlite_parts", ())
    if tf.is_symbolic_tensor(indices) and indices.op.type == "ConcatV2":
        parts = indices.op.inputs[:-1]
    return [ids for part in parts for ids in _ids_by_lookup(part)] or [indices]


def _origin_of(ids: tf.Tensor) -> _Origin:
    if not tf.is_symbolic_tensor(ids):  # Unmarked ids are a constant, or came by way of NumPy.
        is_range = np.array_equal(ids, np.arange(len(ids)))
        return getattr(ids, "orbitlite_origin", _Origin.FIXED if is_range else _Origin.EXAMPLES)
    origin, unseen, seen = _Origin.FIXED, [ids], set()
    arguments: dict[object, tf.Tensor] = {}  # Of the functions that the search has entered.
    while unseen and origin is not _Origin.EXAMPLES:
        tensor = unseen.pop()
        if not tf.is_symbolic_tensor(tensor) or tensor.dtype == tf.resource or tensor.ref() in seen:
            continue
        seen.add(tensor.ref())
        op = tensor.op
        if own := _ORIGINS.get((op.type, tensor.value_index)):
            origin = max(origin, own)
        elif op.type.endswith("PartitionedCall"):
            [body] = graphs.called_by(op)
            arguments |= zip((inner.ref() for inner in body.inputs), op.inputs, strict=False)
            unseen.append(body.outputs[tensor.value_index])
        elif op.type == "Placeholder":
            given = {inner.ref(): outer for outer, inner in op.graph.captures} | arguments
            if tensor.ref() not in given:
                return _Origin.EXAMPLES
            unseen.append(given[tensor.ref()])
        elif op.type == "Const":
            if tensor.shape.rank and op.name.rpartition("/")[2].startswith(_FOLDED_FILLS):
                return _Origin.EXAMPLES
        elif not graphs.is_pure(op):  # It reads the input, or draws.
            return _Origin.EXAMPLES
        elif op.type not in graphs.SHAPE_READERS:
            unseen += op.inputs
    return origin


def _mark_outputs(op_type: str, inputs: Sequence[Any], outputs: Sequence[tf.Tensor] | None) -> None:
    """Hands the origin of an eager op's inputs on to its outputs."""
    if op_type in graphs.SHAPE_READERS:
        return
    inherited = max((getattr(tensor, "orbitlite_origin", 0) for tensor in inputs), default=0)
    for index, tensor in enumerate(outputs or ()):
        if origin := _ORIGINS.get((op_type, index), inherited):
            tensor.orbitlite_origin = origin
        if op_type == "ConcatV2" and tensor.dtype.is_integer:
            tensor.orbitlite_parts = inputs[:-1]
