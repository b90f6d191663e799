"""Seeds the stages of a dataset that Python cannot see, such as one that a `tf.function` made.

The datasets in `from_tensor_slices([first, second])` are hidden too. Only the serialized graph
shows such stages. That holds a copy of the data, of at most 2 GiB. A dataset that has a function
`orbitlite_identity`, which returns its digest, is taken to be seeded already.
"""

from typing import Any

import tensorflow as tf

from orbitlite._graph import stateless_ops
from orbitlite._input.tfdata import stages
from orbitlite._input.tfdata.stages import kind_of

# The random ops of `tf.data`, with the place of the first of their two seeds among their inputs.
_SEED_INPUT = {"ShuffleDataset": 2, "ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}


def is_opaque(stage: Any) -> bool:
    is_known = hasattr(stage, "orbitlite_identity") or hasattr(stage, "orbitlite_seed")
    if kind_of(stage) in ("TensorSlice", "Tensor", "List"):
        specs = tf.nest.flatten(stage.element_spec)
        return any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)
    return kind_of(stage) == "Variant" and not is_known


def is_unreadable(stage: Any) -> bool:
    """Whether `stage` is opaque, and not even a graph shows what it does."""
    return is_opaque(stage) and _graph_or_none(stage) is None


def outside_state(stage: Any) -> str | None:
    """Names state that the functions inside an opaque stage keep outside the iterator, if any."""
    if not is_opaque(stage) or (graph := _graph_or_none(stage)) is None:
        return None
    types = {node.op for function in graph.library.function for node in function.node_def}
    if any("PyFunc" in name for name in types):
        return "a Python function"
    if types & {*stateless_ops.EQUIVALENTS, "RngReadAndSkip"}:
        return "a random op in a dataset that a `tf.function` made, or that is a row of another"
    return None


def seeded(stage: Any, seed: int) -> tf.data.Dataset | None:
    """Returns a copy whose unseeded stages have seeds, or None if it has no random stage.

    Each random op takes its seeds from a generator that is a resource. It gets that of a tiny
    shuffle, through which its epochs can be counted. The copy lists those as its stand-ins.
    """
    if (graph := _graph_or_none(stage)) is None:
        return None
    nodes, stand_ins = {node.name: node for node in graph.node}, list[tf.data.Dataset]()
    for node in graph.node:
        if not (inputs := _seed_inputs(node, nodes)):
            continue
        anew = any(node.attr[key].b for key in node.attr if key.endswith("_each_iteration"))
        own = [int(tf.make_ndarray(const.attr["value"].tensor)) for const in inputs[:2]]
        seeds = tuple(own) if any(own) else (seed, len(stand_ins) + 1)
        stand_ins.append(stages.tiny_shuffle(seeds, anew))
        given = {const.name: const for const in _graph_of(stand_ins[-1]).node}
        new = next(filter(None, (_seed_inputs(other, given) for other in given.values())))
        for const, replacement in zip(inputs, new, strict=False):
            const.attr["value"].CopyFrom(replacement.attr["value"])
    if not stand_ins:
        return None
    with tf.device("CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    copy = tf.data.experimental.from_variant(variant, stage.element_spec)
    copy.orbitlite_original, copy.orbitlite_stand_ins = stage, stand_ins
    return copy


def _graph_or_none(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef | None:
    try:
        return _graph_of(dataset)
    except tf.errors.OpError:  # It is too large, or has a stage that no graph can describe.
        return None


def _graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    text = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=1,  # Ignore it: the graph stays in this process.
        strip_device_assignment=True,
    )
    return tf.compat.v1.GraphDef.FromString(text.numpy())


def _seed_inputs(node: Any, nodes: dict[str, Any]) -> list[Any]:
    """Returns the NodeDefs that feed a random dataset op its seeds and seed generator, or []."""
    first = _SEED_INPUT.get(node.op, len(node.input))
    return [nodes[name] for name in node.input[first:]]
