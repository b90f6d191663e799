"""Finds reasons not to try XLA that show without compiling or running anything."""

import re
from collections.abc import Sequence

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._graph.traced_step import TracedStep

# XLA has none of these, and a trial could not undo what they do.
_HOST_OPS = re.compile(
    r"PyFunc|^Write\w*(Summary|File)|^Print|^LookupTable|^Queue|^IteratorGetNext(Sync)?$"
)


def in_input(element_spec: Nest) -> str | None:
    for spec in tf.nest.flatten(element_spec):
        if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            return "the batches hold ragged or sparse tensors"
        if getattr(spec, "dtype", None) == tf.string:
            return "the batches hold strings"
    return None


def in_shapes(shapes: Sequence[tuple]) -> str | None:
    """Returns a reason to avoid XLA if the sampled batch `shapes` vary too much, else None."""
    if (count := len(set(shapes))) <= max(2, len(shapes) // 3):
        return None
    return f"{len(shapes)} batches have {count} shapes, each to be compiled by itself"


def in_step(step: TracedStep) -> str | None:
    """Returns why a step's ops rule out XLA (host-only ops, seeded random ops), or None."""
    if found := sorted(filter(_HOST_OPS.search, step.op_types)):
        return f"the step calls {', '.join(found)} on the host"
    if found := sorted({op.type for op in step.op_counts if op.is_seeded}):
        return f"XLA would ignore the seed of the step's {', '.join(found)}"
    return None


def gist(error: Exception) -> str:
    """Returns the most informative line of a compiler's error."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return next((line for line in lines if "XLA" in line), lines[0])[:200]
