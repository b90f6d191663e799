"""The layout of the bookmarks that readers of Python data save, and its validation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json


class _Optional:
    """Wraps the layout of a value that may be None."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout


# A layout is a type, a tuple for a list of that length, a list for any number of its item, or a
# dict for those keys. The key `str` stands for all keys.
_COUNT, _TEXT = _Optional(int), _Optional(str)
_SAMPLE = {str: [str]}
_CONTENTS = {str: {"length": int, "rows": _TEXT, "order": _TEXT, "pairs": [str]}}
_DRAWS = {"generators": dict, "orders": _CONTENTS}
_CURSOR = (int, int, int, {str: int})
_PROBE = {
    **dict.fromkeys(("length", "rows", "examples"), _COUNT),
    **{"is_even": bool, "offsets": [int], "sample": _SAMPLE},
}
_IDENTITY = {"contents": _CONTENTS, "changed": [str]}
_OF_ANY_RELEASE = {"pass": int, "count": int}
_COMMON = {**_OF_ANY_RELEASE, "seed": _COUNT, "hook": int, "varying": [(int, int)]}
_OF_INDEXED = {
    **_COMMON,
    "identity": {**_IDENTITY, "probe": _PROBE},
    "draws": _DRAWS,
    "probe": _PROBE,
    "shuffle_seed": _COUNT,
    "stages": [((int, _COUNT, _COUNT, _COUNT), int)],
}
_OF_ITERABLE = {
    **_COMMON,
    "identity": {
        **_IDENTITY,
        **{"sample": _Optional(_SAMPLE), "rows": _COUNT, "seed": _COUNT},
        **{"generators": _Optional(dict), "sizes": str, "examples": _COUNT},
    },
    "start": {"state": _Optional(dict)},
    "cursor": _CURSOR,
    "rows": _COUNT,
    "place": _Optional((_CURSOR, dict)),
}


def validate(bookmark: Json) -> None:
    """Raises TypeError if `bookmark` is malformed."""
    _require(bookmark, _OF_ANY_RELEASE, "bookmark")
    if "seed" in bookmark:
        _require(bookmark, _OF_INDEXED if "probe" in bookmark else _OF_ITERABLE, "bookmark")
        if "draws" in (start := bookmark.get("start", {})):
            _require(start, {"draws": _DRAWS, "counters": {str: int}}, "bookmark.start")
    for key in {"ended_after", "further"} & {*bookmark}:
        _require(bookmark[key], int, f"bookmark.{key}")


def validate_draws(draws: Json) -> None:
    """Raises TypeError unless `draws` is laid out as a result of `PassReader.get_draws`."""
    _require(draws, _DRAWS, "draws")


def is_same_start(one: Mapping[str, Json], other: Mapping[str, Json]) -> bool:
    """Whether an iterable is known to give the same pass from both `"start"`s of a bookmark."""

    def summary(start: Mapping[str, Json]) -> list[object]:
        orders = {path: entry["order"] for path, entry in start["draws"]["orders"].items()}
        leaves = tf.nest.flatten(start["draws"]["generators"])
        return [orders, start["counters"], [np.asarray(leaf).tolist() for leaf in leaves]]

    if one.get("state") is not None:
        return False
    return "draws" not in other or ("draws" in one and summary(one) == summary(other))


def _require(value: Json, layout: Any, path: str) -> None:
    parts: Any = ()
    if isinstance(layout, _Optional):
        is_valid, parts = True, [] if value is None else [("", value, layout.layout)]
    elif isinstance(layout, dict):
        if is_valid := isinstance(value, Mapping) and {*layout} - {str} <= {*value}:
            keys = value if str in layout else layout
            parts = ((f".{key}", value[key], layout.get(key) or layout[str]) for key in keys)
    elif isinstance(layout, list | tuple):
        if is_valid := isinstance(value, list | tuple):
            layouts = layout * len(value) if isinstance(layout, list) else layout
            is_valid = len(layouts) == len(value)
            parts = ((f"[{i}]", *pair) for i, pair in enumerate(zip(value, layouts, strict=False)))
    else:
        is_valid = isinstance(value, layout)
    if not is_valid:
        raise TypeError(f"the input position's `{path:.120}` is malformed")
    for name, part, own in parts:
        _require(part, own, path + name)
