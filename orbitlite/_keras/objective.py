"""A compiled model's losses and metrics, as the engine's objective."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Metric, Nest
from orbitlite._callbacks.logs import unnested
from orbitlite._compat import compiled, models
from orbitlite._compat import losses as keras_losses
from orbitlite._compat.patches import patched
from orbitlite._engine.objective import chunks
from orbitlite._engine.objective.chunks import Chunking
from orbitlite._engine.objective.losses import Term, combined_weights, divided, term_of
from orbitlite._engine.objective.objective import Objective
from orbitlite._engine.objective.outputs import for_each_output, unpacked
from orbitlite._engine.tracing import call_user_code, create_now
from orbitlite._input.shards import Shard
from orbitlite._keras.refusals import Refused
from orbitlite._placement.placement import Placement


class ModelMetrics:
    """Does each in one graph call where it can. Op by op, each costs several small steps.

    Metrics of the user's own stay eager, since they may use NumPy or keep state in Python.
    """

    def __init__(self, model: CompiledModel, placement: Placement, plan: str) -> None:
        self._model = model
        self._may_trace = plan != "eager" and not placement.is_fed_by_host
        self._metrics: list[Metric] | None = None
        self._is_settled = False  # Whether a step has run since the reset. The first can add some.
        self._methods: dict[str, Callable[[], Nest]] = {}

    def reset(self) -> None:
        """Does what `model.reset_metrics` does."""
        self._is_settled = False
        self._call("reset_metrics")

    def results(self) -> Mapping[str, Nest]:
        """Returns what `model.get_metrics_result` does."""
        results = unnested(self._call("get_metrics_result"))
        self._is_settled = True
        return results

    def _call(self, name: str) -> Nest:
        model = self._model
        if not self._is_settled and (metrics := compiled.all_metrics(model)) != self._metrics:
            self._metrics, self._methods = metrics, {}
        if name not in self._methods:
            method = getattr(model, name)
            if self._may_trace and compiled.has_stock_metrics(model):
                method = graph_function(method).get_concrete_function()
            self._methods[name] = method
        return self._methods[name]()


class CompiledObjective(Objective):
    """Leaves the loss for the engine to reduce, and reports through the model's own metrics.

    Those run on from loop to loop, until an epoch or a validation resets them.
    """

    def __init__(self, model: CompiledModel, metrics: ModelMetrics, placement: Placement) -> None:
        super().__init__(placement)
        self._metrics = metrics
        self._model = model
        self._num_replicas = placement.num_replicas
        self.losses = compiled.losses_of(model)
        self.chunking: Chunking = Chunking(model, self.losses, placement)

    def reset(self) -> None:
        pass

    def results(self) -> Mapping[str, Nest]:
        return self._metrics.results()

    def measure(self, shard: Shard, training: bool) -> list[Term]:
        model = self._model
        x, y, weights = unpacked(shard.batch)
        y_pred, losses_of = self.chunking.call(x, training)
        if isinstance(weights, Mapping) and not isinstance(y_pred, Mapping):
            by_position = for_each_output(model, y_pred, weights, "sample_weight")
            weights = tf.nest.pack_sequence_as(y_pred, by_position)

        with tf.variable_creator_scope(create_now):  # The first call makes each output's tracker.
            outputs = compiled.output_losses(model, y, y_pred, weights)
        if any(output.y_true is None for output in outputs):
            raise Refused("The model has a compiled loss, but the data has no `y`. Pass labels.")
        losses = [losses_of(output.loss, output.y_true, output.y_pred) for output in outputs]
        if y is not None:
            self._update_compiled_metrics(y, y_pred, weights, shard, losses)
        terms = []
        for output, unreduced in zip(outputs, losses, strict=True):
            term = self._term_of(output, unreduced, shard, training)
            self._report(output.tracker, [term], shard, training)
            factor = 1 if output.factor is None else tf.cast(output.factor, term.total.dtype)
            terms.append(term._replace(total=term.total * factor))
        terms += [term_of(tf.reduce_sum(loss), shard.rows) for loss in models.added_losses(model)]
        if training and not terms:
            raise Refused(
                "There is no loss. Pass `loss` to `compile` and `y` to `fit`, or call `add_loss`."
            )
        self._report(compiled.loss_tracker(model), terms, shard, training)
        return terms

    def _term_of(
        self, output: compiled.OutputLoss, losses: Nest, shard: Shard, training: bool
    ) -> Term:
        is_scalar = isinstance(losses, tf.Tensor) and losses.shape.rank == 0
        if is_scalar and output.weights is not None:  # Keras broadcasts it.
            losses = tf.fill(tf.shape(output.weights), losses)
        return chunks.reduced(
            losses,
            rows=shard.rows,
            weights=output.weights,
            masks=(self.real_rows(shard), keras_losses.mask_of(output.y_pred)),
            divisor=keras_losses.divisor_of(output.loss),
            one_row_each=training and keras_losses.is_stock(output.loss),
        )

    def _report(
        self, tracker: Metric | None, terms: list[Term], shard: Shard, training: bool
    ) -> None:
        """Adds this shard's estimate of the batch's loss to a running mean over the examples."""
        if tracker is None or not terms:
            return
        shards = self._num_replicas * self.pieces
        values = [
            t.total * shards if t.divisor is None else divided(t.total, t.divisor) for t in terms
        ]
        loss = tf.add_n([tf.cast(value, tracker.dtype) for value in values])
        rows = tf.cast(shard.rows, tracker.dtype)
        if training:  # The engine drops the update of a loss that is not finite.
            loss, rows = (tf.where(tf.math.is_finite(loss), v, 0) for v in (loss, rows))
        tracker.update_state(loss, sample_weight=rows)

    def _update_compiled_metrics(
        self, y: Nest, y_pred: Nest, weights: Nest, shard: Shard, losses: list[Nest]
    ) -> None:
        with tf.variable_creator_scope(create_now):
            container = compiled.compiled_metrics(self._model, y, y_pred)
        if container is None:
            return
        real_rows = self.real_rows(shard)
        with contextlib.ExitStack() as stack:
            for metric in container.metrics if real_rows is not None or self.chunking else ():
                update = functools.partial(_update, metric, metric.update_state, real_rows, losses)
                stack.enter_context(patched(metric, update_state=update))
            call_user_code(container.update_state, y, y_pred, weights)


@tf.autograph.experimental.do_not_convert
def _update(
    metric: Metric,
    update_state: Callable[..., Nest],
    real_rows: tf.Tensor | None,
    losses: list[Nest],
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Nest = None,
) -> None:
    """Keeps padding and chunked logits out of a metric, also of one that takes no weights."""
    weights = sample_weight
    if real_rows is not None:
        factors = [f for f in (real_rows, weights, keras_losses.mask_of(y_pred)) if f is not None]
        widest = tf.cast(max(factors, key=lambda factor: factor.shape.rank or 0), tf.float32)
        weights = combined_weights(widest, weights, [real_rows]) * tf.ones_like(widest)

    def update(_: Metric, output: Nest) -> None:
        call_user_code(functools.partial(update_state, y_true, output, sample_weight=weights))

    chunks.feed(losses, metric.name, metric, y_pred, update)
