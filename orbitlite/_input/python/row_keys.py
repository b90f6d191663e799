"""Hashes each row of Python data to a 64-bit key that is the same in every process.

A row's key depends neither on the other rows of its batch nor on trailing padding of 0 or -100, so
keys can compare data across batch sizes.
"""

import functools
import hashlib
import itertools
import marshal
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.keras_utils import slice_arrays

Keys: TypeAlias = np.ndarray  # Of `uint64`, one for each row.

_IGNORED_LABEL = -100  # Hugging Face pads labels with it.
_WORDS_IN_FULL, _STRIDE = 256, 61  # A sampled row is hashed by its start, and sparsely from there.
_WORDS_AT_ONCE = 1 << 20
_MAX_DEPTH = 8


def map_columns(function: Callable[[str, Any], Any], batch: Any, path: str = "batch") -> Nest:
    """Calls `function(path, column)` on each column of a batch that is not converted to arrays."""

    def child(key: object, item: object) -> Nest:
        return map_columns(function, item, f"{path}[{key!r}]")

    if isinstance(batch, Mapping):
        return {key: child(key, item) for key, item in batch.items()}
    is_short_list = isinstance(batch, list) and path == "batch" and len(batch) <= 3
    is_xy = is_short_list and all(hasattr(x, "shape") or isinstance(x, Mapping) for x in batch)
    if is_xy or (isinstance(batch, tuple) and not all(map(np.isscalar, batch))):
        items = [child(index, item) for index, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return None if batch is None else function(path, batch)


def columns_of(batch: Any) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    map_columns(columns.__setitem__, batch)
    return columns


def length_of(column: Any) -> int | None:
    """Returns the number of rows of a column, or None if it is a single value."""
    if isinstance(column, list | tuple | range):
        return len(column)
    shape = getattr(column, "shape", None)
    return shape[0] if isinstance(shape, tuple | tf.TensorShape) and len(shape) else None


def count_rows(batch: Any) -> int:
    """Returns the length of a batch's first column. A batch that has none counts as one row."""
    return next((n for n in map(length_of, columns_of(batch).values()) if n is not None), 1)


def take(batch: Any, rows: np.ndarray) -> Nest:
    """Returns the rows of a batch whose numbers are `rows`."""

    def cut(_: str, column: Any) -> Any:
        if length_of(column) != total:
            return column
        if isinstance(column, list | tuple | range):
            return [column[row] for row in rows]
        if tf.is_tensor(column):
            return slice_arrays(column, rows, contiguous=False)
        indexed = column.tocsr() if hasattr(column, "tocsr") else getattr(column, "iloc", column)
        return indexed[rows]

    total = count_rows(batch)
    return map_columns(cut, batch)


def of_batch(batch: Any, *, is_sampled: bool = True) -> dict[str, Keys]:
    """Returns the keys of each column's rows. A value that has no rows counts in every row."""

    def of(column: Any) -> Keys:
        if length_of(column) != rows:
            return of_column([column], is_sampled=is_sampled).repeat(rows)
        if isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind == "i":
            column = column * (column != _IGNORED_LABEL)
        return of_column(column, is_sampled=is_sampled)

    rows = count_rows(batch)
    return {path: of(column) for path, column in columns_of(batch).items()}


def of_column(column: Any, *, is_sampled: bool = False) -> Keys:
    """Returns the key of each row.

    With `is_sampled`, long rows are hashed in part, and unknown objects by their type. Without it,
    rows with equal keys are interchangeable, and an unknown object raises TypeError.
    """
    if isinstance(column, tf.RaggedTensor):
        column = column.to_list()
    elif isinstance(column, tf.SparseTensor) or hasattr(column, "tocoo"):
        return _of_sparse(column)
    elif hasattr(column, "iloc") and column.ndim == 2:
        parts = (column.iloc[:, index] for index in range(column.shape[1]))
        return combined([of_column(part, is_sampled=is_sampled) for part in parts], len(column))
    elif isinstance(column, range) or (isinstance(column, list) and _are_numbers(column)):
        column = np.array(column)
    elif not isinstance(column, list | tuple):
        column = np.asarray(column)
    if isinstance(column, np.ndarray) and column.dtype.kind not in "OUST":
        return _of_numbers(column, is_sampled)
    hashes = (hashlib.blake2b(_as_bytes(row, is_sampled), digest_size=8).digest() for row in column)
    return np.frombuffer(b"".join(hashes), np.uint64)


def combined(columns: list[Keys], rows: int) -> Keys:
    """Returns one key for each row, given the keys of its columns."""
    return functools.reduce(lambda a, b: mixed(a) + b, columns, np.zeros(rows, np.uint64))


def of_runs(keys: Keys, lengths: np.ndarray) -> Keys:
    """Returns one key for each run of consecutive `keys`, given the runs' lengths."""
    stops = np.cumsum(lengths, dtype=np.int64)
    places = np.arange(len(keys)) - np.repeat(stops - lengths, lengths)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_placed(keys, places))])
    return sums[stops] - sums[stops - lengths]


