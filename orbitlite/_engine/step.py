"""Runs one training step on one replica: the loss, its gradients, and the weight update."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.types import Metric, Model, Nest, Optimizer, Variable
from orbitlite._compat import models
from orbitlite._compat.patches import PerThread
from orbitlite._compat.variables import variables_of
from orbitlite._engine.backward import Backward, Measure
from orbitlite._engine.coupling import gradient_cache, on_mesh
from orbitlite._engine.coupling.check import CouplingError, Split
from orbitlite._engine.coupling.own_metrics import checking_metrics
from orbitlite._engine.objective.layer_seeds import LayerSeeds
from orbitlite._engine.objective.metrics import Means, is_metric
from orbitlite._engine.objective.seeds import RunSeed
from orbitlite._engine.options import TrainerOptions, update_options
from orbitlite._engine.tracing import StatisticsRollback, call_user_code
from orbitlite._graph import rewriting
from orbitlite._graph.recomputation import Recomputation
from orbitlite._input.shards import trimmed
from orbitlite._input.windows import Window
from orbitlite._placement.placement import Placement
from orbitlite._update import lookups
from orbitlite._update.averages import Averages
from orbitlite._update.exchange import exchange_for
from orbitlite._update.gauges import LoopCounter
from orbitlite._update.gradients import GradientSums
from orbitlite._update.groups import members_of
from orbitlite._update.intercept import ApplyCall
from orbitlite._update.options import ParameterGroup
from orbitlite._update.updater import Updater, UpdateResult

# What a Trainer does with a step's batches. It returns scalars, to be averaged over the loop.
Body = Callable[["Step"], Mapping[str, tf.Tensor]]

_current: "PerThread[Step | None]" = PerThread(None)  # Each mirrored replica has a thread.


class Learner:
    """Owns a Trainer's updaters, seeds, counters and averages, and runs one step with them.

    Attributes:
        means: The running means of the scalars that steps return.
        updaters: Each optimizer's `Updater`, by the optimizer's id, in the order of first use.
        split: How the step keeps one device's numbers on several shards.
        is_prepared: Whether `prepare` has set `layer_seeds`, `recomputation` and the four below.
        averages: The moving averages of the weights, if `ema_decay` is set.
        own_metrics: The metrics that a subclass of the Trainer holds, by name.
        statistics: The moving statistics of BatchNorm layers.
        rollback: Keeps an empty shard out of those.
    """

    def __init__(
        self,
        placement: Placement,
        options: TrainerOptions,
        groups: Sequence[ParameterGroup],
        global_step: tf.Variable,
    ) -> None:
        self.placement, self.global_step = placement, global_step
        self._options, self._update_options = options, update_options(options, groups)
        self.means = Means(placement)
        self.loop_counter = LoopCounter(placement, global_step)
        self.run_seed = RunSeed(options.seed, placement, global_step)
        self.updaters: dict[int, Updater] = {}
        self.num_microbatches = 1
        self.split = Split()
        self.is_prepared = False
        self._has_checked_metrics = placement.num_replicas == 1 or options.loss_scope == "shard"
        self.averages: Averages | None = None

    # On the host.

    def prepare(self, model: Model, parts: Mapping[str, object]) -> None:
        """Creates the seeds and weight averages for `model` and `parts`, which must be built."""
        self._named_models = {"model": model, **parts}
        self._models = list(self._named_models.values())
        self.own_metrics: dict[str, Metric] = {p.name: p for p in self._models if is_metric(p)}
        self.statistics = models.running_statistics(*self._models)
        self.rollback = StatisticsRollback(self._models, self.placement)
        self._group_of = members_of(self._update_options.groups, self._named_models)
        self.recompute(self._options.recompute)
        with self.placement.scope():
            self.layer_seeds = LayerSeeds(self._models, self.run_seed, self.placement)
            if self._options.ema_decay is not None:
                trainable = variables_of(model, trainable_only=True)
                exchange = exchange_for(self.placement, self._update_options)
                self.averages = Averages(trainable, self._options.ema_decay, exchange)
        self.is_prepared = True

    @property
    def has_layers(self) -> bool:
        return bool(models.all_layers(*self._models))

    def recompute(self, setting: str | Sequence[str] | None) -> None:
        """Selects the layers to recompute in later traces. `setting` is as in `TrainerOptions`."""
        self.recomputation = Recomputation(self._named_models, setting)

    def updater(self, optimizer: Optimizer, variables: Sequence[Variable]) -> Updater:
        """Returns the optimizer's `Updater`. The first call builds it, for `variables`."""
        if id(optimizer) not in self.updaters:
            self.updaters[id(optimizer)] = Updater(
                *(optimizer, variables, self.placement, self._update_options),
                group_of=self._group_of,
                counter=self.loop_counter,
                computes_in_float16=models.computes_in_float16(*self._models),
            )
        return self.updaters[id(optimizer)]

    def extend(self, model: Model, trained: "VariablesByOptimizer") -> None:
        """Creates optimizer slots and moving averages for newly unfrozen variables."""
        for optimizer, variables in trained:
            self.updater(optimizer, variables).extend(variables)
        if self.averages:
            with self.placement.scope():
                self.averages.extend(variables_of(model, trainable_only=True))

    def readings(self) -> dict[str, float]:
        """Returns learning rate, gradient norm, etc. by name, with `_2` for a second optimizer."""
        return {
            name if number == 1 else f"{name}_{number}": value
            for number, updater in enumerate(self.updaters.values(), start=1)
            for name, value in updater.gauges.read().items()
        }

    # Traced, on a replica.

    def run(self, body: Body, window: Window, jit_compile: bool) -> tf.Tensor:
        """Runs `body` on `window`'s batches and counts the step. True if any replica had data."""
        # A skipped batch must not stay in BatchNorm's statistics either. Other modes end the loop.
        undone = self.statistics if self._options.non_finite == "skip" else ()
        before = [statistic.read_value() for statistic in undone]
        multiple, may_loop = self.placement.rows_multiple, not self.placement.is_mesh
        microbatches = window.in_microbatches(self.num_microbatches, multiple, may_loop)
        step = Step(self, microbatches, jit_compile)
        is_split = microbatches.size * self.placement.num_replicas > 1
        with (
            models.keeping_added_losses(*self._models),
            self.recomputation.step(),
            lookups.tracking(window, is_split),
        ):
            scalars = step.run(body)
        rows = tf.cast(window.rows, tf.float32)
        if step.results:
            all_rows = step.results[0].num_examples
            applied = tf.reduce_all([result.applied for result in step.results])
        else:
            all_rows = self.placement.all_sum(rows)
            applied = all_rows > 0

        for statistic, value in zip(undone, before, strict=True):
            statistic.assign(tf.where(applied, statistic.read_value(), value))
        weight = tf.where(applied, rows, 0.0)
        for name, value in scalars.items():
            self.means.add(name, tf.math.multiply_no_nan(value, weight), weight)
        state = [*self.loop_counter.variables, *itertools.chain(*self.averages or ())]
        compiles = jit_compile and bool(self.averages)  # Two counters are not worth a launch.
        self.placement.update(self._finish, all_rows, applied, variables=state, jit=compiles)
        return all_rows > 0

    @contextlib.contextmanager
    def checking_own_metrics(self) -> Iterator[None]:
        """Context manager for the user's step. The first stops if `own_metrics` do not add up."""

        def error(name: str) -> Exception:
            return CouplingError(
                f"Your `step` updates the metric {name!r}, whose state does not add up over "
                "replicas, as with a running maximum. Pass it in `metrics` and drop the "
                'override, or accept the sum of the replicas\' states with `loss_scope="shard"`.'
            )

        unchecked = [] if self._has_checked_metrics else [*self.own_metrics.values()]
        with checking_metrics(unchecked, self.placement, error):
            yield
        self._has_checked_metrics = True

    def _finish(self, rows: tf.Tensor, applied: tf.Tensor) -> None:
        self.loop_counter.advance(rows)
        if self.averages:
            self.averages.update(applied)


