"""Saves the state of a user's callback or action that has no `get_state`.

The state is its plain attributes, and what training changes inside the objects that it holds: the
weights of a copy of the model, a random generator, or the attributes of a helper class.
"""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.host_state import Stateful, by_class, is_stateful
from orbitlite._callbacks.attributes import PlainAttributes, has_own_attributes
from orbitlite._callbacks.packing import fingerprint, pack, unpack
from orbitlite._compat.variables import backing_variable, components_of, variables_of
from orbitlite._variables import lazy
from orbitlite._variables.queries import is_sum
from orbitlite.checkpoint._saveable import has_variables
from orbitlite.runner import AbstractEvaluator, AbstractTrainer

# Returns the variables that a checkpoint holds already, or the models and optimizers with them.
RunParts = Callable[[], Iterable[object]]
_Runner = AbstractTrainer | AbstractEvaluator


def states_of_actions(actions: Iterable[object], run_parts: RunParts) -> dict[str, "UserState"]:
    """Returns a `UserState` for each action without `get_state`, by its checkpoint key."""
    named = by_class(filter(has_own_attributes, actions))
    return {f"attributes/{key}": UserState(action, run_parts) for key, action in named.items()}


class UserState(PlainAttributes):
    """Adds the objects that an owner holds, except the variables that `run_parts` returns."""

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
    """A generator of Python's or NumPy's. It is always saved, since it may have no seed."""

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
    """The variables of a layer or module that training has changed, by their index in it."""

    def __init__(self, holder: object, run_parts: RunParts) -> None:
        self._holder = holder.state if isinstance(holder, tf.random.Generator) else holder
        self._run_parts = run_parts
        self._first = {key: fingerprint(value) for key, value in self._values()}

    def get_state(self) -> dict[str, np.ndarray]:
        return {key: v for key, v in self._values() if fingerprint(v) != self._first.get(key)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for key, copies in self._own().items() if state else ():
            if key in state and copies[0].shape.is_compatible_with(state[key].shape):
                for copy in copies:
                    copy.assign(state[key])

    def _values(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((key, np.asarray(copies[0].numpy())) for key, copies in self._own().items())

    def _own(self) -> dict[str, list[tf.Variable]]:
        """Returns the replicas' copies of each variable that this process can read alone."""
        parts = (part for part in self._run_parts() if part is not None)
        theirs = {id(backing_variable(v)) for part in parts for v in variables_of(part)}
        return {
            str(place): list(components_of(variable))
            for place, variable in enumerate(map(backing_variable, variables_of(self._holder)))
            if id(variable) not in theirs and _is_local(variable)
        }


def _objects_in(value: Any, owner: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yields what a container holds at any depth, helpers' attributes included, with its path."""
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
    """Whether `value` is a plain object from the owner's package, and no source of data."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__[:-1]}
    is_source = isinstance(value, Iterable) or hasattr(value, "__getitem__") or is_stateful(value)
    is_own = packages == {type(owner).__module__.partition(".")[0]}
    return is_own and hasattr(value, "__dict__") and not is_source


def _is_local(variable: tf.Variable) -> bool:
    is_summed = isinstance(variable, tf.distribute.DistributedValues) and is_sum(variable)
    is_on_a_mesh = isinstance(variable, tf.experimental.dtensor.DVariable)
    is_readable = not (is_summed or is_on_a_mesh or lazy.is_empty(variable))
    return is_readable and variable.dtype != tf.string
