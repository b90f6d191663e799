"""Indexes a run's live variables by path, and describes them for a manifest."""

import dataclasses
import functools
from collections.abc import Container, Iterable

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json, Model, Variable
from orbitlite._compat import models, optimizers
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite._variables.paths import joined, variable_nodes_of
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint._manifest import VariableRecord
from orbitlite.checkpoint._weights import keras_layout
from orbitlite.dtensor._variables import gathered


class VariableIndex:
    """The program's `variables` by path, and their metadata (`records`) to match a checkpoint's."""

    def __init__(self, table: VariableTable) -> None:
        self._table = table
        self._models = {n: p for n, p in table.parts.items() if not optimizers.is_optimizer(p)}
        entries = table.entries()
        self._paths = {id(stored_variable(entry.variable)): entry.path for entry in entries}
        self._paths_by_key = {entry.key: entry.path for entry in entries}
        self._held: dict[str, Variable] = {}  # As its model holds it, in any wrapper.
        names = {}
        for name, model in self._models.items():
            for node in variable_nodes_of(model):
                if (path := self.path_of(node.value)) and path not in names:
                    names[path], self._held[path] = joined(name, node.saved_name), node.value
        self.variables: dict[str, tf.Variable] = {entry.path: entry.variable for entry in entries}
        kinds = {
            self.path_of(variable): _kind_of(member)
            for optimizer in filter(optimizers.is_optimizer, table.parts.values())
            for member in optimizers.members(optimizer)
            for variable in variables_of(member)
        }
        self.records: dict[str, VariableRecord] = {}
        for entry in entries:
            variable = stored_variable(entry.variable)
            self.records[entry.path] = VariableRecord(
                key=entry.key,
                name=names.get(entry.path) or variable.name.removesuffix(":0"),
                dtype=variable.dtype.base_dtype.name,
                shape=None if variable.shape.rank is None else variable.shape.as_list(),
                role=entry.role,
                owner=entry.owner.path if entry.owner else None,
                made_by=kinds.get(entry.path) if entry.role == "slot" else None,
            )

    def is_of(self, table: VariableTable) -> bool:
        return table.keys() == self._table.keys() and all(
            variable is self._table[key] for key, variable in table.items()
        )

    def path_of(self, variable: Variable) -> str:
        """Returns the path of a variable, wrapped or not, or "" if it is not in the index."""
        return self._paths.get(id(stored_variable(variable)), "")

    def find(self, path: str, saved: VariableRecord) -> str | None:
        """Returns `path` if the program has it, or else the live path with the `key` of `saved`."""
        return path if path in self.records else self._paths_by_key.get(saved.key)

    def held(self, paths: Iterable[str]) -> list[Variable]:
        """Returns the variables at `paths` as their models list them, to build an optimizer."""
        return [self._held.get(path, self.variables[path]) for path in paths]

    def refresh(self, paths: Container[str]) -> None:
        """Updates the weights cached by Normalization and tf-idf layers, after loading `paths`."""
        for layer in models.normalizations(*self._models.values()):
            if all(self.path_of(variable) in paths for variable in variables_of(layer)):
                with gathered(layer):
                    layer.finalize_state()
        for model in self._models.values():
            keras_layout.refresh_lookups(model)

    def keras_layers(self) -> dict[str, dict[str, str]]:
        """Returns, for each model, the layer name of each HDF5 group in its `.weights.h5` file."""
        return {n: {group: x.name for group, x in groups} for n, groups in self._groups.items()}

    def keras_extras(self) -> dict[str, dict[str, Json]]:
        """Returns, by model, what `.weights.h5` stores besides weights, such as zeroed metrics."""
        groups = self._groups.items()
        found = {name: keras_layout.extras_to_json(self._models[name], of) for name, of in groups}
        return {name: extras for name, extras in found.items() if extras}

    def for_saving(self) -> dict[str, VariableRecord]:
        """Returns `records` for a manifest, with frozen flags, LoRA scales and HDF5 paths added."""
        owners = self._models.values()
        trained = {self.path_of(v) for m in owners for v in variables_of(m, trainable_only=True)}
        return {
            path: dataclasses.replace(stored, frozen=True)
            if stored.role in ("weight", "captured") and path not in trained
            else stored
            for path, stored in self._for_export.items()
        }

    @functools.cached_property
    def _for_export(self) -> dict[str, VariableRecord]:
        records = dict(self.records)
        for name, model in self._models.items():
            for base, a, b, scale in keras_layout.adapters_of(model):
                if path := self.path_of(base):
                    lora = {"a": self.path_of(a), "b": self.path_of(b), "scale": scale}
                    records[path] = dataclasses.replace(records[path], lora=lora)
            for group, layer in self._groups.get(name, ()):
                for key, variable in (keras_layout.saved_variables_of(layer) or {}).items():
                    if (path := self.path_of(variable)).startswith(f"{name}/"):
                        places = [*records[path].keras, keras_layout.address_of(group, key)]
                        records[path] = dataclasses.replace(records[path], keras=places)
        return records

    @functools.cached_property
    def _groups(self) -> dict[str, list[tuple[str, Model]]]:
        found = {}
        for name, model in self._models.items():
            try:
                if groups := keras_layout.groups_of(model):
                    found[name] = groups
            except Exception as error:  # A model that Keras cannot save must still be saved here.
                logging.info("`%s` cannot be exported as Keras weights: %r", name, error)
        return found


def _kind_of(optimizer: object) -> str:
    """Names the class that creates an optimizer's slots, and so defines their meaning."""
    makers = (c for c in type(optimizer).__mro__ if vars(c).keys() & {"build", "_create_slots"})
    name = next(makers).__name__
    return "Adam" if name == "AdamW" else name
