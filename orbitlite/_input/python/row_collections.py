"""Hashes and reorders the collections in which Python data keeps its examples."""

import itertools
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from orbitlite._compat import hugging_face
from orbitlite._input.python import row_keys
from orbitlite._input.python.row_keys import Keys

_ITEMS_SAMPLED = 16
_VALUES_AT_ONCE = 1 << 20
_BYTES_PER_OBJECT = 256  # Hashing a Python object takes as long as hashing this much of an array.


class Rows(NamedTuple):
    """One collection's rows. `keys` raises TypeError if they cannot be told apart."""

    length: int
    cost: int  # About the bytes that `keys` has to read.
    keys: Callable[[], Keys]
    reordered: Callable[[np.ndarray], Any]  # Returns a copy that has these rows, in this order.


def rows_of(value: Any) -> Rows | None:
    """Returns the rows of an array, list, tuple, pandas table or Hugging Face `Dataset`."""
    if hugging_face.is_table(value):
        return Rows(len(value), value.data.nbytes, lambda: _of_table(value), value.select)
    if type(value) is tuple and (rows := rows_of([*value])):
        return rows._replace(reordered=lambda at: tuple(rows.reordered(at)))
    if isinstance(value, list):
        cost = len(value) * _cost_of(value[0]) if value else 0
        return Rows(len(value), cost, lambda: _of_list(value), lambda at: [value[i] for i in at])
    if isinstance(value, np.ndarray) and value.ndim:
        cost = value.size * (_BYTES_PER_OBJECT if value.dtype == object else value.itemsize)
        return Rows(len(value), cost, lambda: row_keys.of_column(value), value.__getitem__)
    if hasattr(type(value), "iloc") and hasattr(value, "take"):
        cost = value.size * _BYTES_PER_OBJECT // 8
        return Rows(len(value), cost, lambda: row_keys.of_column(value), _reorderer_of_frame(value))
    return None


def examples_of(batches: Any) -> Rows | None:
    """Returns the rows of all batches of a list or a batched `Dataset`, if it is either.

    Reordering them keeps each batch's size, and raises ValueError if their shapes differ.
    """
    if (whole := rows_of(batches)) is None or not whole.length:
        return None
    if hugging_face.is_table(batches):
        return _examples_of_table(batches, whole.cost)
    if not isinstance(batches, list):
        return None
    sizes = [*map(row_keys.count_rows, batches)]

    def keys() -> Keys:
        each = (row_keys.of_batch(batch, is_sampled=False).values() for batch in batches)
        return np.concatenate([*map(row_keys.combined, map(list, each), sizes)])

    def reordered(rows: np.ndarray) -> list[Any]:
        columns = [*map(row_keys.columns_of, batches)]

        def joined(path: str, first: Any) -> Any:
            parts: list[Any] = [each.get(path) for each in columns]
            if [*map(row_keys.length_of, parts)] != sizes:
                raise ValueError(f"`{path}` does not have a row for each example")
            return [*itertools.chain(*parts)] if isinstance(first, list) else np.concatenate(parts)

        everything = row_keys.map_columns(joined, batches[0])
        return [row_keys.take(everything, part) for part in np.split(rows, np.cumsum(sizes)[:-1])]

    return Rows(sum(sizes), whole.cost, keys, reordered)


def _reorderer_of_frame(frame: Any) -> Callable[[np.ndarray], Any]:
    def reordered(rows: np.ndarray) -> Any:
        is_numbered = np.array_equal(frame.index, np.arange(len(frame)))  # As by `reset_index`.
        return frame.take(rows).reset_index(drop=True) if is_numbered else frame.take(rows)

    return reordered


def _cost_of(item: Any, depth: int = 0) -> int:
    if type(item) in (int, float):
        return 32
    if isinstance(item, list | tuple | dict) and item and depth < 4:
        parts = [*itertools.islice(item.values() if isinstance(item, dict) else item, 4)]
        return sum(_cost_of(part, depth + 1) for part in parts) * len(item) // len(parts)
    size = len(item) if isinstance(item, str | bytes) else getattr(item, "nbytes", 0)
    return _BYTES_PER_OBJECT + size


def _of_list(items: list[Any]) -> Keys:
    if hugging_face.is_table(items[0]):  # The shards of a stream.
        return row_keys.of_column([*map(_sample_of_table, items)])
    if hugging_face.file_patterns(items[0]) is not None:
        return row_keys.of_column([*map(hugging_face.file_patterns, items)])
    return row_keys.of_column(items)


