"""The Trainer: a training loop for any model, on any strategy, on the fastest plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import tensorflow as tf

from orbitlite import runner
from orbitlite._base import timing
from orbitlite._base.seeds import UNRECORDED
from orbitlite._base.types import Json, Model, Nest, Optimizer, Strategy, Variable
from orbitlite._compat.tracking import CheckpointedByName
from orbitlite._compat.variables import parts_of
from orbitlite._engine import checks
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.building import Builder
from orbitlite._engine.captures import Captures
from orbitlite._engine.coupling.check import CouplingCheck
from orbitlite._engine.freezing import FreezingHistory, TrainableChange
from orbitlite._engine.memory.budget import Budget
from orbitlite._engine.objective.losses import Term, to_loss_term
from orbitlite._engine.objective.metrics import is_metric
from orbitlite._engine.objective.objective import ModelObjective
from orbitlite._engine.options import TrainerOptions, groups_of, update_options
from orbitlite._engine.plans.inner_loop import InnerLoop
from orbitlite._engine.plans.loops import Program
from orbitlite._engine.step import Learner, Step, current_step
from orbitlite._engine.suspension import LearnerUpdates
from orbitlite._engine.tracing import call_user_code, overrides
from orbitlite._engine.training_loop import TrainingLoop
from orbitlite._graph.recomputation import Recomputation
from orbitlite._input.feed import Feed
from orbitlite._input.kinds import Data, source_of
from orbitlite._input.shards import Shard
from orbitlite._input.source import ReadOptions
from orbitlite._placement.placement import placement_of
from orbitlite._update import groups, rates
from orbitlite._update.averages import Averages, substituted
from orbitlite._variables.table import VariableTable
from orbitlite.utils.common import create_global_step


class Trainer(CheckpointedByName, runner.AbstractTrainer):
    """Trains a model of either Keras, or a plain `tf.Module`.

    Override `compute_loss` for an objective of your own, or `step` for a step of your own. The
    models, optimizers, metrics and variables that a subclass assigns to `self` are checkpointed.

    Args:
        model: The model to train. It need not be built.
        optimizer: An optimizer of the model's Keras, built or not. None only with a custom `step`.
        loss: A Keras loss, or a function of `(y_true, y_pred)` that returns unreduced losses. For
            several outputs, one for all or one for each. None with a custom objective.
        train_data: Global batches of `(x, y)` or `(x, y, sample_weight)`: a dataset, a dataset
            function, an `ArraySource` or any iterable. A keras-hub task's `preprocessor` applies.
        strategy: A strategy or a `Sharding`; by default, the strategy in scope.
        metrics: Keras metrics or functions. For several outputs, a list of them for each.
        options: A `TrainerOptions`, or None for the defaults.

    Attributes:
        global_step: The number of steps so far, whether or not their updates were applied.
        options: The given options, with the `seed` that is in use.

    Examples:
        >>> data = orbitlite.data.ArraySource((np.ones((8, 1)), np.ones((8, 1))), 4, repeat=True)
        >>> model, loss = keras.layers.Dense(1), keras.losses.MeanSquaredError()
        >>> trainer = orbitlite.Trainer(model, keras.optimizers.SGD(0.1), loss, data)
        >>> list(trainer.train(10)), int(trainer.global_step)
        (['loss'], 10)
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None,
        loss: Nest,
        train_data: Data,
        *,
        strategy: Strategy | None = None,
        metrics: Nest = (),
        options: TrainerOptions | None = None,
    ) -> None:
        super().__init__(name="trainer")
        self._placement = placement = placement_of(strategy)
        self.strategy = placement.strategy
        self.options = options = checks.checked_options(options)
        has_own_step = overrides(self.step, Trainer.step)
        if has_own_step and options.accumulation_steps > 1:
            raise ValueError(
                f"`accumulation_steps` is {options.accumulation_steps}, but {type(self).__name__} "
                "has its own `step`, which updates for each batch. Use 1, or override "
                "`compute_loss` instead."
            )
        checks.check_model(model)
        body = loss if isinstance(loss, StepBody) else None  # `fit` brings a body and a Feed.
        if optimizer is not None or not (body or has_own_step):
            checks.check_optimizer(optimizer, model)
        self.model = model
        self.optimizer = cast(Optimizer, optimizer)  # None only with a custom `step`.
        with placement.scope():
            grouped = groups.with_optimizers(groups_of(options), model)
        if optimizer is not None:
            checks.check_update(optimizer, update_options(options, grouped), placement)
            rates.record(optimizer, grouped)
        if own := [group.optimizer for group in grouped if group.optimizer is not None]:
            self.group_optimizers = own  # As an attribute, they are placed and saved.
        placement.adopt(parts_of(self))
        checks.check_placed(parts_of(self), placement)
        with placement.scope():
            self.global_step = create_global_step()

        if body is None:
            objective = ModelObjective(model, loss, metrics, placement, may_copy=not has_own_step)
            body = StepBody(model, self.optimizer, objective, self.step if has_own_step else None)
        self._step_body, self._feed = body, cast(Feed, train_data)
        self._learner = Learner(placement, options, grouped, self.global_step)
        if is_raw := not isinstance(train_data, Feed):
            reading = ReadOptions(seed=self._learner.run_seed.value)
            source = source_of(train_data, placement, model, reading)
            self._feed = Feed(source, placement, options.accumulation_steps)
        # `fit` has another objective, but neither overrides nor calls `compute_loss`.
        self._objective = cast(ModelObjective, body.objective)
        self._adopt_compute_loss()
        self.options = dataclasses.replace(options, seed=self._learner.run_seed.value)
        self._learner.run_seed.on_restore = self._follow_seed
        analyzer = StepAnalyzer(self._learner, self._feed, self._step_body, self._run_body)
        self._builder = Builder(analyzer, self._parts, options.plan == "eager", is_raw)
        self._updates = LearnerUpdates(self._learner, analyzer.analysis)
        self._loop = InnerLoop(self._program(), options.plan)
        self._training_loop = TrainingLoop(self._loop, self._learner, self._feed)
        self._coupling = CouplingCheck(
            body.objective,
            placement,
            self._feed,
            lambda: [*self._parts().values()],
            options.loss_scope,
            training=True,
        )
        self._budget = Budget(analyzer, options, self.checkpointed_variables, self._coupling)
        self._captures = Captures(analyzer, self.checkpointed_variables, self._find_captures)
        self._freezing = FreezingHistory(self._parts)
        self._is_built = False
        # An override of `__init__` or `build` may still add layers. Then `build` checks them.
        may_grow = any(overrides(getattr(self, m), vars(Trainer)[m]) for m in ("__init__", "build"))
        if not (may_grow or self._builder.needs_trace()):
            Recomputation({"model": model}, options.recompute)
            groups.members_of(grouped, {"model": model})
            if self._objective.is_chunked and options.plan != "eager":
                analyzer.trace_forward()  # Raises now if the loss cannot be chunked.
                analyzer.cached = None  # The program may still change the model.

    # What a subclass may override, or call from its `step`. All of it runs traced, on each replica.

    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """Returns the unreduced losses and the predictions for `batch`. Runs traced.

        The engine applies the weights of an `(x, y, sample_weight)` batch and the masks, adds the
        model's own losses, and reduces over the global batch.
        """
        return self._objective.compute_loss(batch, training)

    @tf.autograph.experimental.do_not_convert  # Only the user's own code needs AutoGraph.
    def step(self, batch: Nest) -> Mapping[str, Nest]:
        """Trains on `batch`, this replica's shard, and returns scalars to average over the loop."""

        def measure(shard: Shard) -> list[Term]:
            return self._objective.measure(Shard(batch, shard.rows), training=True)

        return current_step().train_model(measure, self.model, self.optimizer)

    @tf.autograph.experimental.do_not_convert
    def minimize(
        self, loss_fn: Callable[[], Nest], optimizer: Optimizer, variables: Iterable[Variable]
    ) -> tf.Tensor:
        """Updates `variables` to lower a loss, and returns its mean over the global batch.

        Args:
            loss_fn: Returns unreduced losses, or several arrays of them to be added. A scalar
                counts as a mean over the examples. It may be traced into a graph of its own, so no
                tensor may escape except as its result.
            optimizer: The optimizer to apply, once gradients are combined, checked and clipped.
            variables: The variables to update.
        """
        checks.check_optimizer(optimizer)

        def measure(shard: Shard) -> list[Term]:
            losses, masks = call_user_code(loss_fn), [self._objective.padding_mask(shard)]
            return [to_loss_term(each, shard.rows, masks=masks) for each in tf.nest.flatten(losses)]

        return current_step().learn(measure, optimizer, [*variables])

    @tf.autograph.experimental.do_not_convert
    def step_seed(self) -> tf.Tensor:
        """Returns a seed for stateless random ops that differs for each step and each replica.

        Passed as it is to an op that draws `[rows, ...]` numbers, it gives each example the
        numbers that it would get on one device.
        """
        learner = self._learner
        if not learner.is_prepared:
            return learner.run_seed.for_batch()
        return learner.layer_seeds.step_seed()

    # The host's side.

    @property
    def plan(self) -> str:
        """The plan in use: `"auto"` until the first step. The tuner may switch it after step 16."""
        return self._loop.plan

    @property
    def data_exhausted(self) -> bool:
        """Whether the data ended during the latest `train`. The next `train` restarts it."""
        return self._feed.is_exhausted

    @property
    def is_between_steps(self) -> bool:
        """False after an error that may have left a step half done. Saving is then refused."""
        return self._training_loop.interrupted_by is None

    def metric_objects(self) -> Mapping[str, object]:
        """Returns each metric object or function, by the name of its result."""
        own = {part.name: part for part in parts_of(self).values() if is_metric(part)}
        return {**own, **self._objective.metrics.by_name}

    @property
    def averages(self) -> Averages | None:
        """With `ema_decay`, the averaged weights, for an Evaluator's `weights`."""
        self.build()
        return self._learner.averages

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that swaps the moving averages into the model's weights."""
        if self.averages is None:
            raise ValueError("There are no averaged weights. Set `ema_decay` in the options.")
        return substituted(self.averages)

    def describe_plan(self, steps: int | None = None) -> str:
        """Describes how a run of `steps` steps would be compiled and updated. Takes no step."""
        self._build_to_fit()
        return f"{self._loop.outlook(steps)} {self._updates.describe()}"

    def describe_memory(self) -> str:
        """Returns a table of the memory that a step would need on a device. Takes no step.

        The table comes from the traced shapes. It leaves out XLA's buffers, GPU workspaces and the
        values of ragged tensors, and has the row `runtime` (TensorFlow's graph and kernels) only on
        a CPU. With a `memory_limit`, every worker must call this, and likewise `describe_plan`.
        """
        self._build_to_fit()
        return self._budget.describe()

    def expect_steps(self, steps: int | None) -> None:
        """Tells the plan tuner how many `steps` are left. None means until the data ends."""
        self._training_loop.expect_steps(steps)

    def train(self, num_steps: tf.Tensor | int) -> runner.Output:
        """Takes `num_steps` steps, or with -1 all that the data has left.

        Returns:
            The mean `"loss"` and each metric over those steps; nothing if there was no step.

        Raises:
            FloatingPointError: If a loss or a gradient was not finite; see `non_finite`.
            ValueError: Before the first step, if nothing fits `memory_limit`, if a split would
                change the numbers (see `loss_scope`), or if a run that is saved could not resume
                exactly (see `exact_resume`).
            CheckpointError: Before the first step after a restore, if the data cannot continue
                from its saved position; see the manager's `restart_input`.
        """
        self._feed.resume()
        try:
            with self._step_body.scope():
                self._build_to_fit()
                self._keep_numbers_when_split()
                self._check_exact_resume()
                result = self._step_body.train(self._training_loop, int(num_steps))
                self._check_exact_resume()  # An untraceable step has only now shown its state.
                if int(num_steps) == -1:
                    self._feed.finish()
                return result
        except tf.errors.ResourceExhaustedError as error:
            with contextlib.suppress(Exception):  # Without the table, the error still has to come.
                error.add_note(self._budget.describe())
            error.add_note(self._budget.advice())
            raise

    def diagnostics(self) -> dict[str, float]:
        """Returns the learning rate, gradient norm and other statistics of the latest `train`.

        `learning_rate`, `loss_scale` and `gradient_norm` (combined, unscaled, before clipping) are
        of the last step. `loss_scale_overflows` counts the updates that this process dropped for
        too large a scale, and `skipped_updates` the others dropped in the whole run. A group's rate
        is `learning_rate/NAME`, and a second optimizer's names end in `_2`. A `MultiOptimizer`
        reports the rate of its map's default optimizer, or of its first if the map is a function.
        Before the first step, the result is `{}`.
        """
        if not (examples := self._training_loop.examples_per_step):
            return {}
        values = {"examples_per_step": examples, **self._learner.readings()}
        if self.options.non_finite == "skip":
            values["skipped_updates"] = self._training_loop.skipped_updates
        if self.options.flops_per_example:
            values["flops_per_step"] = examples * self.options.flops_per_example
        return values

    def build(self) -> None:
        """Creates the variables of models and optimizers that have none yet, without using data.

        Training and checkpointing call this. Slots cannot be left to the first step, since a
        graph loop cannot create them and a checkpoint must be restored into them.
        """
        self._adopt_compute_loss()
        if self.optimizer is not None:  # A subclass may have replaced these since the constructor.
            self._step_body.model, self._step_body.optimizer = self.model, self.optimizer
        if self._is_built:
            return
        with self._step_body.scope(), timing.phase("compiling"):
            self._builder.build()
        self._loop.retrace(self._program())
        if self._step_body.follows_trainable:
            self._freezing.watch()
        self._is_built = True
        self._find_captures()

    def set_trainable(self, layers: Nest, trainable: bool) -> None:
        """Sets `trainable` of `layers`, one or several, from the next loop on.

        Setting `layer.trainable` between two loops does the same. The step is traced again. Every
        variable keeps the slots that it has, and one that has none gets them. A checkpoint records
        the change, and a restore applies it again.
        """
        self._bring_up_to_date()
        self._change_trainable([self._freezing.change_of(layers, trainable)])

    def prepare_to_restore(self, state: Mapping[str, Json]) -> None:
        """Applies the `trainable` changes in a saved `state`, so that its optimizer slots exist."""
        self._training_loop.interrupted_by = None
        self._step_body.prepare_to_restore()
        if "captures" in state:
            self._captures.enable()
        changes = tuple(TrainableChange(*change) for change in state.get("trainable", ()))
        if changes and changes != self._freezing.changes:
            self._bring_up_to_date()
            self._freezing.changes = ()
            self._change_trainable(changes)

    def checkpointed_variables(self) -> VariableTable:
        """Returns every variable that resuming needs, by a name such as `"model/3"`."""
        self._bring_up_to_date()
        table = VariableTable()
        for name, part in self._parts().items():
            table.add_part(name, part)
        table.add_averages(self.averages or ())
        for index, updater in enumerate(self._learner.updaters.values()):
            table.add_counters(f"updater_{index}", updater.variables)
        table.add_captured(self._captures.variables)
        self._step_body.add_variables(table)
        return table

    def checkpointed_captures(self) -> Captures:
        """Returns the record of variables that the step uses but no Trainer attribute holds."""
        return self._captures

    def checkpointed_input(self) -> Feed:
        """Returns the reader of `train_data`, whose position a checkpoint saves."""
        return self._feed

    def get_state(self) -> dict[str, Json]:
        """Returns the seed, plan, `trainable` changes and other non-variable state, as JSON.

        Raises:
            RuntimeError: Unless the Trainer `is_between_steps`.
        """
        if error := self._training_loop.interrupted_by:
            raise RuntimeError(
                f"The last step broke off ({error}) and may be half done, so it is not "
                "saved. Restore the newest checkpoint. Or, to keep the weights as they are, train "
                "one more step and then save."
            )
        self._follow_trainable()
        changes = [change.to_json() for change in self._freezing.changes]
        optional = {"trainable": changes, "memory": self._budget.get_state()}
        optional["coupling"] = self._coupling.get_state()
        optional["captures"] = self._captures.get_state()
        seed = self._learner.run_seed
        always = {"plan": self._loop.get_state(), "seed": seed.value, "draws_by_row": seed.by_row}
        return always | {key: value for key, value in optional.items() if value}

    def set_state(self, state: Mapping[str, Json]) -> None:
        """Restores the seed, plan and other non-variable `state` that `get_state` returned."""
        self._learner.run_seed.restore(
            state.get("seed", UNRECORDED), by_row=state.get("draws_by_row") is True
        )
        self._loop.set_state(state["plan"])
        self._budget.set_state(state.get("memory"))
        self._coupling.set_state(state.get("coupling"))
        self._captures.set_state(state.get("captures"))

    def _optional_state(self) -> tf.train.experimental.PythonState:
        return self._learner.run_seed

    def _follow_seed(self, draws_otherwise: bool) -> None:
        self.options = dataclasses.replace(self.options, seed=self._learner.run_seed.value)
        if draws_otherwise:
            self._loop.retrace(self._program())

    def _parts(self) -> dict[str, object]:
        """Returns the models, optimizers, metrics and variables to checkpoint, once, by path."""
        own = parts_of(self)
        known = set(map(id, own.values()))
        return own | {k: v for k, v in self._step_body.parts().items() if id(v) not in known}

    def _adopt_compute_loss(self) -> None:
        if overrides(self.compute_loss, Trainer.compute_loss):
            self._objective.override_compute_loss(self.compute_loss)

    def _find_captures(self) -> None:
        if self._is_built:
            self._follow_trainable()  # A trace would take the program's changes for the step's.
            with self._step_body.scope():
                self._captures.find(is_eager=self.plan == "eager")

    def _check_exact_resume(self) -> None:
        if self.options.exact_resume:
            self._captures.check_exact()

    def _bring_up_to_date(self) -> None:
        self.build()
        self._follow_trainable()

    def _build_to_fit(self) -> None:
        self._bring_up_to_date()
        if self._budget.is_applied:
            return
        with timing.phase("compiling"):
            has_room = self._budget.apply()
        if self._budget.is_applied:
            self._loop.retrace(self._program())
            if not has_room:
                self._loop.rule_out_xla("`memory_limit` leaves no room for it")

    def _keep_numbers_when_split(self) -> None:
        """Adapts the step if it is no sum over examples. One of the user's own is left as it is."""
        learner = self._learner
        if self._step_body.is_custom:
            self._coupling.refuse_padding("your own step")
            return
        has_changed = self._coupling.settle(learner.num_microbatches)
        learner.split = self._coupling.split
        if has_changed:
            self._loop.retrace(self._program())

    def _follow_trainable(self) -> None:
        if changes := self._freezing.unrecorded():
            self._change_trainable(changes)

    def _change_trainable(self, changes: Iterable[TrainableChange]) -> None:
        for change in changes:
            self._freezing.apply(change)
            self._learner.extend(self.model, self._builder.trained_variables())
        self._budget.reset()
        self._loop.retrace(self._program())

    def _run_body(self, step: Step) -> Mapping[str, tf.Tensor]:
        try:
            with self._captures.recording(), self._learner.split.step(step.window.rows):
                return self._step_body(step)
        finally:
            self._freezing.accept_flags()  # A flag that the step sets, as in a GAN, is no change.

    def _program(self) -> Program:
        step = functools.partial(self._learner.run, self._run_body)
        splits, gathers = self._learner.num_microbatches > 1, self._learner.split.exchanges
        return Program(step, self._feed, self._placement, self._updates, splits, gathers)
