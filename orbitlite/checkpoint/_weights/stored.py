"""The two sides of a warm start or an export: stored weights, and a live model."""

import collections
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base import regions
from orbitlite._base.checks import check_choice, require
from orbitlite._base.regions import Region, RegionReader
from orbitlite._base.types import Json, Model, Variable
from orbitlite._compat import models
from orbitlite._compat.variables import stored_variable
from orbitlite._placement.workers import workers_of
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint import _matching
from orbitlite.checkpoint._contents import strategy_of
from orbitlite.checkpoint._manifest import within
from orbitlite.checkpoint._saveable import has_variables, is_trainer
from orbitlite.checkpoint._variable_index import VariableIndex
from orbitlite.dtensor._sharding import place_as_meant


class LazyArray(NamedTuple):
    """An array in a checkpoint or a weights file, whose slices are read on demand.

    If TensorFlow lacks its dtype, `unreadable` has the dtype's name. The array then fits no
    variable, but the file's other arrays still load.
    """

    shape: Json
    dtype: tf.DType = tf.variant
    read: RegionReader = lambda wanted: []
    unreadable: str = ""

    def __str__(self) -> str:
        return f"{self.unreadable or self.dtype.name} of shape {self.shape}"

    @classmethod
    def of_whole(cls, shape: Json, dtype: tf.DType, load: Callable[[], tf.Tensor]) -> "LazyArray":
        pieces = [(regions.WHOLE, load)]
        return cls(shape, dtype, lambda wanted: regions.assembled(wanted, pieces, shape))

    @classmethod
    def of_tensor(cls, value: tf.Tensor) -> "LazyArray":
        return cls.of_whole(value.shape.as_list(), value.dtype, lambda: value)

    @classmethod
    def of_slices(
        cls, shape: Sequence[int], dtype: object, read: Callable[[tuple[slice, ...]], np.ndarray]
    ) -> "LazyArray":
        def read_regions(wanted: Sequence[Region]) -> list[tf.Tensor]:
            with tf.device("CPU:0"):
                found = {r: tf.constant(read(regions.slices(r))) for r in dict.fromkeys(wanted)}
            return [found[region] for region in wanted]

        return cls([*shape], tf.as_dtype(dtype), read_regions)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.read([regions.WHOLE])[0].numpy(), self.dtype.as_numpy_dtype)

    def cast(self, dtype: tf.DType) -> "LazyArray":
        return LazyArray(self.shape, dtype, lambda at: [tf.cast(v, dtype) for v in self.read(at)])

    def scaled(self, factor: float) -> "LazyArray":
        return self._replace(read=lambda wanted: [value * factor for value in self.read(wanted)])


@dataclass
class StoredWeights:
    """The arrays in a checkpoint or a weights file, and how to pair them with a model's.

    Attributes:
        aliases: For paths of the model, the names that such a file gives those variables.
        optional: The names of arrays that may go unloaded, such as seeds, metrics and optimizers.
        is_by_position: Whether the names number the layers, whatever the layers were called.
        renamed: For a weight that is paired by position, its layer's saved name if that differs.
        from_torch: The names of the arrays that PyTorch wrote.
        lora_scales: Each adapter's `lora_alpha / lora_rank`, by the name of its LoRA matrix B.
        loaders: The layers that have to load themselves, by the prefix of their arrays' names.
    """

    path: str
    arrays: dict[str, LazyArray]
    aliases: dict[str, str] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    is_by_position: bool = False
    renamed: dict[str, str] = field(default_factory=dict)
    from_torch: set[str] = field(default_factory=set)
    lora_scales: dict[str, float] = field(default_factory=dict)
    loaders: dict[str, Model] = field(default_factory=dict)

    def add_alias(self, path: str, name: str) -> None:
        """Records the file's `name` for the variable at `path`. A second name may go unloaded."""
        if not path or self.aliases.setdefault(path, name) != name:
            self.optional.add(name)


class LiveModel:
    """A model in this process, or a Trainer's model, with the name that it has in checkpoints.

    `index` has the model's variables and a Trainer's averages, by their full paths. `variables`
    has only the model's own, by relative path, and `records` describes them as a manifest would.
    """

    def __init__(self, owner: object, name: str, setting: str) -> None:
        self.name, table = name, VariableTable()
        self.model: Any = owner
        if is_trainer(owner):
            (whole := VariableTable()).add_table("", owner.checkpointed_variables())
            check_choice("name", name, [*whole.parts])
            self.model = whole.parts[name]
            table.add_part(name, self.model)
            own = set(map(id, table.values()))
            table.add_averages(pair for pair in whole.averages if id(pair[0]) in own)
        else:
            is_model = has_variables(owner)
            require(setting, owner, is_model, "Use a Keras model, a `tf.Module` or a Trainer")
            place_as_meant(owner)
            table.add_part(name, owner)
        require(setting, owner, bool(table), "It has no variables yet. Build it, or call it once")
        self.index = VariableIndex(table)
        self.workers = workers_of(strategy_of(table.values()))
        self.variables = within(self.index.variables, name)
        self.records = within(self.index.records, name)
        self.layer_classes = {type(layer).__name__ for layer in models.all_layers(self.model)}

    def path_of(self, variable: Variable) -> str:
        return self.index.path_of(variable)[len(self.name) + 1 :]

    def renamed_layers(self, were_called: dict[str, str]) -> dict[str, str]:
        """Given saved variable names by path, returns renamed layers' old names by weight path."""
        names = {
            path: (then.split("/")[-2], now.split("/")[-2])
            for path, then in were_called.items()
            if "/" in then and "/" in (now := stored_variable(self.variables[path]).name)
        }
        return _matching.renamed_layers(names, self.layer_classes)


def nesting(ours: Collection[str], theirs: Collection[str], weights: int) -> tuple[str, str]:
    """Finds whether the live model nests in the saved one or the reverse, as a backbone does.

    Returns the prefixes to strip from the live names `ours` and the saved names `theirs`. Both are
    empty unless one prefix pairs more names than any other, and over half of the inner model's.
    `weights` is the number of the live model's weights.
    """
    votes = collections.Counter({("", ""): sum(name in ours for name in theirs)})
    votes.update(("", start) for name in theirs for start, rest in _cuts(name) if rest in ours)
    votes.update((start, "") for name in ours for start, rest in _cuts(name) if rest in theirs)
    (best, most), *second = votes.most_common(2)
    is_clear = all(most > count for _, count in second)
    return best if is_clear and 2 * most > (len(theirs) if best[0] else weights) else ("", "")


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    return ((name[: slash.end()], name[slash.end() :]) for slash in re.finditer("/", name))
