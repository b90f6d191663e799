"""Implements `orbitlite.evaluate` and the validation of `orbitlite.fit`, with Keras callbacks."""

import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base import streams
from orbitlite._base.types import CompiledModel, Json, Nest, Strategy
from orbitlite._callbacks.logs import as_logs
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled
from orbitlite._compat import metrics as keras_metrics
from orbitlite._engine import overrides
from orbitlite._engine.evaluator import Evaluator, NothingToEvaluate
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.over_all_examples.metric import among
from orbitlite._engine.trainer import Trainer
from orbitlite._input.windows import Window
from orbitlite._keras import arguments, inputs, over_all_examples, own_code, own_function
from orbitlite._keras.callbacks import KEEP_METRICS, FitCallbacks
from orbitlite._keras.inputs import Batching, Input
from orbitlite._keras.objective import CompiledObjective
from orbitlite._keras.own_loss import OwnLossObjective, refuse_coupling
from orbitlite._keras.own_step import OwnStep, check_own_step
from orbitlite._keras.refusals import Refusal, Refused
from orbitlite._keras.trainers import CompiledBody, TrainFunctionBody
from orbitlite._placement.placement import Placement, placement_of
from orbitlite._update.averages import Averages
from orbitlite.data import Batches
from orbitlite.runner import AbstractEvaluator, Output


@overrides.honoured
@streams.protected()
def evaluate(
    model: CompiledModel,
    x: Any,
    y: Nest = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Nest = None,
    steps: int | None = None,
    callbacks: object = None,
    return_dict: bool = False,
    max_queue_size: int = 10,
    workers: int = 1,
    use_multiprocessing: bool = False,
    *,
    strategy: Strategy | None = None,
    plan: str = "auto",
    loss_scope: str = "batch",
) -> Any:
    """Evaluates a compiled model of either Keras on the engine, and returns what Keras does.

    `model`, `x`, `y` and `sample_weight` are as for `fit`. As in `model.evaluate` are `batch_size`,
    `verbose`, `steps`, `callbacks`, `return_dict`, `max_queue_size`, `workers` and
    `use_multiprocessing`.

    Args:
        strategy: A strategy or a `Sharding`; by default, the strategy that the model was made in.
        plan: How steps are compiled, as for the Evaluator.
        loss_scope: What a loss or metric sees if it compares examples, as for the Evaluator.
    """
    level = arguments.check_shared(model, x, batch_size, verbose)
    steps = arguments.count_of_steps(model, "steps", steps)
    loading = arguments.loading_of(workers, use_multiprocessing, max_queue_size)
    placement = placement_of(strategy or model.distribute_strategy)
    plan = arguments.options_for(model, TrainerOptions(plan=plan), placement).plan
    hooks = FitCallbacks(model, callbacks, placement)

    x = Batches(x) if inputs.is_listed(model, x, y) else x
    how = Batching(batch_size=batch_size, steps=steps, loading=loading, is_repeatable=True)
    found = inputs.input_of(model, (x, y, sample_weight), how, placement)
    found.check_ends("steps", steps)
    getattr(model, KEEP_METRICS, lambda: None)()  # If a callback is the caller.
    evaluator = CompiledEvaluator(found, hooks, plan, loss_scope)
    with hooks.evaluating(level, evaluator.length(steps or -1)):
        return _as_asked(model, evaluator.evaluate(steps or -1), return_dict)


