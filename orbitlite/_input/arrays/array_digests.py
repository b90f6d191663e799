"""Hashes arrays row by row, and says how two sets of arrays differ.

A digest is the same in every process, and for an array in memory or on disk. Arrays are read in
chunks, so hashing copies none. Of one on disk above `_MAX_BYTES_READ`, only a sample is read.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json
from orbitlite._input.arrays import lazy_arrays
from orbitlite._input.arrays.array_storage import SparseRows
from orbitlite._input.errors import DataChanged, PositionLost

_MAX_BYTES_READ = 256 << 20
# A sample is so many evenly spaced blocks of rows, or fewer of huge rows. It includes both ends.
_BLOCKS_SAMPLED = 1024
_BLOCK_BYTES = 64 << 10
_MAX_ROWS_SORTED = 1 << 20  # A checkpoint within an epoch has 4 bytes for each.
# What hashing one entry of a ragged or sparse array needs, and a guess at a string's length.
_ENTRY_BYTES, _STRING_BYTES = 32, 256


def digest_of(arrays: Mapping[str, Any]) -> dict[str, Json]:
    """Describes equally long arrays from `array_storage.stored`, by name.

    `"arrays"` has the `"dtype"` and `"shape"` of each, a hash of all its `"values"`, and for a huge
    one a hash of a `"sample"`. `"rows"` is a hash of all examples that ignores their order, and
    `"by_hash"` a tensor of the row numbers, sorted by the examples' hashes. What would cost too
    much is None.
    """
    is_huge = {name: _is_huge(array) for name, array in arrays.items()}
    names = [n for n in sorted(arrays) if not (is_huge[n] and lazy_arrays.is_on_disk(arrays[n]))]
    with tf.device("CPU:0"):
        *values, rows, by_hash = _hash_all([arrays[n] for n in names]) if names else [None, None]
        by_name = dict(zip(names, values, strict=True))
        described = {
            name: {
                "dtype": tf.as_dtype(array.dtype).name,
                "shape": [*array.shape],
                "values": by_name.get(name),
                "sample": _hash_sample(array) if is_huge[name] else None,
            }
            for name, array in arrays.items()
        }
    if len(names) < len(arrays):
        rows = by_hash = None
    return {"arrays": described, "rows": rows, "by_hash": by_hash}


def is_in_same_order(saved: Mapping[str, Json], digest: Mapping[str, Json]) -> bool:
    """Compares two results of `digest_of`, and raises `DataChanged` for other examples.

    Returns False if they have the same examples in another order.
    """
    before, now = saved["arrays"], digest["arrays"]
    if before.keys() != now.keys():
        raise DataChanged(f"it had the arrays {_listed(before)} and now has {_listed(now)}")
    for name, array in now.items():
        (old_count, *old_shape), (count, *shape) = before[name]["shape"], array["shape"]
        if old_count != count:
            raise DataChanged(f"it had {old_count} examples and now has {count}")
        if old_shape != shape:
            old, new = tuple(old_shape), tuple(shape)
            raise DataChanged(f"a row of `{name}` had the shape {old} and now has {new}")
        if (old_dtype := before[name]["dtype"]) != array["dtype"]:
            raise DataChanged(f"`{name}` was {old_dtype} and is now {array['dtype']}")
    changed = [name for name in now if _has_other_values(before[name], now[name])]
    if changed and (saved["rows"] is None or saved["rows"] != digest["rows"]):
        verb = "has" if len(changed) == 1 else "have"
        raise DataChanged(f"{_listed(changed)} {verb} other values")
    return not changed


def moved_rows(saved: Mapping[str, Json], digest: Mapping[str, Json]) -> np.ndarray | None:
    """Returns where each row of the `saved` digest is now, or None if their order is the same.

    Raises:
        DataChanged: For other examples.
        PositionLost: If the rows are in another order, and were too many for theirs to be saved.
    """
    if is_in_same_order(saved, digest):
        return None
    before, now = np.asarray(saved.get("by_hash")), np.asarray(digest["by_hash"])
    is_known = before.ndim == now.ndim == 1 and np.array_equal(np.sort(before), np.sort(now))
    if not is_known:
        raise PositionLost(
            "it has the same rows in another order",
            "if the program shuffles them, as with `sklearn.utils.shuffle`, give that a seed or "
            "leave it to `shuffle=True`",
        )
    return now[before.argsort()]


def _has_other_values(before: Mapping[str, Json], now: Mapping[str, Json]) -> bool:
    return any(before[key] != now[key] for key in ("values", "sample") if before[key] and now[key])


def _listed(names: Any) -> str:
    *others, last = (f"`{name}`" for name in names)
    others = others if len(others) < 6 else [*others[:4], f"{len(others) - 4} more"]
    return f"{', '.join(others)} and {last}" if others else last


def _is_huge(array: Any) -> bool:
    """Whether `array` is dense, and would take too long to read from disk at every start."""
    is_dense = not isinstance(array, tf.RaggedTensor | SparseRows)
    return is_dense and array.shape[0] * lazy_arrays.row_bytes(array) > _MAX_BYTES_READ


def _row_cost(array: Any) -> int:
    """Estimates the bytes that hashing a row needs, alike for an array in memory and on disk."""
    if isinstance(array, tf.RaggedTensor | SparseRows):
        entries = tf.size(getattr(array, "flat_values", array.values), tf.int64)
        return _ENTRY_BYTES * (1 + int(entries) // array.shape[0])
    dtype = tf.as_dtype(array.dtype)
    size = _STRING_BYTES if dtype == tf.string else dtype.size
    return max(size * math.prod(array.shape[1:]), 8)


def _hash_all(arrays: list[Any]) -> list[Any]:
    """Returns a hash of each array, and then the `"rows"` and `"by_hash"` of `digest_of`."""
    count, sums, kept = arrays[0].shape[0], np.zeros(len(arrays) + 1, np.uint64), []
    for rows in lazy_arrays.chunks(count, sum(map(_row_cost, arrays))):
        hashes = np.stack([_row_hashes(lazy_arrays.read(a, rows)) for a in arrays], axis=1)
        sums[:-1] += _weights(np.arange(rows.start, rows.stop)) @ hashes
        sums[-1:] += (of_examples := _row_hashes(hashes)).sum()
        if count <= _MAX_ROWS_SORTED:
            kept.append(of_examples)
    by_hash = tf.constant(np.concatenate(kept).argsort(), tf.int32) if kept else None
    return [*(f"{total:016x}" for total in sums.tolist()), by_hash]


def _hash_sample(array: Any) -> str:
    size = min(max(_BLOCK_BYTES // _row_cost(array), 1), array.shape[0])
    count = np.clip(_MAX_BYTES_READ // (size * _row_cost(array)), 2, _BLOCKS_SAMPLED)
    starts = np.unique(np.linspace(0, array.shape[0] - size, count, dtype=np.int64))
    blocks = (_row_hashes(lazy_arrays.read(array, slice(i, i + size))) for i in starts.tolist())
    sums = np.array([_weights(np.arange(size)) @ hashes for hashes in blocks])
    return f"{int(_row_hashes(sums[None])[0]):016x}"


def _row_hashes(chunk: Any) -> np.ndarray:
    """Returns a 64-bit hash of each row of a dense, ragged or sparse array."""
    if isinstance(chunk, tf.SparseTensor):
        entries = np.stack([_row_hashes(chunk.indices[:, 1:]), _row_hashes(chunk.values)], axis=1)
        chunk = tf.RaggedTensor.from_value_rowids(
            entries.view(np.int64), chunk.indices[:, 0], chunk.dense_shape[0], validate=False
        )
    if isinstance(chunk, tf.RaggedTensor):
        starts = chunk.row_splits.numpy()
        places = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
        running = np.cumsum(_row_hashes(chunk.values) * _weights(places))
        sums = np.diff(np.append(np.uint64(0), running)[starts])
        chunk = np.stack([sums, np.diff(starts).astype(np.uint64)], axis=1)
    return np.asarray(tf.fingerprint(chunk)).view("<u8")[:, 0]


def _weights(places: np.ndarray) -> np.ndarray:
    """Returns an odd factor for each place, so that a weighted sum of hashes depends on order."""
    return places.astype(np.uint64) * 2 + 1
