"""Checks that parsed JSON is a manifest, so that the code which uses one can trust it.

A checksum only shows that a file is as its writer left it, and the writer may be anyone. So every
value is checked for its type, every file for a name that a save would give it, and every variable
for pieces that add up to it. Keys that this release does not know are dropped.
"""

import collections
import functools
import itertools
import math
import re
import typing
from collections.abc import Callable, Container, Iterable, Mapping

import tensorflow as tf

from orbitlite._base.regions import Region
from orbitlite._base.types import Json
from orbitlite._variables.table import Role

BUNDLE = r"(variables|shards|worker)-([0-9]+-)?[0-9a-f]{8}"
SUFFIX = r"\.(index|data-[0-9]{5}-of-[0-9]{5})"
MAX_DEPTH = 200  # Of the JSON that a program provides: its config and its objects' state.
_MAX_RANK = 254  # TensorFlow's.
_MAX_SPLIT_AXES = 8
_MAX_INT = 2**63 - 1

# Returns the value, less any unknown keys, or raises Malformed.
_Check = Callable[[Json], Json]


class Malformed(ValueError):
    """A value is not what its place in a manifest calls for. The value itself is never shown."""

    def __init__(self, problem: str, *keys: object) -> None:
        super().__init__()
        self.problem, self.keys = problem, [*keys]

    def __str__(self) -> str:
        place = "".join(f"[{key!r:.120}]" for key in self.keys)
        return f"{place or 'it'} {self.problem}"


def validated(record: Json, version: int) -> dict[str, Json]:
    """Returns a manifest of that format with its known keys alone, or raises Malformed."""
    record = _MANIFESTS[version](record)
    if not record["parts"]:
        raise Malformed("is empty", "parts")
    names = {name for part in record["parts"] for name in part["files"]}
    variables = record["variables"]
    if version == 1:
        for key, fields in variables.items():
            fields |= {"key": key, "pieces": [{"bundle": record["bundle"], "key": key}]}
    if len({fields["key"] for fields in variables.values()}) < len(variables):
        raise Malformed("has one `key` twice", "variables")
    for path, fields in variables.items():
        if problem := _problem_of(fields, names, variables):
            raise Malformed(problem, "variables", path)
    return record


def parse_region(text: str) -> Region:
    """Returns the region that is written as `0:512 0:768`."""
    return tuple(range(*map(int, axis.split(":"))) for axis in text.split())


def _problem_of(variable: Json, files: Container[str], paths: Container[str]) -> str | None:
    pieces, lora = variable["pieces"], variable.get("lora")
    if any(f"{piece['bundle']}.index" not in files for piece in pieces):
        return "is in a bundle that is not among the files"
    if not _tile([parse_region(piece.get("region", "")) for piece in pieces], variable["shape"]):
        return "has pieces that do not add up to its shape"
    if lora and not (lora["a"] in paths and lora["b"] in paths):
        return "has an adapter that is not among the variables"
    return None


def _tile(regions: list[Region], shape: list[int | None] | None) -> bool:
    """Whether the regions cover each element exactly once, in time linear in their number.

    Give the corners of each region alternating signs. The regions tile the array if, and only if,
    all cancel out but the corners of the array itself.
    """
    if regions == [()]:
        return True
    if not regions or shape is None or any(len(region) != len(shape) for region in regions):
        return False
    whole = tuple(range(size) for size in shape if size is not None)
    if len(whole) != len(shape) or not all(
        axis.start <= axis.stop <= outer.stop
        for region in regions
        for axis, outer in zip(region, whole, strict=True)
    ):
        return False
    split = [i for i, outer in enumerate(whole) if any(region[i] != outer for region in regions)]
    if len(split) > _MAX_SPLIT_AXES:
        return False
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for region, sign in [*zip(regions, itertools.repeat(1)), (whole, -1)]:
        for ends in itertools.product((0, 1), repeat=len(split)):
            axes = zip((region[i] for i in split), ends, strict=True)
            corners[tuple(a.stop if end else a.start for a, end in axes)] += sign * (-1) ** sum(
                ends
            )
    return not any(corners.values())


# The types of values.


def _value(expected: str, holds: Callable[[Json], object]) -> _Check:
    def check(value: Json) -> Json:
        if not holds(value):
            raise Malformed(f"is not {expected}")
        return value

    return check


def _matching(expected: str, pattern: str) -> _Check:
    matches = re.compile(pattern).fullmatch
    return _value(expected, lambda value: isinstance(value, str) and matches(value))


def _or_null(check: _Check) -> _Check:
    return lambda value: None if value is None else check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: [_at(index, check, item) for index, item in enumerate(_list(value))]


def _map_of(check: _Check, keys: _Check | None = None) -> _Check:
    def check_all(value: Json) -> Json:
        items = _object(value).items()
        return {_at(key, keys or _text, key): _at(key, check, item) for key, item in items}

    return check_all


