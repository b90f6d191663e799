"""The memory that training takes on one device, by part. Nothing runs to find it out."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.sizes import in_units
from orbitlite._base.types import Nest, Optimizer, Variable
from orbitlite._compat.variables import backing_variable, bytes_of, stored_variable
from orbitlite._engine.backward import Measure
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.step import Body, Learner, Step
from orbitlite._graph import graphs, liveness, rewriting
from orbitlite._input import shards
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window
from orbitlite._placement.placement import Placement
from orbitlite._update import gradients
from orbitlite._update.gradients import Gradient
from orbitlite._update.intercept import ApplyCall
from orbitlite._variables.table import VariableInfo

# What TensorFlow holds on the host for a traced step, fitted to the benchmark's models.
_RUNTIME_BYTES = 180 << 20
_RUNTIME_BYTES_AN_OP = 25 << 10

_PARTS = {"weight": "weights", "slot": "optimizer slots", "average": "averages"}


@dataclasses.dataclass(frozen=True)
class Passes:
    """The bytes that the forward and the backward pass over one batch hold at their peak.

    Attributes:
        gradients: Those of the weights.
        activations: What the forward pass keeps for the backward one, and scratch space.
        logits: The input of the cross-entropy, and all else of its width.
        runtime: The graph and its kernels, which are in the host's memory.
        scalar_losses: How many losses are one number that the whole batch goes into.
    """

    gradients: int
    activations: int
    logits: int
    runtime: int
    scalar_losses: int = 0

    def between(self, other: "Passes", share: float) -> "Passes":
        """Returns the point at that share of the way to `other`."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Passes(*(round(own + share * (far - own)) for own, far in pairs))

    def parts(self, is_accumulated: bool, is_on_host: bool) -> dict[str, int]:
        """Returns the bytes by name. Accumulation holds the sum beside each batch's gradients."""
        return {
            "gradients": self.gradients * (2 if is_accumulated else 1),
            "activations": self.activations,
            "logits": self.logits,
            **({"runtime": self.runtime} if is_on_host else {}),
        }


def stored_parts(entries: Iterable[VariableInfo], placement: Placement) -> dict[str, int]:
    """Returns the bytes of the variables on one device, by the name of their role."""
    sizes: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if entry.role in _PARTS:
            sizes[_PARTS[entry.role]] += placement.bytes_held(stored_variable(entry.variable))
    return {name: sizes[name] for name in _PARTS.values() if sizes[name]}


def table(parts: Mapping[str, int]) -> str:
    """Writes the parts and their total, one to a line."""
    rows = {**parts, "total": sum(parts.values())}
    return "\n".join(f"  {name:<16}{in_units(size):>12}" for name, size in rows.items())


def trace_passes(learner: Learner, body: Body, batch: Nest) -> Passes:
    """Traces the passes over one replica's batch, as the learner would run them, and sizes them."""
    placement, first = learner.placement, list[_Probe]()

    def probe(batch: Nest, is_first: bool) -> None:
        step = _Probe(learner, Window.of([shards.split(batch, 0, 1)]))
        with rewriting.scope(is_on_cpu=placement.is_on_cpu, layer_spans=[]):
            step.run(body)
        if is_first:
            first[:] = [step]

    def trace(replicas: int) -> None:
        def on_replica(pair: tuple[int, Nest]) -> None:
            index = tf.get_static_value(pair[0]) or 0  # A TPU traces once, for all its cores.
            if index < replicas:
                probe(pair[1], is_first=not index)

        count = len(placement.local_replicas)
        graph_function(
            lambda batch: placement.run(on_replica, [(i, batch) for i in range(count)])
        ).get_concrete_function(batch)

    with learner.layer_seeds.aside(), learner.layer_seeds.in_use(), learner.recomputation.in_use():
        try:
            trace(replicas=1)
        except RuntimeError as error:
            if "merge_call" not in str(error):
                raise
            trace(len(placement.local_replicas))  # They talk, as in a synchronized BatchNorm.
    passes = _sized(first[0].gradients, placement.rows_multiple)
    return dataclasses.replace(passes, scalar_losses=first[0].scalar_losses)


class _Probe(Step):
    """A step that only collects its gradients."""

    def __init__(self, learner: Learner, window: Window) -> None:
        super().__init__(learner, window)
        self.gradients: list[Gradient] = []
        self.scalar_losses = 0

    def learn(self, measure: Measure, optimizer: Optimizer, variables: list[Variable]) -> tf.Tensor:
        def noting(shard: Shard) -> Sequence[Term]:
            terms, leaves = measure(shard), tf.nest.flatten(shard.batch, expand_composites=True)
            inputs = {leaf.op for leaf in leaves if tf.is_symbolic_tensor(leaf)}
            scalars = (term.total for term in terms if term.was_scalar)
            self.scalar_losses += sum(bool(inputs & graphs.ancestors(one)) for one in scalars)
            return terms

        backward = self._backward(noting, optimizer, variables)
        part = backward.alone(self.window.shard(0), self._table_of(0))
        self.gradients += part.gradients
        return part.loss

    def apply(self, call: ApplyCall) -> None:
        rewriting.after_backward()
        weights = [backing_variable(variable) for variable in call.variables]
        self.gradients += gradients.canonical(call.gradients, weights)


def _sized(found: Sequence[Gradient], devices: int) -> Passes:
    """`devices` is the number of those that share the traced batch, which is 1 but on a mesh."""
    results = [gradients.values_of(gradient) for gradient in found if gradient is not None]
    peak, kernels = liveness.peak_of(results), {tuple(result.shape) for result in results}
    sizes = collections.Counter(gradients=sum(map(bytes_of, results)))
    for buffer in peak.buffers:
        is_wide = len(buffer.shape) > 1 and buffer.shape[-1] in peak.classes
        sharers = 1 if buffer.shape in kernels else devices
        sizes["logits" if is_wide else "activations"] += buffer.size // sharers
    runtime = _RUNTIME_BYTES + _RUNTIME_BYTES_AN_OP * peak.ops
    return Passes(sizes["gradients"], sizes["activations"], sizes["logits"], runtime)
