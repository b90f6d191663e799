"""Computes the losses and metrics of `model.compile` for a Trainer or an Evaluator."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Metric, Nest
from orbitlite._callbacks.logs import unnested
from orbitlite._compat import compiled
from orbitlite._compat.layer_calls import mask_of
from orbitlite._compat.patches import patched
from orbitlite._engine.objective.chunks import ChunkedOutput, update_metric
from orbitlite._engine.objective.crossentropy import chunked_loss_in, reduction_of
from orbitlite._engine.objective.losses import Term, is_stock_loss, metric_weights
from orbitlite._engine.objective.metrics import Metrics, state_of
from orbitlite._engine.objective.objective import ModelOutputs, Objective, OutputLosses
from orbitlite._engine.tracing import call_user_code, create_eagerly
from orbitlite._input.conversion import unpacked
from orbitlite._input.shards import Shard
from orbitlite._keras.loss_log import LossLog, TokenTerm
from orbitlite._keras.refusals import Refused
from orbitlite._placement.placement import Placement


class ModelMetrics(Metrics):
    """Resets and reads a compiled model's metrics, in one graph call each where it can.

    Done eagerly, a reset or a read takes as long as several small training steps. Custom metrics
    still run eagerly, since they may use NumPy or keep state in Python.
    """

    def __init__(self, model: CompiledModel, placement: Placement, plan: str) -> None:
        super().__init__((), placement)  # The model holds the metrics, and updates them.
        self._model, self.losses = model, LossLog(placement)
        self._may_trace = plan != "eager" and not placement.is_mesh
        self._metrics: list[Metric] | None = None
        self._is_settled = False  # Whether a step has run since the reset. The first can add some.
        self._methods: dict[str, Callable[[], Nest]] = {}

    def variables(self) -> list[tf.Variable]:
        """Returns the state of the model's metrics. Keras creates most at their first update."""
        metrics = [compiled.loss_tracker(self._model), *compiled.all_metrics(self._model)]
        return state_of(metrics) + self.losses.variables()

    def reset(self) -> None:
        self._is_settled = False
        self._call("reset_metrics")
        self.losses.reset()

    def results(self) -> dict[str, Nest]:
        results = unnested(self._call("get_metrics_result"))
        self._is_settled = True
        return results | {n: loss for n, loss in self.losses.results().items() if n in results}

    def _call(self, name: str) -> Nest:
        model = self._model
        if not self._is_settled and (metrics := compiled.all_metrics(model)) != self._metrics:
            self._metrics, self._methods = metrics, {}
        if name not in self._methods:
            method = getattr(model, name)
            if self._may_trace and _has_stock_metrics(model):
                method = graph_function(method).get_concrete_function()
            self._methods[name] = method
        return self._methods[name]()


def _has_stock_metrics(model: CompiledModel) -> bool:
    methods = [model.reset_metrics, model.get_metrics_result]
    kind: Nest
    for kind in map(type, compiled.all_metrics(model)):
        # tf_keras prefers the older `reset_states`, where a metric defines that.
        methods += [kind.result, kind.reset_state, getattr(kind, "reset_states", kind.reset_state)]
    return all(map(compiled.is_stock, methods))


