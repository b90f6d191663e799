"""Estimates the memory that training takes on one device, by category, without running a step."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping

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


@dataclasses.dataclass(frozen=True)
class StepMemory:
    """The bytes that the forward and the backward pass over one batch hold at their peak.

    Attributes:
        gradients: The gradients of the weights.
        activations: What the forward pass keeps for the backward pass, and scratch space.
        logits: The input of the cross-entropy, and all other tensors of its width.
        runtime: The graph and its kernels, which are in the host's memory.
        scalar_losses: How many losses are a single number that the whole batch goes into.
    """

    gradients: int
    activations: int
    logits: int
    runtime: int
    scalar_losses: int = 0

    def interpolate(self, other: "StepMemory", fraction: float) -> "StepMemory":
        """Returns the sizes at `fraction` of the way from these to `other`."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return StepMemory(*(round(own + fraction * (far - own)) for own, far in pairs))

    def by_category(self, is_accumulated: bool, is_on_host: bool) -> dict[str, int]:
        """Returns the bytes by name. Accumulation holds the sum beside each batch's gradients."""
        return {
            "gradients": self.gradients * (2 if is_accumulated else 1),
            "activations": self.activations,
            "logits": self.logits,
            **({"runtime": self.runtime} if is_on_host else {}),
        }


def of_variables(entries: Iterable[VariableInfo], placement: Placement) -> dict[str, int]:
    """Returns the bytes of the weights, the slots and the averages on one device."""
    sizes: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if entry.role in _CATEGORIES:
            sizes[_CATEGORIES[entry.role]] += placement.bytes_held(stored_variable(entry.variable))
    return {name: sizes[name] for name in _CATEGORIES.values() if sizes[name]}


def of_step(analyzer: StepAnalyzer, batch: Nest) -> StepMemory:
    """Traces the forward and backward passes over one replica's batch, and sizes them."""
    traced, step = analyzer.trace_gradients(batch)
    peak, weight_shapes = traced.peak, {tuple(gradient.shape) for gradient in step.gradients}
    sizes = collections.Counter(gradients=sum(map(bytes_of, step.gradients)))
    for buffer in peak.buffers:
        is_wide = len(buffer.shape) > 1 and buffer.shape[-1] in peak.classes
        # On a mesh, several devices share the traced batch.
        devices = 1 if buffer.shape in weight_shapes else step.placement.rows_multiple
        sizes["logits" if is_wide else "activations"] += buffer.size // devices
    runtime = _RUNTIME_BYTES + _RUNTIME_BYTES_PER_OP * peak.ops
    by_category = sizes["gradients"], sizes["activations"], sizes["logits"]
    return StepMemory(*by_category, runtime, step.scalar_losses)


def table(sizes: Mapping[str, int]) -> str:
    """Formats bytes by category, one to a line, with their total."""
    rows = {**sizes, "total": sum(sizes.values())}
    return "\n".join(f"  {name:<16}{in_units(size):>12}" for name, size in rows.items())
