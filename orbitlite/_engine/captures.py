"""The state that a traced step turns out to use, beyond what its models and optimizers list."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.types import Json
from orbitlite._compat.variables import (
    captured_by,
    has_nan,
    is_seed,
    is_sum,
    is_variable,
    stored_variable,
)
from orbitlite._engine.step import Body, Learner, Step
from orbitlite._graph import graphs
from orbitlite._graph.eager_writes import EagerWrites
from orbitlite._input import fingerprints
from orbitlite._variables import lazy
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint._optimizer_settings import Setting

Traced: TypeAlias = tf.types.experimental.ConcreteFunction

_RANDOM = r"Random(?!Dataset)\w+|\w*TruncatedNormal|Multinomial|SampleDistorted\w+"
# Ops that keep state where no checkpoint can reach it, each with the cure.
_UNSAVED = {
    _RANDOM: (
        "call it outside any `tf.function` of your own, or use a stateless random op with "
        "`trainer.step_seed()`, or a `tf.random.Generator`"
    ),
    r"LookupTable(Insert|Remove)\w*": "keep the table's contents in a variable",
}


class Captures:
    """What a step's graph says about its state. Only a run that is saved pays for that trace.

    Args:
        learner: The Trainer's.
        trace: Traces a step with that body, without its updates.
        rebuild: Has the Trainer call `find` as soon as it is built.

    Attributes:
        variables: Those that no model lists: a stateful RNN's, say, or one in a closure.
        settings: The lone numbers that the step reads and only the host writes, by name.
    """

    def __init__(
        self, learner: Learner, trace: Callable[[Body], Traced], rebuild: Callable[[], None]
    ) -> None:
        self._learner, self._placement = learner, learner.placement
        self._trace, self._rebuild = trace, rebuild
        self.variables: list[tf.Variable] = []
        self.settings: dict[str, Setting] = {}
        self._diverging: list[tf.Variable] = []
        self._given: dict[str, tf.Variable] = {}  # The others that the step only reads, by path.
        self._first: dict[str, str | None] = {}  # The fingerprints of what the program put in them.
        self._changed: dict[str, tf.Tensor] = {}  # Their values, while a restore overwrites them.
        self._saved: Json = None
        self._is_wanted = self._is_found = False
        self._watched: EagerWrites | None = None  # The first loop of a step that has no trace.
        self._lost_by_step: list[str] = []  # What a resume would lose, each with the cure.
        self._lost_by_restore: list[str] = []

    def want(self) -> None:
        """Hears that a checkpoint is to hold them, or does."""
        if not self._is_wanted:
            self._is_wanted = True
            self._rebuild()

    def find(self, body: Body, known: Callable[[], VariableTable], may_fail: bool) -> None:
        """Looks at the step once, if that is wanted. Only an eager step `may_fail` to trace."""
        if self._is_found or not self._is_wanted:
            return
        try:
            self._read(self._traced(body), known())
        except Exception:
            if not may_fail:
                raise
            self._watched = EagerWrites()
        self._is_found = True

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context of a step, which is watched as it runs if it could not be traced."""
        if self._watched is None or not tf.executing_eagerly():
            return contextlib.nullcontext()
        return self._watched.recording()

    def check_exact(self, known: Callable[[], VariableTable]) -> None:
        """Raises ValueError if a resumed run would not repeat an unbroken one, or now does not."""
        if (watched := self._watched) and watched.op_types:
            self._watched = None
            self._note_ops(watched.op_types)
            kept = {id(stored_variable(v)) for v in (*known().values(), *self._settled())}
            written = (v for v in watched.variables() if not _is_metrics(v))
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

    def _settled(self) -> list[tf.Variable]:
        """Returns the variables that the engine saves another way, sets anew, or averages."""
        learner = self._learner
        counters = filter(is_variable, tf.nest.flatten(vars(learner.layer_seeds)))
        gauges = (v for updater in learner.updaters.values() for v in updater.gauges.variables)
        seeds = learner.run_seed.variable, learner.op_seeds.counter
        return [*counters, *gauges, *seeds, *learner.statistics]

    def _note_ops(self, types: Iterable[str]) -> None:
        stateful = sorted({name for name in types if not name.startswith("Stateless")})
        for pattern, cure in _UNSAVED.items():
            if pattern == _RANDOM and self._placement.scheduler:
                continue  # Asynchronous steps never repeat anyway.
            if found := [name for name in stateful if re.fullmatch(pattern, name)]:
                self._lost_by_step.append(
                    f"The step uses {', '.join(found)}, whose state no checkpoint can hold. To "
                    f"cure this, {cure}."
                )

    def _traced(self, body: Body) -> Traced:
        learner, seeds = self._learner, self._learner.layer_seeds

        def as_in_training(step: Step) -> Mapping[str, tf.Tensor]:
            for updater in learner.updaters.values():
                updater.rules.rates()  # A schedule may read variables too.
            return seeds.repeatable(body)(step, seeds.table(learner.seed()))

        # A `tf.function` of the model's own keeps this trace, so it must be the one of training.
        with timing.phase("compiling"), seeds.in_use(), learner.recomputation.in_use():
            return self._trace(as_in_training)

    def _read(self, step: Traced, table: VariableTable) -> None:
        learner, placement, written = self._learner, self._placement, graphs.written_by(step)
        settled = {id(v): v for v in map(stored_variable, self._settled())}
        found = captured_by(step, [*map(stored_variable, table.values()), *settled.values()])
        used = [v for v in found if id(v) not in settled and not _is_metrics(v)]

        def is_written(variable: tf.Variable) -> bool:
            return any(id(copy.handle) in written for copy in placement.copies(variable))

        def is_trained(variable: tf.Variable) -> bool:  # The trace has no updates.
            return any(updater.trains(variable) for updater in learner.updaters.values())

        table.add_captured(used)
        self.variables = [*table.captured.values()]
        only_read = {id(v) for v in used if not (is_written(v) or is_trained(v))}
        for name, part in {**table.parts, **table.captured}.items():
            if not is_variable(part) or id(variable := stored_variable(part)) not in only_read:
                continue
            if variable.shape.rank == 0 and variable.dtype.is_floating:
                setting = Setting.in_variable(variable)
                self.settings[name] = setting._replace(first=setting.get())
            elif name in table.captured:
                self._given[name], self._first[name] = variable, fingerprints.of_variable(variable)
        if placement.num_replicas > 1:  # A checkpoint's variables are those of the first.
            self._diverging = [v for v in used if _may_diverge(v) and is_written(v)]
        self._note_ops(op.type for op in graphs.ops_in(step.graph))

    def get_state(self) -> dict[str, Json] | None:
        """Returns each local replica's values where replicas differ, and what the program gave.

        None tells a job that only evaluates that it need not trace a step to find any.
        """
        if not (self.variables or self._diverging):
            return None
        copies = [self._placement.copies(variable) for variable in self._diverging]
        values = [[copy.read_value() for copy in each] for each in copies]
        return {
            "replicas": self._placement.num_replicas,
            "values": values,
            "first": {**self._first},
        }

    def set_state(self, state: Mapping[str, Json] | None) -> None:
        """Keeps that for `finish_restore`, and each value that the program now gives anew."""
        self._saved, first = state, state["first"] if state else {}
        changed = (name for name in self._given if first.get(name) not in (None, self._first[name]))
        self._changed = {name: lazy.value_of(self._given[name]) for name in changed}

    def finish_restore(self, *, restores_nan: bool) -> None:
        """Puts back what was not the checkpoint's to overwrite, now that it has been loaded."""
        saved, self._saved, self._lost_by_restore = self._saved, None, []
        while self._changed:
            name, value = self._changed.popitem()
            if fingerprints.of_variable(self._given[name]) == self._first[name]:
                self._first[name] = saved["first"][name]  # An earlier part of the run had set it.
            else:
                logging.warning("`%s` was changed, and has the program's value from now on.", name)
            self._given[name].assign(value)
        if saved and saved["values"]:
            self._give_replicas_their_own(saved, restores_nan)

    def _give_replicas_their_own(self, saved: Mapping[str, Json], restores_nan: bool) -> None:
        copies = [self._placement.copies(variable) for variable in self._diverging]
        shapes = [
            [[one.shape for one in each] for each in side] for side in (copies, saved["values"])
        ]
        if saved["replicas"] != self._placement.num_replicas or shapes[0] != shapes[1]:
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


def _is_metrics(variable: tf.Variable) -> bool:
    return is_sum(variable) and variable.synchronization == tf.VariableSynchronization.ON_READ


def _may_diverge(variable: tf.Variable) -> bool:
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return is_mirrored and not (variable.trainable or is_seed(variable))
