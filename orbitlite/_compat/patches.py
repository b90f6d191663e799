"""Patches one object, not its class: overrides its attributes for a while, or swaps its class."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_ABSENT = object()
_lock = threading.Lock()
# For each patched attribute: its original value under None, then the value of each open patch.
_values: dict[tuple[int, str], dict[object, Any]] = {}


def patched(target: Any, **values: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context that replaces attributes of this one instance; see `override_attributes`.

    Raises:
        AttributeError: If a name is gone, or has become a property. Setting it would then do
            nothing, and training would go on with wrong numbers.
    """
    for name in values:
        found = inspect.getattr_static(target, name, _ABSENT)
        if found is _ABSENT or inspect.isdatadescriptor(found):
            raise AttributeError(
                f"orbitlite must set `{name}` of a {type(target).__name__}, which has no such "
                "plain attribute. Install releases of TensorFlow and Keras that orbitlite "
                "supports: `pip check` names those that it does not."
            )
    return override_attributes(target, **values)


@contextlib.contextmanager
def override_attributes(target: Any, **values: Any) -> Iterator[None]:
    """Context manager that sets or adds attributes, bypassing Keras's tracking, until it exits.

    Overrides may end in any order, as those of the replicas' threads do. Use `patched` for a name
    that belongs to TensorFlow or Keras.
    """
    attributes, owner = vars(target), object()
    with _lock:
        for name, value in values.items():
            before: dict[object, Any] = {None: attributes.get(name, _ABSENT)}
            stack = _values.setdefault((id(attributes), name), before)
            attributes[name] = stack[owner] = value
    try:
        yield
    finally:
        with _lock:
            for name in values:
                stack = _values[id(attributes), name]
                del stack[owner]
                attributes[name] = next(reversed(stack.values()))
                if attributes[name] is _ABSENT:
                    del attributes[name]
                if len(stack) == 1:
                    del _values[id(attributes), name]


def swap_class(
    target: Any, cls: type, attributes: dict[str, Any] | None = None
) -> Callable[[], Any]:
    """Sets `target`'s class, and its `__dict__` to any `attributes`. Returns an undo function."""
    undo = functools.partial(swap_class, target, type(target), vars(target))
    object.__setattr__(target, "__class__", cls)
    if attributes is not None:
        object.__setattr__(target, "__dict__", attributes)
    return undo


class PerThread(threading.local, Generic[T]):
    """A thread-local `value`, which starts as the constructor's argument in every thread."""

    def __init__(self, value: T) -> None:
        self.value = value

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that sets this thread's `value`, and restores it on exit."""
        return override_attributes(self, value=value)


# The values that `override_property` shows this thread, by the object's id and the name.
overridden_properties: PerThread[dict[tuple[int, str], Any]] = PerThread({})
_open_overrides: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def override_property(target: Any, name: str, value: Any) -> Iterator[None]:
    """Context manager in which this thread reads `value` from a property, one for each `target`."""
    with _lock:
        if not _open_overrides[id(target)]:
            swap_class(target, _with_overridable(target.__class__, name))
        _open_overrides[id(target)] += 1
    try:
        with overridden_properties.set_to(
            overridden_properties.value | {(id(target), name): value}
        ):
            yield
    finally:
        with _lock:
            _open_overrides[id(target)] -= 1
            if not _open_overrides[id(target)]:
                swap_class(target, target.__class__.__base__)


@functools.cache
def _with_overridable(cls: Any, name: str) -> type:
    def read(self: object) -> Any:
        value = overridden_properties.value.get((id(self), name), _ABSENT)
        return getattr(cls, name).__get__(self) if value is _ABSENT else value

    return type(cls.__name__, (cls,), {name: property(read), "__module__": cls.__module__})
