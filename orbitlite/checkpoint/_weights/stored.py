"""The two sides of a warm start or an export: stored weights, and a live model."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from orbitlite._base import regions
from orbitlite._base.checks import require
from orbitlite._base.regions import Region, RegionReader
from orbitlite._base.types import Json, Model, Variable
from orbitlite._compat import models
from orbitlite._compat.variables import stored_variable
from orbitlite._placement.workers import Workers, workers_of
from orbitlite._variables.table import VariableTable
from orbitlite.checkpoint import _matching
from orbitlite.checkpoint._contents import strategy_of
from orbitlite.checkpoint._errors import Mismatch, listed
from orbitlite.checkpoint._manifest import VariableRecord
from orbitlite.checkpoint._reading import CheckpointReader
from orbitlite.checkpoint._saveable import has_variables, is_trainer
from orbitlite.checkpoint._variable_index import VariableIndex
from orbitlite.dtensor._sharding import place_as_meant

_T = TypeVar("_T")


class LazyArray(NamedTuple):
    """A stored array whose regions are read on demand.

    One of a type that TensorFlow lacks has that type's name in `unreadable`. It fits no variable,
    and the file's other arrays still load.
    """

    shape: Json
    dtype: tf.DType = tf.variant
    read: RegionReader = lambda wanted: []
    unreadable: str = ""

    def __str__(self) -> str:
        return f"{self.unreadable or self.dtype.name} of shape {self.shape}"

    @classmethod
    def of_whole(cls, shape: Json, dtype: tf.DType, load: Callable[[], tf.Tensor]) -> "LazyArray":
        """Returns an array that can only be read all at once, by `load`."""
        pieces = [(regions.WHOLE, load)]
        return cls(shape, dtype, lambda wanted: regions.assembled(wanted, pieces, shape))

    @classmethod
    def of_tensor(cls, value: tf.Tensor) -> "LazyArray":
        return cls.of_whole(value.shape.as_list(), value.dtype, lambda: value)

    @classmethod
    def of_slices(
        cls, shape: Sequence[int], dtype: object, read: Callable[[tuple[slice, ...]], np.ndarray]
    ) -> "LazyArray":
        """Returns an array of which `read` can read any slice."""

        def read_regions(wanted: Sequence[Region]) -> list[tf.Tensor]:
            with tf.device("CPU:0"):
                found = {r: tf.constant(read(regions.slices(r))) for r in dict.fromkeys(wanted)}
            return [found[region] for region in wanted]

        return cls([*shape], tf.as_dtype(dtype), read_regions)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.read([regions.WHOLE])[0].numpy(), self.dtype.as_numpy_dtype)

    def cast(self, dtype: tf.DType) -> "LazyArray":
        """Returns the array with another dtype. Each region is cast as it is read."""
        return LazyArray(self.shape, dtype, lambda at: [tf.cast(v, dtype) for v in self.read(at)])


@dataclasses.dataclass
class StoredWeights:
    """The arrays in a checkpoint or a weights file, and how to pair them with a model's.

    Attributes:
        aliases: For paths of the model, the names that such a file gives those variables.
        optional: The names of what no model has to take, such as seeds, metrics and optimizers.
        is_by_position: Whether the names number the layers, whatever the layers were called.
        renamed: For a weight that is paired by position, its layer's saved name if that differs.
        from_torch: The names of the arrays that PyTorch wrote.
        lora_scales: For the name of an adapter's second factor, its `lora_alpha / lora_rank`.
        loaders: The layers that have to load themselves, by the prefix of their arrays' names.
    """

    path: str
    arrays: dict[str, LazyArray]
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    optional: set[str] = dataclasses.field(default_factory=set)
    is_by_position: bool = False
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    from_torch: set[str] = dataclasses.field(default_factory=set)
    lora_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    loaders: dict[str, Model] = dataclasses.field(default_factory=dict)

    def add_alias(self, path: str, name: str) -> None:
        """Records a variable's name in the file. A shared variable's further names are optional."""
        if not path or self.aliases.setdefault(path, name) != name:
            self.optional.add(name)


class LiveModel:
    """A model in this process, or a Trainer's model, with the name that it has in checkpoints.

    Attributes:
        index: The model's variables and a Trainer's averages, by their full paths.
        variables, records: The model's own variables and their descriptions, by relative path.
        layer_classes: The class names from which Keras generates the names of its layers.
    """

    def __init__(self, owner: object, name: str, setting: str) -> None:
        self.name, table = name, VariableTable()
        self.model: Any = owner
        if is_trainer(owner):
            (whole := VariableTable()).add_table("", owner.checkpointed_variables())
            remedy = f"Use one of {', '.join(whole.parts)}"
            require("name", name, name in whole.parts, remedy)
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
        self.workers: Workers = workers_of(strategy_of(table.values()))
        self.variables = within(self.index.variables, name)
        self.records = within(self.index.records, name)
        self.layer_classes = {type(layer).__name__ for layer in models.all_layers(self.model)}

    def path_of(self, variable: Variable) -> str:
        """Returns a variable's path within the model."""
        return self.index.path_of(variable)[len(self.name) + 1 :]

    def renamed_layers(self, were_called: dict[str, str]) -> dict[str, str]:
        """Finds the renamed layers, given the name of the `tf.Variable` saved for each path."""
        names = {
            path: (then.split("/")[-2], now.split("/")[-2])
            for path, then in were_called.items()
            if "/" in then and "/" in (now := stored_variable(self.variables[path]).name)
        }
        return _matching.renamed_layers(names, self.layer_classes)


def within(variables: Mapping[str, _T], name: str) -> dict[str, _T]:
    """Returns the variables under `name`, such as `"model"`, by their paths relative to it."""
    inside = (path for path in variables if path == name or path.startswith(f"{name}/"))
    return {path[len(name) + 1 :]: variables[path] for path in inside}


def saved_model(checkpoint: CheckpointReader, name: str) -> dict[str, VariableRecord]:
    """Returns a checkpoint's variables under `name` by relative path, or raises Mismatch."""
    variables, path = checkpoint.manifest.variables, checkpoint.path
    if found := within(variables, name):
        return found
    weights = (v.key for v in variables.values() if v.role == "weight")
    names = [*dict.fromkeys(key.rpartition("/")[0] for key in weights)]
    raise Mismatch(f"`name` is {name!r}, which {path} does not hold. Use one of {listed(names)}.")


def nesting(ours: Collection[str], theirs: Collection[str], weights: int) -> tuple[str, str]:
    """Finds one model nested in the other, as a backbone is in its classifier.

    Returns:
        The prefix that our names have before theirs, and theirs before ours. Both are empty, unless
        one prefix matches more names than any other, and over half of the inner side.
    """
    votes = collections.Counter({("", ""): sum(name in ours for name in theirs)})
    votes.update(("", start) for name in theirs for start, rest in _cuts(name) if rest in ours)
    votes.update((start, "") for name in ours for start, rest in _cuts(name) if rest in theirs)
    (best, most), *second = votes.most_common(2)
    is_clear = all(most > count for _, count in second)
    return best if is_clear and 2 * most > (len(theirs) if best[0] else weights) else ("", "")


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    return ((name[: slash.end()], name[slash.end() :]) for slash in re.finditer("/", name))
