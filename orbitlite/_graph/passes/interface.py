"""What a graph pass implements, and what it is told about the step that is being traced."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

MeshLayouts: TypeAlias = Any  # The `Layouts` of `orbitlite.dtensor`, which is in a higher layer.


class Pass:
    """A rewrite of traced steps that keeps their results, within rounding.

    A pass overrides one or more hooks. They run for training, evaluation and prediction, and for a
    user's own step. They also see the loops, branches and `tf.function`s that a step traces. A
    user's `tf.function` keeps its trace and may be exported or run without XLA, so a rewrite that
    suits only this run must stay in `context.graph`.
    """

    def rewrite_op(self, op: tf.Operation, context: "Context") -> tf.Tensor | None:
        """Returns a replacement for the only output of an op that was just traced, or None.

        The first pass that returns one wins. A tape still differentiates the original op, and the
        ops of that gradient come to this hook too.
        """
        return None

    def after_backward(self, graph: tf.Graph, context: "Context") -> None:
        """Edits a graph whose backward pass was just traced, before the update is added."""

    def rewrite_graph(self, graph: tf.Graph, context: "Context") -> None:
        """Edits a graph once traced: each inner function, loop body or branch, then the step's own.

        An inner graph is not yet differentiated, and cannot capture more tensors. Replicas share
        the step's graph, so the hook sees that once for each replica.
        """


class Microbatch(NamedTuple):
    """A micro-batch's first row in its batch, and its number of rows."""

    start: tf.Tensor
    rows: tf.Tensor


@dataclasses.dataclass
class LayerSpan:
    """The ops of one layer call: those at indices `start:stop` among the ops of `graph`.

    `gradient` is the first gradient to reach the call's outputs, and `gradient_position` is the
    number of ops that the graph had at that moment.
    """

    graph: tf.Graph
    start: int
    stop: int = 0
    device: str = ""
    gradient: tf.Tensor = None
    gradient_position: int = 0
    is_recomputed: bool = False


@dataclasses.dataclass(frozen=True)
class Context:
    """What the graph passes know about the step that is being traced.

    Attributes:
        graph: The graph in which the engine calls the model or differentiates the loss.
        layouts: The mesh's layouts, if the step runs on a mesh.
        microbatch: The rows of the current forward pass, if the batch is split into micro-batches.
        layer_spans: The calls so far of layers that are to be recomputed. None outside training.
        repeats_draws: Whether the model runs twice on a shard, and must draw the same numbers.
    """

    graph: tf.Graph
    is_on_cpu: bool = False
    layouts: MeshLayouts | None = None
    microbatch: Microbatch | None = None
    layer_spans: list[LayerSpan] | None = None
    repeats_draws: bool = False
