"""Casts and slices of large arrays that copy nothing until their rows are read."""

import math
import mmap
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

# Row numbers: a slice without a step, or an array of indices in any order.
Rows: TypeAlias = slice | np.ndarray

# Large arrays are read in chunks of this size. One that fits a chunk is simply converted whole.
CHUNK_BYTES = 4 << 20


class LazyArray:
    """The NumPy array `function(*arrays)`, of which only the rows that are read get computed.

    `function` must treat each row on its own. `arrays` are equally long, and are anything that
    `read` takes. With `rows`, this stands for only that range of their rows.
    """

    def __init__(
        self, function: Callable[..., Any], *arrays: Any, rows: range | None = None
    ) -> None:
        self._function, self.arrays = function, arrays
        self._rows = range(arrays[0].shape[0]) if rows is None else rows
        first = self[:1]
        self.shape, self.dtype = (len(self._rows), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: Rows) -> np.ndarray:
        if isinstance(rows, slice):
            rows = slice(self._rows[rows].start, self._rows[rows].stop)
        else:
            rows = rows + self._rows.start
        return np.asarray(self._function(*(read(array, rows) for array in self.arrays)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def mapped(function: Callable[..., Any], *arrays: Any) -> Any:
    """Returns `function(*arrays)`: as a `LazyArray` if one of them is large, else at once."""
    return LazyArray(function, *arrays) if any(map(is_large, arrays)) else function(*arrays)


def between(array: Any, start: int, stop: int) -> Any:
    """Returns rows `start:stop` of `array`, and copies none if it is NumPy's or is large."""
    if isinstance(array, LazyArray) or _is_hdf5(array):
        return LazyArray(np.asarray, array, rows=range(start, stop))
    return array[start:stop]


def read(array: Any, rows: Rows) -> Any:
    """Returns `rows` of an array of NumPy, pandas or h5py, or of a `LazyArray`."""
    if _is_hdf5(array) and not isinstance(rows, slice):
        ascending, places = np.unique(rows, return_inverse=True)  # As h5py demands.
        if ascending[-1] - ascending[0] < len(ascending):  # It reads a slice far faster.
            return array[ascending[0] : ascending[-1] + 1][places]
        return array[ascending][places]
    return getattr(array, "iloc", array)[rows]


def chunks(count: int, bytes_per_row: int) -> Iterator[slice]:
    """Yields slices that cover `count` rows, with about `CHUNK_BYTES` in each."""
    size = max(CHUNK_BYTES // max(bytes_per_row, 1), 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def read_in_chunks(array: Any) -> Iterator[Any]:
    return (read(array, rows) for rows in chunks(array.shape[0], bytes_to_read_row(array)))


def row_bytes(array: Any) -> int:
    """Returns the size of a row of a dense array or tensor. A table's numbers count as 8 bytes."""
    dtype = getattr(array, "dtype", None)
    return (getattr(dtype, "itemsize", 0) or getattr(dtype, "size", 8)) * math.prod(array.shape[1:])


def bytes_to_read_row(array: Any) -> int:
    """Returns the size of a row, or that of the rows it is computed from if they are larger."""
    parts = array.arrays if isinstance(array, LazyArray) else ()
    return max(row_bytes(array), sum(map(bytes_to_read_row, parts)))


def is_large(array: Any) -> bool:
    return bool(len(array.shape)) and array.shape[0] * bytes_to_read_row(array) > CHUNK_BYTES


def is_on_disk(array: Any) -> bool:
    """Whether `array` is an h5py dataset or a memory map, or is a view or a function of one."""
    if isinstance(array, LazyArray):
        return any(map(is_on_disk, array.arrays))
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap) or _is_hdf5(array)


def has_plain_rows(array: object) -> bool:
    """Whether `read` takes `array`, and any of its rows convert to NumPy with the same dtype."""
    if hasattr(array, "iloc"):
        dtypes = array.dtypes if array.ndim > 1 else [array.dtype]  # type: ignore[attr-defined]
        return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    return isinstance(array, np.ndarray | LazyArray) or _is_hdf5(array)


def _is_hdf5(array: object) -> bool:
    return type(array).__module__.startswith("h5py.")
