"""Saves what training has changed in a user's callback or action that has no `get_state`.

A checkpoint holds only how the attributes differ from a record made when training starts. So
`self.best` comes from the checkpoint, while a path, a token or validation data is never written.
"""

import collections
import copy
import dis
import functools
import inspect
import os
import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.host_state import Stateful, by_class, is_stateful
from orbitlite._base.redaction import redact
from orbitlite._callbacks.packing import Unsavable, fingerprint, leaves, pack, unpack
from orbitlite._compat.variables import backing_variable, components_of, variables_of
from orbitlite._variables import lazy
from orbitlite._variables.queries import is_sum
from orbitlite.checkpoint._saveable import has_variables
from orbitlite.runner import AbstractEvaluator, AbstractTrainer

_LIBRARIES = {"keras", "tf_keras", "tensorflow", "orbitlite", *sys.stdlib_module_names}
_SECRET_NAME = re.compile(
    r"(?i)(token|secret|passw(or)?d|credentials?|(api|access|secret|private)[_-]?key|authorization)$"
)
_URL = re.compile(r"https?://")
_SECRET_VALUE = re.compile(r"[^<\[].{7,}")  # An `eos_token` of "<|endoftext|>" is none.

# How one entry of a dict differs from the record. It has the packed `key`, and then one of:
#   "value": the packed value, with "in_place" if the recorded object was changed and not replaced;
#   "entries": the changes inside a dict, likewise with "in_place";
#   "deleted": True.
_Change = dict[str, Any]
# Returns the variables that a checkpoint holds already, or the models and optimizers with them.
RunParts = Callable[[], Iterable[object]]
_Runner = AbstractTrainer | AbstractEvaluator


def has_own_attributes(owner: object) -> bool:
    """Whether `owner` is of a user's class that does not define `get_state` itself."""
    if _is_from_library(type(owner)):
        return False
    get_state = getattr(type(owner), "get_state", None)
    return not is_stateful(owner) or (get_state is not None and _is_from_library(get_state))


def states_of_actions(actions: Iterable[object], run_parts: RunParts) -> dict[str, "UserState"]:
    named = by_class(filter(has_own_attributes, actions))
    return {f"attributes/{key}": UserState(action, run_parts) for key, action in named.items()}