class CompiledEvaluator(Evaluator):
    """Evaluates `hooks.model` like `model.evaluate`, with its compiled metrics and test hooks."""

    model: CompiledModel
    _objective: CompiledObjective

    def __init__(
        self,
        eval_input: Input,
        hooks: FitCallbacks,
        plan: str,
        loss_scope: str,
        averages: Averages | None = None,
        uses_keras: bool = False,  # Whether to run the model's own test function in any case.
    ) -> None:
        model, placement = hooks.model, hooks.placement
        placement.adopt(model.metrics)
        is_split = placement.num_replicas > 1 and loss_scope == "batch"
        is_own = is_split and own_code.has_only_own_loss(model, "test_step")
        own_loss = OwnLossObjective(model, placement, plan) if is_own else None
        objective = own_loss or CompiledObjective(model, placement, plan)
        settings = {"strategy": placement.strategy, "weights": averages, "plan": plan}
        settings["loss_scope"] = loss_scope
        whole = among(keras_metrics.as_compiled(model))
        super().__init__(model, objective, eval_input.source, metrics=whole, **settings)
        self._input, self._hooks = eval_input, hooks
        options = TrainerOptions(plan=arguments.compiled_plan(model, placement))
        self._may_fall_back = own_function.can_run(model, self._feed, placement, options)
        self._function = self._own_step = None
        if whole:  # Only the engine's step returns their rows.
            if reason := own_code.reason_for_own_function(model, "test"):
                raise Refused(
                    f"The metric {whole[0].name!r} needs orbitlite's own evaluation loop, but "
                    f"{reason}. Override `test_step` instead, or score `orbitlite.predict`."
                )
            self._may_fall_back = uses_keras = False
        self._has_had_data = False
        if (reason := own_code.reason_for_own_function(model, "test")) or uses_keras:
            if not self._may_fall_back:
                raise Refusal.OPTIONS.error(f"The evaluation needs Keras, since {reason}")
            self._function = own_function.OwnFunction(model, "test", self._feed, reason)
        elif reason := own_code.reason_for_own_step(model, "test_step"):
            check_own_step(reason, model, self._feed, placement)
            if not (own_loss and own_loss.prepare(self._feed, training=False)):
                self._own_step = OwnStep(model, "test_step", placement, loss_scope)
        self._needs_probe = is_split and self._own_step is not None

    def length(self, steps: int) -> int | None:
        counts = [n for n in (self._input.count_batches(), steps) if n and 0 < n < math.inf]
        return int(min(counts)) if counts else None

    def evaluate(self, num_steps: tf.Tensor | int = -1) -> Output:
        self.model.stop_evaluating = False
        self._hooks.call("on_test_begin")
        self._input.notify("on_epoch_begin")
        try:
            with over_all_examples.intercepted(self.model):
                logs, self._has_had_data = as_logs(super().evaluate(num_steps)), True
        except NothingToEvaluate:
            if not self._has_had_data:
                raise
            logging.warning("The validation data has run out, so this epoch has no `val_` results.")
            logs = {}
        self._input.notify("on_epoch_end")
        self._hooks.call("on_test_end", dict(logs))
        return logs

    def _run(self, steps: int) -> int:
        workers, limit = self._placement.workers, self.length(steps) or math.inf
        done, most, whole = 0, self._hooks.max_steps_per_loop("test"), self._input.count_batches()
        while done < limit and not any(workers.exchange(bool(self.model.stop_evaluating))):
            self._hooks.call("on_test_batch_begin", done)
            wanted = int(min(most, limit - done))
            # One step more shows that the data has ended, which completes its cache.
            own = self._take(wanted + (done + wanted == whole and steps != whole))
            if taken := max(workers.exchange(own)):
                keras_callbacks.set_step_count(self.model, "test", done := done + taken)
                self._hooks.call("on_test_batch_end", done - 1, self._loop_result())
            if taken < wanted:
                break
        return done

    def _take(self, steps: int) -> int:
        if self._feed.is_exhausted:  # Another worker has more.
            return 0
        if self._function is None:
            try:
                return self._loop.run(steps)
            except Exception as error:  # If the fault is the model's, Keras raises it again.
                is_traced = self._own_step and self._loop.plan != "eager"
                is_untraceable = is_traced and not isinstance(error, Refused | tf.errors.OpError)
                if self._loop.steps_done or not (is_untraceable and self._may_fall_back):
                    raise
                reason = own_function.reason_from(error)
                self._function = own_function.OwnFunction(self.model, "test", self._feed, reason)
        return self._function.run(steps)

    def _keep_numbers_when_split(self) -> None:
        if self._needs_probe:
            refuse_coupling(self.model, self._feed, self._placement, training=False)
            self._needs_probe = False
        elif not (self._function or self._own_step):  # Those keep Keras's meaning.
            super()._keep_numbers_when_split()

    def _loop_result(self) -> Output:
        results, own = self._objective.metrics.results(), self._function or self._own_step
        return as_logs(own.logs(results) if own else results)

    def _step(self, window: Window, jit_compile: bool) -> tf.Tensor | None:
        if self._own_step:
            self._own_step(window.shard(0))
            return self._had_data(window.shard(0))
        source = self._feed.source  # With batches of their own, workers do not keep in step.
        in_step = source.is_global or source.has_worker_batches or self._placement.workers.count < 2
        in_step = in_step or self._program.gathers
        with self._objective.logging_losses(window.rows, may_exchange=in_step):
            return super()._step(window, jit_compile)


