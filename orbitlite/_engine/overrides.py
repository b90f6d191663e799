"""Honours a model's override of `fit`, `evaluate` or `predict`.

The override runs, and where it calls Keras's method through `super()`, orbitlite's runs instead.
"""

import collections
import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from absl import logging

from orbitlite._compat import compiled
from orbitlite._compat.detect import is_keras

F = TypeVar("F", bound=Callable[..., Any])

# What replaces Keras's method while an override runs, by thread, model id and method name.
_replacements: dict[tuple[int, int, str], Callable[..., Any]] = {}
# The number of running overrides that need each class's method patched. Threads share the patch.
_patch_users: collections.Counter[tuple[type, str]] = collections.Counter()
_patch_lock = threading.Lock()


def honoured(function: F) -> F:
    """Decorator: makes `function(model, ...)` run through the model's override of the same name.

    The override's `super()` call runs `function`. Keyword-only arguments bypass the override.
    """
    name, parameters = function.__name__, inspect.signature(function).parameters.values()
    own_names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    @functools.wraps(function)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        own = {key: kwargs.pop(key) for key in own_names & kwargs.keys()}
        if own and not _may_reach_keras(model, name):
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
    """Calls the model's override of the method `name`, with `ours` in place of Keras's method.

    Without an override it calls `ours` directly. Other models, other threads, and the calls that
    callbacks make from inside `ours` still get Keras's method.
    """
    if (base := _overridden_base(model, name)) is None:
        return ours(model, *args, **kwargs)
    key = threading.get_ident(), id(model), name
    if _is_calling(model, name):  # The override itself has called orbitlite.
        return _replacements.get(key, ours)(model, *args, **ours.keywords | kwargs)
    has_run = False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        has_run = True
        del _replacements[key]
        try:
            return ours(*args, **kwargs)
        finally:
            _replacements[key] = run

    _replacements[key] = run
    try:
        with _dispatching(base, name):
            result = getattr(type(model), name)(model, *args, **kwargs)
    finally:
        del _replacements[key]
    if not has_run:
        logging.warning(
            "The `%s` of %s never called that of Keras, so it ran without orbitlite and without "
            "orbitlite's arguments. Pass orbitlite the model inside it that does the work.",
            *(name, type(model).__name__),
        )
    return result


@contextlib.contextmanager
def _dispatching(base: Any, name: str) -> Iterator[None]:
    """Context manager that patches `base`'s method to run any replacement from `call_around`."""
    with _patch_lock:
        if not _patch_users[base, name]:
            stock = vars(base)[name]

            @functools.wraps(stock)
            def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
                method = _replacements.get((threading.get_ident(), id(self), name), stock)
                return method(self, *args, **kwargs)

            setattr(base, name, dispatch)
        _patch_users[base, name] += 1
    try:
        yield
    finally:
        with _patch_lock:
            _patch_users[base, name] -= 1
            if not _patch_users[base, name]:
                del _patch_users[base, name]
                setattr(base, name, vars(base)[name].__wrapped__)


def _may_reach_keras(model: Any, name: str) -> bool:
    """False only if the model overrides method `name` and calls neither Keras nor orbitlite."""
    classes = type(model).__mro__
    if (base := _overridden_base(model, name)) is None:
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
    methods = (inspect.unwrap(vars(cls)[name]) for cls in _definers(model, name))
    codes = {getattr(one, "__code__", None) for one in methods if not compiled.is_stock(one)}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in codes and frame.f_locals.get(frame.f_code.co_varnames[0]) is model:
            return True
    return False


def _definers(model: Any, name: str) -> list[type]:
    return [cls for cls in type(model).__mro__ if name in vars(cls)]


def _overridden_base(model: Any, name: str) -> type | None:
    """Returns the Keras or keras-hub class whose method `name` the model overrides, or None."""
    if not is_keras(model, "models.Model"):
        return None
    classes = _definers(model, name)
    stock = next(i for i, cls in enumerate(classes) if compiled.is_stock(vars(cls)[name]))
    index = stock - 1 if stock and compiled.is_task(model) else stock
    return classes[index] if index else None
