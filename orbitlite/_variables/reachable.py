"""Finds what an object can reach, such as variables, and names each by the way that leads to it."""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

_MAX_ITEMS = 1000  # A longer container holds data.
_MAX_OBJECTS = 200_000
_PLAIN = str | bytes | int | float | type | types.ModuleType | tf.Tensor | None
# Objects of these packages lead to graphs, datasets and threads, but to no state of a step.
_OPAQUE = {"tensorflow", "orbitlite", "numpy", "absl", *sys.stdlib_module_names}
_HOLDERS = tf.Module, tf.train.ExponentialMovingAverage, types.SimpleNamespace


def find(roots: Mapping[str, object], is_wanted: Callable[[object], bool]) -> dict[str, Any]:
    """Returns each wanted object that `roots` lead to by its shortest path, as `trainer/ema/0`.

    Paths go through attributes, containers, and the closures and globals of the program's own
    functions and methods. They end at a wanted object, and are equal in all processes that run
    the same code.
    """
    found: dict[str, Any] = {}
    seen: dict[int, object] = {}
    unseen = collections.deque(roots.items())
    while unseen and len(seen) < _MAX_OBJECTS:
        path, value = unseen.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Kept alive, so that its id is not used again.
        if is_wanted(value):
            found[path] = value
        else:
            held = ((name, x) for name, x in _references(value) if not _is_plain(x))
            unseen += ((f"{path}/{name}", x) for name, x in held)
    return found


def _is_plain(value: object) -> bool:
    return issubclass(type(value), _PLAIN)  # `isinstance` would wake a lazy proxy.


def _references(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict | list | tuple | collections.deque):
        if len(value) <= _MAX_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((k if isinstance(k, str) else i, v) for i, (k, v) in enumerate(items))
    elif isinstance(value, tf.random.Generator):
        yield "state", value.state
    elif isinstance(value, tf.types.experimental.PolymorphicFunction):
        yield "function", value.python_function
    elif isinstance(value, types.MethodType):
        yield from {"self": value.__self__, "function": value.__func__}.items()
    elif isinstance(value, functools.partial):
        yield from {"function": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, _HOLDERS) or _package_of(type(value)) not in _OPAQUE:
        yield from [*getattr(value, "__dict__", {}).items()]
        for cls in type(value).__mro__:
            if _is_own(getattr(sys.modules.get(cls.__module__), "__file__", None) or "", cls):
                # A constructor's work is done, and what it keeps is among the attributes.
                yield from (pair for pair in vars(cls).items() if pair[0] != "__init__")


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    if wrapped := getattr(function, "__wrapped__", None):
        yield "function", wrapped
    if not _is_own(code.co_filename, function):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    yield "defaults", function.__defaults__
    names = sorted(_names_in(code))
    for name in names:
        yield name, (value := function.__globals__.get(name))
        if isinstance(value, types.ModuleType):
            yield from ((f"{name}.{member}", vars(value).get(member)) for member in names)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _package_of(definition: type | types.FunctionType) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_own(file: str, definition: type | types.FunctionType) -> bool:
    """Whether a class or function is the program's, as no installed package defines it."""
    return "-packages" not in file and _package_of(definition) not in _OPAQUE