class Validation(AbstractEvaluator):
    """Runs `fit`'s validation after an epoch, through the model's `evaluate` override, if any."""

    def __init__(
        self, model: CompiledModel, data: Nest, how: Batching, placement: Placement, repeats: bool
    ) -> None:
        super().__init__(name="validation")
        x, y, weights = data
        how = dataclasses.replace(how, is_repeatable=True)
        self.input = inputs.input_of(model, data, how, placement)
        if how.is_saved:  # The seed is always the same, so no checkpoint has to hold it.
            self.input.source.use_seed(how.seed)
        self.input.check_ends("validation_steps", how.steps)
        self.input.check_lasts("validation_steps", how.steps, repeats=repeats)
        self._start: Json = None  # The state before a validation that has yet to end.
        self._call_override = functools.partial(
            overrides.call_around,
            x=x,
            y=y,
            sample_weight=weights,
            batch_size=how.batch_size,
            steps=how.steps,
            return_dict=True,
            _use_cached_eval_dataset=True,
        )

    def use_trainer(self, trainer: Trainer, body: CompiledBody, hooks: FitCallbacks) -> None:
        self._hooks = hooks
        model, placement, plan = body.model, hooks.placement, trainer.options.plan
        if plan not in ("auto", "eager", arguments.compiled_plan(model, placement)):
            plan = placement.plans[0]
        uses_keras = isinstance(body, TrainFunctionBody)
        setting = (
            self.input,
            self._hooks,
            plan,
            trainer.options.loss_scope,
            trainer.averages,
            uses_keras,
        )
        self._make = functools.partial(CompiledEvaluator, *setting)
        self._evaluator = self._make()

    def evaluate(self, num_steps: tf.Tensor) -> Output:
        if self._hooks.is_recompiled:
            self._evaluator = self._make()
        ours = functools.partial(self._stand_in, num_steps)
        callbacks = self._hooks.callback_list
        self._start = self.get_state() if self._hooks.is_saved else None
        with self._hooks.validating():
            logs = self._call_override(self._evaluator.model, "evaluate", ours, callbacks=callbacks)
        self._start = None
        return logs

    def metric_objects(self) -> dict[str, object]:
        return keras_metrics.by_result_name(self._evaluator.model)

    def get_state(self) -> Json:
        """Returns the position in a validation generator, which is not rewound between epochs."""
        return self._start or self.input.get_state()

    def set_state(self, state: Json) -> None:
        self.input.set_state(state)

    def _stand_in(self, count: tf.Tensor, model: CompiledModel, *args: Any, **kwargs: Any) -> Any:
        """Replaces the `super().evaluate` that a user's override of `evaluate` calls.

        A call with Keras's `_use_cached_eval_dataset` flag evaluates `fit`'s validation data.
        """
        if not kwargs.pop("_use_cached_eval_dataset", False):
            return evaluate.__wrapped__(model, *args, **kwargs)  # type: ignore[attr-defined]
        logs = self._evaluator.evaluate(count)
        return _as_asked(model, logs, kwargs.get("return_dict", False))


def _as_asked(model: CompiledModel, logs: Output, return_dict: bool) -> Any:
    if return_dict:
        return logs
    values = compiled.in_order(model, logs)
    return values[0] if len(values) == 1 else values