def in_order(keys: Keys, first: int = 0) -> int:
    """Hashes rows whose numbers begin at `first`. Adjacent ranges' hashes add up, modulo 2**64."""
    return int(_placed(keys, np.arange(first, first + len(keys))).sum())


def in_any_order(keys: Keys) -> int:
    return int(mixed(keys + np.uint64(1)).sum())


def as_text(keys: Keys) -> str:
    """Returns eight characters for each key, so that the first rows' text is a prefix."""
    return mixed(keys).astype(">u4").tobytes().hex()


def mixed(keys: Keys) -> Keys:
    """Scrambles the bits of each key, one to one."""
    keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return keys ^ (keys >> np.uint64(29))


def _placed(keys: Keys, places: np.ndarray) -> Keys:
    return mixed(keys + (places + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def _of_numbers(array: np.ndarray, is_sampled: bool) -> Keys:
    """Returns a weighted sum of each row's 32-bit words, to which zeros add nothing."""
    if not array.size:
        return np.zeros(len(array), np.uint64)
    step, width = max(_WORDS_AT_ONCE * len(array) // array.size, 1), array.size // len(array)
    if len(array) > step and not is_sampled:
        parts = (array[start : start + step] for start in range(0, len(array), step))
        return np.concatenate([_of_numbers(part, is_sampled) for part in parts])
    rows = array.reshape(len(array), width)
    if is_sampled and width > _WORDS_IN_FULL:
        rows = np.concatenate([rows[:, :_WORDS_IN_FULL], rows[:, _WORDS_IN_FULL::_STRIDE]], axis=1)
    words = np.ascontiguousarray(rows).view(f"u{min(rows.itemsize, 4)}")
    return words.astype(np.uint64) @ _weights(words.shape[1].bit_length())[: words.shape[1]]


@functools.cache
def _weights(bits: int) -> Keys:
    return mixed(_placed(np.zeros(1, np.uint64), np.arange(1 << bits))) | np.uint64(1)


def _of_sparse(matrix: Any) -> Keys:
    if isinstance(matrix, tf.SparseTensor):
        indices, values = matrix.indices.numpy(), matrix.values.numpy()
    else:
        entries = matrix.tocoo()
        indices, values = np.stack([entries.row, entries.col], axis=1), entries.data
    keys = np.zeros(matrix.shape[0], np.uint64)
    np.add.at(keys, indices[:, 0], mixed(mixed(of_column(indices[:, 1:])) + of_column(values)))
    return keys


def _are_numbers(items: list[Any]) -> bool:
    return bool(items) and {*map(type, items)} in ({int}, {float})


def _as_bytes(value: Any, is_sampled: bool, depth: int = 0) -> bytes:
    def of_all(items: Any) -> bytes:
        return marshal.dumps([_as_bytes(item, is_sampled, depth + 1) for item in items], 2)

    if isinstance(value, str | os.PathLike):
        return os.fspath(value).encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, int | float):
        return repr(value).encode()
    if depth < _MAX_DEPTH:
        if isinstance(value, list) and _are_numbers(value):
            pads = itertools.takewhile((0, _IGNORED_LABEL).__contains__, reversed(value))
            end = len(value) - (sum(1 for _ in pads) if is_sampled else 0)
            return marshal.dumps(value[:end], 2)  # Later versions depend on reference counts.
        if isinstance(value, list | tuple | Mapping):
            return of_all(value.items() if isinstance(value, Mapping) else value)
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            if (array := np.asarray(value)).dtype.kind in "OUST":
                return of_all(array.flat)
            shape = b"" if is_sampled else repr(array.shape).encode()
            return _of_numbers(array[None], is_sampled).tobytes() + shape
        if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
            return of_all(getattr(value, name) for name in value.__dataclass_fields__)
    if is_sampled:
        return type(value).__name__.encode()
    raise TypeError(f"a {type(value).__name__} has no key")