def _record(required: Mapping[str, _Check], optional: Mapping[str, _Check] | None = None) -> _Check:
    checks = {**required, **(optional or {})}

    def check(value: Json) -> Json:
        if missing := required.keys() - _object(value):
            raise Malformed("is missing", min(missing))
        return {key: _at(key, checks[key], item) for key, item in value.items() if key in checks}

    return check


def _at(key: object, check: _Check, value: Json) -> Json:
    try:
        return check(value)
    except Malformed as error:
        error.keys.insert(0, key)
        raise


def _is_int(value: Json, least: int = -_MAX_INT) -> bool:
    return type(value) is int and least <= value <= _MAX_INT


def _is_shape(value: Json) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= _MAX_RANK
        and all(size is None or _is_int(size, 0) for size in value)
        and math.prod(filter(None, value)) <= _MAX_INT
    )


@functools.lru_cache
def _is_dtype(name: str) -> bool:
    dtype = getattr(tf.dtypes, name, None) or getattr(tf.dtypes.experimental, name, None)
    return isinstance(dtype, tf.DType) and dtype != tf.resource


def _nested(value: Json) -> Iterable[dict[str, Json]]:
    """Yields the objects in any JSON value, and raises if it is too deep to walk by recursion."""
    level = [value]
    for _ in range(MAX_DEPTH):
        yield from (item for item in level if isinstance(item, dict))
        holders = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        if not (level := [*itertools.chain.from_iterable(holders)]):
            return
    raise Malformed(f"is nested more than {MAX_DEPTH} deep")


def _any(value: Json) -> Json:
    collections.deque(_nested(value), maxlen=0)
    return value


def _state(value: Json) -> Json:
    """What `host_state.encode` returns."""
    for found in _nested(value):
        if "__tensor__" in found:
            _tensor(found)
    return value


_list = _value("a list", lambda value: isinstance(value, list))
_object = _value("an object", lambda value: isinstance(value, dict))
_flag = _value("true or false", lambda value: isinstance(value, bool))
_int = _value("a whole number", _is_int)
_count = _value("a whole number of 0 or more", lambda value: _is_int(value, 0))
_number = _value("a number", lambda value: type(value) is float or _is_int(value))
_text = _matching("text", r"[^\ud800-\udfff]*")
_key = _matching("a name", r"[^\0\ud800-\udfff]+")
_dtype = _value("a dtype", lambda value: isinstance(value, str) and _is_dtype(value))
_shape = _value("a shape", _is_shape)
_tensor = _record({"__tensor__": _key, "dtype": _dtype, "numpy": _flag})

_IN_ITS_FOLDER = "a name that a save gives, inside the checkpoint's folder"
_own_bundle = _matching(_IN_ITS_FOLDER, BUNDLE)
_piece = _record(
    {"bundle": _matching(_IN_ITS_FOLDER, f"(frozen/)?{BUNDLE}"), "key": _key},
    {
        "region": _matching("a region", r"[0-9]{1,18}:[0-9]{1,18}( [0-9]{1,18}:[0-9]{1,18})*"),
        "sha256": _text,
    },
)
_part = _record(
    {
        "worker": _count,
        "bundle": _own_bundle,
        "files": _map_of(
            _record({"bytes": _count, "crc32": _count}),
            keys=_matching(_IN_ITS_FOLDER, f"(frozen/)?{BUNDLE}{SUFFIX}"),
        ),
        "objects": _map_of(_state),
        "tracked": _map_of(_state),
    }
)
_ARRAY = {"name": _text, "dtype": _dtype, "shape": _or_null(_shape)}
_variable = _record(
    {**_ARRAY, "key": _key, "pieces": _list_of(_piece)},
    {
        "role": _matching("a role", "|".join(typing.get_args(Role))),
        "owner": _text,
        "made_by": _text,
        "frozen": _flag,
        "keras": _list_of(_key),
        "lora": _record({"a": _text, "b": _text, "scale": _number}),
    },
)
_turns = _map_of(_number, keys=_matching("the number of a turn", "[0-9]{1,18}"))
_extra = _record({"dtype": _text, "shape": _shape, "data": _text})
_REQUIRED = {
    "format": _count,
    "step": _count,
    "counter": _or_null(_int),
    "num_workers": _count,
    "bundle": _own_bundle,
    "trained_by": _map_of(_list_of(_text)),
    "config": _any,
    "final": _any,
    "parts": _list_of(_part),
}
_OPTIONAL = {"metrics": _map_of(_number), "infinite": _list_of(_text)}
_MANIFESTS = {
    1: _record({**_REQUIRED, "variables": _map_of(_record(_ARRAY), keys=_key)}, _OPTIONAL),
    2: _record(
        {**_REQUIRED, "variables": _map_of(_variable)},
        {
            **_OPTIONAL,
            "keras_layers": _map_of(_map_of(_text)),
            "keras_extras": _map_of(_map_of(_or_null(_map_of(_extra)))),
            "optimizers": _map_of(_map_of(_any)),
            "settings": _or_null(
                _map_of(_record({"value": _number, "given": _turns, "found": _turns}))
            ),
        },
    ),
}
