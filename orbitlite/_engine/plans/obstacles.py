"""What rules XLA out, and can be seen without compiling or running anything."""

import collections
import re
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._graph import graphs

# XLA has none of these, and a trial could not undo what they do.
_HOST_OPS = re.compile(
    r"PyFunc|^Write\w*(Summary|File)|^Print|^LookupTable|^Queue|^IteratorGetNext(Sync)?$"
)


class Op(NamedTuple):
    """A kind of op in a graph.

    Attributes:
        is_seeded: Whether it was given a seed, from which its kernel goes on counting.
    """

    type: str
    dtype: int
    is_seeded: bool


def ops_of(function: tf.types.experimental.ConcreteFunction) -> collections.Counter[Op]:
    """Counts the ops in a concrete function, and in the functions that it calls."""
    nodes = (op.node_def for op in graphs.ops_in(function.graph))
    return collections.Counter(
        Op(
            node.op,
            node.attr["T"].type if "T" in node.attr else 0,
            any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr),
        )
        for node in nodes
    )


def in_input(element_spec: Nest) -> str | None:
    """Returns why XLA cannot take batches of this spec, if it cannot."""
    for spec in tf.nest.flatten(element_spec):
        if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return "the batches hold ragged or sparse tensors"
        if getattr(spec, "dtype", None) == tf.string:
            return "the batches hold strings"
    return None


def in_step(ops: collections.Counter[Op]) -> str | None:
    """Returns why a step with these ops cannot be tried under XLA, if it cannot."""
    if found := sorted({op.type for op in ops if _HOST_OPS.search(op.type)}):
        return f"the step calls {', '.join(found)} on the host"
    if found := sorted({op.type for op in ops if op.is_seeded}):
        return f"XLA would ignore the seed of the step's {', '.join(found)}"
    return None


def gist(error: Exception) -> str:
    """Returns the line of a compiler's error that tells most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return next((line for line in lines if "XLA" in line), lines[0])[:200]
