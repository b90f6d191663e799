"""Lends an object other attribute values for a while."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_ABSENT = object()
_lock = threading.Lock()
# For each attribute under a patch, by the owner of the value: what it was, then what it was lent.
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
    """Sets attributes, also new ones, unseen by Keras's tracking, and puts back what was there.

    Loans may end in any order, as those of the replicas' threads do.
    """
    attributes, owner = vars(target), object()
    with _lock:
        for name, value in values.items():
            before: dict[object, Any] = {None: attributes.get(name, _ABSENT)}
            lent = _values.setdefault((id(attributes), name), before)
            attributes[name] = lent[owner] = value
    try:
        yield
    finally:
        with _lock:
            for name in values:
                lent = _values[id(attributes), name]
                del lent[owner]
                attributes[name] = next(reversed(lent.values()))
                if attributes[name] is _ABSENT:
                    del attributes[name]
                if len(lent) == 1:
                    del _values[id(attributes), name]


class PerThread(threading.local, Generic[T]):
    """A value that each thread has for itself, and that starts as `value` in all."""

    def __init__(self, value: T) -> None:
        self.value = value

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which this thread has another."""
        return override_attributes(self, value=value)
