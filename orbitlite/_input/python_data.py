"""What the Python objects that give batches can do. No library of theirs is imported."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base import host_state
from orbitlite._base.types import Json
from orbitlite._compat.detect import is_keras
from orbitlite.data._batches import Batches

_POSITION_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))
_ENDLESS = 2**40  # Grain's endless `repeat` has `sys.maxsize` rows, which `batch` then divides.


def is_from(value: object, *packages: str) -> bool:
    """Whether one of those packages defines the class of `value`, or a base of it."""
    return any(cls.__module__.partition(".")[0] in packages for cls in type(value).__mro__)


def gives_batches(value: object) -> bool:
    """Whether `value` can only be a Python source of batches. A list may be arrays too."""
    if isinstance(value, Batches | Iterator) or is_keras(value, "utils.Sequence"):
        return not isinstance(value, tf.distribute.DistributedIterator)
    is_array = hasattr(value, "__array__") or hasattr(value, "dtype")
    if is_array or isinstance(value, Mapping | Sequence) or is_from(value, "tensorflow"):
        return False
    return isinstance(value, Iterable) or is_indexed(value)


def is_list_of_batches(value: object) -> bool:
    """Whether `value` is a list of tuples or dicts that hold arrays."""

    def is_batch(item: object) -> bool:
        return isinstance(item, tuple | Mapping) and not all(
            map(np.isscalar, item.values() if isinstance(item, Mapping) else item)
        )

    return isinstance(value, list) and bool(value) and all(map(is_batch, value))


def is_iterator(source: object) -> bool:
    """Whether it has but one pass. ImageDataGenerator's flows have `__next__`, and indices too."""
    return isinstance(source, Iterator) and not is_keras(source, "utils.Sequence")


def is_indexed(source: object) -> bool:
    """Whether `source[i]` is batch `i`. Beside an `__iter__` of unknown kind, it may be a row."""
    if is_iterator(source) or not hasattr(source, "__getitem__"):
        return False
    if isinstance(source, Sequence) or is_keras(source, "utils.Sequence"):
        return True
    is_plain = is_from(source, "datasets") or not isinstance(source, Iterable)
    return is_plain and isinstance(source, Sized)


def length_of(source: Any) -> int | float | None:
    """Returns the batches that a pass is said to have: infinite without an end, or else None."""
    if is_iterator(source):
        return None
    if is_keras(source, "utils.Sequence") and hasattr(type(source), "num_batches"):
        return math.inf if source.num_batches is None else source.num_batches
    try:
        length = len(source)
    except TypeError:  # Also from a loader whose `__len__` asks a stream.
        return None
    return math.inf if length >= _ENDLESS else length


class StateMethods(NamedTuple):
    """The two methods by which a source or an iterator tells its place, and goes back there."""

    getter: Callable[[], object]
    setter: Callable[[Any], object]

    @classmethod
    def of(cls, value: object) -> "StateMethods | None":
        """Returns them, if `value` has both."""
        for names in _POSITION_METHODS:
            if all(callable(getattr(value, name, None)) for name in names):
                return cls(*(getattr(value, name) for name in names))
        return None

    def get(self) -> Json:
        """Returns a copy that a checkpoint can hold. Raises TypeError if there can be none."""
        return {"state": host_state.with_types(self.getter())}

    def set(self, place: Json) -> None:
        """Hands back what `get` saw, in the types that it had."""
        self.setter(host_state.from_types(place["state"]))
