"""Loads only some rows of each batch, from Python data whose rows can be addressed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from orbitlite._base.types import Nest
from orbitlite._compat import hugging_face
from orbitlite._input.python import row_collections, row_keys

# Returns the `(start, stop)` of the rows that are wanted of a batch, given its length.
Span = Callable[[int], tuple[int, int]]


def is_possible(data: Any, transform: Callable[[Any], Nest] | None) -> bool:
    """Whether some rows of a batch of `data` are the same when they are loaded without the others.

    A transform may pad to the longest row or mix rows, so it must do no more than pick columns.
    """
    if hugging_face.is_table(data):
        if data.format["type"] not in (None, "numpy") or row_collections.unbatched(data) is None:
            return False
    elif not isinstance(data, list):
        return False
    lengths = {*map(row_keys.length_of, row_keys.columns_of(batch := data[0]).values())}
    if len(lengths) != 1 or None in lengths:
        return False
    opaque = row_keys.map_columns(lambda *_: object(), batch)
    return transform is None or all(_only_picks(transform, each) for each in (opaque, batch))


def loader(data: Any, span: Span) -> Callable[[int], tuple[int, Any]]:
    """Returns a function from a batch's index to its length and its rows in `span`."""
    if (parts := row_collections.unbatched(data) if hugging_face.is_table(data) else None) is None:
        return lambda index: cut(data[index], span)
    rows = row_collections.table_like(data, parts.columns, is_batched=False)

    def load(index: int) -> tuple[int, Any]:
        first, total = int(parts.starts[index]), int(parts.sizes[index])
        start, stop = span(total)
        return total, rows[first + start : first + stop]

    return load


def cut(batch: Any, span: Span) -> tuple[int, Any]:
    """Returns the length of a batch that is loaded, and its rows in `span`."""
    total = row_keys.count_rows(batch)
    return total, row_keys.take(batch, np.arange(*span(total)))


def _only_picks(transform: Callable[[Any], Nest], batch: Any) -> bool:
    columns = [*row_keys.columns_of(batch).values()]
    try:
        picked = row_keys.columns_of(transform(row_keys.map_columns(lambda _, x: x, batch)))
    except Exception:  # It has looked into a column.
        return False
    return all(any(each is column for column in columns) for each in picked.values())
