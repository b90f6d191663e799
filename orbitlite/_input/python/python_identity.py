"""Compares Python data with saved data, by what it holds and by a sample of its rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from orbitlite._base.types import Json
from orbitlite._input.errors import DataChanged
from orbitlite._input.python import row_keys
from orbitlite._input.python.held_state import EXAMPLES, is_relabelled

# By column, the keys of runs of rows as `row_keys.as_text` gives them. A run may be cut short.
Sample: TypeAlias = dict[str, list[str]]

ROWS_COMPARED = 32  # Fewer could match by chance, as two classes' labels would.
_THROUGH_PRIVATE = r"\._\w+\.(\w+\.)*"


def texts_of(batch: object, first_row: int = 0) -> dict[str, str]:
    """Returns the text of each column's keys, for `ROWS_COMPARED` rows from `first_row` on."""
    rows = slice(first_row, first_row + ROWS_COMPARED)
    return {path: row_keys.as_text(keys[rows]) for path, keys in row_keys.of_batch(batch).items()}


def differing(saved: Sample, now: Sample) -> set[str]:
    """Returns the columns that only one sample has, or that differ in the rows that both have."""

    def agree(path: str) -> bool:
        pairs = zip(saved[path], now[path], strict=False)
        return all(a.startswith(b) or b.startswith(a) for a, b in pairs)

    return {path for path in {*saved, *now} if not (path in saved and path in now and agree(path))}


def tells_order(sample: Sample, columns: Iterable[str]) -> bool:
    """Whether any of `columns` varies among the sample's rows, so that it shows their order."""
    texts = ("".join(sample[path]) for path in columns)
    return any(text != text[:8] * (len(text) // 8) for text in texts)


def other_rows(columns: Collection[str]) -> DataChanged:
    """Returns the error for a sample that differs in `columns`."""
    return DataChanged(f"its batches have other values in `{min(columns)}`")


def changed(first: Mapping[str, Json], now: Mapping[str, Json]) -> list[str]:
    """Returns the paths of the collections whose rows the data itself has changed."""
    return [path for path, entry in first.items() if not _has_rows_of(now.get(path), entry)]


def compare_contents(
    saved: Mapping[str, Json], now: Mapping[str, Json], ignored: Collection[str] = ()
) -> bool:
    """Raises `DataChanged` if a collection has other rows, and returns whether one was redrawn.

    `saved` is a reader's `identity`, and `now` is `HeldState.contents`. A collection was redrawn if
    it has another order, or if it is one whose rows the data itself changes.
    """
    before, is_redrawn = saved["contents"], False
    for path in sorted({*before} & {*now} - {*ignored}):
        old, new = before[path], now[path]
        if path in saved["changed"] or (_has_rows_of(new, old) and not is_relabelled(old, new)):
            is_redrawn |= old["order"] != new["order"]
        elif path == "data" and EXAMPLES in before and EXAMPLES in now:
            continue  # The same examples may be in other batches.
        elif old["length"] != new["length"]:
            what, unit = ("it", "examples") if path == EXAMPLES else (_shown(path), "rows")
            cause = f"{what} had {old['length']} {unit} and now has {new['length']}"
            raise DataChanged(cause)
        else:
            what = "it has other examples" if path == EXAMPLES else f"{_shown(path)} has other rows"
            raise DataChanged(f"{what}, though as many as before")
    return is_redrawn


def _shown(path: str) -> str:
    """Returns a path for messages, without the private attributes that lead through a library."""
    return f"`{re.sub(_THROUGH_PRIVATE, '...', path)}`"


def _has_rows_of(one: Json, other: Json) -> bool:
    if one is None or one["length"] != other["length"]:
        return False
    return None in (one["rows"], other["rows"]) or one["rows"] == other["rows"]
