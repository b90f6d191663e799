"""Runs a model's own `train_step` or `test_step` as a step of the engine."""

from collections.abc import Mapping

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Nest
from orbitlite._callbacks.logs import unnested
from orbitlite._compat import compiled, models, optimizers
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.backward import sum_over_window
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy
from orbitlite._engine.objective.metrics import Means
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.step import Step
from orbitlite._engine.tracing import call_user_code, rollback_unless, unless_empty, zero_if_empty
from orbitlite._graph import rewriting
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard, trimmed
from orbitlite._keras.refusals import Refusal
from orbitlite._placement.placement import Placement
from orbitlite._update.gradients import GradientSums
from orbitlite._update.intercept import ApplyCall, Interceptor


def check_own_step(
    reason: str | None, model: CompiledModel, feed: Feed, placement: Placement
) -> None:
    """Refuses a chunked loss or padding if the model's own step must run (`reason` is set)."""
    if reason is None:
        return
    if any(isinstance(loss, ChunkedCrossentropy) for loss in compiled.losses_of(model)):
        raise Refusal.CHUNKS.error(f"`loss` is a ChunkedCrossentropy, but {reason}")
    if feed.must_pad:
        multiple = placement.num_replicas
        raise Refusal.PADDING.error(f"Batches are padded to a multiple of {multiple}, but {reason}")


class OwnStep:
    """Runs a model's overridden `train_step` or `test_step`, and keeps its latest logs."""

    def __init__(self, model: CompiledModel, name: str, placement: Placement) -> None:
        self._model = model
        self._placement = placement
        # A `tf.function` around the step would prevent collectives between the replicas.
        inside = getattr(getattr(type(model), name), "python_function", None)
        self._method = getattr(model, name) if inside is None else inside.__get__(model)
        self._names: set[str] = set()
        self._latest = Means(placement)

    def __call__(self, shard: Shard, may_be_missing: bool = False) -> None:
        """Runs the model's step on a replica. An empty `shard` changes no metric or BatchNorm."""
        placement, model = self._placement, self._model
        is_trimmed = placement.num_replicas > 1 and not placement.static_shapes
        if not (is_trimmed or may_be_missing):
            logs, had_data = self._logs_of(shard), tf.constant(True)
        else:
            kept = [backing_variable(v) for metric in model.metrics for v in variables_of(metric)]
            with rollback_unless(shard.rows > 0, kept + models.running_statistics(model)):
                logs = zero_if_empty(shard, self._logs_of(trimmed(shard) if is_trimmed else shard))
            had_data = placement.all_sum(tf.cast(shard.rows, tf.float32)) > 0
        rows = tf.cast(shard.rows, tf.float32)
        for name, value in logs.items():
            sums = self._latest.declare(name)
            sums.assign(tf.where(had_data, tf.stack([value * rows, rows]), sums.read_value()))

    def logs(self, results: Mapping[str, Nest]) -> Mapping[str, Nest]:
        """Returns the last step's logs, or the metrics' `results` if both have the same keys."""
        if self._names == results.keys():
            return results
        latest = self._latest.results()
        if self._placement.num_replicas > 1:
            # Inside a step, a Keras 3 metric knows of one replica alone. One at 0 is not in use.
            latest = {name: results.get(name) or value for name, value in latest.items()}
        return latest | {n: v for n, v in results.items() if n in self._names and n not in latest}

    def _logs_of(self, shard: Shard) -> dict[str, tf.Tensor]:
        logs = call_user_code(self._method, shard.batch)
        if not isinstance(logs, Mapping):
            raise ValueError(f"The model's step returned {logs!r}. Return a dict of scalars.")
        self._names = set(logs := unnested(logs))
        tensors = {name: tf.cast(value, tf.float32) for name, value in logs.items()}
        scalars = {name: value for name, value in tensors.items() if not value.shape.rank}
        arrays = tensors.keys() - scalars.keys()
        if arrays and (unknown := arrays - self._model.get_metrics_result().keys()):
            raise ValueError(
                f"The model's step returned {sorted(unknown)}, which are neither scalars nor the "
                "results of its `metrics`. Reduce them to scalars."
            )
        return scalars


class TrainStepInterceptor(Interceptor):
    """Sends the updates of a model's `train_step` through the engine's `Updater`.

    The gradients are then all-reduced, checked for NaN and clipped, and XLA can compile the update.
    """

    def __init__(self, model: CompiledModel, placement: Placement, options: TrainerOptions) -> None:
        super().__init__(compiled.optimizers_of(model), on_nested=self._apply_directly)
        self._placement = placement
        self._needs_gradients = options.clip_norm is not None or options.accumulation_steps > 1

    def accumulate(self, step: Step, own_step: OwnStep) -> None:
        """Runs `train_step` on each accumulated batch, then applies the summed gradients once."""
        window, calls = step.window, list[ApplyCall]()

        def sums_of(shard: Shard, may_be_missing: bool) -> list[GradientSums]:
            def collect(call: ApplyCall) -> None:
                calls.append(call)
                per_call.append(step.sums_of(call, shard.rows))

            per_call: list[GradientSums] = []
            calls.clear()
            with self.redirect_to(collect), rewriting.scope():
                own_step(shard, may_be_missing)
            return per_call

        def in_loop(index: int | tf.Tensor) -> list[GradientSums]:
            shard = window.shard(index)
            return unless_empty(shard, lambda: traced(shard, False))

        if window.is_packed and self._placement.num_replicas == 1 and not tf.executing_eagerly():
            traced = graph_function(sums_of).get_concrete_function(window.shard(0), False)
            sums = sum_over_window(in_loop, traced.structured_outputs, window)
        else:  # The step may run collectives, which a graph loop cannot hold.
            unrolled = window._replace(is_packed=False)
            sums = sum_over_window(lambda i: sums_of(window.shard(i), i > 0), None, unrolled)
        for call, total in zip(calls, sums, strict=True):
            step.apply_sums(call.optimizer, call.variables, total)

    def _apply_directly(self, call: ApplyCall) -> None:
        """Runs Keras's own update for an `apply_gradients` in a nested function, cond or loop."""
        if self._needs_gradients or self._placement.num_replicas > 1:
            raise ValueError(
                "`train_step` calls an optimizer inside a `tf.function`, a branch or a graph loop, "
                "where its gradients cannot be clipped, accumulated or combined over replicas. "
                "Call it from `train_step` itself, or from a plain method."
            )
        with tf.init_scope(), self._placement.scope():
            optimizers.build(call.optimizer, call.variables)
        call.optimizer.apply_gradients(zip(call.gradients, call.variables, strict=True))
