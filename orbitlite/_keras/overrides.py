"""Runs a model's own `fit`, `evaluate` or `predict`, with ours where it calls that of Keras."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from absl import logging

from orbitlite._compat import compiled
from orbitlite._compat.detect import is_keras

F = TypeVar("F", bound=Callable[..., Any])

# By a model's id and the name of its method that is running: what stands for that of Keras.
_awaited: dict[tuple[int, str], Callable[..., Any]] = {}


def honoured(function: F) -> F:
    """Has a function of a model go through the model's own method of that name, if it has one.

    Keyword-only arguments are orbitlite's. The method gets all others as they were given.
    """
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    own_names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    @functools.wraps(function)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        own = {key: kwargs.pop(key) for key in own_names & kwargs.keys()}
        if own and is_keras(model, "models.Model") and not _may_reach_keras(model, name):
            raise ValueError(
                f"The `{name}` of {type(model).__name__} does not call that of Keras, so it would "
                f"ignore {', '.join(f'`{key}`' for key in sorted(own))}. Pass orbitlite the model "
                f"inside it that does the work, or call `orbitlite.{name}` from the override."
            )
        return call_around(model, name, functools.partial(function, **own), *args, **kwargs)

    return cast(F, call)


def call_around(
    model: Any, name: str, ours: functools.partial[Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls the model's own method, if it has one. Where that reaches Keras's, `ours` runs instead.

    `super()` looks past the instance, so it is the class that has to lend its method. Other models,
    and the calls that callbacks make from inside `ours`, still get Keras's.
    """
    if not is_keras(model, "models.Model"):
        return ours(model, *args, **kwargs)
    base, key = _base(model, name), (id(model), name)
    if _definers(model, name)[0] is base:
        return ours(model, *args, **kwargs)
    if _is_calling(model, name):  # The method has asked for orbitlite by itself.
        return _awaited.get(key, ours)(model, *args, **ours.keywords | kwargs)
    stock, has_run = vars(base)[name], False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        has_run = True
        del _awaited[key]
        try:
            return ours(*args, **kwargs)
        finally:
            _awaited[key] = run

    @functools.wraps(stock)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _awaited.get((id(self), name), stock)(self, *args, **kwargs)

    _awaited[key] = run
    setattr(base, name, choose)
    try:
        result = getattr(type(model), name)(model, *args, **kwargs)
    finally:
        setattr(base, name, stock)
        del _awaited[key]
    if not has_run:
        logging.warning(
            "The `%s` of %s never called that of Keras, so it ran without orbitlite and without "
            "orbitlite's arguments. Pass orbitlite the model inside it that does the work.",
            *(name, type(model).__name__),
        )
    return result


def _may_reach_keras(model: Any, name: str) -> bool:
    """False only if the model has its own method, and its code has no way to Keras's or ours."""
    classes, base = type(model).__mro__, _base(model, name)
    if _definers(model, name)[0] is base:
        return True
    ways = {"super", "orbitlite", *(cls.__name__ for cls in classes)}
    members = (member for cls in classes[: classes.index(base)] for member in vars(cls).values())
    for function in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, members))):
        if name in (names := _names_in(function.__code__)) and names & ways:
            return True
    # A function of its module or of a closure could do anything.
    override = inspect.unwrap(getattr(type(model), name))
    if not inspect.isfunction(override) or override.__closure__:
        return True
    used = map(override.__globals__.get, _names_in(override.__code__))
    return any(map(inspect.isfunction, used))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_calling(model: Any, name: str) -> bool:
    """Whether the model's own method is on the stack, be it called by the user or from here."""
    methods = (inspect.unwrap(vars(cls)[name]) for cls in _definers(model, name))
    codes = {
        getattr(method, "__code__", None) for method in methods if not compiled.is_stock(method)
    }
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in codes and frame.f_locals.get(frame.f_code.co_varnames[0]) is model:
            return True
    return False


def _definers(model: Any, name: str) -> list[type]:
    return [cls for cls in type(model).__mro__ if name in vars(cls)]


def _base(model: Any, name: str) -> type:
    """Returns the class whose method ours stands for: Keras's, or the one that makes a task."""
    classes = _definers(model, name)
    stock = next(i for i, cls in enumerate(classes) if compiled.is_stock(vars(cls)[name]))
    return classes[stock - 1] if stock and compiled.is_task(model) else classes[stock]
