"""Keeps up-to-date lists of the values, such as variables, nested in an object's attributes."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from orbitlite._compat.patches import PerThread
from orbitlite.state._containers import Tracked, empty_like

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

_open_scopes = PerThread(0)


class DoNotTrackScope(contextlib.ContextDecorator):
    """A context that turns tracking off for this thread. It can be nested."""

    def __enter__(self) -> None:
        _open_scopes.value += 1

    def __exit__(self, *exc_info: object) -> None:
        _open_scopes.value -= 1


DotNotTrackScope = DoNotTrackScope  # As Keras spells it.


def is_tracking_enabled() -> bool:
    """Whether this thread is outside every `DoNotTrackScope`."""
    return not _open_scopes.value


def no_automatic_dependency_tracking(fn: _F) -> _F:
    """Decorator that runs `fn` inside a `DoNotTrackScope`, so that a `Tracker` adds nothing."""
    return DoNotTrackScope()(fn)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """A value or container in a `Tracker`'s reference graph. Pickles name it and its fields."""

    value: object  # Holding it keeps its `id` from being reused.
    stores: tuple[str, ...] = ()  # The names of the stores that list it.
    # How many references it has to each other node.
    held: dict["Node", int] = dataclasses.field(default_factory=dict)
    references: int = 0  # How many references all nodes have to it.

    def hold(self, node: "Node") -> None:
        self.held[node] = self.held.get(node, 0) + 1
        node.references += 1

    def release(self, nodes: Iterable["Node"]) -> set["Node"]:
        """Drops a reference to each of `nodes`. Returns all nodes this cuts off from the root."""
        released = []
        for node in nodes:
            if node in self.held:
                self.held[node] -= 1
                if not self.held[node]:
                    del self.held[node]
                node.references -= 1
                released.append(node)

        # Counts alone would keep a cycle alive. Only what lies below a dropped reference can have
        # become garbage, and it has unless a reference from elsewhere still leads to it.
        suspects = reachable(released)
        internal: collections.Counter[Node] = collections.Counter()
        for node in suspects:
            internal.update(node.held)
        garbage = suspects - reachable(n for n in suspects if n.references > internal[n])
        for node in garbage:
            for child, count in node.held.items():
                child.references -= count
        return garbage


