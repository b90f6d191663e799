"""Makes the Trainer of `fit`, with the step body that suits the compiled model.

The engine takes over as much of the step as it can. `CompiledBody` runs all of it, from the
compiled losses, and `OwnLossBody` from the model's `compute_loss`. `TrainStepBody` runs the model's
own `train_step`, and takes over its updates. `TrainFunctionBody` leaves the whole step to Keras.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import cast

import tensorflow as tf

from orbitlite._base.types import CompiledModel, Nest, Optimizer
from orbitlite._compat import compiled, models, optimizers
from orbitlite._compat.variables import recurrent_states, variables_of
from orbitlite._engine import checks
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.step import BuildOnlyStep, Step, current_step
from orbitlite._engine.trainer import Trainer
from orbitlite._engine.training_loop import TrainingLoop
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._keras import over_all_examples, own_code, own_function, trainable
from orbitlite._keras.callbacks import FitCallbacks
from orbitlite._keras.objective import CompiledObjective
from orbitlite._keras.own_function import OwnFunction
from orbitlite._keras.own_loss import OwnLossObjective, refuse_coupling
from orbitlite._keras.own_step import OwnStep, TrainStepInterceptor, check_own_step
from orbitlite._keras.refusals import Refusal, Refused
from orbitlite._placement.placement import Placement
from orbitlite._update.guard import NonFiniteError
from orbitlite._variables.table import VariableTable
from orbitlite.keras_utils import RespectCompiledTrainableState
from orbitlite.runner import Output


def trainer_of(
    feed: Feed, options: TrainerOptions, hooks: FitCallbacks
) -> tuple[Trainer, "CompiledBody"]:
    """Builds the Trainer that `fit` uses for `hooks.model`, and returns it with its `StepBody`."""
    model, placement, strategy = hooks.model, hooks.placement, hooks.placement.strategy

    def built(body: CompiledBody) -> tuple[Trainer, CompiledBody]:
        # The other bodies list their optimizers among their `parts`.
        optimizer = model.optimizer if type(body) is CompiledBody else None
        trainer = Trainer(model, optimizer, body, feed, strategy=strategy, options=options)
        body.place_metrics()
        trainer.build()
        body.after_build()
        return trainer, body

    may_fall_back = own_function.can_run(model, feed, placement, options)
    reason = own_code.reason_for_own_function(model, "train")
    if reason and not may_fall_back:
        raise Refusal.OPTIONS.error(reason.capitalize())
    own_step = own_code.reason_for_own_step(model, "train_step")
    if may_fall_back and not (reason or own_step) and models.is_built(model):
        with _as_compiled(model):
            if not variables_of(model, trainable_only=True):
                reason = "the model has no trainable weights"
    if reason is None:
        check_own_step(own_step, model, feed, placement)
        try:
            if own_loss := _own_loss(model, feed, placement, options):
                return built(OwnLossBody(options, hooks, own_loss))
            body = TrainStepBody(options, hooks, feed) if own_step else CompiledBody(options, hooks)
            return built(body)
        except Exception as error:  # If the fault is the model's, Keras raises it again.
            if isinstance(error, Refused) or not may_fall_back:
                raise
            reason = own_function.reason_from(error)
    if hooks.is_saved and options.exact_resume:
        own_function.check_resumes_exactly(model, reason)
    return built(TrainFunctionBody(options, hooks, OwnFunction(model, "train", feed, reason)))


def finalize_weights(trainer: Trainer) -> None:
    """Overwrites the model's weights with their moving averages, from `use_ema` or `ema_decay`."""
    model = cast(CompiledModel, trainer.model)
    inner = optimizers.unwrapped(model.optimizer)
    if hasattr(inner, "finalize_variable_values") and optimizers.is_built(inner):
        with _as_compiled(model):
            inner.finalize_variable_values(variables_of(model, trainable_only=True))
    for variable, average in trainer.averages or ():
        variable.assign(tf.cast(average.read_value(), variable.dtype))


def continue_from(trainer: Trainer, earlier: Trainer) -> None:
    """Copies the global step and the averaged weights from the model's `earlier` Trainer."""
    trainer.global_step.assign(earlier.global_step.numpy())
    known = {id(variable): average for variable, average in earlier.averages or ()}
    for variable, average in trainer.averages or ():
        if id(variable) in known:
            average.assign(known[id(variable)].read_value())


def _own_loss(
    model: CompiledModel, feed: Feed, placement: Placement, options: TrainerOptions
) -> OwnLossObjective | None:
    """Returns the objective that runs the model's own loss, if a split step needs it and can."""
    is_split = placement.num_replicas * options.accumulation_steps > 1 or options.memory_limit
    keeps_numbers = is_split and options.loss_scope == "batch"
    if not (keeps_numbers and own_code.has_only_own_loss(model, "train_step")):
        return None
    objective = OwnLossObjective(model, placement, options.plan)
    return objective if objective.prepare(feed, training=True) else None


def _as_compiled(model: CompiledModel) -> contextlib.AbstractContextManager[object]:
    """Context manager in which layers have the `trainable` flags that they had at `compile`."""
    is_changed = trainable.changed_since_compile(model)
    return RespectCompiledTrainableState(model) if is_changed else contextlib.nullcontext()


