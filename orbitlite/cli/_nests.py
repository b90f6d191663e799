"""Walks settings that are nested in dicts and lists."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Path: TypeAlias = tuple[Any, ...]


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
