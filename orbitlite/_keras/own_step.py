"""Runs a model's own `train_step` or `test_step` as a step of the engine."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Nest
from orbitlite._callbacks.logs import unnested
from orbitlite._compat import compiled, optimizers
from orbitlite._compat import metrics as keras_metrics
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.backward import sum_over_window
from orbitlite._engine.coupling.own_metrics import checking_metrics
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy
from orbitlite._engine.objective.metrics import Means
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.step import BuildOnlyStep, Step
from orbitlite._engine.tracing import (
    StatisticsRollback,
    call_user_code,
    rollback_unless,
    unless_empty,
    zero_if_empty,
)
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
    """Runs a model's overridden `train_step` or `test_step`, and keeps its latest logs.

    The replicas' logs are combined as in `model.fit`: Keras 3 averages them, and tf_keras adds
    those that each replica computed by itself.
    """

    def __init__(
        self, model: CompiledModel, name: str, placement: Placement, loss_scope: str
    ) -> None:
        self._model = model
        self._placement = placement
        # A `tf.function` around the step would prevent collectives between the replicas.
        inside = getattr(getattr(type(model), name), "python_function", None)
        self._method = getattr(model, name) if inside is None else inside.__get__(model)
        self._names: set[str] = set()
        self._latest = Means(placement)
        is_split = placement.num_replicas > 1 and not placement.static_shapes  # TPUs do not add.
        may_add = is_split and flavour_of(model) is Flavour.TF_KERAS
        self._adds = may_add and cast(Any, model).distribute_reduction_method in ("auto", "sum")
        self._added: set[str] = set()
        self._checks_metrics = placement.num_replicas > 1 and loss_scope == "batch"

    def __call__(self, shard: Shard, may_be_missing: bool = False) -> None:
        """Runs the model's step on a replica. An empty `shard` changes no metric or BatchNorm."""
        placement, model = self._placement, self._model
        is_trimmed = placement.num_replicas > 1 and not placement.static_shapes
        if not (is_trimmed or may_be_missing):
            logs, had_data = self._logs_of(shard), tf.constant(True)
        else:
            kept = [backing_variable(v) for metric in model.metrics for v in variables_of(metric)]
            statistics = StatisticsRollback([model], placement)
            with rollback_unless(shard.rows > 0, kept), statistics.if_empty(shard):
                logs = zero_if_empty(shard, self._logs_of(trimmed(shard) if is_trimmed else shard))
            had_data = placement.all_sum(tf.cast(shard.rows, tf.float32)) > 0
        rows = tf.cast(shard.rows, tf.float32)
        for name, value in logs.items():
            sums = self._latest.declare(name)
            is_added = name in self._added
            pair = [value, 1 / placement.num_replicas] if is_added else [value * rows, rows]
            sums.assign(tf.where(had_data, tf.stack(pair), sums.read_value()))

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
        with contextlib.ExitStack() as stack:
            if self._checks_metrics:
                held = [compiled.all_metrics(self._model), keras_metrics.as_compiled(self._model)]
                stack.enter_context(checking_metrics(held, self._placement, _metric_error))
            merged = stack.enter_context(_merged_tensors()) if self._adds else None
            logs = call_user_code(self._method, shard.batch)
        self._checks_metrics = False
        if not isinstance(logs, Mapping):
            raise ValueError(f"The model's step returned {logs!r}. Return a dict of scalars.")
        self._names = set(logs := unnested(logs))
        if merged is not None:
            own = (name for name, value in logs.items() if isinstance(value, tf.Tensor))
            self._added = {name for name in own if not any(logs[name] is one for one in merged)}
        tensors = {name: tf.cast(value, tf.float32) for name, value in logs.items()}
        scalars = {name: value for name, value in tensors.items() if not value.shape.rank}
        arrays = tensors.keys() - scalars.keys()
        if arrays and (unknown := arrays - self._model.get_metrics_result().keys()):
            raise ValueError(
                f"The model's step returned {sorted(unknown)}, which are neither scalars nor the "
                "results of its `metrics`. Reduce them to scalars."
            )
        return scalars


