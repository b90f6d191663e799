"""Reads the weights in a `tf.train.Checkpoint` or a SavedModel, by following its object graph."""

import collections
import functools
import os
import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from orbitlite._base import files
from orbitlite._compat import tf_checkpoints
from orbitlite._compat.detect import is_keras
from orbitlite._compat.optimizers import is_optimizer
from orbitlite._compat.variables import is_variable, variables_of
from orbitlite.checkpoint import _bundles, _format, _matching
from orbitlite.checkpoint._errors import Damaged, reading_from
from orbitlite.checkpoint._weights.stored import LazyArray, LiveModel, StoredWeights

_GRAPH, _VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"
# What hangs on a model, or stands beside it, and is no weight.
_NO_WEIGHTS = re.compile(r"\w*(optimizer|metrics|loss_tracker)|keras_api|save_counter")


def open_weights(prefix: str, live: LiveModel) -> StoredWeights:
    folder, stem = os.path.split(prefix)
    for suffix in (suffixes := _bundles.suffixes_of(prefix)):
        files.inside(folder, stem + suffix)
    bundle = _bundles.Bundle(prefix, suffixes)
    reader = tf.train.load_checkpoint(bundle.prefix)
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    keys, found = _keys_for(bundle.prefix, live.model, live.name, shapes)

    def tensor(key: str) -> tf.Tensor:
        with reading_from(prefix):
            try:
                return bundle.read([_bundles.SliceRequest(key, dtypes[key])])[0]
            except tf.errors.DataLossError as error:
                raise Damaged(f"{prefix} is damaged: `{key}` is not as it was written.") from error

    source, were_called = StoredWeights(prefix, {}), {}
    for name, key in keys.items():
        load = functools.partial(tensor, key)
        source.arrays[name] = LazyArray.of_whole(shapes[key], dtypes[key], load)
    for variable, name, called in found:
        source.add_alias(path := live.path_of(variable), name)
        if path and _matching.has_index(name):
            were_called[path] = called
    source.is_by_position = bool(were_called)
    source.renamed = live.renamed_layers(were_called)
    return source


def pointed_at(folder: str) -> list[str]:
    """Returns the `.index` file that a folder's `checkpoint` file names, as a list of one or none.

    TensorFlow may write an absolute path there, which still leads to the original once the folder
    has been copied. So a path outside the folder stands for the folder's file of the same name.
    """
    if _format.POINTER not in (present := files.names_in(folder)):
        return []
    files.inside(folder, _format.POINTER)
    # Not `latest_checkpoint`, which takes the path for a pattern.
    if not (state := tf.train.get_checkpoint_state(folder)):
        return []
    name = f"{state.model_checkpoint_path}.index".removeprefix(os.path.join(folder, ""))
    try:
        files.inside(folder, name)
    except files.OutsideFolder:
        if os.path.basename(name) not in present:
            raise
        name = os.path.basename(name)
    return [name]


def _keys_for(
    prefix: str, model: Any, name: str, keys: Collection[str]
) -> tuple[dict[str, str], list[tuple[Any, str, str]]]:
    """Finds a model among the `keys` of a checkpoint: under `name`, or else wherever it fits best.

    A weight's short name is its checkpoint key without `/.ATTRIBUTES/VARIABLE_VALUE`. Returns each
    saved weight's key by its short name, and `(variable, short name, saved variable's name)` for
    each model variable that TensorFlow's own restore would find.
    """
    if _GRAPH not in keys:
        return {key: key for key in keys}, []
    nodes = tf_checkpoints.object_graph(prefix)
    children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    values = {
        index: attribute
        for index, node in enumerate(nodes)
        for attribute in node.attributes
        if attribute.checkpoint_key.endswith(_VALUE)
    }

    def below(start: int) -> dict[int, Any]:
        """Maps each variable under object-graph node `start` to its match in `model`, or None."""
        found: dict[int, Any] = {}
        queue = collections.deque([(start, model)])
        while queue:
            node, own = queue.popleft()
            if node in found and (own is None or found[node] is not None):
                continue
            found[node] = own
            held = {} if own is None or is_variable(own) else tf.train.TrackableView.children(own)
            edges = (edge for edge in children[node] if _may_hold_weights(edge, held.get(edge)))
            queue += ((children[node][edge], held.get(edge)) for edge in edges)
        return {node: own for node, own in found.items() if node in values}

    named: int | None = 0
    for edge in name.split("/"):
        named = None if named is None else children[named].get(edge)
    options = [below(start) for start in ([0, *children[0].values()] if named is None else [named])]
    for held in children:  # A Trainer lists its model's variables as `model-0` and so on.
        if listed := {n: e for e, n in held.items() if re.fullmatch(rf"{re.escape(name)}-\d+", e)}:
            own = {f"{name}-{i}": variable for i, variable in enumerate(variables_of(model))}
            options.append({node: own.get(edge) for node, edge in listed.items()})
    if "_all_variables" in children[0]:  # Keras 3's `export` keeps only a list of them.
        own = {str(i): variable for i, variable in enumerate(getattr(model, "variables", ()))}
        listed = {node: edge for edge, node in children[children[0]["variables"]].items()}
        options.append({node: own.get(edge) for node, edge in listed.items()})
    best = max(options, key=lambda found: sum(map(is_variable, found.values())))
    names = {node: values[node].checkpoint_key.removesuffix(_VALUE) for node in best}
    found = [(own, names[n], values[n].full_name) for n, own in best.items() if is_variable(own)]
    return {names[node]: values[node].checkpoint_key for node in best}, found


def _may_hold_weights(edge: str, own: Any) -> bool:
    if own is None:
        return not _NO_WEIGHTS.fullmatch(edge)
    if is_optimizer(own) or is_keras(own, "metrics.Metric"):
        return False
    parts = tf.nest.flatten(own)
    has_weights = any(is_variable(part) or is_keras(part, "layers.Layer") for part in parts)
    return has_weights or not _NO_WEIGHTS.fullmatch(edge)
