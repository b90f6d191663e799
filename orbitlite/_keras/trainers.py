"""The Trainer of a compiled model. It takes as much of the step over as it can."""

import contextlib
import math
from collections.abc import Mapping

import tensorflow as tf

from orbitlite._base.types import CompiledModel, Json, Nest, Optimizer
from orbitlite._compat import compiled, models, optimizers, trainable
from orbitlite._compat.variables import recurrent_states, variables_of
from orbitlite._engine import checks
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.step import BuildOnlyStep, VariablesByOptimizer, current_step
from orbitlite._engine.trainer import Trainer
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._keras import own_function
from orbitlite._keras.hooks import FitHooks
from orbitlite._keras.objective import CompiledObjective, ModelMetrics
from orbitlite._keras.own_function import OwnFunction
from orbitlite._keras.own_step import OwnStep, Updates, check_own_step
from orbitlite._keras.refusals import Refusal, Refused
from orbitlite._placement.placement import Placement
from orbitlite._update.guard import NonFiniteError
from orbitlite._variables.table import VariableTable
from orbitlite.keras_utils import RespectCompiledTrainableState
from orbitlite.runner import Output


def trainer_of(
    model: CompiledModel, feed: Feed, placement: Placement, options: TrainerOptions, hooks: FitHooks
) -> "CompiledTrainer":
    """Returns a built Trainer: of the compiled losses, of `train_step`, or of `train_function`."""
    setting = model, feed, placement, options, hooks
    may_fall_back = own_function.can_run(model, feed, placement, options)
    reason = compiled.reason_for_own_function(model, "train")
    if reason and not may_fall_back:
        raise Refusal.OPTIONS.error(reason.capitalize())
    own_step = compiled.reason_for_own_step(model, "train_step")
    if may_fall_back and not (reason or own_step) and _is_frozen(model):
        reason = "the model has no trainable weights"
    if reason is None:
        check_own_step(own_step, model, feed, placement)
        try:
            trainer = (_OwnStepTrainer if own_step else CompiledTrainer)(*setting)
            trainer.build()
            return trainer
        except Exception as error:  # If the fault is the model's, Keras raises it again.
            if isinstance(error, Refused) or not may_fall_back:
                raise
            reason = own_function.reason_from(error)
    if hooks.is_saved and options.exact_resume:
        own_function.check_resumes_exactly(model, reason)
    trainer = OwnFunctionTrainer(*setting, reason=reason)
    trainer.build()
    return trainer


def _is_frozen(model: CompiledModel) -> bool:
    with _as_compiled(model):
        return models.is_built(model) and not variables_of(model, trainable_only=True)


def _as_compiled(model: CompiledModel) -> contextlib.AbstractContextManager[object]:
    """Looks first, as the context walks every layer and variable, and a loop may be one step."""
    is_changed = trainable.changed_since_compile(model)
    return RespectCompiledTrainableState(model) if is_changed else contextlib.nullcontext()


class CompiledTrainer(Trainer):
    """Trains the layers that `model.fit` would. The model's metrics run on from loop to loop."""

    model: CompiledModel
    _follows_trainable = False  # As in `model.fit`, a traced step stays until the next `compile`.

    def __init__(
        self,
        model: CompiledModel,
        feed: Feed,
        placement: Placement,
        options: TrainerOptions,
        hooks: FitHooks,
    ) -> None:
        metrics = ModelMetrics(model, placement, options.plan)
        objective = CompiledObjective(model, metrics, placement)
        optimizer = model.optimizer if type(self) is CompiledTrainer else None
        super().__init__(
            model, optimizer, objective, feed, strategy=placement.strategy, options=options
        )
        self.model_metrics = metrics
        self._hooks = hooks
        self._place_metrics()

    def build(self) -> None:
        if self._is_built:
            return
        has_slots = any(map(optimizers.is_built, compiled.optimizers_of(self.model)))
        with _as_compiled(self.model):
            super().build()
            if has_slots:  # They may lack those of a layer that was frozen then.
                self._learner.extend(self.model, self._wanted)
        self._place_metrics()  # The first trace has made the rest of them.

    def train(self, num_steps: tf.Tensor | int) -> Output:
        with _as_compiled(self.model), self._hooks.summaries(self.global_step):
            try:
                return super().train(num_steps)
            except NonFiniteError:
                if not self._hooks.stops_on_nan or self.options.non_finite != "raise":
                    raise
                return {**self.logs(), "loss": math.nan}

    def finalize_weights(self) -> None:
        """Leaves averaged weights in the model, be they the optimizer's or the engine's."""
        with _as_compiled(self.model):
            compiled.finalize(self.model.optimizer, variables_of(self.model, trainable_only=True))
        for variable, average in self.averages or ():
            variable.assign(average.read_value())

    def succeed(self, earlier: "CompiledTrainer") -> None:
        """Goes on from the step and the averages of the Trainer that the model had before."""
        self.global_step.assign(earlier.global_step.numpy())
        known = {id(variable): average for variable, average in earlier.averages or ()}
        for variable, average in self.averages or ():
            if id(variable) in known:
                average.assign(known[id(variable)].read_value())

    def optimizers(self) -> list[Optimizer]:
        """Returns the optimizers in use."""
        return [self.model.optimizer]

    def logs(self) -> Mapping[str, Nest]:
        """Returns those of the epoch so far, with the metrics as they stand now."""
        return self._objective.results()

    def checkpointed_variables(self) -> VariableTable:
        table = super().checkpointed_variables()
        table.add_counters("metrics", [v for m in self.model.metrics for v in variables_of(m)])
        return table

    def _rehearse(self) -> VariablesByOptimizer:
        # Tracing would run an eager model's Python once more. Only a restore cannot do without.
        is_alone = self._placement.num_replicas == 1 and not self._hooks.is_saved
        if not (self.plan == "eager" and is_alone and models.is_built(self.model)):
            self._wanted = super()._rehearse()
            return self._wanted
        self._wanted = VariablesByOptimizer()
        if not self._has_own_step:
            self._wanted.add(self.optimizer, variables_of(self.model, trainable_only=True))
        return self._wanted

    def _loop_result(self, steps: int, skipped: int) -> Output:
        counts = {"skipped_updates": skipped} if self.options.non_finite == "skip" else {}
        return {**self.logs(), **counts}

    def _place_metrics(self) -> None:
        self._placement.adopt(self.model.metrics)
        checks.check_placed(
            {f"the metric {m.name}": m for m in self.model.metrics}, self._placement
        )