class CompiledObjective(Objective):
    """Computes the losses and metrics passed to `compile`, and logs them in the model's metrics."""

    metrics: ModelMetrics

    def __init__(self, model: CompiledModel, placement: Placement, plan: str) -> None:
        super().__init__(model, compiled.losses_of(model), placement)
        self.metrics = ModelMetrics(model, placement, plan)

    def logging_losses(
        self, rows: tf.Tensor, may_exchange: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Context manager for a step that has `rows` on this replica, and whose losses are logged.

        A summed loss needs the rows of all replicas. Without `may_exchange` they count as equal.
        """
        placement, has_sum = self._placement, "sum" in map(reduction_of, self._losses)
        has_sum = has_sum or bool(self.summed_terms)
        if has_sum and may_exchange:
            return self.metrics.losses.recording(placement.all_sum(tf.cast(rows, tf.float32)))
        return self.metrics.losses.recording(rows * placement.num_replicas)

    def loss_terms(
        self, outputs: ModelOutputs, shard: Shard, training: bool, *, update_metrics: bool
    ) -> list[Term]:
        terms = super().loss_terms(outputs, shard, training, update_metrics=update_metrics)
        if training and not terms:
            raise Refused(
                "There is no loss. Pass `loss` to `compile` and `y` to `fit`, or call `add_loss`."
            )
        if update_metrics:
            self._log(compiled.loss_tracker(self._model), terms, shard, training)
        return terms

    def is_built(self) -> bool:
        return super().is_built() and compiled.has_built_metrics(self._model)

    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        y, weights = self._labels_and_weights(batch, outputs.predictions)
        with tf.variable_creator_scope(
            create_eagerly
        ):  # The first call makes each output's tracker.
            calls = compiled.loss_calls(self._model, y, outputs.predictions, weights)
        if any(labels is None for _, labels, *_ in calls):
            raise Refused("The model has a compiled loss, but the data has no `y`. Pass labels.")
        found = []
        for loss, labels, output, weights, factor, tracker in calls:
            values = self._unreduced(loss, labels, output, outputs)
            if isinstance(values, tf.Tensor) and values.shape.rank == 0 and weights is not None:
                values = tf.fill(tf.shape(weights), values)  # Keras broadcasts a scalar.
            is_stock = is_stock_loss(loss)
            found.append(OutputLosses(values, output, weights, loss, is_stock, factor, tracker))
        return found

    def _reduce(self, losses: OutputLosses, shard: Shard, training: bool, track: bool) -> Term:
        term = super()._reduce(losses, shard, training, track)
        if term.divisor is not None and _counts_tokens(losses):
            term = TokenTerm(*term)
        if track:
            self._log(losses.tracker, [term], shard, training)
        if losses.factor is None:
            return term
        return term._replace(total=term.total * tf.cast(losses.factor, term.total.dtype))

    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> None:
        y, weights = self._labels_and_weights(shard.batch, predictions)
        if y is None:
            return
        with tf.variable_creator_scope(create_eagerly):
            container = compiled.compiled_metrics(self._model, y, predictions)
        if container is None:
            return
        padding = self.padding_mask(shard)

        @tf.autograph.experimental.do_not_convert
        def guarded_update(
            metric: Metric, own: Nest, y_true: Nest, y_pred: Nest, sample_weight: Nest = None
        ) -> None:
            """Calls `own` (`update_state`) with padding masked; per chunk for a chunked output."""
            if padding is not None:  # Keras applies the output's mask. Only its shape matters here.
                like_mask = None if (mask := mask_of(y_pred)) is None else tf.ones_like(mask)
                sample_weight = metric_weights(sample_weight, [padding, like_mask])
            add = functools.partial(own, y_true, sample_weight=sample_weight)
            update_metric(chunked, metric.name, metric, y_pred, lambda _, p: call_user_code(add, p))

        with contextlib.ExitStack() as stack:
            for metric in container.metrics if padding is not None or chunked else ():
                guarded = functools.partial(guarded_update, metric, metric.update_state)
                stack.enter_context(patched(metric, update_state=guarded))
            call_user_code(container.update_state, y, predictions, weights)

    def _log(
        self, tracker: Metric | None, terms: Sequence[Term], shard: Shard, training: bool
    ) -> None:
        self.metrics.losses.add(tracker, terms, shard.rows, training, self.sees_whole_batch)

    def _labels_and_weights(self, batch: Nest, predictions: Nest) -> tuple[Nest, Nest]:
        _, y, weights = unpacked(batch)
        if isinstance(weights, Mapping) and not isinstance(predictions, Mapping):
            by_position = [one for _, one in self._by_output(predictions, sample_weight=weights)]
            weights = tf.nest.pack_sequence_as(predictions, by_position)
        return y, weights


def _counts_tokens(losses: OutputLosses) -> bool:
    """Whether the mean of `losses` may divide by something else than a multiple of their rows."""
    values, chunked = losses.values, chunked_loss_in(losses.loss)
    if losses.sample_weight is not None and reduction_of(losses.loss) == "mean_with_sample_weight":
        return True
    if mask_of(losses.output) is not None or isinstance(values, tf.RaggedTensor):
        return True
    if chunked:
        return chunked.ignore_class is not None
    # A loss of the user's may have picked its tokens out, as with `tf.boolean_mask`.
    may_be_picked = not losses.one_row_each and tf.convert_to_tensor(values).shape.rank == 1
    return may_be_picked or mask_of(values) is not None
