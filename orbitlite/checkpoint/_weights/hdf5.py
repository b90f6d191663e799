"""Reads and writes Keras's `.weights.h5` files, which have an HDF5 group for each layer."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import h5py
import numpy as np
import tensorflow as tf

from orbitlite._base.errors import CheckpointError
from orbitlite._base.types import Json, Model
from orbitlite._variables.paths import is_made_up
from orbitlite.checkpoint import _matching
from orbitlite.checkpoint._weights import keras_layout
from orbitlite.checkpoint._weights.stored import LazyArray, LiveModel, StoredWeights

# In the group of a metric or an optimizer of tf_keras that the model to load does not have.
_OF_TRAINING = re.compile(r"(^|/)\w*(optimizer|metrics?|tracker)(/|$)")
_BFLOAT16 = tf.bfloat16.as_numpy_dtype
Nodes = dict[str, h5py.Group | h5py.Dataset]  # By their addresses.


def contents_of(file: h5py.File, path: str) -> Nodes:
    """Returns an HDF5 file's groups and datasets by address. Call this before any other read.

    Raises CheckpointError if the file takes any data from another file. `path` is for the message.
    """
    links: dict[bytes, int] = {}
    file.id.links.visit(lambda address, link: links.update({address: link.type}), info=True)
    internal = (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
    outside = [address for address, kind in links.items() if kind not in internal]
    # Only now is it safe to follow a soft link, which might have led through an external one.
    found = {} if outside else {address: file[address] for address in links}
    datasets = {address: each for address, each in found.items() if isinstance(each, h5py.Dataset)}
    outside += [address for address, each in datasets.items() if each.external or each.is_virtual]
    if outside:
        raise CheckpointError(
            f"{path} takes {outside[0].decode(errors='replace')!r} from another file, by an "
            "external link, external storage or a virtual dataset. Keras writes none of these, and "
            "nothing was loaded. If you trust the file, copy its arrays into a plain one."
        )
    return {address.decode(): each for address, each in found.items()}


def array_of(dataset: h5py.Dataset) -> LazyArray:
    # HDF5 has no bfloat16, so it is stored as opaque pairs of bytes.
    is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16" or dataset.dtype == np.dtype("V2")
    try:
        dtype = tf.as_dtype(_BFLOAT16 if is_bfloat16 else dataset.dtype)
    except TypeError:
        return LazyArray([*dataset.shape], unreadable=str(dataset.dtype))

    def read(where: tuple[slice, ...]) -> np.ndarray:
        values = np.asarray(dataset[where])
        return values.view(_BFLOAT16) if is_bfloat16 else values

    return LazyArray.of_slices(dataset.shape, dtype, read)


def write(path: str, arrays: Iterable[tuple[str, np.ndarray]], layers: Mapping[str, str]) -> None:
    """Writes a `.weights.h5` file: the name of the layer in each group, then each array in turn."""
    with h5py.File(path, "w") as file:
        for group, name in layers.items():
            file.create_group(f"{group}/vars").attrs["name"] = name
        for address, array in arrays:
            dataset = file.create_dataset(address, data=array)
            if array.dtype == _BFLOAT16:
                dataset.attrs["dtype"] = "bfloat16"


def open_weights(
    path: str, shards: Sequence[Nodes], live: LiveModel, may_guess: bool, config: Json = None
) -> StoredWeights:
    """Indexes the weights of a `.weights.h5` file, or of its `shards`.

    A layer may span two shards, and only the first has the layer's name. `config` is the model's,
    if it was saved beside the weights. With `may_guess`, renamed layers are paired by position.
    """
    names, saved = _index_of(shards)
    groups = dict(keras_layout.groups_of(live.model))
    layers = {group: x for group, x in groups.items() if not keras_layout.is_metric(x)}
    classes = live.layer_classes
    # Optimizers and metrics are left out, names and all, since a layer may be called the same.
    others = {g for g in saved if g in groups or _has_step(saved[g]) or "/metrics/" in f"/{g}"}
    others -= layers.keys()
    weights = {group: datasets for group, datasets in saved.items() if group not in others}
    theirs = _Labels({group: name for group, name in names.items() if group not in others}, classes)
    ours = _Labels({group: layer.name for group, layer in layers.items() if names}, classes)
    labels = {group: ours.of(group) for group in layers}
    if names:
        by_position = _renamed_only(labels, theirs, {*weights}, layers) if may_guess else []
        spellings = {id(layers[g]): (theirs.of(g)[:-1], labels[g][:-1]) for g in by_position}
        labels |= {group: theirs.of(group) for group in by_position}
    else:
        spellings = dict(_names_in(config, live.model))

    offered = StoredWeights(path, {}, is_by_position=not names)
    for group, datasets in weights.items():
        arrays = {theirs.of(group) + key: array_of(each) for key, each in datasets.items()}
        offered.arrays |= arrays
        if not names and group not in layers and _OF_TRAINING.search(group):
            offered.optional |= arrays.keys()

    with_extras, layer_names = keras_layout.with_extras(live.model, layers.items()), {}
    for group, layer in layers.items():
        if group in with_extras or keras_layout.loads_itself(layer):
            offered.loaders[labels[group]] = layer
            continue
        for key, variable in (keras_layout.saved_variables_of(layer) or {}).items():
            offered.add_alias(own := live.path_of(variable), labels[group] + key)
            if id(layer) in spellings:
                layer_names[own] = spellings[id(layer)]
    offered.renamed = _matching.renamed_layers(layer_names, classes)
    return offered


class _Labels:
    """Maps HDF5 groups, which number the layers of each class, to paths of layer names.

    `names` has the name of the layer in each group. Only Keras 3 writes them.
    """

    def __init__(self, names: Mapping[str, str], classes: Collection[str]) -> None:
        self._names, self._classes = names, classes
        children = collections.defaultdict(list)
        for group in filter(None, names):
            children[self._parent(group)].append(group)
        self._steps: dict[str, str] = {}
        for parent, groups in children.items():
            self._steps |= self._steps_from(parent, groups)

    def of(self, group: str) -> str:
        """Returns an HDF5 group's path of layer names, as `"head/"` for `"layers/dense_1"`."""
        if group not in self._steps:
            return f"{group}/".lstrip("/")
        return f"{self.of(self._parent(group))}{self._steps[group]}/"

    def _steps_from(self, parent: str, groups: Sequence[str]) -> dict[str, str]:
        """Labels each group with its layer's name if user-given and unique, else its subpath."""
        places = {group: group.removeprefix(parent).lstrip("/") for group in groups}
        siblings = collections.Counter(self._names[group] for group in groups)
        above = self._names.get(parent, "")

        def step(group: str, name: str) -> str:
            # It may be made from its parent's, or be that of a wrapper's copy: `forward_lstm_3`.
            is_derived = is_made_up(above, self._classes) and name.startswith(above)
            is_derived |= places[group] in ("forward_layer", "backward_layer")
            is_given = not (is_derived or is_made_up(name, self._classes, siblings))
            return name if is_given and siblings[name] == 1 else places[group]

        steps = {group: step(group, self._names[group]) for group in groups}
        uses = collections.Counter(steps.values())
        steps = {group: s if uses[s] == 1 else places[group] for group, s in steps.items()}
        return steps if len({*steps.values()}) == len(steps) else places

    def _parent(self, group: str) -> str:
        while (group := group.rpartition("/")[0]) and group not in self._names:
            pass
        return group


