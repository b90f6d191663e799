"""The iterators that a user's own step reads, opened so that they can be saved."""

import re
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from orbitlite._base.host_state import is_stateful
from orbitlite._base.types import Nest
from orbitlite._graph.traced_step import is_beside_step
from orbitlite._input import kinds
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.resuming import Replay, ResumableInput, Verdict
from orbitlite._input.source import InputPosition, ReadOptions
from orbitlite._input.tfdata.source import DatasetSource
from orbitlite._input.user_step.iterator_source import IteratorSource, UnsavableSource
from orbitlite._input.user_step.own_reading import OwnReading
from orbitlite._placement.workers import Workers
from orbitlite._variables import reachable

_ITERATORS = tf.data.Iterator | tf.distribute.DistributedIterator | types.GeneratorType
_OF_STANDARD_RUNNERS = re.compile(r"trainer/_(train|eval)_(iter|dataset)(/.*)?")
_MAX_EARLIER = 100


class OwnIterators(ResumableInput):
    """Opens a `StandardTrainer`'s `train_dataset`, and saves and restores the position in it.

    Until `prepare_to_save` is called, it returns plain `iter(dataset)`s, as Orbit does. A position
    has the `"inputs"`, one for each dataset of the nest, or None if there was no data yet. `"lost"`
    is the cause and the remedy if those are not where training was.

    Attributes:
        is_saved: Whether `prepare_to_save` has been called.
        is_open: Whether the latest iterators are still to be read.
        was_moved: Whether a position has been restored since they were made.
    """

    def __init__(self) -> None:
        self._inputs: list[OwnReading] = []
        super().__init__()
        self.is_saved = self.is_open = self.was_moved = False
        self._data: Nest = None
        self._is_eager = False
        self._opened: list[object] | None = None  # At a restored position, until `open`.
        self._lost: list[str] | None = None

    def use(self, data: Nest) -> None:
        """Makes the next `open` start a new pass over `data`.

        A restarted script makes its earlier swaps again, so a restored position is kept unless
        training has come to it.
        """
        is_same = self._reads(data) and all(
            isinstance(x.source.data, Iterable) for x in self._inputs
        )
        if self.is_saved and self._data is not None:
            with is_beside_step.set_to(True):
                self._replace(is_same)
        self._data, self._opened, self._lost, self.is_open = data, None, None, False
        if not is_same:  # The next pass of an `ArraySource` would start at its cursor.
            self._inputs = []

    def open(self, data: Nest) -> Nest:
        """Returns iterators nested as `data` is: at the restored position, or for a new pass.

        Raises:
            CheckpointError: If `data` cannot continue from the restored position.
        """
        self._data = data
        with is_beside_step.set_to(True):
            self.resume()
            opened = self._opened or [each.open() for each in self._readings()]
        self._opened, self._lost, self.is_open, self.was_moved = None, None, True, False
        return tf.nest.pack_sequence_as(data, opened or [iter(x) for x in tf.nest.flatten(data)])

    def prepare_to_save(self, data: Nest, *, is_traced: bool) -> None:
        """Makes later iterators over `data` savable. `is_traced`: the step is a `tf.function`."""
        if not self.is_saved:
            self._inputs = []
            if self.is_open:
                self._lost = [
                    "this pass over it began before there was a checkpoint manager",
                    "it is too late, but in the next run make the manager before training",
                ]
        self.is_saved, self._is_eager, self._data = True, not is_traced, data
        self._readings()

    def use_policy(self, workers: Workers, replay: Replay, *, restart_input: bool) -> None:
        super().use_policy(workers, replay, restart_input=restart_input)
        self._synchronize()

    def review(self, step: int, last_step: int | None) -> Verdict:
        if self.restored is None:
            return super().review(step, last_step)
        if (last_step is None or last_step > step) and self._is_yet_to_be_swapped():
            self._last_step = last_step
            return Verdict.SAME  # `open` decides, after the hook that may swap it.
        verdict = super().review(step, last_step)
        if last_step is not None and last_step < step:
            self._verdict = Verdict.EARLIER  # The script has yet to come to the restored position.
        return verdict

    def datasets(self) -> list[tf.data.Dataset]:
        sources = (each.source for each in self._inputs)
        return [s.dataset for s in sources if isinstance(s, DatasetSource | IteratorSource)]

    def current_position(self) -> InputPosition:
        positions = [each.position(is_open=self.is_open) for each in self._readings()]
        inputs = None if self._data is None else positions
        return {"inputs": inputs, "lost": self._lost if self.is_open else None}

    def prepare_to_resume(self, position: InputPosition) -> None:
        self._opened, self._lost, self.is_open, self.was_moved = None, None, False, True
        for each, saved in zip(self._readings(), position["inputs"] or (), strict=False):
            each.source.prepare_to_restore(saved)

    def check_position(self, position: InputPosition) -> None:
        if self._data is None:  # A hook may yet set it, and then `move_to` checks.
            return
        if (saved := position["inputs"]) is not None:
            if len(saved) != len(readings := self._readings()):
                raise DataChanged(f"it had {len(saved)} inputs and now has {len(readings)}")
            for each, own in zip(readings, saved, strict=True):
                each.source.check(own)
        if position["lost"]:
            raise PositionLost(*position["lost"])

    def move_to(self, position: InputPosition | None) -> None:
        self._opened, self.is_open = None, False
        if position is not None and position["inputs"] is not None:
            self.check_position(position)
            self._opened = [*map(OwnReading.open, self._readings(), position["inputs"])]
            self.is_open = True
            return
        saved = iter((self.restored and self.restored["inputs"]) or ())
        for each in self._readings():
            each.restart(next(saved, None))

    def _replace(self, is_same: bool) -> None:
        if self.restored is not None and self._verdict is not Verdict.SAME:
            self.replace_data()
        elif is_same:
            self.resume()  # The next pass follows from the restored one.
        else:
            self._retire()
            if len(self._earlier) > _MAX_EARLIER and not self._earlier[-2].is_finished:
                del self._earlier[-2]  # A hook that swaps the data in each loop.

    def _is_yet_to_be_swapped(self) -> bool:
        """Whether the run had replaced this data within a call of `train`, as a hook does."""
        earlier = [used.position for used in self._earlier if not used.is_finished]
        if not any(earlier) or self.restored is None or not self.mismatch_with(self.restored):
            return False
        return any(not isinstance(self.mismatch_with(p), DataChanged) for p in earlier if p)

    def _reads(self, data: Nest) -> bool:
        return [*map(id, tf.nest.flatten(data))] == [id(x.source.data) for x in self._inputs]

    def _readings(self) -> list[OwnReading]:
        if self._data is not None and not self._reads(self._data):
            self._inputs = [*map(self._reading_of, tf.nest.flatten(self._data))]
            self._synchronize()
        return self._inputs

    def _synchronize(self) -> None:
        for each in self._inputs:
            each.synchronize(self.workers)

    def _reading_of(self, data: object) -> OwnReading:
        options = ReadOptions(for_own_step=True, is_eager=self._is_eager)
        needs_source = self.is_saved or not isinstance(data, Iterable)
        kind = (kinds.kind_of(data, options) if needs_source else None) or UnsavableSource
        return OwnReading(kind(data, options), is_saved=self.is_saved)


