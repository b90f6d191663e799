"""Lists, dicts and sets that tell a tracker what goes in and out."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypeVar

import tensorflow as tf

from orbitlite.state._private import Trackable, TrackableContainer

K = TypeVar("K")
T = TypeVar("T")


class Tracked(TrackableContainer):
    """The base of lists, dicts and sets that report added and removed items to a `Tracker`.

    `__getstate__` gives a shallow, plain copy. `__setstate__` takes one, and tells no tracker.
    """

    tracker: Any = None  # Is told of each change, for as long as its owner reaches this container.

    def __init__(self, tracker: Any):
        if tracker is not None:
            tracker.adopt(self)

    @contextlib.contextmanager
    def _changing(self, added: Sequence[T] = (), removed: Sequence[T] = ()) -> Iterator[list[T]]:
        """Context manager around a mutation: tells the tracker, and yields `added` as tracked."""
        if self.tracker is None:
            yield list(added)
        else:
            with self.tracker.changing(self, added, removed) as tracked:
                yield tracked
        if added:
            self._restore_late_items()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # The tracker stays behind, with its predicates that may not pickle. If it is copied too,
        # its copy claims this container's.
        return type(self), (), self.__getstate__()


class TrackedList(Tracked, list[T]):
    """A list that reports added and removed items to a `Tracker`.

    Args:
      values: The initial items.
      tracker: The `Tracker` that is told of each change, if any.
    """

    def __init__(self, values: Iterable[T] | None = None, tracker: Any = None):
        super().__init__(tracker)
        self.extend(() if values is None else values)

    def append(self, value: T) -> None:
        self.extend([value])

    def extend(self, values: Iterable[T]) -> None:
        with self._changing(list(values)) as added:
            list.extend(self, added)

    def insert(self, index: SupportsIndex, value: T) -> None:
        with self._changing([value]) as (added,):
            list.insert(self, index, added)

    def pop(self, index: SupportsIndex = -1) -> T:
        value = list.pop(self, index)
        with self._changing(removed=[value]):
            return value

    def remove(self, value: T) -> None:
        del self[self.index(value)]

    def clear(self) -> None:
        del self[:]

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if isinstance(index, slice):
            with self._changing(list(value), self[index]) as added:
                list.__setitem__(self, index, added)
        else:
            with self._changing([value], [self[index]]) as added:
                list.__setitem__(self, index, added[0])

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        with self._changing(removed=self[index] if isinstance(index, slice) else [self[index]]):
            list.__delitem__(self, index)

    def __iadd__(self, values: Iterable[T]) -> Self:  # type: ignore[misc, override]
        self.extend(values)
        return self

    def __imul__(self, times: SupportsIndex) -> Self:
        self[:] = self * times
        return self

    def __setstate__(self, items: Iterable[T]) -> None:
        list.__setitem__(self, slice(None), items)

    def __getstate__(self) -> list[T]:
        return list(self)

    def _named_items(self) -> Iterable[tuple[str, T]]:
        return [(str(index), item) for index, item in enumerate(self)]


class TrackedDict(Tracked, dict[K, T]):
    """A dict that reports added and removed values, but not keys, to a `Tracker`.

    Args:
      values: The initial items, in any form that `dict` takes.
      tracker: The `Tracker` that is told of each change, if any.
    """

    _base: type[dict] = dict

    def __init__(self, values: Any = None, tracker: Any = None):
        super().__init__(tracker)
        self.update(() if values is None else values)

    def update(self, values: Any = (), /, **named: T) -> None:
        items = dict(values, **named)
        replaced = [self[key] for key in items if key in self]
        with self._changing(list(items.values()), replaced) as added:
            for key, value in zip(items, added, strict=True):
                self._base.__setitem__(self, key, value)

    def setdefault(self, key: K, default: Any = None) -> T:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: K, *args: Any, **kwargs: Any) -> Any:
        with self._changing(removed=[self[key]] if key in self else []):
            return self._base.pop(self, key, *args, **kwargs)

    def popitem(self, *args: bool, **kwargs: bool) -> tuple[K, T]:
        key, value = self._base.popitem(self, *args, **kwargs)
        with self._changing(removed=[value]):
            return key, value

    def clear(self) -> None:
        with self._changing(removed=list(self.values())):
            self._base.clear(self)

    def __setitem__(self, key: K, value: T) -> None:
        self.update({key: value})

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def __ior__(self, values: Any) -> Self:  # type: ignore[misc]
        self.update(values)
        return self

    def __setstate__(self, items: Mapping[K, T]) -> None:
        for key, value in list(items.items()):
            self._base.__setitem__(self, key, value)

    def __getstate__(self) -> dict[K, T]:
        return dict(self.items())

    def _named_items(self) -> Iterable[tuple[str, T]]:
        return [(key if isinstance(key, str) else f"<{key!r}>", v) for key, v in self.items()]


class TrackedOrderedDict(TrackedDict[K, T], collections.OrderedDict[K, T]):
    """The tracked form of an `OrderedDict`."""

    _base = collections.OrderedDict


class TrackedDefaultDict(TrackedDict[K, T], collections.defaultdict[K, T]):
    """The tracked form of a `defaultdict`."""

    def __missing__(self, key: K) -> T:
        if self.default_factory is None:
            raise KeyError(key)
        return self.setdefault(key, self.default_factory())

    def __setstate__(self, items: Mapping[K, T]) -> None:
        if isinstance(items, collections.defaultdict):
            self.default_factory = items.default_factory
        super().__setstate__(items)

    def __getstate__(self) -> Any:
        return collections.defaultdict(self.default_factory, self)

    # The inherited forms of these call the constructor with a defaultdict's arguments.
    copy = __copy__ = __getstate__

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()


def _in_place(method: Callable[..., None]) -> Callable[..., Any]:
    def apply(self: object, other: object) -> object:
        if not isinstance(other, set | frozenset):
            return NotImplemented
        method(self, other)
        return self

    return apply


class TrackedSet(Tracked, set[T]):
    """A set that reports added and removed members to a `Tracker`.

    Args:
      values: The initial members.
      tracker: The `Tracker` that is told of each change, if any.
    """

    def __init__(self, values: Iterable[T] | None = None, tracker: Any = None):
        super().__init__(tracker)
        # Finds the very member that equals a value, and tells when it arrived.
        self._members: dict[T, tuple[T, int]] = {}
        self._clock = 0
        self.update(() if values is None else values)

    def add(self, value: T) -> None:
        self.update([value])

    def update(self, *others: Iterable[T]) -> None:
        self._exchange(others, ())

    def discard(self, value: Any) -> None:
        self._exchange((), [frozenset(value) if isinstance(value, set) else value])

    def remove(self, value: T) -> None:
        if value not in self:
            raise KeyError(value)
        self.discard(value)

    def pop(self) -> T:
        value = set.pop(self)
        self.discard(value)
        return value

    def clear(self) -> None:
        self._exchange((), self)

    def difference_update(self, *others: Iterable[Any]) -> None:
        self._exchange((), itertools.chain(*others))

    def intersection_update(self, *others: Iterable[Any]) -> None:
        self._exchange((), self - self.intersection(*others))

    def symmetric_difference_update(self, other: Iterable[T]) -> None:
        other = other if isinstance(other, set | frozenset) else list(other)
        self._exchange([other], other)

    __ior__ = _in_place(update)
    __isub__ = _in_place(difference_update)
    __iand__ = _in_place(intersection_update)
    __ixor__ = _in_place(symmetric_difference_update)

    def _exchange(self, groups: Iterable[Iterable[T]], unwanted: Iterable[Any]) -> None:
        """Adds the new values in each of `groups`, and removes the `unwanted`, as one change."""
        arrivals: dict[T, tuple[T, int]] = {}
        for group in groups:
            self._clock += 1
            for value in group:
                if value not in self._members:
                    arrivals.setdefault(value, (value, self._clock))
                # The order of a set depends on addresses, so its members all arrive at once.
                self._clock += not isinstance(group, set | frozenset)
        removed = [self._members[value][0] for value in set(unwanted) if value in self._members]
        with self._changing(list(arrivals), removed):
            for value in removed:
                del self._members[value]
                set.discard(self, value)
            self._members.update(arrivals)
            set.update(self, arrivals)

    def __setstate__(self, source: Iterable[T]) -> None:
        if isinstance(source, TrackedSet):
            source = source.__getstate__()
        times = source if isinstance(source, dict) else dict.fromkeys(source, 0)
        self._members = {value: (value, time) for value, time in times.items()}
        self._clock = max(times.values(), default=0)
        set.update(self, times)

    def __getstate__(self) -> dict[T, int]:
        return dict(self._members.values())

    def _named_items(self) -> Iterable[tuple[str, T]]:
        places: dict[tuple[int, int, str], T] = {}
        for value, time in self._members.values():
            if any(isinstance(leaf, Trackable) for leaf in tf.nest.flatten(value)):
                name = str(getattr(value, "name", ""))
                # By length first, so that dense_9 comes before dense_10.
                if places.setdefault((time, len(name), name), value) is not value:
                    raise ValueError(
                        f"A checkpoint cannot tell apart the members named {name!r} that came from "
                        "one set. Name them differently, add them one by one, or use a list."
                    )
        return [(str(index), places[place]) for index, place in enumerate(sorted(places))]


_TRACKED_FORMS: dict[type, type[Tracked]] = {
    collections.OrderedDict: TrackedOrderedDict,
    collections.defaultdict: TrackedDefaultDict,
    dict: TrackedDict,
    list: TrackedList,
    set: TrackedSet,
}


def empty_like(value: object) -> Tracked | None:
    """Returns an empty tracked list, dict or set like `value`. Custom subclasses give None."""
    for plain, tracked in _TRACKED_FORMS.items():
        # The subclasses that are Trackable are ours and the wrappers that a tf.Module makes.
        if type(value) is plain or (isinstance(value, plain) and isinstance(value, Trackable)):
            return tracked(None)
    return None
