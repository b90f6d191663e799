"""Finds the objects that a Python function holds between its calls."""

import collections
import functools
import inspect
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MAX_OBJECTS = 5000
_MAX_ITEMS = 64  # A longer list or dict is data.
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPAQUE = ("tensorflow", "keras", "tf_keras", "logging", "absl", "threading", "_pytest")


def held_by(function: Callable[..., Any]) -> Iterator[object]:
    """Yields what `function` reaches by closures, globals and attributes, the nearest first.

    The order is the same in each process. The globals of installed libraries are not followed.
    """
    seen: dict[int, object] = {}
    unseen = collections.deque[object]([function])
    while unseen and len(seen) < _MAX_OBJECTS:
        if id(value := unseen.popleft()) not in seen:
            seen[id(value)] = value
            yield value
            unseen.extend(_parts(value))


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        is_own = not value.__code__.co_filename.startswith(_LIBRARIES)
        names = _names(value.__code__) if is_own else []
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [*_cells(value), *used, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return items if len(items) <= _MAX_ITEMS else ()
    kind = type(value)
    if isinstance(value, type | types.ModuleType) or _is_opaque(kind):
        return ()
    call = inspect.getattr_static(kind, "__call__", None)
    return [*getattr(value, "__dict__", {}).values(), call]


def _is_opaque(kind: type) -> bool:
    is_of_generator = kind.__name__ == "_GeneratorState"  # Where `from_generator` keeps its own.
    return kind.__module__.partition(".")[0] in _OPAQUE and not is_of_generator


def _cells(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