class IteratorState(OwnIterators):
    """Saves a `tf.data` iterator in a manager's `state`.

    Nothing tells when the program reads from it, so a restore moves it at once, or raises.
    """

    def __init__(self, iterator: tf.data.Iterator) -> None:
        super().__init__()
        iterator.orbitlite_is_listed = True
        self.prepare_to_save(iterator, is_traced=True)
        self.open(iterator)

    def get_state(self) -> dict[str, Any]:
        state, self.is_finished = super().get_state(), False  # Only a final save marks it.
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        try:
            self.open(self._data)
        finally:
            self.restored, self.is_finished, self.is_open = None, False, True


class HeldIterators(OwnIterators):
    """Saves the iterators that a trainer holds itself, in place of a `train_dataset`."""

    def __init__(self, trainer: object) -> None:
        super().__init__()
        self._trainer = weakref.ref(trainer)
        self._late: list[str] | None = None  # The paths of those that training made.
        self.prepare_to_save(self._find(), is_traced=True)

    def before_steps(self) -> None:
        """Moves the iterators to any restored position, or raises `CheckpointError`."""
        if self.was_moved or not self.is_open:
            self.open(self._data)
        self.is_finished = False

    def current_position(self) -> InputPosition:
        if self.is_open and self._late is None:
            found = self._find()
            self._late = [path for path in found if found[path] is not self._data.get(path)]
        position = super().current_position()
        if not self._late:
            return position
        cause = f"the trainer made its iterator `{self._late[0]}` while it trained"
        remedy = "it is too late, but in the next run make it in the trainer's constructor"
        return {**position, "lost": [cause, remedy]}

    def _find(self) -> dict[str, Any]:
        def is_end(value: object) -> bool:
            return isinstance(value, _ITERATORS) or is_stateful(value)  # That saves itself.

        found = reachable.find({"trainer": self._trainer()}, is_end).items()
        own = {path: x for path, x in found if not _OF_STANDARD_RUNNERS.fullmatch(path)}
        unlisted = {p: x for p, x in own.items() if not hasattr(x, "orbitlite_is_listed")}
        return {path: x for path, x in unlisted.items() if isinstance(x, _ITERATORS)}
