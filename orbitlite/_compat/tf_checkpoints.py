"""What TensorFlow's checkpoints and their manager keep to themselves.

A manager has no public way to save one step twice, or to keep in step with another process's saves.
Each private name is read before it is set, so that one that is gone raises.
"""

import collections
import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import is_keras
from orbitlite._compat.optimizers import is_optimizer
from orbitlite._compat.variables import is_variable, variables_of

_GRAPH, _VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"
# What hangs on a model, or stands beside it, and is no weight.
_NO_WEIGHTS = re.compile(r"\w*(optimizer|metrics|loss_tracker)|keras_api|save_counter")


def forget_last_save(manager: tf.train.CheckpointManager) -> None:
    """Lets the manager save a step that it has saved before, as one without an interval does."""
    if manager.checkpoint_interval is not None and manager._last_checkpoint_step is not None:
        manager._last_checkpoint_step = None


def pretend_to_save(manager: tf.train.CheckpointManager, number: int, check_interval: bool) -> bool:
    """Returns whether `save` would write a checkpoint, and leaves the manager as if it had."""
    if manager.checkpoint_interval is not None:
        now, last = int(manager._step_counter.numpy()), manager._last_checkpoint_step
        too_soon = last is not None and now < last + manager.checkpoint_interval
        if now == last or (check_interval and too_soon):
            return False
        manager._last_checkpoint_step = now
    manager.checkpoint.save_counter.assign_add(1)
    if manager._latest_checkpoint != (path := f"{manager._prefix}-{number}"):
        manager._latest_checkpoint = path  # For a later restore.
    return True


def keys_for(
    prefix: str, model: Any, name: str, keys: Collection[str]
) -> tuple[dict[str, str], list[tuple[Any, str, str]]]:
    """Finds a model among the `keys` of a checkpoint: under `name`, or else wherever it fits best.

    Returns:
        The key of each weight there by a shorter name. And each variable of the model that
        TensorFlow's own restore would find, with that name and with the saved variable's own.
    """
    if _GRAPH not in keys:
        return {key: key for key in keys}, []
    nodes = tf.train.CheckpointView(prefix)._object_graph_proto.nodes
    children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    values = {
        index: attribute
        for index, node in enumerate(nodes)
        for attribute in node.attributes
        if attribute.checkpoint_key.endswith(_VALUE)
    }

    def below(start: int) -> dict[int, Any]:
        """Returns each value under that node, with its partner in the model if it has one."""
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
    """Goes by what the model has in that attribute, and only without that by the name."""
    if own is None:
        return not _NO_WEIGHTS.fullmatch(edge)
    if is_optimizer(own) or is_keras(own, "metrics.Metric"):
        return False
    parts = tf.nest.flatten(own)
    has_weights = any(is_variable(part) or is_keras(part, "layers.Layer") for part in parts)
    return has_weights or not _NO_WEIGHTS.fullmatch(edge)
