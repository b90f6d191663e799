"""The data of a running `model.fit`, as `Resume` saves and restores it."""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._compat import compiled, models
from orbitlite._compat.callbacks import ignore
from orbitlite._compat.variables import (
    backing_variable,
    components_of,
    recurrent_states,
    variables_of,
)
from orbitlite._engine.user_step import UserStep
from orbitlite._input.errors import PositionLost
from orbitlite._input.python import python_data
from orbitlite._input.resuming import stop_for
from orbitlite._keras import inputs, stages
from orbitlite._placement.placement import placement_of
from orbitlite._variables.queries import is_seed
from orbitlite.callbacks._loops import TrainingLoop, ValidationLoop
from orbitlite.callbacks._private import RunningFit
from orbitlite.checkpoint import CheckpointManager

_MIRRORED = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
_REMOTE = (
    tf.distribute.TPUStrategy,
    tf.distribute.experimental.TPUStrategy,
    tf.distribute.ParameterServerStrategy,
)


class FitInput:
    """Data that Keras goes on reading itself, so that a run can resume only between two passes."""

    def __init__(self, fit: RunningFit, at: EpochState) -> None:
        self._fit, self._at = fit, at

    def choose_stage(self, stage: stages.Stage, *, restart_input: bool) -> stages.Stage:
        """Returns the stage, from `stage` on, that trains on this data; see `stages.for_data`."""
        return stage

    def attach(self, manager: CheckpointManager, step: UserStep) -> None:
        """Has `manager` save the position, and the steps run under `step`."""

    def resume(self, callback_list: object, *, restart_input: bool) -> None:
        """Continues at the restored position, or raises `CheckpointError` if that is impossible."""
        at, strategy = self._at, type(self._fit.model.distribute_strategy).__name__
        if (at.batch or self._fit.arguments.steps_per_epoch) and not restart_input:
            cause = f"under a {strategy} Keras reads the data itself, and keeps no position"
            raise stop_for(PositionLost(cause, "train with `orbitlite.fit(model_dir=...)`"))
        at.batch, at.metrics = 0, None

    def begin_epoch(self) -> contextlib.AbstractContextManager[None]:
        """Readies the data for an epoch, which must run in the context manager that it returns."""
        return contextlib.nullcontext()

    def before_call(self, kind: str) -> None:
        """Is called just before Keras calls the model's `"train"` or `"test"` function."""

    def build_metrics(self) -> None:
        """Creates the variables of the compiled metrics, if that can be done without a step."""

    def begin_validation(self) -> Callable[[], None]:
        """Returns a function that undoes the random draws of the validation that is beginning."""
        return ignore


class SourcedInput(FitInput):
    """Data that is read through a `Source`, in place of Keras's own iterator."""

    def __init__(self, fit: RunningFit, at: EpochState, seed: int) -> None:
        super().__init__(fit, at)
        model, given, x = fit.model, fit.arguments, fit.arguments.data[0]
        placement, steps = placement_of(model.distribute_strategy), given.steps_per_epoch
        how = inputs.Batching(
            batch_size=given.batch_size,
            steps=steps,
            class_weight=given.class_weight,
            shuffle=given.shuffle and (python_data.is_indexed(x) or not inputs.is_batched(x)),
            seed=seed,
            loading=given.loading,
            is_saved=True,
            is_preprocessed=True,  # By the `fit` of a keras-hub task, which then calls Keras's.
        )
        data = inputs.input_of(model, given.data, how, placement)
        self._training = TrainingLoop(model, data, placement, at, steps, given.at_data_end)
        self._validation = None
        if given.validation_data is not None:
            how = inputs.Batching(
                batch_size=given.validation_batch_size,
                steps=given.validation_steps,
                loading=given.loading,
                is_repeatable=True,
                is_saved=True,
            )
            data = inputs.input_of(model, given.validation_data, how, placement)
            self._validation = ValidationLoop(model, data, placement, EpochState(), how.steps)
        fit.read_through(self._training)

    def choose_stage(self, stage: stages.Stage, *, restart_input: bool) -> stages.Stage:
        feed, validation = self._training.feed, self._validation.input if self._validation else None
        return stages.for_data(
            stage, self._fit.model, feed, validation, restart_input=restart_input
        )

    def attach(self, manager: CheckpointManager, step: UserStep) -> None:
        self._step, self._training.function.scope = step, step.running
        self._training.feed.prepare_to_save()
        manager.track("input", self._training.feed)
        if self._validation:
            self._validation.function.scope = step.running
            manager.track("validation", self._validation)

    def resume(self, callback_list: object, *, restart_input: bool) -> None:
        self._training.resume(callback_list)

    def begin_epoch(self) -> contextlib.AbstractContextManager[None]:
        self._training.begin_epoch()
        loop = self._validation
        return self._fit.validating_through(loop) if loop else contextlib.nullcontext()

    def before_call(self, kind: str) -> None:
        if loop := self._training if kind == "train" else self._validation:
            loop.before_call()

    def build_metrics(self) -> None:
        self._training.function.build_metrics()

    def begin_validation(self) -> Callable[[], None]:
        model, step, state = self._fit.model, self._step, self._step.get_state()
        if self._validation and compiled.is_task(model):  # Its `evaluate` makes a new iterator.
            self._fit.evaluate_through(self._validation)
        seeds = filter(is_seed, map(backing_variable, variables_of(model)))
        changing = *seeds, *recurrent_states(models.all_layers(model))
        values = [(copy, copy.read_value()) for v in changing for copy in components_of(v)]

        def undo() -> None:
            step.set_state(state)
            for variable, value in values:
                variable.assign(value)

        return undo


def fit_input(fit: RunningFit, at: EpochState, seed: int) -> FitInput:
    """Takes over the data of `fit`, unless it runs on TPUs or parameter servers. A collective.

    `at` is the run's position in its epochs, and `seed` decides what the data leaves unseeded.
    """
    strategy: tf.distribute.Strategy = fit.model.distribute_strategy
    is_one_device = strategy.num_replicas_in_sync == 1 and not isinstance(strategy, _REMOTE)
    if is_one_device or isinstance(strategy, _MIRRORED):
        return SourcedInput(fit, at, seed)
    return FitInput(fit, at)
