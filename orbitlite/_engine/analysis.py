"""Traces a training step without running it, and caches what the trace shows about the step."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest, Optimizer, Variable
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.backward import Measure
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.objective.layer_seeds import DrawnShapes
from orbitlite._engine.step import Body, BuildOnlyStep, Learner, Step, VariablesByOptimizer
from orbitlite._graph import graphs, rewriting
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input import shards
from orbitlite._input.feed import Feed
from orbitlite._input.windows import Window
from orbitlite._update import gradients
from orbitlite._update.intercept import ApplyCall
from orbitlite._variables.queries import is_metric_state


class Analysis(NamedTuple):
    """A step that was traced without its updates, and the variables that they would train."""

    step: TracedStep
    trained: VariablesByOptimizer


@dataclasses.dataclass
class StepAnalyzer:
    """Caches a trace of a Trainer's step, which the tuner and the search for captures share.

    Tracing to build the models, check the loss or fit a memory limit fills the cache too, so
    `analysis` traces the step only if none of those three has happened.
    """

    learner: Learner
    feed: Feed
    body: StepBody
    run_body: Body  # Calls `body` as a training step does.
    cached: tuple[object, Analysis] | None = None
    _drawn: dict[int, DrawnShapes] = dataclasses.field(default_factory=dict)  # By a batch's rows.
    _as_trained: TracedStep | None = None  # The latest of `trace_gradients`.

    def analysis(self) -> Analysis:
        if self.cached and self.cached[0] == self._cache_key():
            return self.cached[1]
        return self.trace_forward()[0]

    def trace_forward(self) -> tuple[Analysis, tf.Graph]:
        """Traces the step without its backward passes and updates, which builds the models."""
        learner, feed, model = self.learner, self.feed, self.body.model
        traces: list[tuple[VariablesByOptimizer, int]] = []

        def on_replica(local: list[shards.Shard]) -> None:
            step = BuildOnlyStep(learner, feed.window(local), traces[-1][0])
            with rewriting.scope():
                step.run(self._with_seeds if learner.is_prepared else self.run_body)

        def forward(iterator: tf.data.Iterator) -> None:
            # A trace that created variables is repeated, and then sees them all.
            traces.append((VariablesByOptimizer(), len(variables_of(model))))
            learner.placement.run(on_replica, feed.shards_to_inspect(iterator))

        if not self.body.is_custom:  # Created inside, this variable would cost a second trace.
            learner.means.declare("loss")
        iterator = tf.data.IteratorSpec(feed.element_spec)
        function = graph_function(forward).get_concrete_function(iterator)
        if traces[-1][1] != len(variables_of(model)):  # `tf.function` overlooks lazy variables.
            function = graph_function(forward).get_concrete_function(iterator)
        return self._remember(TracedStep.of(function), traces[-1][0]), function.graph

    def trace_gradients(self, batch: Nest) -> tuple[TracedStep, "GradientsOnlyStep"]:
        """Traces the forward and backward passes over one replica's batch, with static shapes."""
        learner, placement, steps = self.learner, self.learner.placement, {}

        def trace(replicas: int) -> tf.types.experimental.ConcreteFunction:
            def on_replica(pair: tuple[int, Nest]) -> None:
                index = tf.get_static_value(pair[0]) or 0  # A TPU traces once, for all its cores.
                if index < replicas:
                    steps[index] = GradientsOnlyStep(learner, pair[1])
                    with rewriting.scope(is_on_cpu=placement.is_on_cpu, layer_spans=[]):
                        steps[index].run(self.run_body)

            count = len(placement.local_replicas)
            return graph_function(
                lambda batch: placement.run(on_replica, [(i, batch) for i in range(count)])
            ).get_concrete_function(batch)

        seeds = learner.layer_seeds
        with seeds.inspecting() as drawn, seeds.in_use(), learner.recomputation.in_use():
            try:
                function = trace(replicas=1)
            except RuntimeError as error:
                if "merge_call" not in str(error):
                    raise
                function = trace(len(placement.local_replicas))  # As for a synchronized BatchNorm.
        self._drawn.setdefault(int(shards.count_rows(batch)), drawn)
        self._as_trained = traced = TracedStep.of(function, results=steps[0].gradients)
        return self._remember(traced, steps[0].trained).step, steps[0]

    def state_written_by_forward(self, batch: Nest) -> list[tf.Variable]:
        """Returns what a forward pass writes, such as statistics, apart from seeds and metrics."""
        step, learner = self._as_trained or self.trace_gradients(batch)[0], self.learner
        seeds = {
            id(copy) for v in learner.layer_seeds.written for copy in learner.placement.copies(v)
        }
        written = filter(step.writes, step.variables)
        return [v for v in written if id(v) not in seeds and not is_metric_state(v)]

    def microbatches_change_draws(self, batch: Nest) -> bool:
        """Whether cutting one replica's `batch` into micro-batches would change a random number.

        It would unless each draw is one scalar for the batch, or has a first axis that grows with
        the rows. To tell, a step that draws is traced for a single row too.
        """

        def drawn(part: Nest) -> DrawnShapes:
            if (rows := int(shards.count_rows(part))) not in self._drawn:
                self.trace_gradients(part)
            return self._drawn[rows]

        if not (self.learner.run_seed.by_row and (whole := drawn(batch))):
            return False  # An earlier release's run goes on as it would have.
        if not all(shape is not None and shape.is_fully_defined() for shape in whole):
            return True
        rows, single = int(shards.count_rows(batch)), drawn(shards.between(batch, 0, 1))
        grown = [[s[0] * rows, *s[1:]] if s and s.rank and s[0] else s for s in single]
        return whole != grown

    def _with_seeds(self, step: Step) -> Nest:
        """Runs the body with real seeds, as training reuses a model's `tf.function` traced here."""
        seeds = self.learner.layer_seeds
        with seeds.in_use():
            body = seeds.repeatable(self.run_body)
            return body(step, seeds.table(self.learner.run_seed.for_batch()))

    def _remember(self, step: TracedStep, trained: VariablesByOptimizer) -> Analysis:
        # Training replaces stateful random ops with seeded ones, once the models are built.
        types = step.op_types
        draws = "RngReadAndSkip" in types or any(map(graphs.KERNEL_RANDOM_OPS.fullmatch, types))
        is_as_in_training = self.learner.is_prepared or not draws
        is_lasting = not self.learner.placement.is_mesh  # A mesh replaces the variables' handles.
        analysis = Analysis(step, trained)
        self.cached = (self._cache_key(), analysis) if is_as_in_training and is_lasting else None
        return analysis

    def _cache_key(self) -> object:
        trainable = variables_of(self.body.model, trainable_only=True)
        return [*map(id, trainable)], self.body.needs_build_trace()


class GradientsOnlyStep(Step):
    """A training step on one batch that collects the gradients instead of applying them.

    Attributes:
        trained: The variables that each optimizer would update.
    """

    def __init__(self, learner: Learner, batch: Nest) -> None:
        super().__init__(learner, Window.of([shards.split(batch, 0, 1)]))
        self.gradients: list[tf.Tensor] = []
        self.trained = VariablesByOptimizer()

    def learn(self, measure: Measure, optimizer: Optimizer, variables: list[Variable]) -> tf.Tensor:
        backward = self._backward(measure, optimizer, variables)
        sums = backward.on_whole_batch(self.window.shard(0), self._seed_table(0))
        self._collect(optimizer, variables, sums.gradients)
        return sums.loss

    def apply(self, call: ApplyCall) -> None:
        rewriting.after_backward()
        weights = [backing_variable(variable) for variable in call.variables]
        self._collect(call.optimizer, call.variables, gradients.canonical(call.gradients, weights))

    def _collect(self, optimizer: Optimizer, variables: Sequence[Variable], found: Nest) -> None:
        self.trained.add(optimizer, variables)
        self.gradients += [gradients.values_of(one) for one in found if one is not None]
