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
    """Yields the value and all that is in it, each with the keys and indices that lead there."""
    yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*path, key))


def texts(value: object) -> dict[Path, str]:
    """Returns the strings in a value, by their paths."""
    return {path: item for path, item in walk(value) if type(item) is str}


def replaced(value: object, replace: Callable[[Path, Any], object], path: Path = ()) -> Any:
    """Returns a copy with `replace(path, item)` for each item, the outer ones first."""
    value = replace(path, value)
    if isinstance(value, dict):
        return {key: replaced(item, replace, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, replace, (*path, index)) for index, item in enumerate(value)]
    return value


def size_of(text: str = "") -> Size:
    """Returns the size of one entry. An escaped reference counts, as `oc.decode` may follow it."""
    return Size({"entries": 1, "characters": len(text)}) + references_in(text)


def references_in(text: str) -> Size:
    """Counts the `${...}` references in a string, and the characters around them."""
    around = len(text) if "${" in text else 0
    return Size({"`${...}` references": text.count("${"), "characters around references": around})


def excess(size: Size) -> str | None:
    """Returns a phrase that names the first limit that `size` exceeds, or None."""
    past = (f"{limit:,} {unit}" for unit, limit in _LIMITS.items() if size[unit] > limit)
    return next((f"over {limit} are too many for a config" for limit in past), None)
