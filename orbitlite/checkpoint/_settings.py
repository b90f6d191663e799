"""Tells a setting that the user has changed from one that the run itself has.

A learning rate is a variable, so a checkpoint has its value, which a callback may have lowered. It
therefore also has the value that the program gave. If the program gives that one again, the run
goes on from the checkpoint's. If it gives another, that one holds.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterator, Mapping

import numpy as np
from absl import logging

from orbitlite._base.types import Json
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import Mismatch
from orbitlite.checkpoint._manifest import Manifest
from orbitlite.checkpoint._optimizer_settings import Setting

# An optimizer's state starts from these, or is counted in them. It cannot go on under others.
_FIXED = ("initial_accumulator_value", "initial_scale", "gradient_accumulation_steps")


@dataclasses.dataclass
class _History:
    """What this process has given one model's run.

    A script may call `fit`, set the rate, and call `fit` again. Started anew, it does all of that
    again, so each value is compared with the one that it gave at the same turn.

    Attributes:
        turn: How often the settings have been looked at.
        given: For each setting, its new value at each turn that found one.
        found: For each setting, the value that it had before each of those turns but the first.
        left: For each setting, what holds it, and the value that it was last seen with.
    """

    turn: int = 0
    given: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    found: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    left: dict[str, tuple[weakref.ref[object], float]] = dataclasses.field(default_factory=dict)

    def see(self, name: str, holder: object, value: float) -> None:
        if name not in self.given:
            self.given[name], self.found[name] = {"0": value}, {}
        else:
            earlier_holder, left = self.left[name]
            if value != (left if earlier_holder() is holder else self.latest(name)):
                self.given[name][str(self.turn)] = value
                self.found[name][str(self.turn)] = left
        self.left[name] = weakref.ref(holder), value

    def latest(self, name: str) -> float:
        return [*self.given[name].values()][-1]


_histories: weakref.WeakKeyDictionary[object, dict[str, _History]] = weakref.WeakKeyDictionary()


class Settings:
    """Those of a manager's contents that live in variables."""

    def __init__(self, contents: Contents, directory: str) -> None:
        self._contents = contents
        by_folder = _histories.setdefault(contents.subject, collections.defaultdict(_History))
        self._history = by_folder[directory]
        self._seen: set[str] = set()
        self._saved_turns: dict[str, dict[str, float]] = {}  # Some are yet to come in this process.
        self._saved_found: dict[str, dict[str, float]] = {}
        self.note()

    def note(self) -> None:
        """Takes the values that the settings have now for the program's."""
        self._history.turn += 1
        for name, setting in self._contents.settings().items():
            self._history.see(name, setting.holder, setting.get())
            self._seen.add(name)

    def leave(self) -> None:
        """Takes the values that they have now for the run's."""
        for name, setting in self._all():
            self._history.left[name] = weakref.ref(setting.holder), setting.get()

    def go_back(self) -> None:
        """Gives the settings what the script found in them, when it last came to its next turn.

        It has restored a later part of the run, and may now set a rate from the one that it finds.
        """
        for name, setting in self._all():
            found = self._saved_found.get(name, {})
            if later := [turn for turn in found if int(turn) > self._history.turn]:
                setting.set(found[min(later, key=int)])

    def record(self) -> dict[str, Json]:
        """Returns a manifest's `settings`."""
        self.leave()
        return {
            name: {
                "value": self._history.left[name][1],
                "given": self._saved_turns.get(name, {}) | self._history.given[name],
                "found": self._saved_found.get(name, {}) | self._history.found[name],
            }
            for name, _ in self._all()
        }

    def restore(self, path: str, manifest: Manifest, config: Mapping[str, Json] | None) -> None:
        """Gives each setting its value, once the checkpoint's variables are loaded."""
        for name, setting in self._all():
            if manifest.settings is None:
                self._guess(name, setting, path, _changes(manifest.config or {}, config or {}))
            else:
                self._settle(name, setting, path, manifest.settings.get(name))
        self.leave()

    def _settle(self, name: str, setting: Setting, path: str, saved: Json) -> None:
        given, wanted = self._history.given[name], self._history.latest(name)
        before = saved["given"] if saved else {}
        changed = [int(turn) for turn in given if before.get(turn) != given[turn]]
        self._saved_turns[name] = {
            t: v for t, v in before.items() if all(int(t) < c for c in changed)
        }
        found = saved["found"] if saved else {}
        self._saved_found[name] = {t: found[t] for t in self._saved_turns[name] if t in found}
        setting.set(wanted if changed else saved["value"])
        if saved and saved["value"] != wanted:
            if changed:
                _announce(name, saved["value"], wanted, path)
            else:
                message = "`%s` goes on at %g, as the run had changed it. The program gives %g."
                logging.info(message, name, saved["value"], wanted)

    def _guess(self, name: str, setting: Setting, path: str, changes: list[Json]) -> None:
        """An older checkpoint does not say what was given, unless its config does."""
        saved, wanted = setting.get(), self._history.latest(name)
        if saved == wanted:
            return
        numbers = (pair for _, *pair in changes if all(map(_is_number, pair)))
        if any(np.allclose(pair, [saved, wanted], rtol=1e-6, atol=0) for pair in numbers):
            setting.set(wanted)
            _announce(name, saved, wanted, path)
        else:
            logging.warning(
                "`%s` is %g here, but goes on at %g: %s is too old to say whether the run had "
                "changed it. If you have, assign it after the restore, this once.",
                *(name, wanted, saved, path),
            )

    def _all(self) -> Iterator[tuple[str, Setting]]:
        for name, setting in self._contents.settings().items():
            if name not in self._seen:
                self._seen.add(name)
                first = setting.get() if setting.first is None else setting.first
                self._history.see(name, setting.holder, first)
            yield name, setting


def check_optimizers(path: str, saved: Mapping[str, Json], ours: Mapping[str, Json]) -> None:
    """Raises Mismatch if an optimizer has another value of a setting that cannot change."""
    for name, old, new in _changes(saved, ours):
        if name.rpartition("/")[2] in _FIXED:
            raise Mismatch(
                f"`{name}` is {new}, but {path} was trained with {old}, on which the optimizer's "
                "state rests. Nothing was loaded. Set it back, or use a new folder. "
                "`orbitlite.warm_start` loads a model's weights alone."
            )


def differences(saved: Mapping[str, Json], ours: Mapping[str, Json]) -> str:
    """Returns a sentence on the optimizers' settings that have changed, or nothing."""
    found = [f"`{name}` was {old} and is {new}" for name, old, new in _changes(saved, ours)]
    return f" Since that run, {', '.join(found)}." if found else ""


def _changes(old: Mapping[str, Json], new: Mapping[str, Json], prefix: str = "") -> list[Json]:
    """Returns the name and both values of each setting that both have, and that differs."""
    found = []
    for name in filter(new.__contains__, old):
        if isinstance(old[name], Mapping) and isinstance(new[name], Mapping):
            found += _changes(old[name], new[name], f"{prefix}{name}/")
        elif old[name] != new[name]:
            found.append((prefix + name, old[name], new[name]))
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _announce(name: str, saved: float, wanted: float, path: str) -> None:
    logging.warning(
        "`%s` was changed, and is %g from now on. %s has %g.", name, wanted, path, saved
    )
