"""Tells a setting that the user has changed from one that the run itself has.

A learning rate is a variable, so a checkpoint has its value, which a callback may have lowered. It
therefore also has the value that the program gave. If the program gives that one again, the run
goes on from the checkpoint's. If it gives another, that one holds.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterator, Mapping

from absl import logging

from orbitlite._base.types import Json
from orbitlite.checkpoint import _migrate
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._manifest import Manifest
from orbitlite.checkpoint._optimizer_settings import Setting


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
        settings = dict(self._all())
        values = {name: (one.get(), self._history.latest(name)) for name, one in settings.items()}
        for name, saved in _migrate.hyperparameter_histories(
            path, manifest, config, values
        ).items():
            self._settle(name, settings[name], path, saved)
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
                message = "`%s` was changed, and is %g from now on. %s has %g."
                logging.warning(message, name, wanted, path, saved["value"])
            else:
                message = "`%s` goes on at %g, as the run had changed it. The program gives %g."
                logging.info(message, name, saved["value"], wanted)

    def _all(self) -> Iterator[tuple[str, Setting]]:
        for name, setting in self._contents.settings().items():
            if name not in self._seen:
                self._seen.add(name)
                first = setting.get() if setting.first is None else setting.first
                self._history.see(name, setting.holder, first)
            yield name, setting
