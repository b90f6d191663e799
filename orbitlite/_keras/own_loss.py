"""Runs a Keras model's own `compute_loss` as the engine's loss, so that a split keeps its numbers.

Keras calls it on each shard, and takes the result for a replica's part of a mean. Here it is called
as on one device, and the probe finds out whether it is a mean, a sum, or needs the whole batch.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Metric, Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import override_property, patched
from orbitlite._engine.coupling.comparison import Comparison
from orbitlite._engine.coupling.replica_traces import noting_collectives, trace_on_replicas
from orbitlite._engine.objective.chunks import ChunkedOutput
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, OutputLosses
from orbitlite._engine.tracing import call_user_code, rollback_unless
from orbitlite._input.conversion import unpacked
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard, count_rows
from orbitlite._keras import over_all_examples
from orbitlite._keras.objective import CompiledObjective
from orbitlite._placement import gathering

_NO_INPUTS = object()  # Stands for `x`, which is never gathered. Any use of it raises.


class OwnLossObjective(CompiledObjective):
    """The objective of a model whose step is Keras's, but whose loss or metrics are its own code.

    If `compute_loss` needs only the outputs, the labels and `model.losses`, it can run on the whole
    batch. Otherwise it counts as a part of the forward pass. Call `prepare` first.
    """

    _model: Any  # A compiled model of either Keras.
    _num_added = 0
    _gathers = False  # Whether `compute_loss` calls orbitlite's `all_gather`.

    def prepare(self, feed: Feed, training: bool) -> bool:
        """Traces the model's code to see what it needs. False if only Keras's step can run it."""
        can_run = []

        def inspect(shard: Shard) -> None:
            can_run.append(self._inspect(shard, training))

        self.has_custom_forward = False
        try:
            with over_all_examples.intercepted(self._model):
                trace_on_replicas(inspect, feed, self._placement)
        except Exception:  # It may run eagerly. If not, the step raises the same again.
            self.has_custom_forward = True
        self.loss_updates_metrics = not self.has_custom_forward
        return all(can_run)

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        outputs = super().forward(batch, training)
        if not self.has_custom_forward:
            return outputs
        if not self._gathers:
            return self._with_loss(outputs, batch, training)
        # During a gather, other replicas replace Keras 3's `losses`. Empty shards take part too.
        outputs = outputs._replace(added=self.added_losses())
        with rollback_unless(count_rows(batch) > 0, self.metrics.variables()):
            return self._with_loss(outputs, batch, training)

    def loss_terms(
        self, outputs: ModelOutputs, shard: Shard, training: bool, *, update_metrics: bool
    ) -> list[Term]:
        if outputs.losses is None:
            outputs = self._with_loss(outputs, _without_inputs(shard.batch), training)
        return super().loss_terms(outputs, shard, training, update_metrics=update_metrics)

    def update_metrics(
        self, outputs: ModelOutputs, shard: Shard, chunked: Sequence[ChunkedOutput] = ()
    ) -> None:
        if outputs.losses is None and self.loss_updates_metrics:  # Such as a tracker of its own.
            self._with_loss(outputs, _without_inputs(shard.batch), self._training)
        super().update_metrics(outputs, shard)

    def _inspect(self, shard: Shard, training: bool) -> bool:
        self._training, outputs = training, super().forward(shard.batch, training)
        self._num_added = len(self.added_losses())
        columns = Comparison.of(self, outputs, shard).columns()
        found: list[str] = []
        with noting_collectives(found), contextlib.suppress(Exception):
            try:
                self._with_loss(outputs, shard.batch, training)
            finally:
                self._gathers = gathering.is_called.value
        if found and not self._gathers:  # It was written for replicas, so in Keras's terms.
            return False

        def apart(tensors: list[tf.Tensor]) -> None:
            whole = columns.decode(tensors, count_rows(tensors))
            self._with_loss(whole.outputs, _without_inputs(whole.shard.batch), training)

        try:
            needs_more = len(self.added_losses()) != self._num_added
            traced = graph_function(apart).get_concrete_function(columns.tensors)
            needs_more |= any(map(tf.is_symbolic_tensor, traced.captured_inputs))
        except Exception:
            needs_more = True
        self.has_custom_forward |= needs_more
        try:
            logs = self._update_metrics(outputs.predictions, shard, ())
        except Exception:
            return False
        return not logs or logs.keys() <= self._model.get_metrics_result().keys()

    def _with_loss(self, outputs: ModelOutputs, batch: Nest, training: bool) -> ModelOutputs:
        """Adds `compute_loss` less `model.losses`, which stay terms of their own, to `outputs`."""
        model, (x, y, weights) = self._model, unpacked(batch)
        with contextlib.ExitStack() as stack:
            if self._placement.num_replicas > 1:
                strategy = self._placement.strategy
                stack.enter_context(override_property(strategy, "num_replicas_in_sync", 1))
            if outputs.added is not None:
                given = [*outputs.added] or [tf.constant(0.0)] * self._num_added
                stack.enter_context(override_property(model, "losses", given))
            compute = functools.partial(compiled.own_loss_function(model, training), x, y)
            loss = call_user_code(compute, outputs.predictions, weights)
        added = self.added_losses() if outputs.added is None else outputs.added
        loss = tf.reduce_sum(0.0 if loss is None else loss)
        loss = loss if loss.dtype == tf.float64 else tf.cast(loss, tf.float32)
        return outputs._replace(losses=loss - sum(tf.cast(one, loss.dtype) for one in added))

    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        return [OutputLosses(outputs.losses, None, None, None, one_row_each=False)]

    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> Nest:
        model, (x, y, weights) = self._model, _without_inputs(shard.batch)
        with patched(model, get_metrics_result=dict):  # They are read on the host.
            return call_user_code(model.compute_metrics, x, y, predictions, weights)

    def _log(
        self, tracker: Metric | None, terms: Sequence[Term], shard: Shard, training: bool
    ) -> None:
        if flavour_of(self._model) is Flavour.KERAS_3:  # In tf_keras, `compute_loss` does this.
            super()._log(tracker, terms, shard, training)


def _without_inputs(batch: Nest) -> tuple[object, Nest, Nest]:
    return _NO_INPUTS, *unpacked(batch)[1:]
