"""Hashes the data that the generator of a `from_generator` holds or names, without running it."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input.tfdata import closures, file_lists, python_calls, stages

_FEWEST_ITEMS = 8
_MOST_BYTES_READ = 256 << 20
_MOST_ITEMS_READ = 1 << 20


def hash_of_held_data(dataset: tf.data.Dataset) -> str:
    """Returns a hash of the arrays, lists and files that generators hold, in any order of rows."""
    parts = {_summary(held) for call in _calls_in(dataset) for held in closures.held_by(call)}
    return _hash(repr(sorted(parts - {b""})).encode())


def files_in_code(dataset: tf.data.Dataset) -> dict[str, str]:
    """Returns a hash of the size and start of each file that the code of a generator names."""
    texts = {text for call in _calls_in(dataset) for text in closures.texts_in(call)}
    return {name: _hash(start) for name in sorted(texts) if (start := _summary(name))}


def _calls_in(dataset: tf.data.Dataset) -> Iterator[Any]:
    for stage in stages.walk(dataset):
        functions = stages.functions_of(stage).values()
        ops = [op for function in functions for op in graphs.ops_in(function.graph)]
        if any(op.type == "GeneratorDataset" for op in ops):
            yield from (graphs.python_function(op) for op in ops if op.type in python_calls.OPS)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _summary(held: Any) -> bytes:
    """Returns b"" unless `held` looks like data."""
    kind = type(held)
    if issubclass(kind, str | os.PathLike):
        return file_lists.start_of(os.fsencode(held)) if os.path.isfile(held) else b""
    if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("pandas"):
        numbers = held if held.ndim == 1 else held.select_dtypes("number")
        return repr(held.shape).encode() + _summary(numbers.to_numpy())
    if issubclass(kind, np.ndarray) and held.size >= _FEWEST_ITEMS:
        is_read = held.nbytes <= _MOST_BYTES_READ and not held.dtype.hasobject
        total = np.ascontiguousarray(held).view(np.uint8).sum(dtype=np.uint64) if is_read else 0
        return f"{held.shape} {held.dtype} {total}".encode()
    if kind is range:
        return repr(held).encode()
    if kind is list and len(held) >= _FEWEST_ITEMS:
        items = held if len(held) <= _MOST_ITEMS_READ else ()
        plain = (item for item in items if isinstance(item, str | bytes | int | float))
        return b"%d %d" % (len(held), sum(zlib.crc32(ascii(item).encode()) for item in plain))
    return b""
