"""What the Python objects that give batches can do. No library of theirs is imported."""

import base64
import collections
import concurrent.futures
import itertools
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

_POSITION_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"))
_LOAD_SECONDS = 1800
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


class Position(NamedTuple):
    """The two methods by which a source or an iterator tells its place, and goes back there."""

    getter: Callable[[], object]
    setter: Callable[[Any], object]

    @classmethod
    def of(cls, value: object) -> "Position | None":
        """Returns them, if `value` has both."""
        for names in _POSITION_METHODS:
            if all(callable(getattr(value, name, None)) for name in names):
                return cls(*(getattr(value, name) for name in names))
        return None

    def get(self) -> Json:
        """Returns a copy that a checkpoint can hold. Raises TypeError if there can be none."""
        return {"state": _stored(self.getter())}

    def set(self, place: Json) -> None:
        """Hands back what `get` saw, in the types that it had."""
        self.setter(_restored(place["state"]))


class Loading(NamedTuple):
    """How the batches of a source with indices are loaded ahead, in Keras's words."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10

    @classmethod
    def of(cls, source: object) -> "Loading":
        """Returns what a `PyDataset` asks for."""
        return cls._make(
            getattr(source, name, default) for name, default in cls()._asdict().items()
        )


class ByIndex:
    """One pass over a source that gives batches by index. Its position is one number.

    Args:
        source: It has a length, or no end.
        seed: Decides a random order. With None, the batches come in theirs.
        loading: Who loads them.
    """

    def __init__(self, source: Any, seed: Sequence[int] | None, loading: Loading) -> None:
        self._loading = loading
        self._source = source
        self._seed = seed
        self._length = length_of(source) or 0
        self._move_to(0)

    def __iter__(self) -> "ByIndex":
        return self

    def __next__(self) -> object:
        batch = next(self._batches)
        self._taken += 1
        return batch

    def get_state(self) -> dict[str, int | str]:
        """Returns how many batches were taken, and of how many."""
        return {"taken": self._taken, "of": str(self._length)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from there."""
        if state["of"] != str(self._length):
            raise ValueError(f"it had {state['of']} batches, and now has {self._length}")
        self._move_to(state["taken"])

    def _move_to(self, taken: int) -> None:
        indices: Iterable[int]
        if math.isinf(self._length):
            indices = itertools.count(taken)
        elif self._seed is None:
            indices = range(taken, int(self._length))
        else:
            order = np.random.default_rng(self._seed).permutation(int(self._length))
            indices = order[taken:].tolist()
        self._taken, self._batches = taken, _fetched(self._source, indices, self._loading)


def _fetched(source: Any, indices: Iterable[int], loading: Loading) -> Iterator[object]:
    pool: concurrent.futures.Executor
    if loading.use_multiprocessing and loading.workers:
        # Forked for each pass, so that the workers see what the source's hooks have changed.
        context, load = multiprocessing.get_context("fork"), _load_inherited
        pool = concurrent.futures.ProcessPoolExecutor(loading.workers, context, _inherit, (source,))
    elif loading.workers > 1:
        pool, load = concurrent.futures.ThreadPoolExecutor(loading.workers), source.__getitem__
    else:
        yield from (source[index] for index in indices)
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


_inherited: list[Any] = []  # In a worker process, its source.


def _inherit(source: Any) -> None:
    _inherited.append(source)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Else its KeyboardInterrupt reaches the parent.
    np.random.seed(random.getrandbits(32))  # Python reseeds at a fork. NumPy would repeat itself.


def _load_inherited(index: int) -> object:
    return _inherited[-1][index]


def _stored(value: Any) -> Json:
    """Names each container, as JSON alone would lose tuples, bytes and keys that are numbers."""
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [[_stored(key), _stored(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [*map(_stored, value)]}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    return value if isinstance(value, tf.Tensor) else host_state.encode(value, "state", {})


def _restored(value: Json) -> Any:
    match value:
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"dict": pairs}:
            return {_restored(key): _restored(item) for key, item in pairs}
        case {"list": items}:
            return [*map(_restored, items)]
        case {"tuple": items}:
            return tuple(map(_restored, items))
    return value.copy() if isinstance(value, np.ndarray) else value
