"""Saved state of which each worker knows a part, and a resumed worker may need all.

Each worker saves its own state, and restores what the worker of its rank saved. A value from `pack`
is the exception: it is restored with the entries of all workers, however many there are then.
"""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence

from orbitlite._base.types import Json

_TAG = "__by_worker__"


def pack(values: Mapping[int, Json]) -> Json:
    """Returns `values`, whose keys are workers' ranks, as JSON for a `get_state` to return."""
    return {_TAG: {str(worker): value for worker, value in values.items()}}


def unpack(packed: Json) -> dict[int, Json]:
    return {int(worker): value for worker, value in packed[_TAG].items()}


def merged(own: Json, states: Sequence[Json], *path: str | int) -> Json:
    """Returns the state `own`, with each packed value joined by those at its place in `states`."""
    if isinstance(own, list):
        return [merged(item, states, *path, index) for index, item in enumerate(own)]
    if not isinstance(own, dict):
        return own
    if _TAG not in own:
        return {key: merged(item, states, *path, key) for key, item in own.items()}
    entries: dict[str, Json] = {}
    for state in states:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # Its reader will miss it.
            entries |= functools.reduce(operator.getitem, (*path, _TAG), state)
    return {_TAG: entries}
