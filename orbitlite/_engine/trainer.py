"""The Trainer: a training loop for any model, on any strategy, on the fastest plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import tensorflow as tf
from absl import logging

from orbitlite import runner
from orbitlite._base import timing
from orbitlite._base.runtime import graph_function
from orbitlite._base.seeds import UNRECORDED
from orbitlite._base.types import Json, Model, Nest, Optimizer, Strategy, Variable
from orbitlite._compat import models
from orbitlite._compat.variables import CheckpointedByName, OptionalState, parts_of, variables_of
from orbitlite._engine import checks, freezing
from orbitlite._engine.captures import Captures
from orbitlite._engine.freezing import Change, Flags
from orbitlite._engine.memory.budget import Budget
from orbitlite._engine.objective.losses import Term, term_of
from orbitlite._engine.objective.metrics import Metrics, is_metric, results_of
from orbitlite._engine.objective.objective import ModelObjective, Objective
from orbitlite._engine.options import TrainerOptions, groups_of
from orbitlite._engine.plans.inner_loop import InnerLoop
from orbitlite._engine.plans.loops import Program
from orbitlite._engine.step import (
    Body,
    BuildOnlyStep,
    Learner,
    Step,
    VariablesByOptimizer,
    current_step,
)
from orbitlite._engine.suspension import LearnerUpdates
from orbitlite._engine.tracing import call_user_code, overrides
from orbitlite._graph.recomputation import Recomputation
from orbitlite._input import preprocessing
from orbitlite._input.feed import Data, Feed
from orbitlite._input.shards import Shard
from orbitlite._placement.placement import placement_of
from orbitlite._update import groups, sharing
from orbitlite._update.averages import Averages, substituted
from orbitlite._variables.table import VariableTable
from orbitlite.utils.common import create_global_step


class Trainer(CheckpointedByName, runner.AbstractTrainer):
    """Trains a model of either Keras, or a plain `tf.Module`.

    Override `compute_loss` for an objective of your own, or `step` for a step of your own. The
    models, optimizers, metrics and variables that a subclass assigns to itself are found and
    checkpointed with the rest.

    Args:
        model: What to train. It need not be built.
        optimizer: An optimizer of the model's Keras. It need not be built either.
        loss: A Keras loss, or a function of `(y_true, y_pred)` that returns unreduced losses. For
            several outputs, one for all or one for each.
        train_data: A dataset of global batches, a dataset function, or an `ArraySource`.
        strategy: Where to run; by default, the strategy in scope.
        metrics: Keras metrics or functions. For several outputs, a list of them for each.
        options: How to run the steps.

    Attributes:
        global_step: The number of steps so far, whether or not their updates were applied.
        options: Those that it was given, with the `seed` that is in use.
    """

    _takes_windows = False  # Whether a `step` of one's own goes through all batches of an update.
    _follows_trainable = True  # Whether a flag that is set between two loops takes effect.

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
        self._has_own_step = type(self).step is not Trainer.step
        if self._has_own_step and not self._takes_windows and options.accumulation_steps > 1:
            raise ValueError(
                f"`accumulation_steps` is {options.accumulation_steps}, but {type(self).__name__} "
                "has its own `step`, which updates for each batch. Use 1, or override "
                "`compute_loss` instead."
            )
        checks.check_model(model)
        if optimizer is not None or not self._has_own_step:
            checks.check_optimizer(optimizer, model)
        if optimizer is not None and options.shard_optimizer:
            sharing.check(optimizer, placement)
        self.model = model
        self.optimizer = cast(Optimizer, optimizer)  # None only with a `step` of one's own.
        with placement.scope():
            grouped = groups.with_optimizers(groups_of(options), model)
        if optimizer is not None:
            groups.check(optimizer, grouped)
        if own := [group.optimizer for group in grouped if group.optimizer is not None]:
            self.group_optimizers = own  # As an attribute, they are placed and saved.
        placement.adopt(parts_of(self).values())
        checks.check_placed(parts_of(self), placement)
        with placement.scope():
            self.global_step = create_global_step()

        metrics = Metrics(metrics, placement, may_copy=not self._has_own_step)
        is_given = isinstance(loss, Objective)
        self._objective = loss if is_given else ModelObjective(model, loss, metrics, placement)
        self._note_own_loss()
        self._preprocesses = not is_given  # Who brings an objective brings its data ready too.
        if self._preprocesses:
            train_data = preprocessing.preprocessed_data(model, train_data)
        window, is_fed = options.accumulation_steps, isinstance(train_data, Feed)
        self._feed = cast(Feed, train_data) if is_fed else Feed(train_data, placement, window)
        self._learner = Learner(placement, options, grouped, self.global_step)
        self._show_seed(self._learner.run_seed.value)
        self._learner.run_seed.watch(self._show_seed)
        self._loop = InnerLoop(self._training_program(), options.plan)
        self._budget = Budget(
            self._learner,
            self._feed,
            options,
            body=self._step_body,
            variables=self.checkpointed_variables,
            may_split=not self._has_own_step,
            has_own_loss=self._objective.has_own_code,
        )
        self._captures = Captures(self._learner, lambda b: self._trace_forward(b)[1], self._rebuild)
        self._is_built = self._has_variables = False
        self._changes: tuple[Change, ...] = ()
        self._trainable_flags: Flags | None = None
        self._examples_per_step = 0.0
        self._skipped = 0
        self._half_done: str | None = None  # What has interrupted the last step.
        if models.is_built(model) and type(self) is Trainer:  # Else `build` finds these faults.
            Recomputation([model], options.recompute)
            groups.members_of(grouped, [model])
            if self._objective.chunking and options.plan != "eager":
                self._trace_forward()

    # What a subclass may override, or call from its `step`. All of it runs traced, on each replica.

    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """Returns the unreduced losses and the predictions.

        The engine applies the weights of an `(x, y, sample_weight)` batch and the masks, adds the
        model's own losses, and reduces over the global batch.
        """
        return self._objective.compute_loss(batch, training)

    def step(self, batch: Nest) -> Mapping[str, Nest]:
        """Trains on this replica's part of a batch, and returns scalars to be averaged."""

        def measure(shard: Shard) -> list[Term]:
            return self._objective.measure(Shard(batch, shard.rows), training=True)

        return current_step().train_model(measure, self.model, self.optimizer)

    def minimize(
        self, loss_fn: Callable[[], Nest], optimizer: Optimizer, variables: Iterable[Variable]
    ) -> tf.Tensor:
        """Updates `variables` to lower a loss, and returns its mean over the global batch.

        Args:
            loss_fn: Returns unreduced losses, or several arrays of them to be added. A scalar
                counts as a mean over the examples. It may be traced into a graph of its own, so no
                tensor may leave it but by its result.
            optimizer: The optimizer to apply, once gradients are combined, checked and clipped.
            variables: What to train.
        """
        checks.check_optimizer(optimizer)

        def measure(shard: Shard) -> list[Term]:
            losses, masks = call_user_code(loss_fn), [self._objective.real_rows(shard)]
            return [term_of(each, shard.rows, masks=masks) for each in tf.nest.flatten(losses)]

        return current_step().learn(measure, optimizer, [*variables])

    def step_seed(self) -> tf.Tensor:
        """Returns a seed for stateless random ops that belongs to this step and this replica."""
        return self._learner.seed()

    # The host's side.

    @property
    def plan(self) -> str:
        """The plan in use. It is `"auto"` before the first step, and may change after 16."""
        return self._loop.plan

    @property
    def data_exhausted(self) -> bool:
        """Whether the data ended during the latest `train`. The next one starts it again."""
        return self._feed.is_exhausted

    @property
    def is_between_steps(self) -> bool:
        """False after an error that may have left a step half done, which no checkpoint takes."""
        return self._half_done is None

    def metric_objects(self) -> Mapping[str, object]:
        """Returns each metric object or function, by the name of its result."""
        own = {part.name: part for part in parts_of(self).values() if is_metric(part)}
        return {**own, **self._objective.metric_objects()}

    @property
    def averages(self) -> Averages | None:
        """With `ema_decay`, the averaged weights, for an Evaluator's `weights`."""
        self.build()
        return self._learner.averages

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model holds its averaged weights."""
        if self.averages is None:
            raise ValueError("There are no averaged weights. Set `ema_decay` in the options.")
        return substituted(self.averages)

    def describe_plan(self, steps: int | None = None) -> str:
        """Says how a run of that many steps would be compiled and updated, without taking one."""
        self._build_to_fit()
        return f"{self._loop.outlook(steps)} {self._learner_updates().describe()}"

    def describe_memory(self) -> str:
        """Returns a table of what a step would hold on a device, by part, without taking one."""
        self._build_to_fit()
        return self._budget.describe()

    def expect_steps(self, steps: int | None) -> None:
        """Tells the tuner how many steps the run has left, or with None that the data decides."""
        if steps is None:
            steps = max(self._placement.workers.exchange(self._feed.steps_left() or 0))
        self._loop.expected_steps = steps

    def train(self, num_steps: tf.Tensor | int) -> runner.Output:
        """Takes `num_steps` steps, or with -1 all that the data has left.

        Returns:
            The mean `"loss"` and each metric over those steps; nothing if there was no step.

        Raises:
            FloatingPointError: If a loss or a gradient was not finite; see `non_finite`.
            ValueError: Before the first step, if nothing fits `memory_limit`, or if a run that is
                saved could not resume exactly; see `exact_resume`.
        """
        try:
            return self._train(int(num_steps))
        except tf.errors.ResourceExhaustedError as error:
            with contextlib.suppress(Exception):  # Without the table, the error still has to come.
                error.add_note(self._budget.describe())
            error.add_note(self._budget.advice())
            raise

    def _train(self, steps: int) -> runner.Output:
        self._build_to_fit()
        self._check_exact_resume()
        learner = self._learner
        if steps == -1:
            self.expect_steps(None)
        for running in (learner.means, self._objective):
            running.reset()
        for metric in learner.own_metrics.values():
            metric.reset_state()
        learner.odometer.start()

        with learner.layer_seeds.in_use(), learner.recomputation.in_use():
            done = self._run_loop(steps)
        self._placement.average_across_replicas(learner.statistics)
        self._check_exact_resume()  # A step that cannot be traced has only now shown its state.
        self._skipped = sum(updater.guard.check() for updater in learner.updaters.values())
        if done:
            self._examples_per_step = learner.odometer.examples() / done
        return self._loop_result(done, self._skipped)

    def _check_exact_resume(self) -> None:
        if self.options.exact_resume:
            self._captures.check_exact(self.checkpointed_variables)

    def _run_loop(self, steps: int) -> int:
        """An error takes the loop's result along, but the steps before it have been taken."""
        feed, learner, before = self._feed, self._learner, self._feed.steps_run
        self._half_done = None
        try:
            return self._loop.run(steps)
        except BaseException as error:
            with contextlib.suppress(tf.errors.OpError):  # The devices may be what has failed.
                uncounted = int(learner.odometer.counts.numpy()[0]) - (feed.steps_run - before)
                if not (feed.broke_off(error, uncounted) or self._is_from_host(error)):
                    self._half_done = type(error).__name__
                if self._placement.workers.count == 1:  # Others would not join in.
                    self._placement.average_across_replicas(learner.statistics)
            raise

    def _is_from_host(self, error: BaseException) -> bool:
        """Whether Python raised it between two runs of a graph, as when a new trace fails."""
        is_eager = self.plan == "eager" or tf.config.functions_run_eagerly()
        is_from_graph = any(isinstance(e, tf.errors.OpError) for e in (error, error.__cause__))
        is_python = isinstance(error, Exception) and not is_from_graph
        return is_python and not is_eager and self._placement.scheduler is None

    def _loop_result(self, steps: int, skipped: int) -> runner.Output:
        """Returns the result of a loop of that many steps."""
        if not steps:
            return {}
        return {
            **self._learner.means.results(),
            **results_of(self._learner.own_metrics),
            **self._objective.results(),
            **({"skipped_updates": skipped} if skipped else {}),
        }

    def diagnostics(self) -> dict[str, float]:
        """Returns numbers about the latest loop that took a step, and nothing before there is one.

        `learning_rate`, `gradient_norm` (before clipping) and `loss_scale` are those of its last
        step.
        """
        if not (examples := self._examples_per_step):
            return {}
        values = {"examples_per_step": examples, **self._learner.readings()}
        if self.options.non_finite == "skip":
            values["skipped_updates"] = self._skipped
        if self.options.flops_per_example:
            values["flops_per_step"] = examples * self.options.flops_per_example
        return values

    def build(self) -> None:
        """Creates the variables of models and optimizers that have none yet, without using data.

        Training and checkpointing call this. Slots cannot be left to the first step, since a
        graph loop cannot create them and a checkpoint must be restored into them.
        """
        self._note_own_loss()
        if self._is_built:
            return
        if not self._has_variables:
            with timing.phase("compiling"):
                self._make_variables()
            if self._follows_trainable:
                self._trainable_flags = Flags(parts_of(self).values())
        self._is_built = self._has_variables = True
        self._captures.find(self._step_body(), self.checkpointed_variables, self.plan == "eager")

    def set_trainable(self, layers: Nest, trainable: bool) -> None:
        """Freezes or unfreezes one layer or several, from the next loop on.

        Setting `layer.trainable` between two loops does the same. The step is traced again. Every
        variable keeps the slots that it has, and one that has none gets them. A checkpoint records
        the change, and restoring it repeats that.
        """
        self._bring_up_to_date()
        self._change(Change.of(layers, trainable, parts_of(self)))

    def prepare_to_restore(self, state: Mapping[str, Json]) -> None:
        """Creates or finds the variables that were added to the run whose `get_state` this is."""
        self._half_done = None
        if "captures" in state:
            self._captures.want()
        changes = tuple(Change(*change) for change in state.get("trainable", ()))
        if changes and changes != self._changes:
            self._bring_up_to_date()
            self._changes = ()
            self._change(*changes)

    def checkpointed_variables(self) -> VariableTable:
        """Returns every variable that training goes on from, by a name such as `"model/3"`."""
        self._bring_up_to_date()
        table = VariableTable()
        for name, part in parts_of(self).items():
            table.add_part(name, part)
        table.add_averages(self.averages or ())
        for index, updater in enumerate(self._learner.updaters.values()):
            table.add_counters(f"updater_{index}", updater.variables)
        table.add_captured(self._captures.variables)
        return table

    def checkpointed_captures(self) -> Captures:
        """Returns what finds the state that the step uses beyond the Trainer's attributes."""
        return self._captures

    def checkpointed_input(self) -> Feed:
        """Returns the input, whose position is saved beside the variables."""
        return self._feed

    def get_state(self) -> dict[str, Json]:
        """Returns the host's state, in JSON values.

        Raises:
            RuntimeError: Unless the Trainer `is_between_steps`.
        """
        if self._half_done:
            raise RuntimeError(
                f"The last step broke off ({self._half_done}) and may be half done, so it is not "
                "saved. Restore the newest checkpoint. Or, to keep the weights as they are, train "
                "one more step and then save."
            )
        self._follow_trainable()
        changes = [change.to_json() for change in self._changes]
        optional = {"trainable": changes, "memory": self._budget.get_state()}
        optional["captures"] = self._captures.get_state()
        always = {"plan": self._loop.get_state(), "seed": self._learner.run_seed.value}
        return always | {key: value for key, value in optional.items() if value}

    def set_state(self, state: Mapping[str, Json]) -> None:
        """Goes on from what `get_state` returned."""
        self._learner.run_seed.restore(state.get("seed", UNRECORDED))
        self._loop.set_state(state["plan"])
        self._budget.set_state(state.get("memory"))
        self._captures.set_state(state.get("captures"))

    def _optional_state(self) -> OptionalState:
        return self._learner.run_seed

    def _show_seed(self, seed: int) -> None:
        self.options = dataclasses.replace(self.options, seed=seed)

    def _make_variables(self) -> None:
        wanted = self._rehearse()
        parts = parts_of(self)
        self._placement.adopt(parts.values())
        checks.check_placed(parts, self._placement)
        self._learner.prepare(self.model, list(parts.values()))
        for optimizer, variables in wanted:
            self._learner.updater(optimizer, variables)
        self._loop.retrace(self._training_program())

    def _rebuild(self) -> None:
        """Goes through `build` once more, where a subclass sets the scene for tracing its step."""
        if self._is_built:
            self._follow_trainable()  # A trace would take the program's changes for the step's.
            self._is_built = False
            self.build()

    def _bring_up_to_date(self) -> None:
        self.build()
        self._follow_trainable()

    def _build_to_fit(self) -> None:
        self._bring_up_to_date()
        if self._budget.is_settled:
            return
        with timing.phase("compiling"):
            has_room = self._budget.settle()
        if self._budget.is_settled:
            self._objective.pieces = self._learner.pieces
            self._loop.retrace(self._training_program())
            if not has_room:
                self._loop.rule_out_xla("`memory_limit` leaves no room for it")

    def _note_own_loss(self) -> None:
        if overrides(self.compute_loss, Trainer.compute_loss):
            self._objective.use_own_loss(self.compute_loss)

    def _follow_trainable(self) -> None:
        """Takes up the flags that the program has set by itself since the last look."""
        if (flags := self._trainable_flags) is None:
            return
        if grown := flags.grown():
            raise ValueError(
                f"The layer {grown[0].name!r} has got new weights since the Trainer was built, as "
                "from `enable_lora`, and a resumed run could not add them again. Do that before "
                "you make the Trainer, or make a new Trainer with a new optimizer and folder."
            )
        if changed := flags.changed():
            sides = {flag: [x for x in changed if x.trainable == flag] for flag in (False, True)}
            parts = parts_of(self)
            self._change(*(Change.of(xs, flag, parts, True) for flag, xs in sides.items() if xs))

    def _change(self, *changes: Change) -> None:
        for change in changes:
            change.apply(parts_of(self))
            self._accept_flags()
            self._changes = freezing.appended(self._changes, change)
            self._learner.extend(self.model, self._rehearse())
        self._budget.forget()
        self._loop.retrace(self._training_program())

    def _accept_flags(self) -> None:
        if self._trainable_flags is not None:
            self._trainable_flags.accept()

    def _step_body(self) -> Body:
        measure = functools.partial(self._objective.measure, training=True)

        def body(step: Step) -> Mapping[str, tf.Tensor]:
            try:
                with self._captures.watching():
                    if self._has_own_step:
                        return step.run_own(self.step)
                    return step.train_model(measure, self.model, self.optimizer)
            finally:
                self._accept_flags()  # What the step itself sets, as a GAN's may, is no change.

        return body

    def _training_program(self) -> Program:
        step = functools.partial(self._learner.run, self._step_body())
        splits = self._learner.pieces > 1
        return Program(step, self._feed, self._placement, self._learner_updates(), splits)

    def _learner_updates(self) -> LearnerUpdates:
        return LearnerUpdates(self._learner, self._trace_forward)

    def _rehearse(self) -> VariablesByOptimizer:
        """Builds the models, if need be. Returns what each optimizer trains."""
        if models.is_built(self.model) and type(self) is Trainer:
            return self._whole_model()
        try:
            wanted, traced = self._trace_forward()
        except Exception as error:
            if self.plan != "eager":
                raise
            if models.is_built(self.model) and not self._has_own_step:
                return self._whole_model()
            logging.warning(
                "The step cannot be traced (%s), so its optimizers are built only when it runs. "
                "A restore before that is refused: build the models, and train one step first.",
                type(error).__name__,
            )
            return VariablesByOptimizer()
        if self._preprocesses:
            preprocessing.check_unused_in(traced.graph, self.model)
        return wanted

    def _whole_model(self) -> VariablesByOptimizer:
        self._learner.means.declare("loss")
        wanted = VariablesByOptimizer()
        wanted.add(self.optimizer, variables_of(self.model, trainable_only=True))
        return wanted

    def _trace_forward(
        self, body: Body | None = None
    ) -> tuple[VariablesByOptimizer, tf.types.experimental.ConcreteFunction]:
        """Traces a step without its backward passes and updates, which builds models."""
        learner, feed, body = self._learner, self._feed, body or self._step_body()
        traces: list[tuple[VariablesByOptimizer, int]] = []

        def rehearse(iterator: tf.data.Iterator) -> None:
            # A trace that created variables is repeated, and then sees them all.
            traces.append((wanted := VariablesByOptimizer(), len(variables_of(self.model))))
            self._placement.run(
                lambda shards: BuildOnlyStep(learner, feed.window(shards), wanted).run(body),
                feed.shards(feed.pull(iterator), has_data=True),
            )

        iterator = tf.data.IteratorSpec(feed.element_spec)
        traced = graph_function(rehearse).get_concrete_function(iterator)
        if traces[-1][1] != len(variables_of(self.model)):  # `tf.function` overlooks lazy ones.
            traced = graph_function(rehearse).get_concrete_function(iterator)
        return traces[-1][0], traced