def _index_of(shards: Sequence[Nodes]) -> tuple[dict[str, str], dict[str, Nodes]]:
    names, saved = {}, collections.defaultdict[str, Nodes](dict)
    for address, found in (item for shard in shards for item in shard.items()):
        if isinstance(found, h5py.Dataset):
            group, _, key = f"/{address}".rpartition("/vars/")
            saved[group.lstrip("/")][key.lstrip("/")] = found
        elif address.rpartition("/")[2] == "vars" and "name" in found.attrs:
            names[address.rpartition("/")[0]] = found.attrs["name"]
    return names, dict(saved)


def _has_step(datasets: Mapping[str, h5py.Dataset]) -> bool:
    """Whether a group's first dataset is a scalar integer, as an optimizer's step count is."""
    first = datasets.get("0")
    return first is not None and first.shape == () and first.dtype.kind == "i"


def _renamed_only(
    labels: Mapping[str, str], theirs: _Labels, weights: set[str], layers: Mapping[str, Model]
) -> list[str]:
    """Returns the groups of renamed layers, or [] if file and model differ in more than names."""
    needed = {group for group, layer in layers.items() if keras_layout.saved_variables_of(layer)}
    if not needed <= weights <= layers.keys():
        return []
    in_file, in_model = {theirs.of(g) for g in weights}, {labels[g] for g in weights}
    lost = [group for group in weights if labels[group] not in in_file]
    return [] if any(theirs.of(group) in in_model for group in lost) else lost


def _names_in(config: Json, model: Model) -> Iterator[tuple[int, tuple[str, str]]]:
    """Yields `(id(layer), (saved name, live name))`, pairing a saved `config`'s layers in order."""
    entries = config.get("config", {}).get("layers") if isinstance(config, dict) else None
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        return
    saved = [entry for entry in entries if entry.get("class_name") != "InputLayer"]
    own = [x for x in getattr(model, "layers", ()) if type(x).__name__ != "InputLayer"]
    for entry, layer in zip(saved, own, strict=False):
        if entry.get("class_name") == type(layer).__name__ and "name" in entry.get("config", {}):
            yield id(layer), (entry["config"]["name"], layer.name)
            yield from _names_in(entry, layer)