class Step:
    """One training step on one replica: holds its batches, and computes and applies updates.

    Attributes:
        window: This replica's part of each batch that this step trains on.
        results: The loss and outcome of each `learn` call. A GAN's step, say, makes two.
    """

    def __init__(self, learner: Learner, window: Window, jit_compile: bool = False) -> None:
        self.window = window
        self.placement = learner.placement
        self.results: list[UpdateResult] = []
        self._learner = learner
        self._jit_compile = jit_compile

    def run(self, body: Body) -> Mapping[str, tf.Tensor]:
        with _current.set_to(self):
            return body(self)

    def train_model(
        self, measure: Measure, model: Model, optimizer: Optimizer
    ) -> dict[str, tf.Tensor]:
        return {"loss": self.learn(measure, optimizer, variables_of(model, trainable_only=True))}

    def run_own(self, function: Callable[[Nest], object]) -> dict[str, tf.Tensor]:
        """Calls the user's own step `function` on the batch, and checks the scalars it returns."""
        shard = self.window.shard(0)
        if self.placement.input_context.num_input_pipelines > 1:
            shard = trimmed(shard)  # A worker without data has a placeholder batch.
        result = self._with_seeds(lambda: call_user_code(function, shard.batch))
        if result is not None and not isinstance(result, Mapping):
            raise ValueError(f"`step` returned {result!r}. Return a dict of scalars.")
        scalars = {name: tf.cast(value, tf.float32) for name, value in (result or {}).items()}
        for name, value in scalars.items():
            if value.shape.rank not in (0, None):
                raise ValueError(
                    f"`step` returned {name!r} with shape {value.shape}. Reduce it to a scalar."
                )
        return scalars

    @tf.autograph.experimental.do_not_convert  # The user's `step` may call it.
    def learn(self, measure: Measure, optimizer: Optimizer, variables: list[Variable]) -> tf.Tensor:
        """Differentiates the loss `measure(shard)`, updates `variables`, and returns the loss."""
        backward = self._backward(measure, optimizer, variables)
        if whole_batch := self._learner.split.whole_batch:
            coupled_sums = (on_mesh if self.placement.is_mesh else gradient_cache).coupled_sums
            sums = coupled_sums(whole_batch, backward, self.window, self._seed_table)
        else:
            sums = backward.on_window(self.window, self._seed_table)
        self.results.append(self.apply_sums(optimizer, variables, sums))
        return self.results[-1].loss

    def apply(self, call: ApplyCall) -> None:
        """Applies the gradients of an intercepted `apply_gradients` call through the Updater."""
        rows = None if self.placement.num_replicas == 1 else self.window.rows
        self.apply_sums(call.optimizer, call.variables, self.sums_of(call, rows))

    def sums_of(self, call: ApplyCall, rows: tf.Tensor | None) -> GradientSums:
        """Scales a user's gradients of a mean loss by `rows`, if given, so that shards add up."""
        rewriting.after_backward()
        return call.to_sums(self._learner.updater(call.optimizer, call.variables), rows)

    def per_batch(self, function: Callable[..., Nest]) -> tuple[Callable[..., Nest], Callable]:
        """Wraps a user's step `function` for accumulation, so that each batch draws its own rows.

        Returns a wrapper that takes seeds as a last argument, and what gives a batch's by index.
        """
        if not (seeds := self._learner.layer_seeds).by_row:
            return lambda *args: function(*args[:-1]), lambda index: None
        return seeds.repeatable(function), self._seed_table

    def apply_sums(
        self, optimizer: Optimizer, variables: list[Variable], sums: GradientSums
    ) -> UpdateResult:
        """Updates `variables` from `sums`, this replica's gradients over all the step's batches."""
        updater = self._learner.updater(optimizer, variables)
        return updater.apply(sums, variables, self.window.rows, jit_compile=self._jit_compile)

    def _backward(
        self, measure: Measure, optimizer: Optimizer, variables: list[Variable]
    ) -> Backward:
        learner = self._learner
        updater, seeds = learner.updater(optimizer, variables), learner.layer_seeds
        split = learner.split
        settings = (
            learner.rollback,
            self._jit_compile,
            split.has_custom_gradient,
            split.empty_shards,
        )
        return Backward(measure, variables, updater, seeds, *settings)

    def _with_seeds(self, function: Callable[[], object]) -> object:
        """Calls the user's step `function`, with random layers using this step's seeds."""
        with self._learner.checking_own_metrics():
            return self._learner.layer_seeds.repeatable(function)(self._seed_table(0))

    def _seed_table(self, index: int | tf.Tensor) -> tf.Tensor | None:
        return self._learner.layer_seeds.for_shard(self.window, index)


