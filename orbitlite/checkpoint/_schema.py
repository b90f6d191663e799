"""Parses untrusted JSON into dataclasses, and checks each value against its type annotation.

`Annotated[T, check]` gives a field its own check. Keys that a dataclass does not declare are
dropped, and a field without a default is required.
"""

import collections
import dataclasses
import functools
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from orbitlite._base.types import Json

MAX_DEPTH = 200  # Of the JSON that a program provides: its config and its objects' state.
MAX_INT = 2**63 - 1

# Returns the parsed value, or raises Malformed.
Check = Callable[[Json], Any]


class Malformed(ValueError):
    """A JSON value has the wrong type or form. The message gives its keys, never its content."""

    def __init__(self, problem: str, *keys: object) -> None:
        super().__init__()
        self.problem, self.keys = problem, [*keys]

    def __str__(self) -> str:
        place = "".join(f"[{key!r:.120}]" for key in self.keys)
        return f"{place or 'it'} {self.problem}"


@functools.cache
def parser(annotation: Any) -> Check:
    """Returns a function that converts JSON to the annotated type, or raises Malformed."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return args[1]
    if origin is Literal:
        return where(f"one of {', '.join(args)}", args.__contains__)
    if origin in (typing.Union, types.UnionType):  # Only `T | None` is supported.
        present = parser(args[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple, Sequence):
        item, make = parser(args[0]), tuple if origin is tuple else list
        return lambda value: make(_at(i, item, each) for i, each in enumerate(_list(value)))
    if origin is dict:
        key, item = map(parser, args)
        return lambda value: {_at(k, key, k): _at(k, item, v) for k, v in _object(value).items()}
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        fields = dataclasses.fields(annotation)
        optional = [f.name for f in fields if f.default is not f.default_factory]  # Both: MISSING.
        arguments = record({field.name: field.type for field in fields}, optional)
        return lambda value: annotation(**arguments(value))
    return _PLAIN[annotation]


def record(annotations: Mapping[str, Any], optional: Collection[str] = ()) -> Check:
    """Returns a validator for a JSON object with fixed keys, given the type of each key's value."""
    checks = {key: parser(annotation) for key, annotation in annotations.items()}
    required = checks.keys() - optional

    def check(value: Json) -> Json:
        if missing := required - _object(value).keys():
            raise Malformed("is missing", min(missing))
        return {key: _at(key, checks[key], item) for key, item in value.items() if key in checks}

    return check


def where(expected: str, holds: Callable[[Json], object]) -> Check:
    """Returns a validator that raises Malformed, "is not `expected`", unless `holds(value)`."""

    def check(value: Json) -> Json:
        if not holds(value):
            raise Malformed(f"is not {expected}")
        return value

    return check


def matching(expected: str, pattern: str) -> Check:
    matches = re.compile(pattern).fullmatch
    return where(expected, lambda value: isinstance(value, str) and matches(value))


def is_int(value: Json, least: int = -MAX_INT) -> bool:
    return type(value) is int and least <= value <= MAX_INT


def nested_objects(value: Json) -> Iterator[dict[str, Json]]:
    """Yields every dict in a JSON value. Raises Malformed if it nests deeper than `MAX_DEPTH`."""
    level = [value]
    for _ in range(MAX_DEPTH):
        yield from (item for item in level if isinstance(item, dict))
        nests = (item for item in level if type(item) in (dict, list))
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
        if not level:
            return
    raise Malformed(f"is nested more than {MAX_DEPTH} deep")


def any_json(value: Json) -> Json:
    collections.deque(nested_objects(value), maxlen=0)
    return value


def _at(key: object, check: Check, value: Json) -> Json:
    try:
        return check(value)
    except Malformed as error:
        error.keys.insert(0, key)
        raise


_list = where("a list", lambda value: isinstance(value, list))
_object = where("an object", lambda value: isinstance(value, dict))
_PLAIN: dict[object, Check] = {
    bool: where("true or false", lambda value: isinstance(value, bool)),
    int: where("a whole number", is_int),
    float: where("a number", lambda value: type(value) is float or is_int(value)),
    str: matching("text", r"[^\ud800-\udfff]*"),
    Json: any_json,
}
