"""Sorts a `CheckpointManager`'s `state` into variables, and objects with `get_state`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from orbitlite._base.host_state import Stateful, is_stateful
from orbitlite._base.types import Json, Optimizer, Strategy
from orbitlite._compat import models, optimizers
from orbitlite._compat.variables import is_variable, parts_of, recurrent_states
from orbitlite._input.resuming import ResumableInput
from orbitlite._input.user_step.own_iterators import IteratorState
from orbitlite._placement.placement import Placement, placement_of
from orbitlite._placement.workers import OwnPlacement, workers_of
from orbitlite._variables.paths import joined
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint._hyperparameters import Hyperparameter, constants_of, in_variables
from orbitlite.checkpoint._manifest import VariableRecord
from orbitlite.checkpoint._saveable import has_variables, is_trainer
from orbitlite.checkpoint._variable_index import VariableIndex
from orbitlite.checkpoint._vocabularies import Vocabularies


class Contents:
    """What a `CheckpointManager` saves: the variables and stateful objects in its `state`.

    `objects` has the `Stateful` entries by key, and `tracked` the objects that were given to
    `track`, which a checkpoint may lack. `trainer` is None unless there is exactly one Trainer.
    """

    def __init__(self, state: object, strategy: Strategy | None = None) -> None:
        if not (is_trainer(state) or isinstance(state, Mapping)) or not state:
            raise ValueError(
                f"`state` is {state!r:.80}. Pass an `orbitlite.Trainer`, or a dict such as "
                '`{"model": model, "optimizer": optimizer}`.'
            )
        self._entries = dict(_entries(state, ""))
        self.trainers = {key: entry for key, entry in self._entries.items() if is_trainer(entry)}
        self._others = {k: entry for k, entry in self._entries.items() if k not in self.trainers}
        self.trainer = next(iter(self.trainers.values())) if len(self.trainers) == 1 else None
        self._index: VariableIndex | None = None
        self.objects: dict[str, Stateful] = {}
        self.tracked: dict[str, Stateful] = {}
        for key, entry in self._entries.items():
            if is_trainer(entry):
                self.objects[key or "trainer"] = entry
                self.objects[joined(key, "input")] = entry.checkpointed_input()
            elif isinstance(entry, tf.data.Iterator):
                self.objects[key] = IteratorState(entry)
            elif is_stateful(entry):
                self.objects[key] = entry
            elif not has_variables(entry):
                raise ValueError(
                    f"`state[{key!r}]` is of type {type(entry).__name__}, which cannot be saved. "
                    "Use models, optimizers, metrics, variables, iterators of datasets that are "
                    "not distributed, and objects with `get_state` and `set_state`."
                )
        self.vocabularies = Vocabularies(self._entries.values(), self._datasets)
        strategy = strategy or (self.trainer.strategy if self.trainer else None)
        self._strategy = strategy = strategy or strategy_of(self.table().values())
        self.workers = workers_of(strategy)
        if isinstance(strategy, OwnPlacement):  # So that all is restored straight into shards.
            strategy.placement.adopt({k: v for k, v in self._others.items() if has_variables(v)})

    @property
    def trained_model(self) -> object:
        """The first model in `state`, which identifies a run across the managers of a script."""
        found = [e.model if is_trainer(e) else e for e in self._entries.values()]
        found.sort(key=optimizers.is_optimizer)
        owners = (e for e in found if has_variables(e) and not is_variable(e))
        return next(owners, self)

    @property
    def is_exact(self) -> bool:
        """Whether resuming must match an uninterrupted run: every Trainer has `exact_resume`."""
        return all(trainer.options.exact_resume for trainer in self.trainers.values())

    def inputs(self) -> dict[str, ResumableInput]:
        """Returns, by key, the training inputs among the objects and the tracked ones."""
        saved = self.objects | self.tracked
        return {key: value for key, value in saved.items() if isinstance(value, ResumableInput)}

    def prepare_to_save(self) -> None:
        """Tells each Trainer and input to expect saves, so that unsavable ones fail early."""
        for trainer in self.trainers.values():
            trainer.checkpointed_input().prepare_to_save()
            trainer.checkpointed_captures().enable()

    def owned(self, saved: Mapping[str, VariableRecord]) -> dict[str, VariableRecord]:
        """Returns the saved variables whose model, optimizer or other owner is in `state`."""
        owners = {*self._entries, *(key.rpartition("/")[0] for key in self.table())}
        return {path: v for path, v in saved.items() if v.key.rpartition("/")[0] in owners}

    def variable_index(self) -> VariableIndex:
        """Returns the index of the current variables, which is cached until they change."""
        table = self.table()
        if self._index is None or not self._index.is_of(table):
            self._index = VariableIndex(table)
        return self._index

    def trained_by(self) -> dict[str, list[str]]:
        """Returns, for each built optimizer in `state`, the paths of the weights it trains."""
        return {
            name: optimizers.built_for(optimizer, self.variable_index().variables)
            for name, optimizer in _with_held(self._others).items()
            if optimizers.has_slots(optimizer)
        }

    def settings(self) -> dict[str, Hyperparameter]:
        """Returns, by name, the optimizers' hyperparameters and the steps' captured scalars."""
        owners = [(key, dict(in_variables(one))) for key, one in self._optimizers().items()]
        owners += [(k, t.checkpointed_captures().settings) for k, t in self.trainers.items()]
        return {joined(key, name): one for key, own in owners for name, one in own.items()}

    def optimizer_constants(self) -> dict[str, dict[str, Json]]:
        return {key: constants_of(one) for key, one in self._optimizers().items()}

    def build_optimizers(self, trained_by: Mapping[str, list[str]]) -> None:
        """Builds each unbuilt optimizer for the weights that it trained when it was saved."""
        # A wrapper comes last, as it might build those that it holds for other weights.
        for name, optimizer in reversed(_with_held(self._others).items()):
            if (paths := trained_by.get(name)) and not optimizers.has_slots(optimizer):
                placement, weights = self._placement(), self.variable_index().held(paths)
                with placement.scope(), optimizers.making_slots(optimizer, placement.colocate_with):
                    optimizers.build(optimizer, weights)

    def _placement(self) -> Placement:
        if isinstance(self._strategy, tf.distribute.experimental.CentralStorageStrategy):
            return Placement(self._strategy)  # No Trainer runs on it, but Keras's `fit` does.
        return placement_of(self._strategy)

    def _datasets(self) -> list[tf.data.Dataset]:
        return [dataset for each in self.inputs().values() for dataset in each.datasets()]

    def _optimizers(self) -> dict[str, Optimizer]:
        parts = {
            joined(key, name): part
            for key, entry in self._entries.items()
            for name, part in (parts_of(entry) if is_trainer(entry) else {"": entry}).items()
        }
        return _with_held(parts)

    def table(self) -> VariableTable:
        """Returns the variables that a checkpoint would hold now."""
        table = VariableTable()
        for name, entry in sorted(self._entries.items()):  # So that the dict's order is free.
            if is_trainer(entry):
                table.add_table(name, entry.checkpointed_variables())
            elif isinstance(entry, tf.random.Generator):
                table.add_part(name, entry.state)
            elif has_variables(entry):
                is_built = optimizers.is_optimizer(entry) and optimizers.is_built(entry)
                scale: Any = is_built and optimizers.scale_state(entry)
                table.add_part(name, entry, filter(is_variable, scale or ()))
        table.add_captured(recurrent_states(models.all_layers(*self._others.values())))
        return table


def strategy_of(variables: Iterable[tf.Variable]) -> Strategy:
    """Returns the strategy under which the variables were created, or else the one in scope."""
    found = (getattr(variable, "distribute_strategy", None) for variable in variables)
    return next(filter(None, found), None) or tf.distribute.get_strategy()


def _with_held(parts: Mapping[str, Any]) -> dict[str, Optimizer]:
    """Returns the optimizers among `parts`, and after them those that they hold, by key."""
    own = {key: part for key, part in parts.items() if optimizers.is_optimizer(part)}
    listed = set(map(id, own.values()))
    return own | {
        f"{key}/{name}": held
        for key, optimizer in own.items()
        for name, held in optimizers.held_by(optimizer).items()
        if id(held) not in listed
    }


def _entries(state: object, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping | list | tuple) and not is_stateful(state):
        for name, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _entries(value, f"{key}/{name}" if key else str(name))
    else:
        yield key, state