class CompiledBody(StepBody):
    """The default step of `fit`: minimizes the compiled losses, as `model.fit` would."""

    model: CompiledModel
    objective: CompiledObjective
    follows_trainable = False  # As in `model.fit`, a traced step stays until the next `compile`.

    def __init__(
        self,
        options: TrainerOptions,
        hooks: FitCallbacks,
        objective: CompiledObjective | None = None,
    ) -> None:
        model, placement = hooks.model, hooks.placement
        objective = objective or CompiledObjective(model, placement, options.plan)
        super().__init__(model, model.optimizer, objective)
        self.metrics = self.objective.metrics  # They accumulate until an epoch resets them.
        self._placement, self._options, self._hooks = placement, options, hooks
        self._optimizers: list[Optimizer] = []

    def __call__(self, step: Step) -> Mapping[str, tf.Tensor]:
        if self.is_custom:
            return super().__call__(step)
        with self.objective.logging_losses(step.window.rows):
            return super().__call__(step)

    def logs(self) -> Mapping[str, Nest]:
        return self.metrics.results()

    def optimizers(self) -> list[Optimizer]:
        return [*self._optimizers] if self.is_custom else [self.model.optimizer]

    def place_metrics(self) -> None:
        """Moves the model's metrics to the mesh, if any. Raises if made in another strategy."""
        metrics = self.model.metrics
        self._placement.adopt(metrics)
        checks.check_placed({f"the metric {m.name}": m for m in metrics}, self._placement)

    def train(self, loop: TrainingLoop, steps: int) -> Output:
        non_finite = self._options.non_finite
        with self._hooks.summaries(loop.learner.global_step):
            try:
                self._run(loop, steps)
            except NonFiniteError:
                if not self._hooks.stops_on_nan or non_finite != "raise":
                    raise
                return {**self.logs(), "loss": math.nan}
        skipped = {"skipped_updates": loop.skipped_updates} if non_finite == "skip" else {}
        return {**self.logs(), **skipped}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with _as_compiled(self.model), over_all_examples.intercepted(self.model):
            yield

    def needs_build_trace(self) -> bool:
        # Tracing would run an eager model's Python once more. Only a restore cannot do without.
        is_alone = self._placement.num_replicas == 1 and not self._hooks.is_saved
        return not (self._options.plan == "eager" and is_alone and models.is_built(self.model))

    def after_build(self) -> None:
        self.place_metrics()  # The first trace has created the remaining metrics.

    def parts(self) -> Mapping[str, object]:
        return {f"used_optimizers/{i}": one for i, one in enumerate(self._optimizers)}

    def add_variables(self, table: VariableTable) -> None:
        table.add_counters("metrics", over_all_examples.saved_variables(self.model))
        table.add_counters("loss_sums", self.metrics.losses.variables())

    def _run(self, loop: TrainingLoop, steps: int) -> None:
        loop.run(steps)


class OwnLossBody(CompiledBody):
    """Minimizes the model's own `compute_loss`, where a step is split."""

    def parts(self) -> Mapping[str, object]:
        # The path that `TrainStepBody` gives it, so that a run can go on with another split.
        return {"used_optimizers/0": self.model.optimizer}


class TrainStepBody(CompiledBody):
    """Runs the model's own `train_step`, and sends its updates through the engine."""

    def __init__(self, options: TrainerOptions, hooks: FitCallbacks, feed: Feed) -> None:
        super().__init__(options, hooks)
        is_split = self._placement.num_replicas * options.accumulation_steps > 1
        self._feed, self._needs_probe = feed, is_split and options.loss_scope == "batch"
        self._interceptor = TrainStepInterceptor(self.model, self._placement, options)
        self._own_step = OwnStep(self.model, "train_step", self._placement, options.loss_scope)
        self.custom_step = self._train_step

    def train(self, loop: TrainingLoop, steps: int) -> Output:
        if self._needs_probe:
            refuse_coupling(self.model, self._feed, self._placement, training=True)
            self._needs_probe = False
        return super().train(loop, steps)

    @tf.autograph.experimental.do_not_convert
    def _train_step(self, batch: Nest) -> None:
        step = current_step()
        if step.window.size > 1 and not isinstance(step, BuildOnlyStep):
            return self._interceptor.accumulate(step, self._own_step)
        with self._interceptor.redirect_to(functools.partial(self._interceptor.apply, step)):
            self._own_step(Shard(batch, step.window.shard(0).rows))
        if isinstance(step, BuildOnlyStep):
            self._list_optimizers()

    def logs(self) -> Mapping[str, Nest]:
        return self._own_step.logs(super().logs())

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self._interceptor.installed(), super().scope():
            yield

    def after_build(self) -> None:
        super().after_build()
        self._list_optimizers()  # An eager step may have failed to trace.

    def _list_optimizers(self) -> None:
        self._optimizers = [*self._interceptor.used.values()] or compiled.optimizers_of(self.model)


class TrainFunctionBody(CompiledBody):
    """Runs the model's own `train_function`. The engine keeps the input and the checkpoints."""

    is_custom = True

    def __init__(self, options: TrainerOptions, hooks: FitCallbacks, function: OwnFunction) -> None:
        super().__init__(options, hooks)
        self._function, self._optimizers = function, compiled.optimizers_of(self.model)

    def __call__(self, step: Step) -> Mapping[str, tf.Tensor]:
        return {}

    def logs(self) -> Mapping[str, Nest]:
        return self._function.logs(super().logs()) if self._function.has_run else {}

    def prepare_to_restore(self) -> None:
        with self.scope():
            self._function.create_variables()

    def add_variables(self, table: VariableTable) -> None:
        super().add_variables(table)
        table.add_captured(recurrent_states(models.all_layers(self.model)))

    def _run(self, loop: TrainingLoop, steps: int) -> None:
        loop.learner.global_step.assign_add(self._function.run(steps))
        loop.examples_per_step = self._function.rows