class _OwnStepTrainer(CompiledTrainer):
    """Runs the model's `train_step`, and takes over the updates that it makes."""

    _takes_windows = True

    def __init__(self, model: CompiledModel, *args: Nest) -> None:
        super().__init__(model, *args)
        self._updates = Updates(model, self._placement, self.options)
        self._own_step = OwnStep(model, "train_step", self._placement)

    @tf.autograph.experimental.do_not_convert
    def step(self, batch: Nest) -> Mapping[str, Nest]:
        step = current_step()
        if step.window.size > 1 and not isinstance(step, BuildOnlyStep):
            self._updates.accumulate(step, self._own_step)
        else:
            with self._updates.handed_to(step.apply):
                self._own_step(Shard(batch, step.window.shard(0).rows))
        if isinstance(step, BuildOnlyStep):
            self._hold_optimizers()
        return {}

    def build(self) -> None:
        if not self._is_built:
            with self._updates.listening():
                super().build()
            self._hold_optimizers()  # An eager step may have failed to trace.

    def train(self, num_steps: tf.Tensor | int) -> Output:
        with self._updates.listening():
            return super().train(num_steps)

    def optimizers(self) -> list[Optimizer]:
        return list(self.used_optimizers)

    def _hold_optimizers(self) -> None:
        """As an attribute, the optimizers that the step has called are placed and saved."""
        self.used_optimizers = [*self._updates.used.values()] or compiled.optimizers_of(self.model)

    def logs(self) -> Mapping[str, Nest]:
        return self._own_step.logs(super().logs())


class OwnFunctionTrainer(CompiledTrainer):
    """Leaves the whole step to Keras, and keeps only the input, the count and the checkpoints."""

    def __init__(self, model: CompiledModel, feed: Feed, *args: Nest, reason: str) -> None:
        super().__init__(model, feed, *args)
        self._function = OwnFunction(model, "train", feed, reason)
        self.used_optimizers = compiled.optimizers_of(model)

    def step(self, batch: Nest) -> Mapping[str, Nest]:
        """The engine's part of a step, which is none."""
        return {}

    def prepare_to_restore(self, state: Mapping[str, Json]) -> None:
        """Takes one step, as only that makes all variables. The checkpoint then overwrites them."""
        if not self._function.has_run and (batches := self._feed.look_ahead(1)):
            with _as_compiled(self.model):
                self._function.run_on(batches)
        super().prepare_to_restore(state)

    def checkpointed_variables(self) -> VariableTable:
        table = super().checkpointed_variables()
        table.add_captured(recurrent_states(models.all_layers(self.model)))
        return table

    def optimizers(self) -> list[Optimizer]:
        return list(self.used_optimizers)

    def logs(self) -> Mapping[str, Nest]:
        return self._function.logs(super().logs()) if self._function.has_run else {}

    def _train(self, steps: int) -> Output:
        done = self._function.run(steps)
        self.global_step.assign_add(done)
        self._examples_per_step = self._function.rows
        return dict(self.logs())