# Hugging Face's `Dataset`, which is an Arrow table.


def _sample_of_table(table: Any) -> tuple[int, list[Keys]]:
    rows = np.linspace(0, len(table) - 1, min(len(table), _ITEMS_SAMPLED), dtype=int)
    return len(table), [*map(_of_arrow, table.with_format("arrow")[rows.tolist()].columns)]


def _of_table(table: Any) -> Keys:
    keys = row_keys.combined([*map(_of_arrow, table.data.columns)], table.data.num_rows)
    return keys if (rows := hugging_face.row_numbers(table)) is None else keys[rows]


class Unbatched(NamedTuple):
    """A batched table's Arrow columns by example, and where in those each of its batches is."""

    columns: list[Any]
    starts: np.ndarray
    sizes: np.ndarray


def unbatched(table: Any) -> Unbatched | None:
    """Returns the examples of a table that `Dataset.batch` made, without copying them."""
    arrow, columns = sys.modules["pyarrow"], table.data.columns
    if not (len(table) and all(arrow.types.is_list(column.type) for column in columns)):
        return None
    sizes, *others = (np.concatenate([*map(_lengths, column.chunks)]) for column in columns)
    if not all(np.array_equal(sizes, other) for other in others):
        return None
    flat = [arrow.chunked_array([chunk.flatten() for chunk in column.chunks]) for column in columns]
    picked = slice(None) if (rows := hugging_face.row_numbers(table)) is None else rows
    return Unbatched(flat, (np.cumsum(sizes) - sizes)[picked], sizes[picked])


def table_like(table: Any, columns: list[Any], *, is_batched: bool) -> Any:
    """Returns a table of `columns` with the features and the format of the batched `table`."""
    info, form = table.info.copy(), table.format
    if not is_batched:
        info.features = type(info.features)({k: each.feature for k, each in info.features.items()})
    data = sys.modules["pyarrow"].table(columns, names=table.data.column_names)
    copy = type(table)(data, info=info, fingerprint=uuid.uuid4().hex)  # Else it hashes the table.
    return copy.with_format(**{**form.pop("format_kwargs"), **form})


def _examples_of_table(table: Any, cost: int) -> Rows | None:
    if (parts := unbatched(table)) is None:
        return None
    columns, starts, sizes = parts
    offsets = np.r_[0, np.cumsum(sizes)]

    def places() -> np.ndarray:  # Of each example in turn.
        return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])

    def keys() -> Keys:
        return row_keys.combined([*map(_of_arrow, columns)], len(columns[0]))[places()]

    def reordered(rows: np.ndarray) -> Any:
        taken = (column.take(places()[rows]).combine_chunks() for column in columns)
        lists = [sys.modules["pyarrow"].ListArray.from_arrays(offsets, each) for each in taken]
        return table_like(table, lists, is_batched=True)

    return Rows(int(offsets[-1]), cost, keys, reordered)


def _lengths(lists: Any) -> np.ndarray:
    if (size := getattr(lists.type, "list_size", None)) is not None:
        return size * np.asarray(lists.is_valid(), np.int64)
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)


def _of_arrow(array: Any) -> Keys:
    types = sys.modules["pyarrow"].types
    if not len(array):
        return np.zeros(0, np.uint64)
    if hasattr(array, "chunks"):
        return np.concatenate([np.zeros(0, np.uint64), *map(_of_arrow, array.chunks)])
    if len(array) > 1 and array.nbytes > 4 * _VALUES_AT_ONCE:
        half = len(array) // 2
        return np.concatenate([_of_arrow(array[:half]), _of_arrow(array[half:])])
    array = getattr(array, "storage", array)
    if types.is_struct(array.type):
        return row_keys.combined([*map(_of_arrow, array.flatten())], len(array))
    if types.is_nested(array.type):
        return row_keys.of_runs(_of_arrow(array.flatten()), _lengths(array))
    is_number = types.is_integer(array.type) or types.is_floating(array.type)
    if is_number:  # Otherwise a null would turn its chunk's integers into floats.
        return row_keys.of_column(np.asarray(array.fill_null(0)))
    return row_keys.of_column(array.to_pylist(), is_sampled=True)