class PlainAttributes:
    """Saves and restores the attributes of `owner` that have changed since this object was built.

    Only data that `pack` supports is saved. Values accepted by `is_state` are saved even unchanged.
    """

    def __init__(self, owner: object, is_state: Callable[[Any], bool] = lambda _: False) -> None:
        self.owner = owner
        self._record = _Baseline(attributes := self.attributes())
        # A URL that the program gives may itself be the key, as a webhook's is.
        given = _strings_in(attributes)
        self._secrets = {text for name, text in given if _is_secret(name, text) or _URL.match(text)}
        # What a checkpoint has held stays in later ones, even if it equals the record. In a second
        # `fit`, the record has the first one's `best`, which a restarted script will not have.
        self._kept: list[_Change] = [
            {"key": name, "value": None} for name, value in attributes.items() if is_state(value)
        ]
        self._has_warned = False

    def get_state(self) -> dict[str, Any]:
        """Returns the changed attributes ("changes") and the unsavable ones' names ("unsaved")."""
        changes, unsaved = self._changes(self.attributes())
        return {key: value for key, value in (("changes", changes), ("unsaved", unsaved)) if value}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Sets `self.owner`'s attributes to their initial values plus the changes in `state`."""
        attributes, wanted = self.attributes(), state.get("changes", [])
        before, (present, unsaved) = dict(attributes), self._changes(attributes)
        self._record.apply(attributes, wanted, present)
        self._kept = _outline([*wanted, *self._kept])
        for name in before.keys() - attributes.keys():
            object.__delattr__(self.owner, name)
        for name, value in attributes.items():
            if name not in before or before[name] is not value:
                object.__setattr__(self.owner, name, value)
        lost = [name for name in state.get("unsaved", ()) if name not in unsaved]
        if lost and not self._has_warned:
            self._has_warned = True
            logging.warning(
                "No checkpoint holds these attributes of %s, so they start afresh: %s. If it does "
                "not make them again by itself, give it `get_state` and `set_state`.",
                *(type(self.owner).__name__, ", ".join(lost)),
            )

    def attributes(self) -> dict[str, Any]:
        """Returns the owner's attributes, except the ones that a library's base classes set."""
        owner, found = self.owner, dict(getattr(self.owner, "__dict__", {}))
        for cls in type(owner).__mro__:
            slots = [name for name, v in vars(cls).items() if inspect.ismemberdescriptor(v)]
            found |= {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
        theirs = set().union(*map(_names_set_by, filter(_is_from_library, type(owner).__mro__)))
        return {name: value for name, value in found.items() if name not in theirs}

    def _changes(self, attributes: dict[str, Any]) -> tuple[list[_Change], list[str]]:
        changes, unsaved = [], []
        found = (*_strings_in(attributes), *os.environ.items())
        self._secrets |= {text for name, text in found if _is_secret(name, text)}
        for change in self._record.changes(attributes, self._kept):
            if "orbitlite" not in _packages_of(attributes.get(change["key"])):  # A Controller, say.
                changes += (savable := self._savable([change]))
                if _outline(savable) != _outline([change]):
                    unsaved.append(change["key"])
        if unsaved:  # A flag may say that such an object has been made, as `is_open` does.
            unsaved += [c["key"] for c in changes if isinstance(c.get("value"), bool)]
            changes = [c for c in changes if not isinstance(c.get("value"), bool)]
        return changes, unsaved

    def _savable(self, changes: list[_Change]) -> list[_Change]:
        """Drops attribute changes that contain a secret, or an object that `pack` cannot store."""

        def is_refused(name: object, leaf: object) -> bool:
            if not isinstance(leaf, str):
                return isinstance(leaf, Unsavable)
            has_secret = any(secret in leaf for secret in self._secrets)
            return has_secret or _is_secret(name, leaf) or redact(leaf) != leaf

        savable = []
        for change in changes:
            found = (*leaves(change["key"]), *leaves(change.get("value")))
            if not any(is_refused(change["key"], leaf) for leaf in found):
                inner = {"entries": self._savable(change["entries"])} if "entries" in change else {}
                savable.append(change | inner)
        return savable


class UserState(PlainAttributes):
    """Saves a user's callback or action: its attributes, RNGs, helper objects and variables.

    Variables of the objects that `run_parts` returns are skipped, as the checkpoint has them.
    """

    def __init__(
        self, owner: object, run_parts: RunParts, is_state: Callable[[Any], bool] = lambda _: False
    ) -> None:
        super().__init__(owner, is_state)
        self._held: dict[str, Stateful] = {}
        for path, value in _objects_in(self.attributes(), owner, {id(owner)}):
            if isinstance(value, random.SystemRandom):  # It has no state.
                continue
            if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                self._held[path] = _RandomState(value)
            elif has_variables(value) and not isinstance(value, _Runner):
                self._held[path] = _Variables(value, run_parts)
            elif _is_helper(value, owner):
                self._held[path] = PlainAttributes(value)

    def get_state(self) -> dict[str, Any]:
        held = {path: state for path, each in self._held.items() if (state := each.get_state())}
        return super().get_state() | ({"held": held} if held else {})

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        for path, each in self._held.items():
            each.set_state(state.get("held", {}).get(path, {}))


class _RandomState:
    """Saves a Python or NumPy generator, even if unchanged: a restart may seed it differently."""

    def __init__(self, generator: Any) -> None:
        self._key = type(generator).__name__
        self._get: Callable[[], object]
        self._set: Callable[[Any], object]
        if isinstance(generator, random.Random):
            self._get, self._set = generator.getstate, generator.setstate
        elif isinstance(generator, np.random.RandomState):
            self._get, self._set = lambda: generator.get_state(legacy=False), generator.set_state
        else:
            self._get = lambda: generator.bit_generator.state
            self._set = functools.partial(setattr, generator.bit_generator, "state")

    def get_state(self) -> dict[str, Any]:
        return {self._key: pack(self._get())}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if self._key in state:
            self._set(unpack(state[self._key]))


class _Variables:
    """Saves the changed variables of a callback's or action's layer, keyed by their order in it."""

    def __init__(self, holder: object, run_parts: RunParts) -> None:
        self._holder = holder.state if isinstance(holder, tf.random.Generator) else holder
        self._run_parts = run_parts
        self._first = {key: fingerprint(value) for key, value in self._values()}

    def _values(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((key, np.asarray(copies[0].numpy())) for key, copies in self._own().items())

    def get_state(self) -> dict[str, np.ndarray]:
        return {key: v for key, v in self._values() if fingerprint(v) != self._first.get(key)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for key, copies in self._own().items() if state else ():
            if key in state and copies[0].shape.is_compatible_with(state[key].shape):
                for replica in copies:
                    replica.assign(state[key])

    def _own(self) -> dict[str, list[tf.Variable]]:
        """Returns each variable's per-replica copies, if readable here and not saved elsewhere."""
        parts = (part for part in self._run_parts() if part is not None)
        theirs = {id(backing_variable(v)) for part in parts for v in variables_of(part)}
        return {
            str(place): list(components_of(variable))
            for place, variable in enumerate(map(backing_variable, variables_of(self._holder)))
            if id(variable) not in theirs and _is_local(variable)
        }


class _Baseline:
    """The value of a callback's or action's attribute when training started, to diff against.

    Dicts are diffed per entry, so a changed counter does not get the settings beside it saved.
    In the methods, `kept` lists keys that an earlier checkpoint held, which must be saved again.
    """

    def __init__(self, value: Any, parents: tuple[int, ...] = ()) -> None:
        self.value = value
        self.entries: dict[Any, _Baseline] | None = None
        is_standard = type(value).__module__ in ("builtins", "collections")
        if isinstance(value, dict) and is_standard and id(value) not in parents:
            self.entries = {key: _Baseline(v, (*parents, id(value))) for key, v in value.items()}
        else:
            self.packed = pack(value, copy_large=False)
            self.fingerprint = fingerprint(self.packed)

    def changes(self, now: Mapping[Any, Any], kept: Collection[_Change]) -> list[_Change]:
        """Diffs the dict `now` against the baseline. Keys in `kept` are listed even if equal."""
        records, always = self.entries or {}, _by_key(kept)
        gone = [key for key in {**records, **always} if key not in now]
        found: list[_Change] = [{"key": pack(key), "deleted": True} for key in gone]
        for key, value in now.items():
            record = records.get(key)
            change = record.change(value, always.get(key)) if record else {"value": pack(value)}
            if change:
                in_place = record is not None and value is record.value
                found.append({"key": pack(key), "in_place": in_place, **change})
        return found

    def apply(self, now: Any, wanted: list[_Change], present: list[_Change]) -> None:
        """Edits the dict `now` so that its diff from the baseline, `present`, becomes `wanted`."""
        records, targets, undone = self.entries or {}, _by_key(wanted), _by_key(present)
        for key in undone.keys() - targets.keys():
            if key in records:
                now[key] = records[key].reset()
            else:
                now.pop(key, None)
        for key, change in targets.items():
            record = records.get(key) or _Baseline(None)
            if "deleted" in change:
                now.pop(key, None)
            elif "entries" in change:
                now[key] = record.with_entries(now.get(key), change)
            elif key not in now or not _has_fingerprint(now[key], fingerprint(change["value"])):
                value = unpack(change["value"])
                now[key] = _refilled(record.value, value) if change["in_place"] else value

    def change(self, value: Any, kept: _Change | None) -> _Change | None:
        """Returns how `value` differs from the baseline, or None if it is equal and not `kept`."""
        is_whole = kept is not None and "entries" not in kept
        if self.entries is None:
            is_same = not kept and _has_fingerprint(value, self.fingerprint)
            return None if is_same else {"value": pack(value)}
        if is_whole or type(value) is not type(self.value):
            return {"value": pack(value)}
        entries = self.changes(value, kept["entries"] if kept else ())
        return {"entries": entries} if entries else None

    def with_entries(self, now: Any, change: _Change) -> Any:
        """Returns the baseline dict plus `change["entries"]`, reusing `now` if of the same type."""
        if self.entries is None:  # The program has made something else of it since.
            now = {}
        elif change["in_place"]:
            now = self.value
        elif now is self.value or type(now) is not type(self.value):
            now = copy.copy(self.value)
        found = self.changes(now, ())
        present = [c for c in found if Unsavable not in map(type, leaves(c.get("value")))]
        self.apply(now, change["entries"], present)
        return now

    def reset(self) -> Any:
        """Returns the attribute's original object, with in-place changes to it reverted."""
        if self.entries is not None:
            return self.with_entries(None, {"entries": [], "in_place": True})
        is_intact = _has_fingerprint(self.value, self.fingerprint)
        return self.value if is_intact else _refilled(self.value, unpack(self.packed))


def _has_fingerprint(value: Any, expected: object) -> bool:
    return fingerprint(pack(value, copy_large=False)) == expected


def _by_key(changes: Iterable[_Change]) -> dict[Any, _Change]:
    return {unpack(change["key"]): change for change in changes}


def _outline(changes: list[_Change]) -> list[_Change]:
    """Returns `changes` without their values. If a key occurs twice, only its first is kept."""
    return [
        {"key": change["key"]}
        | ({"entries": _outline(change["entries"])} if "entries" in change else {"value": None})
        for change in _by_key(reversed(changes)).values()
    ]


def _refilled(container: Any, value: Any) -> Any:
    """Overwrites `container` in place so aliases see `value`. If it cannot, returns `value`."""
    if type(container) is not type(value):
        return value
    if isinstance(value, np.ndarray):
        is_alike = (container.shape, container.dtype) == (value.shape, value.dtype)
        if not (is_alike and container.flags.writeable):
            return value
        container[...] = value
    elif isinstance(value, list | collections.deque):
        container.clear()
        container.extend(value)
    elif isinstance(value, set | dict):
        container.clear()
        container.update(value)
    else:
        return value
    return container


def _strings_in(values: dict[Any, Any], depth: int = 8) -> Iterator[tuple[object, str]]:
    for key, value in values.items():
        if type(value) is str:
            yield key, value
        elif isinstance(value, dict) and depth:
            yield from _strings_in(value, depth - 1)


def _is_secret(name: object, value: str) -> bool:
    is_named = isinstance(name, str) and name != value and _SECRET_NAME.search(name)
    return bool(is_named and _SECRET_VALUE.match(value))


def _packages_of(value: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__[:-1]}


def _is_from_library(definition: object) -> bool:
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES


@functools.cache
def _names_set_by(cls: type) -> frozenset[str]:
    members = (m.fset if isinstance(m, property) else m for m in vars(cls).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    code = (op for one in filter(inspect.isfunction, functions) for op in dis.get_instructions(one))
    return frozenset(op.argval for op in code if op.opname == "STORE_ATTR")


def _objects_in(value: Any, owner: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields `(path, object)` for objects nested in `value`, bar numbers, text and containers."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str | bytes | int | float | np.ndarray) or id(item) in seen:
            continue
        seen.add(id(item))
        inner: object = item if isinstance(item, dict | list | tuple) else ()
        if inner is not item:
            yield f"{key}", item
            inner = vars(item) if _is_helper(item, owner) else ()
        yield from ((f"{key}/{path}", found) for path, found in _objects_in(inner, owner, seen))


def _is_helper(value: object, owner: object) -> bool:
    """Whether `value`'s class is from `owner`'s package, and is no container or `Stateful`."""
    is_source = isinstance(value, Iterable) or hasattr(value, "__getitem__") or is_stateful(value)
    is_own = _packages_of(value) == {type(owner).__module__.partition(".")[0]}
    return is_own and hasattr(value, "__dict__") and not is_source


def _is_local(variable: tf.Variable) -> bool:
    is_summed = isinstance(variable, tf.distribute.DistributedValues) and is_sum(variable)
    is_on_a_mesh = isinstance(variable, tf.experimental.dtensor.DVariable)
    is_readable = not (is_summed or is_on_a_mesh or lazy.is_empty(variable))
    return is_readable and variable.dtype != tf.string
