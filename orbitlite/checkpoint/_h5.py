"""Reads and writes the HDF5 files of Keras: `.weights.h5`, and the older `.h5`."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import h5py
import numpy as np
import tensorflow as tf

from orbitlite._base.types import Model, Variable
from orbitlite._compat import keras_files, models
from orbitlite._compat.paths import in_order_of_numbers, is_made_up, is_unnamed, paths_of, stem_of
from orbitlite.checkpoint._weights import Array, Live, Source

_T = TypeVar("_T")
_BFLOAT16 = tf.bfloat16.as_numpy_dtype
_OWN_WEIGHTS = "top_level_model_weights"
# What a compiled model saves beside its weights.
_NO_WEIGHTS = re.compile(r"\w*(optimizer|metrics|loss_tracker)/")


def write(path: str, arrays: Iterable[tuple[str, np.ndarray]], layers: Mapping[str, str]) -> None:
    """Writes a `.weights.h5` file: the name of the layer in each group, and each array in turn."""
    with h5py.File(path, "w") as file:
        for group, name in layers.items():
            file.create_group(f"{group}/vars").attrs["name"] = name
        for address, array in arrays:
            dataset = file.create_dataset(address, data=array)
            if array.dtype == _BFLOAT16:
                dataset.attrs["dtype"] = "bfloat16"


def source(path: str, parts: Sequence[str], live: Live, stack: contextlib.ExitStack) -> Source:
    """Opens the local files that `path` stands for."""
    opened = [stack.enter_context(h5py.File(part, "r")) for part in parts]
    old = opened[0].get("model_weights", opened[0])
    if "layer_names" in old.attrs or "layer_names0" in old.attrs:
        return _of_old_file(path, old, live)
    names, datasets = {}, {}
    for file in opened:
        file.visit(lambda address, file=file: datasets.update({address: file[address]}))
    for address, found in datasets.items():
        if address.rpartition("/")[2] == "vars" and "name" in found.attrs:
            names[address.removesuffix("vars").rstrip("/")] = found.attrs["name"]
    groups = keras_files.groups_of(live.model)
    own = {group: layer.name for group, layer in groups if names}
    kinds = {type(layer).__name__ for layer in models.all_layers(live.model)}
    theirs, ours = (_Labels(each, kinds) for each in (names, own))
    arrays = {
        theirs.of_variable(address): _array(found)
        for address, found in datasets.items()
        if isinstance(found, h5py.Dataset) and not _NO_WEIGHTS.match(address)
    }
    offered = Source(path, arrays, is_by_place=not names)
    for address, variable in keras_files.addresses_in(groups):
        label = ours.of_variable(address)
        if offered.aliases.setdefault(live.path_of(variable), label) != label:
            offered.optional.add(label)  # Two layers hold it, and Keras saved it for each.
    return offered


class _Labels:
    """Puts the names of layers in place of their groups, which count the layers of each class.

    Args:
        names: Of the layer in each group. Only Keras 3 writes them.
        kinds: The classes that made-up names may come from.
    """

    def __init__(self, names: Mapping[str, str], kinds: set[str]) -> None:
        self._names = names
        self._kinds = kinds
        self._siblings: dict[str, list[str]] = collections.defaultdict(list)
        for group in filter(None, names):
            self._siblings[self._parent(group)].append(names[group])

    def of_variable(self, address: str) -> str:
        """Returns `"head/0"`, say, for `"layers/dense_1/vars/0"`."""
        group, _, index = address.rpartition("vars/")
        return f"{self._of_group(group.rstrip('/'))}/{index}".lstrip("/")

    def _of_group(self, group: str) -> str:
        if not group or group not in self._names:
            return group
        parent, name = self._parent(group), self._names[group]
        siblings, above = self._siblings[parent], self._names.get(parent, "")
        # Its name may be made from its parent's, or be that of a wrapper's copy: `forward_lstm_3`.
        is_derived = is_made_up(above, self._kinds) and name.startswith(above)
        is_derived |= group.endswith(("/forward_layer", "/backward_layer"))
        if is_derived or is_made_up(name, self._kinds, siblings) or siblings.count(name) > 1:
            name = group.removeprefix(parent).lstrip("/")
        return f"{self._of_group(parent)}/{name}".lstrip("/")

    def _parent(self, group: str) -> str:
        while (group := group.rpartition("/")[0]) and group not in self._names:
            pass
        return group


def _of_old_file(path: str, root: h5py.Group, live: Live) -> Source:
    """It has a group for each outermost layer, which lists its weights in order."""
    groups = [*_listed(root, "layer_names"), *[_OWN_WEIGHTS] * (_OWN_WEIGHTS in root)]
    weights = {group: found for group in groups if (found := _listed(root[group], "weight_names"))}

    def named(group: str, weight: str) -> str:
        return f"{group}/{weight.removeprefix(f'{group}/').removesuffix(':0')}"

    arrays = {named(g, w): _array(root[g][w]) for g, found in weights.items() for w in found}
    aliases = {
        live.path_of(variable): named(group, weight)
        for group, layer in _paired_layers(live.model, [*weights])
        for weight, variable in _paired_weights(layer, group, weights[group])
    }
    return Source(path, arrays, aliases)


def _paired_layers(model: Model, groups: Sequence[str]) -> Iterator[tuple[str, Model]]:
    """Layers go by their names, and those without one in order among their kind."""
    layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
    given = {layer.name for layer in layers if not is_unnamed(layer, {x.name for x in layers})}
    left = [group for group in groups if group not in given]
    for layer in layers:
        if layer.name in given:
            yield from [(layer.name, layer)] * (layer.name in groups)
        elif group := next((g for g in left if stem_of(g) == stem_of(layer.name)), None):
            left.remove(group)
            yield group, layer
    yield from [(_OWN_WEIGHTS, model)] * (_OWN_WEIGHTS in groups)


def _paired_weights(layer: Any, group: str, names: list[str]) -> Iterable[tuple[str, Variable]]:
    if group == _OWN_WEIGHTS or len(models.all_layers(layer)) == 1:
        return zip(names, keras_files.own_variables_of(layer), strict=False)
    # The order within a nested model depends on what was frozen, so names are safer.
    theirs = {_end(name): name for name in names}
    own = {_end(path): variable for path, variable in paths_of(layer)}
    if len(theirs) == len(names):
        for a, b in ((theirs, own), (_renumbered(theirs), _renumbered(own))):
            if a.keys() <= b.keys():
                return [(name, b[end]) for end, name in a.items()]
    if all(inner.trainable for inner in models.all_layers(layer)):
        return zip(names, [*layer.trainable_weights, *layer.non_trainable_weights], strict=False)
    return []


def _end(name: str) -> str:
    """Returns the name of a weight with that of its own layer, such as `dense_3/kernel`."""
    return "/".join(name.removesuffix(":0").split("/")[-2:])


def _renumbered(weights: Mapping[str, _T]) -> dict[str, _T]:
    """Counts the layers of each kind anew, in the order in which they were made."""
    found, counts = {}, collections.Counter[str]()
    for end in in_order_of_numbers(weights):
        counts[kind := "/".join(map(stem_of, end.split("/")))] += 1
        found[f"{kind}#{counts[kind]}"] = weights[end]
    return found


def _listed(group: h5py.Group, attribute: str) -> list[str]:
    """Returns a list of names. Keras cuts a long one into `names0`, `names1` and so on."""
    keys = sorted(
        filter(re.compile(rf"{attribute}\d*").fullmatch, group.attrs), key=lambda k: (len(k), k)
    )
    return [tf.compat.as_str(name) for key in keys for name in group.attrs[key]]


def _array(dataset: h5py.Dataset) -> Array:
    dtype = _BFLOAT16 if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    return Array.of_slices(dataset.shape, dtype, functools.partial(_read, dataset, dtype))


def _read(dataset: h5py.Dataset, dtype: np.dtype, where: tuple[slice, ...]) -> np.ndarray:
    return np.asarray(dataset[where]).view(dtype)