def _metric_error(name: str) -> Exception:
    return Refusal.METRIC_STATE.error(f"The model's step updates the metric {name!r}")


@contextlib.contextmanager
def _merged_tensors() -> Iterator[list[tf.Tensor]]:
    """Context manager that lists what replicas compute together, like a metric's result."""
    context, merged = tf.distribute.get_replica_context(), list[tf.Tensor]()
    merge_call = context.merge_call

    @tf.autograph.experimental.do_not_convert
    def noting(*args: Nest, **kwargs: Nest) -> Nest:
        merged.extend(tf.nest.flatten(result := merge_call(*args, **kwargs)))
        return result

    with patched(context, merge_call=noting):
        yield merged


class TrainStepInterceptor(Interceptor):
    """Sends the updates of a model's `train_step` through the engine's `Updater`.

    The gradients are then all-reduced, checked for NaN and clipped, and XLA can compile the update.
    As in Keras, the replicas' gradients are added. If the model was compiled with a mean loss, they
    are first weighted by their rows, so that uneven shards give one device's update too.
    """

    def __init__(self, model: CompiledModel, placement: Placement, options: TrainerOptions) -> None:
        super().__init__(compiled.optimizers_of(model), on_nested=self._apply_directly)
        self._placement = placement
        self._needs_gradients = options.clip_norm is not None or options.accumulation_steps > 1
        reductions = [getattr(x, "reduction", "mean") for x in compiled.losses_of(model) if x]
        self._is_mean = bool(reductions) and not {"sum", "none", None} & set(reductions)

    def apply(self, step: Step, call: ApplyCall) -> None:
        """Applies the gradients of a step that has one batch."""
        if isinstance(step, BuildOnlyStep) or self._is_weighted_by_rows(call):
            return step.apply(call)
        sums = self._plain_sums(step, call, step.window.rows, tf.constant(1.0))
        step.apply_sums(call.optimizer, call.variables, sums)

    def accumulate(self, step: Step, own_step: OwnStep) -> None:
        """Runs `train_step` on each accumulated batch, then applies the summed gradients once."""
        window, calls = step.window, list[ApplyCall]()

        def sums_of(shard: Shard, may_be_missing: bool) -> list[GradientSums]:
            def collect(call: ApplyCall) -> None:
                calls.append(call)
                if self._is_weighted_by_rows(call):
                    per_call.append(step.sums_of(call, shard.rows))
                else:
                    batch_rows = self._placement.all_sum(tf.cast(shard.rows, tf.float32))
                    per_call.append(self._plain_sums(step, call, shard.rows, batch_rows))

            per_call: list[GradientSums] = []
            calls.clear()
            with self.redirect_to(collect), rewriting.scope():
                own_step(shard, may_be_missing)
            return per_call

        def in_loop(index: int | tf.Tensor) -> list[GradientSums]:
            shard = window.shard(index)
            return unless_empty(shard, lambda: traced(shard, False, seeds(index)))

        def unrolled(index: int | tf.Tensor) -> list[GradientSums]:
            return seeded(window.shard(index), index > 0, seeds(index))

        seeded, seeds = step.per_batch(sums_of)
        if window.is_packed and self._placement.num_replicas == 1 and not tf.executing_eagerly():
            traced = graph_function(seeded).get_concrete_function(window.shard(0), False, seeds(0))
            sums = sum_over_window(in_loop, traced.structured_outputs, window)
        else:  # The step may run collectives, which a graph loop cannot hold.
            sums = sum_over_window(unrolled, None, window._replace(is_packed=False))
        for call, total in zip(calls, sums, strict=True):
            step.apply_sums(call.optimizer, call.variables, total)

    def _is_weighted_by_rows(self, call: ApplyCall) -> bool:
        return self._is_mean or call.is_summed or self._placement.num_replicas == 1

    def _plain_sums(
        self, step: Step, call: ApplyCall, rows: tf.Tensor, weight: tf.Tensor
    ) -> GradientSums:
        """Gives each replica that has `rows` an equal share of its batch's `weight` in the step."""
        share = weight / self._placement.num_replicas
        return step.sums_of(call, tf.where(rows > 0, share, 0.0))._replace(divisor=share)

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