class VariablesByOptimizer:
    """Collects the variables that each optimizer trains. Iterates in the order of first use."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Optimizer, dict[int, Variable]]] = {}

    def add(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        _, known = self._found.setdefault(id(optimizer), (optimizer, {}))
        known.update({id(variable): variable for variable in variables})

    def __iter__(self) -> Iterator[tuple[Optimizer, list[Variable]]]:
        return ((optimizer, [*known.values()]) for optimizer, known in self._found.values())


class BuildOnlyStep(Step):
    """A step that traces only forward passes, to build the models, and records what it trains."""

    def __init__(self, learner: Learner, window: Window, trained: VariablesByOptimizer) -> None:
        super().__init__(learner, window)
        self._trained = trained

    def run(self, body: Body) -> Mapping[str, tf.Tensor]:
        for name in super().run(body):
            self._learner.means.declare(name)
        return {}

    def learn(self, measure: Measure, optimizer: Optimizer, variables: list[Variable]) -> tf.Tensor:
        measure(self.window.shard(0))
        self._trained.add(optimizer, variables)
        return tf.constant(0.0)

    def apply(self, call: ApplyCall) -> None:
        self._trained.add(call.optimizer, call.variables)

    def _with_seeds(self, function: Callable[[], object]) -> object:
        return function()


@tf.autograph.experimental.do_not_convert
def current_step() -> Step:
    """Returns the `Step` that this thread is running, for calls that come from the user's code."""
    if (step := _current.value) is None:
        raise RuntimeError(
            "`step` and `minimize` work only while the Trainer runs a step. "
            "Call `trainer.train(1)`."
        )
    return step
