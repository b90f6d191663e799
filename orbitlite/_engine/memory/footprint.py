"""Estimates the memory that training takes on one device, by category, without running a step."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orbitlite._base.sizes import in_units
from orbitlite._base.types import Nest
from orbitlite._compat.variables import stored_variable
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite._placement.placement import Placement
from orbitlite._variables.queries import bytes_of
from orbitlite._variables.table import VariableInfo

# What TensorFlow holds on the host for a traced step, fitted to the benchmark's models.
_RUNTIME_BYTES = 180 << 20
_RUNTIME_BYTES_PER_OP = 25 << 10

_CATEGORIES = {"weight": "weights", "slot": "optimizer slots", "average": "averages"}


class StepMemory(NamedTuple):
    """The bytes that the forward and the backward pass over one batch hold at their peak.

    Attributes:
        activations: What the forward pass keeps for the backward pass, and scratch space.
        logits: The input of the cross-entropy, and all other tensors with a value per class.
        runtime: The graph and its kernels, which are in the host's memory.
    """

    gradients: int
    activations: int
    logits: int
    runtime: int


def of_variables(entries: Iterable[VariableInfo], placement: Placement) -> dict[str, int]:
    """Returns the bytes of the weights, the slots and the averages on one device."""
    sizes = dict.fromkeys(_CATEGORIES.values(), 0)
    for entry in entries:
        if entry.role in _CATEGORIES:
            sizes[_CATEGORIES[entry.role]] += placement.bytes_held(stored_variable(entry.variable))
    return {name: size for name, size in sizes.items() if size}


def of_step(analyzer: StepAnalyzer, batch: Nest) -> StepMemory:
    traced, step = analyzer.trace_gradients(batch)
    peak, weight_shapes = traced.peak, {tuple(gradient.shape) for gradient in step.gradients}
    sizes = {"gradients": sum(map(bytes_of, step.gradients)), "activations": 0, "logits": 0}
    for buffer in peak.buffers:
        is_wide = len(buffer.shape) > 1 and buffer.shape[-1] in peak.classes
        # On a mesh, several devices share the traced batch.
        devices = 1 if buffer.shape in weight_shapes else step.placement.rows_multiple
        sizes["logits" if is_wide else "activations"] += buffer.size // devices
    runtime = _RUNTIME_BYTES + _RUNTIME_BYTES_PER_OP * peak.ops
    return StepMemory(**sizes, runtime=runtime)


def table(sizes: Mapping[str, int]) -> str:
    rows = {**sizes, "total": sum(sizes.values())}
    return "\n".join(f"  {name:<16}{in_units(size):>12}" for name, size in rows.items())
