"""Every variable of a run, with its role, its path and its layout."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat import optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import backing_variable, stored_variable, variables_of
from orbitlite._variables.layouts import VariableLayout, layout_of
from orbitlite._variables.paths import lone_names, named_variables, numbered
from orbitlite._variables.queries import is_seed, is_sum

Role = Literal["weight", "slot", "average", "counter", "captured"]


@dataclasses.dataclass(frozen=True, eq=False)
class VariableInfo:
    """One variable of a run.

    Attributes:
        variable: The `tf.Variable` that holds the value.
        key: Its name by position, such as `"model/3"`, by which format 1 of checkpoints knows it.
        path: What checkpoints store, `orbitlite list` prints and patterns match, such as
            `"model/block/up/kernel"`. It is the same in every process and run.
        role: `weight`, `slot`, `average`, `counter` (a step count, seed, learning rate or metric's
            sum) or `captured` (the training step uses it, but no model lists it).
        owner: The weight that a slot or an average belongs to.
    """

    variable: tf.Variable
    key: str
    path: str
    role: Role
    owner: "VariableInfo | None" = None

    @property
    def layout(self) -> VariableLayout:
        return layout_of(self.variable)


class VariableTable(dict[str, tf.Variable]):
    """A dict of a run's variables, by keys such as `model/3`. Adding one again does nothing.

    Attributes:
        parts: The models, optimizers and metrics that own the variables, by name.
        averages: Each `(weight, average)`.
        captured: The variables that the step uses but no model lists, by their paths.
    """

    def __init__(self) -> None:
        self.parts: dict[str, object] = {}
        self.averages: list[tuple[tf.Variable, tf.Variable]] = []
        self.captured: dict[str, tf.Variable] = {}

    def add_part(self, name: str, part: object, others: Iterable[Variable] = ()) -> None:
        """Adds the variables of a model, optimizer or metric, then `others`, keyed `name/<i>`.

        An optimizer that `part` holds becomes a part of its own, such as `optimizer/held_0`.
        """
        self.parts[name] = part
        self.add_counters(name, [*variables_of(part), *others])
        for key, held in optimizers.held_by(part).items() if optimizers.is_optimizer(part) else ():
            if not any(held is known for known in self.parts.values()):
                self.parts[f"{name}/{key}"] = held
                self.add_counters(f"{name}/{key}", variables_of(held))

    def add_table(self, name: str, table: Mapping[str, Variable]) -> None:
        """Adds the variables of another table or a plain dict, with `name` before their keys."""
        prefix = f"{name}/" if name else ""
        self._add((prefix + key, variable) for key, variable in table.items())
        if isinstance(table, VariableTable):
            self.parts |= {prefix + name: part for name, part in table.parts.items()}
            self.averages += table.averages
            self.captured |= {prefix + path: v for path, v in table.captured.items()}

    def add_averages(self, pairs: Iterable[tuple[tf.Variable, tf.Variable]]) -> None:
        """Adds the moving averages of weights, given as `(weight, average)` pairs."""
        self.averages = list(pairs)
        self.add_counters("averages", [average for _, average in self.averages])

    def add_captured(self, variables: Iterable[tf.Variable]) -> None:
        """Adds variables that the traced step uses, unless the table has them already."""
        known = {id(stored_variable(variable)) for variable in self.values()}
        new = [variable for variable in variables if id(variable) not in known]
        self.captured |= {f"captured/{name}": v for name, v in lone_names(new).items()}
        self.add_counters("captured", new)

    def add_counters(self, name: str, variables: Iterable[Variable]) -> None:
        """Adds variables, which need not be counters, under the keys `name/0`, `name/1`, etc."""
        self._add((f"{name}/{index}", variable) for index, variable in enumerate(variables))

    def _add(self, keyed: Iterable[tuple[str, Variable]]) -> None:
        known = {id(variable) for variable in self.values()}
        for key, held in keyed:
            if id(variable := backing_variable(held)) not in known:
                known.add(id(variable))
                self[key] = variable

    def entries(self) -> list[VariableInfo]:
        """Returns each variable's path and role, in key order. Each call walks all models."""
        keys = {id(variable): key for key, variable in self.items()}
        found: dict[int, VariableInfo] = {}  # By the variable behind all wrappers.
        uses: collections.Counter[str] = collections.Counter()

        def note(held: Variable, path: str, role: Role, owner: VariableInfo | None = None) -> None:
            variable = backing_variable(held)
            if id(variable) in keys and id(stored_variable(variable)) not in found:
                info = VariableInfo(variable, keys[id(variable)], numbered(path, uses), role, owner)
                found[id(stored_variable(variable))] = info

        models = {n: part for n, part in self.parts.items() if not optimizers.is_optimizer(part)}
        metrics = tuple(f"{n}/" for n, part in models.items() if is_keras(part, "metrics.Metric"))
        for named in named_variables(models.items()):
            variable, path = stored_variable(named.value), named.paths[0]
            is_counter = is_seed(variable) or is_sum(variable) or path.startswith(metrics)
            note(named.value, path, "counter" if is_counter else "weight")
        weights = [entry.variable for entry in found.values()]
        for name, optimizer in self.parts.items():
            if optimizers.is_optimizer(optimizer):
                for weight, kind, slot in optimizers.slots_of(optimizer, weights):
                    owner = found[id(stored_variable(weight))]
                    note(slot, f"{name}/{owner.path}/{kind}", "slot", owner)
                for index, variable in enumerate(variables_of(optimizer)):
                    is_scalar = not len(variable.shape)
                    last = variable.name.rpartition("/")[2].removesuffix(":0")
                    path = f"{name}/{last if is_scalar else index}"
                    note(variable, path, "counter" if is_scalar else "slot")
        for weight, average in self.averages:
            owner = found[id(stored_variable(weight))]
            note(average, f"averages/{owner.path}", "average", owner)
        for path, variable in self.captured.items():
            note(variable, path, "captured")
        for key, variable in self.items():
            note(variable, key, "counter")
        return [found[id(stored_variable(variable))] for variable in self.values()]
