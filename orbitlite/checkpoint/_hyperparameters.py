"""Hyperparameters on resume: tells a value that the user changed from one that the run changed.

A learning rate is a variable, so a checkpoint has its value, which a callback may have lowered. The
checkpoint therefore also records the value that the program gave. If the program gives the same
value again, the run resumes with the checkpoint's. If it gives another, the new value wins.
Constants cannot change during a run, so those and the config are only compared.
"""

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.redaction import hide_resolved, redact_config
from orbitlite._base.types import Json
from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite._variables import lazy
from orbitlite.checkpoint import _private
from orbitlite.checkpoint._errors import Mismatch

# An optimizer's state starts from these, or is counted in them, so a run cannot change them.
_FIXED = ("initial_accumulator_value", "initial_scale", "gradient_accumulation_steps")


class Hyperparameter(NamedTuple):
    """A scalar, such as the learning rate, that a program sets and a callback may change."""

    holder: object  # The optimizer or the variable that the scalar belongs to.
    get: Callable[[], float]
    set: Callable[[float], object]
    first: float | None = None  # Its value before the first step, if only tracing revealed it.

    @classmethod
    def in_variable(cls, variable: tf.Variable) -> Self:
        return cls(variable, lambda: float(lazy.value_of(variable).numpy()), variable.assign)


def in_variables(optimizer: Any) -> Iterator[tuple[str, Hyperparameter]]:
    """Yields the name and accessors of each optimizer hyperparameter that is a scalar variable."""
    for prefix, member in _named_members(optimizer):
        for name, value in _private.hyperparameters_of(member).items():
            if is_variable(value) and not len(value.shape):
                wrapped = Hyperparameter.in_variable(backing_variable(value))
                yield prefix + name, wrapped._replace(holder=member)
            # A legacy optimizer's numbers become variables when it is built.
            elif isinstance(value, int | float) and (set_ := _private.legacy_setter(member, name)):
                get = functools.partial(float, np.float32(value))
                yield prefix + name, Hyperparameter(member, get, set_)


def constants_of(optimizer: Any) -> dict[str, Json]:
    """Returns an optimizer's class, and its hyperparameters that are plain numbers."""
    found: dict[str, Json] = {"class": type(optimizer).__name__}
    for prefix, member in _named_members(optimizer):
        if member is not optimizer:
            found[f"{prefix or 'inner/'}class"] = type(member).__name__
        found |= {
            prefix + name: value
            for name, value in vars(member).items()
            if isinstance(value, int | float | None) and name[0] != "_" and name != "built"
        }
        if (initial := _private.legacy_initial_accumulator(member)) is not None:
            found[f"{prefix}initial_accumulator_value"] = float(initial)
    if optimizers.unwrapped(optimizer) is not optimizer and getattr(optimizer, "dynamic", True):
        found["initial_scale"] = float(optimizer.initial_scale)
    return found