def reachable(starts: Iterable[Node]) -> set[Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        for child in pending.pop().held:
            if child not in found:
                found.add(child)
                pending.append(child)
    return found


class Ledger:
    """The base of `Tracker`: counts references, to tell when the tracked object loses a value.

    That object is the "owner". Its containers report changes through `adopt` and `changing`.
    """

    def __init__(self, config: Mapping[str, tuple[Callable[[Any], bool], list[Any]]]):
        self.config = config
        self.stored_ids: dict[str, set[int]] = {name: set() for name in config}
        self.locked, self._lock_message = False, ""
        self._owner = Node(None)  # The root, which holds the values of the owner's attributes.
        self._nodes: dict[int, Node] = {}  # All other nodes, by the `id` of their values.
        self._unplaced: set[Node] = set()  # Adopted containers that are not yet put anywhere.
        for name, (_, store) in config.items():
            for value in store:
                self._enlist(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "stored_ids": None, "_nodes": list(self._nodes.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copies have new ids, and copied containers arrive without a tracker.
        vars(self).update(state, stored_ids={name: set() for name in state["config"]}, _nodes={})
        for node in state["_nodes"]:
            self._register(node)

    def adopt(self, container: Tracked) -> None:
        """Keeps a new container tracked until it is put in an attribute or another container."""
        self._register(node := Node(container))
        self._owner.hold(node)
        self._unplaced.add(node)

    @contextlib.contextmanager
    def changing(
        self, container: Tracked | None, added: Sequence[_T], removed: Sequence[object] = ()
    ) -> Iterator[list[_T]]:
        """Context manager around a change to `container`, or with None to the owner's attributes.

        Yields the tracked forms of `added`, and updates the stores unless the block raises.
        """
        holder = self._owner if container is None else self._nodes.get(id(container))
        if holder is None:  # The owner no longer reaches this container.
            yield list(added)
            return
        new: list[tuple[Node, Sequence[object]]] = []
        if is_tracking_enabled():
            wrapped: dict[int, object] = {}
            added = [self._wrap(value, wrapped) for value in added]
            new = self._discover(added)
            if self.locked and any(node.stores for node, _ in new):
                raise ValueError(self._lock_message)
        yield list(added)
        for node, _ in new:
            self._register(node)
            for name in node.stores:
                self.config[name][1].append(node.value)
        for node, contents in [(holder, added), *new]:
            self._hold(node, contents)
        if removed:
            self._release(holder, removed)

    def _store_for(self, value: object) -> str | None:
        return next((name for name, (accepts, _) in self.config.items() if accepts(value)), None)

    def _wrap(self, value: object, wrapped: dict[int, object]) -> Any:
        """Returns `value` with tracked containers in place of plain ones, at any depth."""
        if not isinstance(value, list | dict | set | tuple) or id(value) in self._nodes:
            return value
        if id(value) in wrapped:
            return wrapped[id(value)]
        if self._store_for(value) is not None:
            return value
        if isinstance(value, tuple):
            items = [self._wrap(item, wrapped) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            # Not the class's own constructor, whose arguments can be anything.
            return tuple.__new__(value.__class__, items)
        ours = isinstance(value, Tracked) and value.tracker in (None, self)
        container: Any = value if ours else empty_like(value)
        if container is None:
            return value
        wrapped[id(value)] = container  # Before its items, one of which may be itself.
        # This tells no tracker. A set needs no more: what can be hashed holds no list, dict or set.
        container.__setstate__(value)
        if isinstance(value, list):
            container.__setstate__([self._wrap(item, wrapped) for item in value])
        elif isinstance(value, dict):
            container.__setstate__({key: self._wrap(item, wrapped) for key, item in value.items()})
        return container

    def _discover(self, values: Sequence[object]) -> list[tuple[Node, Sequence[object]]]:
        """Returns `(Node, items)` for each untracked container or storable value in `values`."""
        new: dict[int, tuple[Node, Sequence[object]]] = {}
        pending = list(reversed(values))
        while pending:
            value = pending.pop()
            if id(value) in self._nodes or id(value) in new:
                continue
            if (name := self._store_for(value)) is not None:
                new[id(value)] = Node(value, (name,)), ()
            elif isinstance(value, list | dict | set | tuple | frozenset):
                contents = list(value.values() if isinstance(value, dict) else value)
                pending += reversed(contents)
                if not isinstance(value, tuple | frozenset):
                    new[id(value)] = Node(value), contents
        return list(new.values())

    def _nodes_in(self, values: Iterable[object]) -> Iterator[Node]:
        for value in values:
            if id(value) in self._nodes:
                yield self._nodes[id(value)]
            elif isinstance(value, tuple | frozenset):
                # Tuples have no node: a `tf.Module` keeps a proxy in place of the one it is given.
                yield from self._nodes_in(value)

    def _register(self, node: Node) -> None:
        self._nodes[id(node.value)] = node
        for name in node.stores:
            self.stored_ids[name].add(id(node.value))
        if isinstance(node.value, Tracked) and not node.stores and node.value.tracker is None:
            node.value.tracker = self

    def _enlist(self, name: str, value: object) -> None:
        """Records that the tracked object holds `value`, and that `config[name]` lists it."""
        node = self._nodes.get(id(value)) or Node(value)
        if name not in node.stores:
            node.stores += (name,)
        self._register(node)
        self._owner.hold(node)

    def _hold(self, holder: Node, values: Sequence[object]) -> None:
        for node in self._nodes_in(values):
            holder.hold(node)
            if node in self._unplaced and holder not in reachable([node]):
                self._unplaced.remove(node)
                self._owner.release([node])

    def _release(self, holder: Node, values: Sequence[object]) -> None:
        """Drops `holder`'s reference to each value. Values held nowhere else leave all lists."""
        garbage = holder.release(self._nodes_in(values))
        self._unplaced -= garbage
        for node in garbage:
            del self._nodes[id(node.value)]
        for name, (_, store) in self.config.items():
            gone = {id(node.value) for node in garbage if name in node.stores}
            self.stored_ids[name] -= gone
            # From the end first, so that emptying a list with `pop` is linear overall.
            while store and id(store[-1]) in gone:
                gone.remove(id(store.pop()))
            if gone:
                store[:] = [value for value in store if id(value) not in gone]


class Tracker(Ledger):
    """Keeps lists ("stores") of the values that an owner object's attributes hold, at any depth.

    The owner calls `value = tracker.track(value)` in `__setattr__`, then `untrack(old)` for the
    value that it replaces or deletes. A store lists each value once, in order of arrival, for as
    long as any reference to it remains. A value goes into the first store that accepts it.

    Lists, dicts and sets come back as tracked copies, so change the attribute, not the original.
    Tuples keep their type, an `OrderedDict` its methods and a `defaultdict` its factory. Other
    subclasses, such as `Counter`, are kept, and only their initial contents are tracked.

    Tracked containers compare, copy and pickle like built-in ones, and work with `json`, `tf.nest`,
    `tf.function` and `tf.train.Checkpoint`, which refuses same-named members of one set because it
    could swap them. A deep copy of an owner tracks into its own stores. Adding takes amortised
    constant time, and a removal at most linear time.

    Examples:
      >>> variables = []
      >>> stores = {"variables": (lambda x: isinstance(x, tf.Variable), variables)}
      >>> blocks = orbitlite.state.Tracker(stores).track({"first": [tf.Variable(1.0)]})
      >>> blocks["first"].append(tf.Variable(2.0))
      >>> len(variables)
      2
      >>> blocks.clear()
      >>> variables
      []

    Attributes:
      config: For each store's name, its predicate and its list.
      stored_ids: For each store's name, the `id`s of the values in it.
      locked: Whether new values are refused.
    """

    def track(self, value: _T) -> _T:
        """Tracks `value` and all inside it, and returns what the owner should keep in its place."""
        with self.changing(None, [value]) as (tracked,):
            return tracked

    def untrack(self, value: object) -> None:
        """Undoes one `track` that returned `value`, or one `add_to_store`."""
        self._release(self._owner, [value])

    def add_to_store(self, name: str, value: object) -> None:
        """Appends `value` to the list `config[name]`, even if that store's predicate rejects it."""
        if name not in self.config:
            raise ValueError(f"There is no store {name!r}. Use one of {list(self.config)}.")
        if id(value) not in self.stored_ids[name]:
            if self.locked:
                raise ValueError(self._lock_message)
            self.config[name][1].append(value)
        self._enlist(name, value)

    def lock(self, message: str = "The tracker is locked. Call unlock() to add to it.") -> None:
        """From now on, tracking anything new raises `ValueError(message)` and changes nothing."""
        self.locked, self._lock_message = True, message

    def unlock(self) -> None:
        """Undoes `lock`."""
        self.locked = False
