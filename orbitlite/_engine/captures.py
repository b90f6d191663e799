"""Finds the state that a step uses but no model or optimizer lists, for checkpoints to hold."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Json
from orbitlite._compat.variables import is_variable, stored_variable
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite._engine.exact_resume import saved_values_hold, unsavable_state
from orbitlite._graph.traced_step import EagerWrites, TracedStep
from orbitlite._input import fingerprints
from orbitlite._variables import lazy
from orbitlite._variables.queries import has_nan, is_metric_state, is_seed
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint._hyperparameters import Hyperparameter

_RANDOM_CURE = (
    "call it outside any `tf.function` of your own, or use a stateless random op with "
    "`trainer.step_seed()`, or a `tf.random.Generator`"
)


class Captures:
    """The variables that a Trainer's step captures. They are looked for only if a run is saved.

    Args:
        known: Returns the variables that the Trainer checkpoints.
        on_enable: Makes the Trainer call `find`, now or as soon as it is built.

    Attributes:
        variables: The captured variables that no model lists, such as a stateful RNN's states.
        settings: The scalar variables that the step reads and only the host writes, by path.
    """

    def __init__(
        self, analyzer: StepAnalyzer, known: Callable[[], VariableTable], on_enable: Callable
    ) -> None:
        self._analyzer, self._known, self._on_enable = analyzer, known, on_enable
        self._learner, self._placement = analyzer.learner, analyzer.learner.placement
        self.variables: list[tf.Variable] = []
        self.settings: dict[str, Hyperparameter] = {}
        self._diverging: list[tf.Variable] = []  # Each replica writes its own values to these.
        self._read_only: dict[str, tf.Variable] = {}  # Captured arrays that the step only reads.
        self._first: dict[str, str | None] = {}  # The fingerprints of their initial values.
        self._changed: dict[str, tf.Tensor] = {}  # Their values, while a restore overwrites them.
        self._saved: Json = None
        self._is_enabled = self._has_searched = False
        self._eager_writes: EagerWrites | None = None  # In the first loop of an untraceable step.
        self._lost_by_step: list[str] = []  # What a resume would lose, each with the cure.
        self._lost_by_restore: list[str] = []

    def enable(self) -> None:
        if not self._is_enabled:
            self._is_enabled = True
            self._on_enable()

    def find(self, is_eager: bool) -> None:
        """Finds captures by one trace, after `enable`. With `is_eager`, the trace may fail."""
        if self._has_searched or not self._is_enabled:
            return
        try:
            with timing.phase("compiling"):
                step = self._analyzer.analysis().step | self._traced_schedules()
            self._classify(step, self._known())
        except Exception:
            if not is_eager:
                raise
            self._eager_writes = EagerWrites()
        self._has_searched = True

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Context manager that records which variables an eager, untraceable step writes."""
        if self._eager_writes is None or not tf.executing_eagerly():
            return contextlib.nullcontext()
        return self._eager_writes.recording()

    def check_exact(self) -> None:
        """Raises ValueError if the step has state that can't be saved, or a restore lost some."""
        if (writes := self._eager_writes) and writes.op_types:
            self._eager_writes = None
            self._note_unsaved(writes.op_types)
            kept = {id(stored_variable(v)) for v in (*self._known().values(), *self._managed())}
            written = (v for v in writes.variables() if not is_metric_state(v))
            if names := [v.name for v in written if id(stored_variable(v)) not in kept]:
                self._lost_by_step.append(
                    f"The step cannot be traced, and changes {', '.join(names)}, which no "
                    "checkpoint holds. Make each an attribute of the model or of the Trainer."
                )
        if reasons := [*self._lost_by_step, *self._lost_by_restore]:
            raise ValueError(
                f"{' '.join(reasons)} Or accept that a resumed run differs from an unbroken one, "
                "with `TrainerOptions(exact_resume=False)`."
            )

    def _managed(self) -> list[tf.Variable]:
        """Returns orbitlite's variables: seeds, logged update statistics, BatchNorm statistics."""
        learner = self._learner
        gauges = (v for updater in learner.updaters.values() for v in updater.gauges.variables)
        seeds = learner.run_seed.variable, *learner.layer_seeds.written
        return [*gauges, *seeds, *learner.statistics]

    def _note_unsaved(self, op_types: Iterable[str]) -> None:
        """Records an error for `check_exact` if any of `op_types` has state that can't be saved."""
        # Asynchronous steps never repeat anyway.
        cure = None if self._placement.scheduler else _RANDOM_CURE
        self._lost_by_step += unsavable_state(op_types, cure)

    def _traced_schedules(self) -> TracedStep:
        """Traces the learning-rate schedules, whose variables the step's cached trace omits."""

        def rates(_: int) -> None:
            for updater in self._learner.updaters.values():
                updater.gauges.rates()

        traced = graph_function(lambda: self._placement.run(rates, self._placement.local_replicas))
        return TracedStep.of(traced.get_concrete_function())

    def _classify(self, step: TracedStep, table: VariableTable) -> None:
        managed = {id(v): v for v in map(stored_variable, self._managed())}
        found = step.captured_variables([*map(stored_variable, table.values()), *managed.values()])
        used = [v for v in found if id(v) not in managed and not is_metric_state(v)]
        table.add_captured(used)
        self.variables = [*table.captured.values()]
        updaters = self._learner.updaters.values()  # The trace has no updates, so ask them too.
        unwritten = (v for v in used if not step.writes(v))
        read_only = {id(v) for v in unwritten if not any(one.trains(v) for one in updaters)}
        for name, part in {**table.parts, **table.captured}.items():
            if not is_variable(part) or id(variable := stored_variable(part)) not in read_only:
                continue
            if variable.shape.rank == 0 and variable.dtype.is_floating:
                setting = Hyperparameter.in_variable(variable)
                self.settings[name] = setting._replace(first=setting.get())
            elif name in table.captured:
                self._read_only[name] = variable
                self._first[name] = fingerprints.of_variable(variable)
        if self._placement.num_replicas > 1:  # A checkpoint's variables are the first replica's.
            mirrored = (v for v in used if isinstance(v, tf.distribute.DistributedValues))
            written = filter(step.writes, mirrored)
            self._diverging = [v for v in written if not (v.trainable or is_seed(v))]
        self._note_unsaved(step.op_types)

    def get_state(self) -> dict[str, Json] | None:
        """Returns per-replica variables' values, and hashes of read-only captures' initial values.

        Returns None if nothing is captured, so an evaluation-only job can skip the search.
        """
        if not (self.variables or self._diverging):
            return None
        replicas, copies = self._placement.num_replicas, self._placement.copies
        values = [[copy.read_value() for copy in copies(v)] for v in self._diverging]
        return {"replicas": replicas, "values": values, "first": {**self._first}}

    def set_state(self, state: Mapping[str, Json] | None) -> None:
        """Keeps `state` for `finish_restore`. Must run before the variables are restored.

        If the user's program now gives a read-only captured variable another initial value than
        the saved run did, this sets its value aside, for `finish_restore` to put back.
        """
        self._saved, first = state, state["first"] if state else {}
        changed = (name for name, own in self._first.items() if first.get(name) not in (None, own))
        self._changed = {name: lazy.value_of(self._read_only[name]) for name in changed}

    def finish_restore(self, *, restores_nan: bool) -> None:
        """Puts back the captured values that `set_state` set aside, unless they were random.

        Also restores each replica's own copy of a variable, one with NaN only if `restores_nan`.
        """
        saved, self._saved, self._lost_by_restore = self._saved, None, []
        self._apply_edits(saved["first"] if saved else {})
        if saved and saved["values"]:
            self._restore_replicas(saved, restores_nan)

    def _apply_edits(self, saved_first: Mapping[str, Json]) -> None:
        given, self._changed, variables = self._changed, {}, self._read_only
        # Where the values are equal, an earlier part of the run had set what the program now does.
        edited = [n for n in given if fingerprints.of_variable(variables[n]) != self._first[n]]
        try:
            if saved_values_hold({f"`{n}`": (variables[n].read_value(), given[n]) for n in edited}):
                edited = []
        except ValueError as error:
            self._lost_by_restore.append(str(error))
        for name, value in given.items():
            if name in edited:
                logging.warning("`%s` was changed, and has the program's value from now on.", name)
                variables[name].assign(value)
            else:
                self._first[name] = saved_first[name]

    def _restore_replicas(self, saved: Mapping[str, Json], restores_nan: bool) -> None:
        copies = [self._placement.copies(variable) for variable in self._diverging]
        own, stored = ([[t.shape for t in each] for each in x] for x in (copies, saved["values"]))
        if saved["replicas"] != self._placement.num_replicas or own != stored:
            self._lost_by_restore.append(
                f"Each of the run's {saved['replicas']} replicas had its own state, as in a "
                "stateful RNN. Now that they or their state differ, all would go on from the first "
                "one's. Go on with the same replicas and batch size."
            )
            return
        for each, values in zip(copies, saved["values"], strict=True):
            for copy, value in zip(each, values, strict=True):
                if restores_nan or not has_nan(value):
                    copy.assign(value)