def _named_members(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for index, member in enumerate(optimizers.members(optimizer)):
        yield ("" if member is optimizers.unwrapped(optimizer) else f"{index}/"), member


@dataclasses.dataclass
class _History:
    """The hyperparameters that this process has given to one model's run.

    A script may call `fit`, set the rate, and call `fit` again. On restart it repeats all of those
    calls, so each value is compared with the one that the script set at the same point before.

    Attributes:
        turn: How many times `note_program_values` has run. It identifies a point in the script.
        given: For each hyperparameter, its new value at each turn that found one.
        found: For each hyperparameter, its value just before each of those turns but the first.
        last: For each hyperparameter, the optimizer or variable that has it, and its last value.
    """

    turn: int = 0
    given: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    found: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    last: dict[str, tuple[weakref.ref[object], float]] = dataclasses.field(default_factory=dict)

    def note_given(self, name: str, holder: object, value: float) -> None:
        if name not in self.given:
            self.given[name], self.found[name] = {"0": value}, {}
        else:
            last_holder, last = self.last[name]
            if value != (last if last_holder() is holder else self.latest(name)):
                self.given[name][str(self.turn)] = value
                self.found[name][str(self.turn)] = last
        self.last[name] = weakref.ref(holder), value

    def latest(self, name: str) -> float:
        return [*self.given[name].values()][-1]


_histories: weakref.WeakKeyDictionary[object, dict[str, _History]] = weakref.WeakKeyDictionary()


class HyperparameterReplay:
    """Decides on restore whether each hyperparameter takes the program's value or the saved one.

    The value in the user's script wins only if it was edited since the save. `find` returns the
    hyperparameters by name. Managers of one `model` and `directory` share a history of such values.
    """

    def __init__(
        self, find: Callable[[], Mapping[str, Hyperparameter]], model: object, directory: str
    ) -> None:
        self._find = find
        self._history = _histories.setdefault(model, collections.defaultdict(_History))[directory]
        self._seen: set[str] = set()
        self._saved_given: dict[str, dict[str, float]] = {}  # Some turns are yet to come.
        self._saved_found: dict[str, dict[str, float]] = {}
        self.note_program_values()

    def note_program_values(self) -> None:
        """Records the hyperparameters' current values as set by the program, not by training."""
        self._history.turn += 1
        for name, setting in self._find().items():
            self._history.note_given(name, setting.holder, setting.get())
            self._seen.add(name)

    def note_run_values(self) -> None:
        """Records the hyperparameters' current values as set by training, not by the program."""
        for name, setting in self._all().items():
            self._history.last[name] = weakref.ref(setting.holder), setting.get()

    def rewind_hyperparameters(self) -> None:
        """Sets each hyperparameter to its value after this `fit` call in the interrupted run.

        A restarted script with several `fit` calls may have restored a later call's checkpoint, and
        may compute its next learning rate from the current one.
        """
        for name, setting in self._all().items():
            found = self._saved_found.get(name, {})
            if later := [turn for turn in found if int(turn) > self._history.turn]:
                setting.set(found[min(later, key=int)])

    def values(self) -> dict[str, tuple[float, float]]:
        """Returns each hyperparameter's current value, and the last one that the program gave."""
        return {name: (one.get(), self._history.latest(name)) for name, one in self._all().items()}

    def to_json(self) -> dict[str, Json]:
        self.note_run_values()
        return {
            name: {
                "value": self._history.last[name][1],
                "given": self._saved_given.get(name, {}) | self._history.given[name],
                "found": self._saved_found.get(name, {}) | self._history.found[name],
            }
            for name in self._all()
        }

    def restore(self, path: str, histories: Mapping[str, Json]) -> None:
        """Sets each hyperparameter to its saved value, unless the program now gives a new one."""
        settings = self._all()
        for name, saved in histories.items():
            given, wanted = self._history.given[name], self._history.latest(name)
            before, found = (saved["given"], saved["found"]) if saved else ({}, {})
            changed = [int(turn) for turn in given if before.get(turn) != given[turn]]
            valid = [turn for turn in before if all(int(turn) < change for change in changed)]
            self._saved_given[name] = {turn: before[turn] for turn in valid}
            self._saved_found[name] = {turn: found[turn] for turn in valid if turn in found}
            settings[name].set(wanted if changed else saved["value"])
            if not saved or saved["value"] == wanted:
                continue
            if changed:
                message = "`%s` was changed, and is %g from now on. %s has %g."
                logging.warning(message, name, wanted, path, saved["value"])
            else:
                message = "`%s` goes on at %g, as the run had changed it. The program gives %g."
                logging.info(message, name, saved["value"], wanted)
        self.note_run_values()

    def _all(self) -> Mapping[str, Hyperparameter]:
        for name, setting in (settings := self._find()).items():
            if name not in self._seen:
                self._seen.add(name)
                first = setting.get() if setting.first is None else setting.first
                self._history.note_given(name, setting.holder, first)
        return settings


def changed_values(old: Mapping[str, Json], new: Mapping[str, Json]) -> dict[str, Json]:
    """Maps each key path (`a/b`) that both nested dicts have to `(old, new)`, if those differ."""
    before, after = dict(_flattened(old, "/")), dict(_flattened(new, "/"))
    return {k: (was, after[k]) for k, was in before.items() if k in after and after[k] != was}


def log_config_changes(old: Mapping[str, Json], new: Mapping[str, Json]) -> None:
    """Warns of the settings that differ between two configs, and shows no credentials."""
    old, new = redact_config(old), redact_config(new)
    before, after = (
        {key: repr(value) for key, value in _flattened(config, ".")}
        for config in (hide_resolved(old, new), new)
    )
    changes = [
        f"{key}: {before.get(key, 'not set')} -> {after.get(key, 'not set')}"
        for key in {**before, **after}
        if before.get(key, "None") != after.get(key, "None")
    ]
    if changes:
        logging.warning("The config differs from the checkpoint's. %s.", "; ".join(changes))


def check_optimizers(path: str, saved: Mapping[str, Json], live: Mapping[str, Json]) -> str:
    """Returns a sentence that lists the optimizers' changed arguments, or "" if there are none.

    Raises:
        Mismatch: If the saved slots depend on one of the changed arguments.
    """
    found = []
    for name, (old, new) in changed_values(saved, live).items():
        if name.rpartition("/")[2] in _FIXED:
            raise Mismatch(
                f"`{name}` is {new}, but {path} was trained with {old}, on which the optimizer's "
                "state rests. Nothing was loaded. Set it back, or use a new folder. "
                "`orbitlite.warm_start` loads a model's weights alone."
            )
        found.append(f"`{name}` was {old} and is {new}")
    return f" Since that run, {', '.join(found)}." if found else ""


def _flattened(nest: Mapping[str, Json], separator: str) -> Iterator[tuple[str, Json]]:
    for name, value in nest.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}{separator}{k}", v) for k, v in _flattened(value, separator))
        else:
            yield name, value
