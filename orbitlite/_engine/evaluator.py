"""The Evaluator: loss and metrics in which each example counts once, however it is batched."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from orbitlite import runner
from orbitlite._base.checks import check_choice
from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Model, Nest, Strategy, Variable
from orbitlite._compat import models
from orbitlite._compat.variables import parts_of
from orbitlite._engine import checks, tracing
from orbitlite._engine.coupling.check import CouplingCheck
from orbitlite._engine.coupling.replica_traces import trace_on_replicas
from orbitlite._engine.objective.metrics import Means
from orbitlite._engine.objective.objective import ModelObjective, Objective
from orbitlite._engine.options import LOSS_SCOPES
from orbitlite._engine.over_all_examples import recording
from orbitlite._engine.over_all_examples.collector import Collector
from orbitlite._engine.over_all_examples.metric import among, check_takes_weights
from orbitlite._engine.plans.inner_loop import InnerLoop
from orbitlite._engine.plans.loops import Program, build_plan
from orbitlite._graph import rewriting
from orbitlite._input import preprocessing
from orbitlite._input.conversion import unpacked
from orbitlite._input.feed import Feed
from orbitlite._input.kinds import Data, source_of
from orbitlite._input.shards import Shard
from orbitlite._input.source import ReadOptions
from orbitlite._input.windows import Window
from orbitlite._placement.placement import placement_of
from orbitlite._update.averages import Averages, substituted


class NothingToEvaluate(ValueError):
    """Raised when the evaluation data yields no batch."""


class Evaluator(runner.AbstractEvaluator):
    """Evaluates a model as if all of the data were one batch.

    Each example counts once, whatever the batch size and the number of replicas. Override
    `compute_loss` for an objective of your own.

    Args:
        model: A model of either Keras, or a `tf.Module`.
        loss: A Keras loss, or a function of `(y_true, y_pred)` that returns unreduced losses.
        eval_data: Any data that a `Trainer` takes. Each evaluation reads it from its start, but
            continues an iterator. A shuffled source without a seed is read with the seed 0.
        strategy: A strategy or a `Sharding`; by default, the strategy in scope.
        metrics: Keras metrics, functions, or `OverAllExamples`. For several outputs, nested as the
            outputs are.
        weights: Pairs of a variable and the value that it has during each evaluation, such as
            `trainer.averages`.
        plan: How steps are compiled; see `TrainerOptions`. `"auto"` counts the batches of all
            evaluations as its run, and is not tuned on several workers. With an `OverAllExamples`
            it is not tuned either, and `"xla_loop"` runs as `"xla_step"`.
        loss_scope: As in `TrainerOptions`. A loss or metric that compares examples sees one batch
            at a time, and is averaged over the batches by their examples.

    Attributes:
        steps_taken: The number of batches in the latest evaluation.

    Examples:
        >>> data = orbitlite.data.ArraySource((np.zeros((3, 1)), np.array([[1.0], [1], [4]])), 2)
        >>> evaluator = orbitlite.Evaluator(keras.layers.Identity(), keras.losses.Huber(), data)
        >>> float(evaluator.evaluate()["loss"])
        1.5
    """

    def __init__(
        self,
        model: Model,
        loss: Nest,
        eval_data: Data,
        *,
        strategy: Strategy | None = None,
        metrics: Nest = (),
        weights: Iterable[tuple[Variable, tf.Tensor]] | None = None,
        plan: str = "graph",
        loss_scope: str = "batch",
    ) -> None:
        super().__init__(name="evaluator")
        self._placement = placement = placement_of(strategy)
        self.strategy = placement.strategy
        checks.check_model(model)
        check_choice("loss_scope", loss_scope, LOSS_SCOPES)
        self.model = model
        placement.adopt(parts_of(self).values())
        checks.check_placed(parts_of(self), placement)
        # `orbitlite.evaluate` gives an objective and preprocessed data, and no `compute_loss`.
        is_given = isinstance(loss, Objective)
        self._objective = loss if is_given else ModelObjective(model, loss, metrics, placement)
        self._terms = Means(placement)
        # A Trainer's averages grow when it unfreezes a layer.
        pairs = weights if isinstance(weights, Averages) else list(weights or ())
        self._with_weights = functools.partial(substituted, pairs)
        self.steps_taken = 0
        raw_for = None if is_given else model
        source = source_of(eval_data, placement, raw_for, ReadOptions(is_repeatable=True))
        if not is_given:
            source.use_seed(source.seed)  # So that every evaluation, in any process, draws alike.
        self._feed = Feed(source, placement)
        self._program = Program(self._step, self._feed, placement)
        self._coupling = CouplingCheck(
            self._objective,
            placement,
            self._feed,
            lambda: [*parts_of(self).values()],
            loss_scope,
            training=False,
        )
        self._num_weights: int | None = None  # Of the model, when it was traced.
        self._collector = Collector(placement) if among(metrics) else None
        if not is_given and isinstance(unpacked(source.spec)[2], tf.TypeSpec):
            check_takes_weights(*among(metrics))
        # Workers evaluate different numbers of batches, so they could not tune in step.
        if plan == "auto" and (placement.workers.count > 1 or self._collector):
            plan = placement.plans[0]
        build = self._collector.build_plan if self._collector else build_plan
        self._loop = InnerLoop(self._program, plan, build)

    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """Returns the unreduced losses and the predictions for `batch`. Runs traced."""
        return self._objective.compute_loss(batch, training)

    def evaluate(self, num_steps: tf.Tensor | int = -1) -> runner.Output:
        """Returns `"loss"` and each metric over `num_steps` batches, or with -1 over all."""
        if self._collector is None:
            return self._evaluate(num_steps)
        try:
            results = self._evaluate(num_steps)
            return {**results, **self._collector.results(taken_names=results)}
        finally:
            self._collector.clear()

    def _evaluate(self, num_steps: tf.Tensor | int) -> runner.Output:
        if tracing.overrides(self.compute_loss, Evaluator.compute_loss):
            self._objective.override_compute_loss(self.compute_loss)
        self._terms.reset()
        self._objective.metrics.reset()
        self._feed.rewind()
        length = self._feed.steps_left() if int(num_steps) == -1 else int(num_steps)
        # The tuner takes all evaluations so far for its run, unless this one is longer.
        self._loop.expected_steps = length if length and length > self._loop.steps_done else None
        if self._num_weights not in (None, self._count_weights()):  # As after `enable_lora`.
            self._loop.retrace(self._program)
        with self._with_weights():
            self._keep_numbers_when_split()
            self.steps_taken = done = self._run(int(num_steps))
        self._num_weights = self._count_weights()
        self._feed.rewind()  # Frees the pipeline's buffers until next time.
        if not any(self._placement.workers.exchange(done)):
            raise NothingToEvaluate(
                f"There was nothing to evaluate, with `num_steps` = {int(num_steps)}. Check that "
                "`eval_data` has a batch: `drop_remainder=True` can leave none, and a generator "
                "has only one pass."
            )
        return self._loop_result()

    def metric_objects(self) -> Mapping[str, object]:
        """Returns each metric object or function, by the name of its result."""
        return dict(self._objective.metrics.by_name)

    def _run(self, steps: int) -> int:
        return self._loop.run(steps)

    def _keep_numbers_when_split(self) -> None:
        """Adapts the step to its replicas if it is no sum over examples."""
        check, objective = self._coupling, self._objective
        is_probed = self._placement.num_replicas > 1 or self._feed.may_pad
        if is_probed and not check.coupling and not objective.is_built():
            measure = functools.partial(objective.measure, training=False)
            trace_on_replicas(measure, self._feed, self._placement)
        if check.settle():
            self._program = dataclasses.replace(self._program, gathers=check.split.exchanges)
            self._loop.retrace(self._program)

    def _count_weights(self) -> int:
        return sum(map(models.count_own_weights, models.all_layers(self.model)))

    def _loop_result(self) -> runner.Output:
        # A term that is a plain sum has no count.
        loss = sum(total / (count or 1) for total, count in self._terms.sums().values())
        return {"loss": np.float32(loss), **self._objective.metrics.results()}

    def _step(self, window: Window, jit_compile: bool) -> tf.Tensor | None:
        shard, split = window.shard(0), self._coupling.split
        measure = graph_function(self._measure, jit_compile=True) if jit_compile else self._measure
        if self._placement.num_replicas == 1:
            measured = measure(shard)
        else:
            in_branch = functools.partial(tracing.unless_empty, shard, lambda: measure(shard))
            with split.step(shard.rows):
                measured = None if split.whole_batch else tracing.unless_collective(in_branch)
                measured = measured or self._measure_even_if_empty(shard)
        terms, rows = measured
        recording.put_back(rows)
        if not (split.whole_batch and split.whole_batch.coupling.in_loss) and split.summed_terms:
            # As on one device, where a scalar counts as its batch's mean.
            everyone = self._placement.all_sum(own := tf.cast(shard.rows, tf.float32))
            for index in split.summed_terms:
                terms[index] = tf.cast(terms[index][0], tf.float32) * everyone, own
        for index, (total, count) in enumerate(terms):
            self._terms.add(str(index), total, 0.0 if count is None else count)
        return self._had_data(shard)

    def _measure_even_if_empty(self, shard: Shard) -> Nest:
        split = self._coupling.split
        if split.whole_batch or self._placement.static_shapes:  # The first fills it by itself.
            return tracing.call_even_if_empty(self._measure, shard)
        with split.empty_shards.filling(shard) as given:
            return tracing.zero_if_empty(shard, self._measure(given))

    def _had_data(self, shard: Shard) -> tf.Tensor | None:
        """Returns whether any replica has rows, if workers must end together, and else None."""
        if not (self._feed.source.has_worker_batches or self._program.gathers):
            return None
        # Shares end unevenly, and a worker that left would hang another in the model's collectives.
        return self._placement.all_sum([tf.cast(shard.rows, tf.float32)])[0] > 0

    def _measure(self, shard: Shard) -> Nest:
        """Returns each loss's sum and divisor, and the rows for any `OverAllExamples` metric."""
        whole = self._coupling.split.whole_batch
        with rewriting.scope(), models.keeping_added_losses(self.model):
            terms = whole.measure(shard) if whole else self._objective.measure(shard, False)
        if self._objective.has_custom_forward and not tf.executing_eagerly():
            preprocessing.check_unused_in(tf.compat.v1.get_default_graph(), self.model)
        return [(term.total, term.divisor) for term in terms], recording.take()
