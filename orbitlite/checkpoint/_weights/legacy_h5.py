"""Reads Keras's older `.h5` files, which list the weights of each outermost layer in order."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import h5py
import tensorflow as tf

from orbitlite._base.types import Json, Model, Variable
from orbitlite._compat import models
from orbitlite._variables.paths import is_unnamed, stem_of, variable_nodes_of
from orbitlite.checkpoint import _matching, _private
from orbitlite.checkpoint._weights import hdf5
from orbitlite.checkpoint._weights.stored import LiveModel, StoredWeights

_T = TypeVar("_T")
_OWN_WEIGHTS = "top_level_model_weights"
_NUMBER = re.compile(r"_(\d+)")  # As in `dense_3`, and in `block_3_query` that is made from a name.


def is_legacy(file: h5py.File) -> bool:
    return bool({"layer_names", "layer_names0"} & {*_root_of(file).attrs})


def open_weights(path: str, file: h5py.File, live: LiveModel, may_guess: bool) -> StoredWeights:
    """Indexes a legacy file's weights. With `may_guess`, renamed layers are paired by position."""
    root = _root_of(file)
    groups = [*_listed(root, "layer_names"), *[_OWN_WEIGHTS] * (_OWN_WEIGHTS in root)]
    weights = {group: found for group in groups if (found := _listed(root[group], "weight_names"))}

    def named(group: str, weight: str) -> str:
        return f"{group}/{weight.removeprefix(f'{group}/').removesuffix(':0')}"

    arrays = {named(g, w): hdf5.array_of(root[g][w]) for g, found in weights.items() for w in found}
    offered, layer_names = StoredWeights(path, arrays), {}
    for group, layer in _paired_layers(live.model, [*weights], may_guess).items():
        for weight, variable in _paired_weights(layer, group, weights[group]):
            offered.add_alias(own := live.path_of(variable), named(group, weight))
            if group != _OWN_WEIGHTS:
                layer_names[own] = group, layer.name
    offered.renamed = _matching.renamed_layers(layer_names, live.layer_classes)
    scales = dict(_lora_scales(json.loads(file.attrs.get("model_config", "{}"))))
    for name in arrays:
        if (layer_name := name.split("/")[-2]) in scales:
            offered.lora_scales[name] = scales[layer_name]
    return offered


def _root_of(file: h5py.File) -> h5py.Group:
    return file.get("model_weights", file)


def _lora_scales(config: Json) -> Iterator[tuple[str, float]]:
    if isinstance(config, dict):
        if rank := config.get("lora_rank"):
            yield config.get("name", ""), (config.get("lora_alpha") or rank) / rank
        config = [*config.values()]
    for part in config if isinstance(config, list) else ():
        yield from _lora_scales(part)


def _paired_layers(model: Model, groups: Sequence[str], may_guess: bool) -> dict[str, Model]:
    layers = [layer for layer in getattr(model, "layers", ()) if layer.weights]
    given = {x.name: x for x in layers if not is_unnamed(x, {layer.name for layer in layers})}
    pairs = {group: given[group] for group in groups if group in given}
    for layer in (layer for layer in layers if layer.name not in given):
        alike = (g for g in groups if g not in pairs and stem_of(g) == stem_of(layer.name))
        if group := next(alike, None):
            pairs[group] = layer
    outermost = [group for group in groups if group != _OWN_WEIGHTS]
    in_order = dict(zip(outermost, layers, strict=False))
    is_in_order = all(in_order.get(group) is layer for group, layer in pairs.items())
    if may_guess and is_in_order and len(outermost) == len(layers):
        pairs = in_order
    return pairs | ({_OWN_WEIGHTS: model} if _OWN_WEIGHTS in groups else {})


def _paired_weights(layer: Any, group: str, names: list[str]) -> Iterable[tuple[str, Variable]]:
    """Pairs saved `names` with a layer's variables, by name if possible: freezing reorders them."""
    is_own = group == _OWN_WEIGHTS
    own = _private.own_variables_of(layer) if is_own else layer.weights
    as_saved = [(getattr(variable, "path", variable.name), variable) for variable in own]
    by_layers = as_saved if is_own else [(n.live_path, n.value) for n in variable_nodes_of(layer)]
    for depth, spelled in [(0, as_saved), (2, by_layers), (1, as_saved)]:
        theirs = {_end(name, depth): name for name in names}
        ours = {_end(name, depth): variable for name, variable in spelled}
        if len(theirs) == len(names):
            for a, b in ((theirs, ours), (_renumbered(theirs), _renumbered(ours))):
                if a.keys() <= b.keys() and (depth == 2 or len(ours) == len(spelled)):
                    return [(name, b[end]) for end, name in a.items()]
    inner = models.all_layers(layer)
    if is_own or len(inner) == 1:
        return zip(names, _private.own_variables_of(layer), strict=False)
    if all(each.trainable for each in inner):
        return zip(names, [*layer.trainable_weights, *layer.non_trainable_weights], strict=False)
    return []


def _end(name: str, depth: int) -> str:
    """Returns a name's last `depth` parts, such as `dense_3/kernel` for 2, or all parts for 0."""
    return "/".join(name.removesuffix(":0").split("/")[-depth:])


def _renumbered(weights: Mapping[str, _T]) -> dict[str, _T]:
    """Renumbers keys from 1, in order: the lowest `dense_N/kernel` becomes `dense/kernel#1`."""

    def numbers(name: str) -> list[list[int]]:
        return [[*map(int, _NUMBER.findall(part))] for part in name.split("/")]

    found, counts = {}, collections.Counter[str]()
    for end in sorted(weights, key=numbers):
        counts[kind := _NUMBER.sub("", end)] += 1
        found[f"{kind}#{counts[kind]}"] = weights[end]
    return found


def _listed(group: h5py.Group, attribute: str) -> list[str]:
    """Reads an HDF5 attribute's list of names, which Keras may split into `names0`, `names1`..."""
    keys = [key for key in group.attrs if re.fullmatch(rf"{attribute}\d*", key)]
    keys.sort(key=lambda key: (len(key), key))
    return [tf.compat.as_str(name) for key in keys for name in group.attrs[key]]
