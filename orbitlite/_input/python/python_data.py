"""Inspects Python data without importing its library, and loads data that has indices."""

import collections
import concurrent.futures
import math
import multiprocessing
import random
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base import host_state
from orbitlite._base.types import Json
from orbitlite._compat.detect import is_keras
from orbitlite.data._batches import Batches

_LOAD_SECONDS = 1800
_ENDLESS = 2**40  # Grain's endless `repeat` has `sys.maxsize` rows, which `batch` then divides.


def is_from(value: object, *packages: str) -> bool:
    return any(cls.__module__.partition(".")[0] in packages for cls in type(value).__mro__)


def gives_batches(value: object) -> bool:
    """Whether `value` is a Python loader of batches. False for lists, which may be arrays."""
    if isinstance(value, Batches | Iterator) or is_keras(value, "utils.Sequence"):
        return not isinstance(value, tf.distribute.DistributedIterator)
    is_array = hasattr(value, "__array__") or hasattr(value, "dtype")
    if is_array or isinstance(value, Mapping | Sequence) or is_from(value, "tensorflow"):
        return False
    return isinstance(value, Iterable) or is_indexed(value)


def is_list_of_batches(value: object) -> bool:
    """Whether `value` is a list of tuples or dicts that hold arrays."""

    def is_batch(item: Any) -> bool:
        values = item.values() if isinstance(item, Mapping) else item
        return isinstance(item, tuple | Mapping) and not all(map(np.isscalar, values))

    return isinstance(value, list) and bool(value) and all(map(is_batch, value))


def is_iterator(source: object) -> bool:
    """Whether `source` can be iterated only once. False for any Keras `Sequence`."""
    return isinstance(source, Iterator) and not is_keras(source, "utils.Sequence")


def is_indexed(source: object) -> bool:
    """Whether `source[i]` is known to be batch `i`. In an unknown iterable it may be one row."""
    if is_iterator(source) or not hasattr(source, "__getitem__"):
        return False
    if isinstance(source, Sequence) or is_keras(source, "utils.Sequence"):
        return True
    is_plain = is_from(source, "datasets") or not isinstance(source, Iterable)
    return is_plain and isinstance(source, Sized)


def length_of(source: Any) -> int | float | None:
    """Returns the number of batches in `source`: `math.inf` if endless, None if unknown."""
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
    """An object's `state_dict` and `load_state_dict`, or its `get_state` and `set_state`."""

    getter: Callable[[], object]
    setter: Callable[[Any], object]

    @classmethod
    def of(cls, value: object) -> "StateMethods | None":
        for names in ("state_dict", "load_state_dict"), ("get_state", "set_state"):
            if all(callable(getattr(value, name, None)) for name in names):
                return cls(*(getattr(value, name) for name in names))
        return None

    def get(self) -> Json:
        """Returns a copy of the object's state. Raises TypeError if a checkpoint cannot hold it."""
        return {"state": host_state.with_types(self.getter())}

    def set(self, place: Json) -> None:
        self.setter(host_state.from_types(place["state"]))


class LoaderOptions(NamedTuple):
    """Keras's settings for loading the batches of indexed data in parallel."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


def loading_of(source: object) -> LoaderOptions:
    """Returns the settings that a `PyDataset` has. Other data loads one batch at a time."""
    own = (name for name in LoaderOptions._fields if hasattr(source, name))
    return LoaderOptions(**{name: getattr(source, name) for name in own})


def loaded(
    load: Callable[[int], object], indices: Iterable[int], loading: LoaderOptions
) -> Iterator[Any]:
    """Yields `load(index)` for each index in turn, in parallel if `loading` says so."""
    pool: concurrent.futures.Executor
    if loading.use_multiprocessing and loading.workers:
        # Forked for each pass, so that the workers see what the source's hooks have changed.
        context = multiprocessing.get_context("fork")
        pool = concurrent.futures.ProcessPoolExecutor(loading.workers, context, _inherit, (load,))
        load = _load_inherited
    elif loading.workers > 1:
        pool = concurrent.futures.ThreadPoolExecutor(loading.workers)
    else:
        yield from map(load, indices)
        return
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    try:
        for index in indices:
            pending.append(pool.submit(load, index))
            if len(pending) > loading.max_queue_size:
                yield _result(pending.popleft())
        yield from map(_result, pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _result(loading: concurrent.futures.Future) -> object:
    if not concurrent.futures.wait([loading], _LOAD_SECONDS).done:
        raise TimeoutError(
            f"The data's `workers` loaded no batch in {_LOAD_SECONDS} s. A forked process must not "
            "use TensorFlow: set `use_multiprocessing` to False."
        )
    return loading.result()


_inherited: list[Callable[[int], object]] = []  # In a worker process, what loads a batch.


def _inherit(load: Callable[[int], object]) -> None:
    _inherited.append(load)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Else its KeyboardInterrupt reaches the parent.
    np.random.seed(random.getrandbits(32))  # Python reseeds at a fork. NumPy would repeat itself.


def _load_inherited(index: int) -> object:
    return _inherited[-1](index)
