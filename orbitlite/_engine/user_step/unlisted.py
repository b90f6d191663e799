"""Saves the variables that training changes though the manager's `state` does not list them."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base.errors import CheckpointError
from orbitlite._base.types import Json
from orbitlite._compat.variables import backing_variable, components_of, stored_variable
from orbitlite._engine.exact_resume import saved_values_hold
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input import fingerprints
from orbitlite._variables import lazy
from orbitlite._variables.queries import bytes_of, is_metric_state

_SMALL_BYTES = 4096
_MAX_UNCHANGED_BYTES = 32 << 20  # What a checkpoint spends on values that may have been random.


class _Record(NamedTuple):
    """What a checkpoint holds of one variable."""

    kind: str  # Its name without numbers, its dtype and its shape.
    path: str | None  # The way to it from the trainer, if there is one.
    is_late: bool  # Whether it came to light only during training.
    is_used: bool  # Whether the step was seen to use it.
    is_setting: bool  # Whether it is a scalar float that the step reads and only the host writes.
    first: str | None  # The hash of the value that the program gave it.
    values: list[tf.Tensor] | None  # One, or one for each replica. None if it has not changed.
    unchanged: tf.Tensor | None = None  # Its value if it has not changed, and there was room.


@dataclasses.dataclass
class _Watched:
    variable: weakref.ref[tf.Variable]
    kind: str
    path: str | None
    is_late: bool
    first: str | None = None
    initial: tf.Tensor | None = None  # Of a small variable, for going back to an early checkpoint.
    is_used: bool = False
    is_read: bool = False  # By a traced function.
    is_written: bool = False

    @property
    def name(self) -> str:
        return f"`{self.path}`" if self.path else self.kind


class UnlistedVariables:
    """Saves and restores the variables that a trainer reaches, creates or captures.

    A restore comes before the step has run or been traced. So it sets at once the variables that
    `reachable` finds, by their paths. The others, such as slots that the first step creates, are
    set as they come to light, by their names and order. Of the variables that training has not
    changed only the smallest are stored, so a frozen teacher costs little space.

    Args:
        reachable: Returns variables by their paths.
        listed: Returns the variables that are saved elsewhere.
        on_loss: Is called with the cause and the remedy if a saved value cannot be restored.
    """

    def __init__(
        self,
        reachable: Callable[[], Mapping[str, Any]],
        listed: Callable[[], Iterable[Any]],
        on_loss: Callable[[str], None],
    ) -> None:
        self._reachable, self._listed, self._on_loss = reachable, listed, on_loss
        self._watched: dict[int, _Watched] = {}
        self._waiting: list[_Record] = []  # Restored, but their variables have not been seen yet.
        self._due: list[tuple[_Watched, _Record]] = []
        self._lacks_paths = False

    def watch_reachable(self) -> None:
        """Records the initial values of the reachable variables. Call it before a restore."""
        listed = self._listed_ids()
        for path, variable in self._by_path().items():
            if watched := self._add(variable, path):
                watched.first = None if id(variable) in listed else self._note_first(watched)

    # While the step is traced or runs.

    def note_created(self, variable: tf.Variable) -> None:
        if watched := self._add(variable):
            # A scalar may be a setting. One that `tf.function` has yet to initialize has no value.
            if variable.shape.rank == 0 and not tf.inside_function():
                watched.first = self._note_first(watched)
            self._claim(watched)
            if not tf.inside_function():
                self._restore_due()

    def note_function(self, step: TracedStep) -> None:
        """Notes what a traced function uses, and restores it. Call it before the function runs."""
        known = (each.variable() for each in self._watched.values())
        for variable in step.captured_variables(v for v in known if v is not None):
            if watched := self._add(variable):
                watched.first = None if step.writes(variable) else self._note_first(watched)
                self._claim(watched)
            if watched := self._find(variable):
                is_new_scalar = not (watched.first or watched.is_used or variable.shape.rank)
                if is_new_scalar and components_of(variable)[0].is_initialized():
                    watched.first = self._note_first(watched)
                watched.is_used = watched.is_read = True
                watched.is_written |= step.writes(variable)
        self._restore_due()

    def is_used(self, variable: tf.Variable) -> bool:
        return (watched := self._find(variable)) is not None and watched.is_used

    def note_eager_use(self, variable: tf.Variable) -> None:
        if watched := self._add(variable):
            watched.first = self._note_first(watched)
            if (record := self._take(watched.kind)) and record.values:
                self._waiting.append(record)
                del self._watched[id(variable)]
                raise CheckpointError(  # TensorFlow reports a write only once it has happened.
                    f"The step changes the variable {watched.kind} eagerly, and the trainer does "
                    "not hold it, so it cannot be restored in time. Make it an attribute of the "
                    "trainer."
                )
        if watched := self._find(variable):
            watched.is_used = True

    def assume_all_used(self) -> None:
        """Is called after steps that ran eagerly, as eager ops read their variables unseen."""
        for watched in self._watched.values():
            watched.is_used = True

    # For checkpoints.

    def get_state(self) -> list[dict[str, Json]]:
        self._watched = {k: v for k, v in self._watched.items() if v.variable() is not None}
        listed = self._listed_ids()
        own = [watched for key, watched in self._watched.items() if key not in listed]
        if self._lacks_paths and any(watched.path is None for watched in own):
            for path, variable in self._by_path().items():
                if watched := self._find(variable):
                    watched.path = watched.path or path
        self._lacks_paths = False
        due = {id(watched): record for watched, record in self._due}
        records = [due.get(id(watched)) or _record_of(watched) for watched in own]
        records = _within_budget(records)
        return [record._asdict() for record in (*records, *self._waiting)]

    def set_state(self, state: Sequence[Mapping[str, Json]]) -> None:
        records, listed = [*map(_parsed, state)], self._listed_ids()
        live = [w for k, w in self._watched.items() if k not in listed and w.variable() is not None]
        by_path: dict[object, _Watched] = {(w.path, w.kind): w for w in live if w.path}
        pairs = [(by_path[r.path, r.kind], r) for r in records if (r.path, r.kind) in by_path]
        paired = {id(each) for pair in pairs for each in pair}
        unpaired = [watched for watched in live if id(watched) not in paired]
        left = [record for record in records if id(record) not in paired]
        pairs += _moved([w for w in unpaired if not w.is_late], [r for r in left if not r.is_late])
        self._due, self._waiting = pairs, [record for record in left if record.is_late]
        for watched in unpaired:
            if watched.is_late:
                self._claim(watched)
        self._restore_due()

    def _listed_ids(self) -> set[int]:
        return {id(stored_variable(variable)) for variable in self._listed()}

    def _by_path(self) -> dict[str, tf.Variable]:
        made = {p: v for p, v in self._reachable().items() if backing_variable(v) is not None}
        return {path: stored_variable(variable) for path, variable in made.items()}

    def _find(self, variable: tf.Variable) -> _Watched | None:
        watched = self._watched.get(id(variable))
        return watched if watched and watched.variable() is variable else None

    def _add(self, variable: tf.Variable, path: str | None = None) -> _Watched | None:
        """Starts to watch `variable`. Returns None if it is watched already, or holds no state."""
        if self._find(variable) or not _can_be_saved(variable):
            return None
        name = re.sub(r"_\d+|:0$", "", variable.name.rpartition("/")[2])
        kind = f"`{name}` ({variable.dtype.base_dtype.name}, {variable.shape})"
        self._watched.pop(id(variable), None)  # A freed variable may have had its id.
        self._watched[id(variable)] = _Watched(weakref.ref(variable), kind, path, path is None)
        self._lacks_paths |= path is None
        return self._watched[id(variable)]

    def _note_first(self, watched: _Watched) -> str | None:
        copy = components_of(watched.variable())[0]
        if bytes_of(copy) <= _SMALL_BYTES and not lazy.is_empty(copy):
            watched.initial = copy.read_value()
        return fingerprints.of_variable(copy)

    def _take(self, kind: str) -> _Record | None:
        index = next((i for i, record in enumerate(self._waiting) if record.kind == kind), None)
        return None if index is None else self._waiting.pop(index)

    def _claim(self, watched: _Watched) -> None:
        if record := self._take(watched.kind):
            self._due.append((watched, record))

    def _restore_due(self) -> None:
        due = [(watched, record) for watched, record in self._due if watched.variable() is not None]
        self._restore_random([pair for pair in due if _starts_otherwise(*pair)])
        self._due = []
        for watched, record in due:
            _restore(watched, record)

    def _restore_random(self, pairs: list[tuple[_Watched, _Record]]) -> None:
        """Gives unchanged variables their saved values, if the program draws them at random."""
        used = [(watched, record) for watched, record in pairs if record.is_used]
        pairs = used or pairs
        given = (components_of(watched.variable())[0].read_value() for watched, _ in pairs)
        changed = {w.name: (r.unchanged, value) for (w, r), value in zip(pairs, given, strict=True)}
        try:
            pairs = pairs if saved_values_hold(changed) else []
        except ValueError as error:
            return self._on_loss(str(error)) if used else None
        for watched, record in pairs:
            _assign(watched, [record.unchanged])
            watched.first = self._note_first(watched)


def _can_be_saved(variable: tf.Variable) -> bool:
    is_opaque = variable.dtype.base_dtype in (tf.variant, tf.resource)
    is_on_mesh = isinstance(variable, tf.experimental.dtensor.DVariable)
    return not (is_opaque or is_on_mesh or is_metric_state(variable))


def _parsed(saved: Mapping[str, Json]) -> _Record:
    record = _Record(**saved)
    kinds = str, str | None, bool, bool, bool, str | None, list | None, tf.Tensor | None
    if not all([*map(isinstance, record, kinds), *map(tf.is_tensor, record.values or ())]):
        raise TypeError("the record of an unlisted variable is malformed")
    return record


def _record_of(watched: _Watched) -> _Record:
    copies = components_of(variable := watched.variable())
    is_scalar = variable.shape.rank == 0 and variable.dtype.is_floating  # type: ignore[union-attr]
    is_setting = is_scalar and watched.is_read and not watched.is_written
    hashes, values = {fingerprints.of_variable(copy) for copy in copies}, None
    if None not in hashes and (watched.is_written or hashes != {watched.first}):
        with tf.device("CPU:0"):
            values = [tf.identity(c.read_value()) for c in copies[: None if len(hashes) > 1 else 1]]
    flags = watched.is_late, watched.is_used, is_setting
    record = _Record(watched.kind, watched.path, *flags, watched.first, values)
    is_candidate = not (values or None in hashes) and 0 < bytes_of(variable) <= _MAX_UNCHANGED_BYTES
    return record._replace(unchanged=copies[0].read_value()) if is_candidate else record


def _within_budget(records: list[_Record]) -> list[_Record]:
    """Drops the largest values of unchanged variables, and moves the others to the host."""
    sizes = {i: bytes_of(r.unchanged) for i, r in enumerate(records) if r.unchanged is not None}
    records, total = [*records], 0
    for index in sorted(sizes, key=lambda i: (not records[i].is_used, sizes[i])):
        total += sizes[index]
        with tf.device("CPU:0"):
            kept = tf.identity(records[index].unchanged) if total <= _MAX_UNCHANGED_BYTES else None
        records[index] = records[index]._replace(unchanged=kept)
    return records


def _starts_otherwise(watched: _Watched, record: _Record) -> bool:
    """Whether the program now gives another value to an array that the saved run never changed."""
    is_array = watched.variable().shape.rank != 0  # type: ignore[union-attr]
    return is_array and record.values is None and _is_edited(watched, record)


def _is_edited(watched: _Watched, record: _Record) -> bool:
    return None not in (watched.first, record.first) and watched.first != record.first


def _moved(live: list[_Watched], saved: list[_Record]) -> list[tuple[_Watched, _Record]]:
    """Pairs the changed variables whose paths are gone with new ones of the same name and shape."""
    pairs = []
    for record in (record for record in saved if record.values):
        alike = [watched for watched in live if watched.kind == record.kind]
        if alike and len(alike) + sum(other.kind == record.kind for other in saved) > 2:
            paths = ", ".join(f"`{watched.path}`" for watched in alike)
            raise ValueError(
                f"The saved variable `{record.path}` may be any of {paths}. Keep the variables "
                "that the step changes in the attributes that they had"
            )
        pairs += [(watched, record) for watched in alike]
    return pairs


def _restore(watched: _Watched, record: _Record) -> None:
    """Gives a variable its saved value, unless the program has edited what the step only reads."""
    copies, values, name = components_of(watched.variable()), record.values, watched.name
    watched.is_used |= record.is_used
    is_edited = _is_edited(watched, record)
    if values is None or (is_edited and record.is_setting):
        if is_edited and record.is_used:
            logging.warning("%s was changed, and has the program's value from now on.", name)
        if watched.first in (None, fingerprints.of_variable(copies[0])):
            return
        initial = watched.initial if is_edited or record.unchanged is None else record.unchanged
        if initial is None:
            raise CheckpointError(
                f"The variable {name} had its first value in the checkpoint, which therefore omits "
                "it, and has changed since. Restore in a new process, or list it in the manager's "
                "`state`."
            )
        values = [initial]
    _assign(watched, values)


def _assign(watched: _Watched, values: list[tf.Tensor]) -> None:
    copies, name = components_of(watched.variable()), watched.name
    if len(values) not in (1, len(copies)):
        raise CheckpointError(
            f"Each of the run's {len(values)} replicas had its own value of {name}, and there are "
            f"now {len(copies)}. Go on with the same replicas."
        )
    with tf.init_scope():
        for index, copy in enumerate(copies):
            copy.assign(values[index % len(values)])
