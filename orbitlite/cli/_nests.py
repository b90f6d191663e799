"""Walks nested settings, and limits their size with aliases and references expanded."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]
Size = collections.Counter[str]

MAX_DEPTH = 20
_LIMITS = {
    "entries": 10_000,
    "characters": 1_000_000,
    "`${...}` references": 200,
    "characters around references": 100_000,  # OmegaConf parses such text slowly.
    "look-ups of references": 2_000,
}


def walk(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields `(path, item)` for `value` and each nested item. A path is a tuple of keys."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def texts(value: object) -> dict[Path, str]:
    """Returns every string in nested dicts and lists, keyed by its path of keys and indices."""
    return {path: item for path, item in walk(value) if type(item) is str}


def replaced(value: object, replace: Callable[[Path, Any], object], path: Path = ()) -> Any:
    """Copies nested dicts and lists, top down, with `replace(path, item)` in place of each item."""
    value = replace(path, value)
    if isinstance(value, dict):
        return {key: replaced(item, replace, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, replace, (*path, index)) for index, item in enumerate(value)]
    return value


def size_of(text: str = "") -> Size:
    """Counts a YAML node's characters and `${`, even escaped: `oc.decode` may resolve those."""
    return Size({"entries": 1, "characters": len(text)}) + references_in(text)


def references_in(text: str) -> Size:
    around = len(text) if "${" in text else 0
    return Size({"`${...}` references": text.count("${"), "characters around references": around})


def excess(size: Size) -> str | None:
    """Returns error text for the first config size limit that `size` exceeds, or None."""
    past = (f"{limit:,} {unit}" for unit, limit in _LIMITS.items() if size[unit] > limit)
    return next((f"over {limit} are too many for a config" for limit in past), None)
