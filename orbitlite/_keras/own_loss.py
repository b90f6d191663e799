"""Runs a Keras model's own `compute_loss` as the engine's loss, so that a split keeps its numbers.

Keras calls it on each shard, and takes the result for a replica's part of a mean. Here it is called
as on one device, and the probe finds out whether it is a mean, a sum, or needs the whole batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Metric, Nest
from orbitlite._compat import compiled, layer_calls, models
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import override_attributes, override_property, patched
from orbitlite._engine.coupling.check import CouplingCheck
from orbitlite._engine.coupling.comparison import Comparison
from orbitlite._engine.coupling.replica_traces import noting_collectives, trace_on_replicas
from orbitlite._engine.objective.chunks import ChunkedOutput
from orbitlite._engine.objective.crossentropy import reduction_of
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, OutputLosses
from orbitlite._engine.tracing import call_user_code, rollback_unless
from orbitlite._input.conversion import unpacked
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard, count_rows
from orbitlite._keras import over_all_examples, own_code
from orbitlite._keras.objective import CompiledObjective
from orbitlite._keras.refusals import Refused
from orbitlite._placement import gathering
from orbitlite._placement.placement import Placement

_NO_INPUTS = object()  # Stands for `x` where that is not gathered. Any use of it raises.


class _InputsAndLabels(NamedTuple):
    """Takes the place of the labels, and so is gathered, if the model's code uses `x`."""

    x: Nest
    y: Nest


class OwnLossObjective(CompiledObjective):
    """The objective of a model whose step is Keras's, but whose loss or metrics are its own code.

    If `compute_loss` needs only its arguments and `model.losses`, it can run on the whole batch.
    Otherwise it counts as a part of the forward pass. Call `prepare` first.
    """

    _model: Any  # A compiled model of either Keras.
    _num_added = 0
    _needs_inputs = False  # Whether the loss or the metrics use `x`.
    is_for_replicas = False  # Whether `compute_loss` exchanges tensors among replicas.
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
        if self.has_custom_forward and flavour_of(self._model) is Flavour.TF_KERAS:
            # Its compiled loss logs a shard's sum as the step's unless it sees all replicas.
            is_sum = "sum" in map(reduction_of, self._losses)
            can_run.append(not is_sum or self._placement.num_replicas == 1 or feed.window_size > 1)
        return all(can_run)

    def targets_of(self, batch: Nest) -> tuple[Nest, Nest]:
        x, y, weights = unpacked(batch)
        is_added = self._needs_inputs and not isinstance(y, _InputsAndLabels)
        return _InputsAndLabels(x, y) if is_added else y, weights

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        outputs = self._call_model(batch, training)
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
            outputs = self._with_loss(outputs, self._arguments(shard), training)
        return super().loss_terms(outputs, shard, training, update_metrics=update_metrics)

    def update_metrics(
        self, outputs: ModelOutputs, shard: Shard, chunked: Sequence[ChunkedOutput] = ()
    ) -> None:
        if outputs.losses is None and self.loss_updates_metrics:  # Such as a tracker of its own.
            self._with_loss(outputs, self._arguments(shard), self._training)
        super().update_metrics(outputs, shard)

    def _call_model(self, batch: Nest, training: bool) -> ModelOutputs:
        """Calls the model as Keras's step does on one device."""
        return super().forward(batch, training and compiled.passes_training(self._model))

    def _inspect(self, shard: Shard, training: bool) -> bool:
        self._training, outputs = training, self._call_model(shard.batch, training)
        self._num_added = len(self.added_losses())
        outputs = outputs._replace(added=self.added_losses())
        found: list[str] = []
        with noting_collectives(found), contextlib.suppress(Exception):
            try:
                self._with_loss(outputs, shard.batch, training)
            finally:
                self._gathers = gathering.is_called.value
        self.is_for_replicas = bool(found) or self._gathers
        if found and not self._gathers:  # It was written for replicas, so in Keras's terms.
            return False

        def compute_loss(whole: Comparison) -> None:
            self._with_loss(whole.outputs, self._arguments(whole.shard), training)

        if len(self.added_losses()) != self._num_added:
            self.has_custom_forward = True
        elif not self._runs_apart(compute_loss, outputs, shard):
            # Layers that it calls on `x`, such as a teacher, are better run on shards.
            with override_attributes(self, _needs_inputs=True), _without_layers(self._model):
                is_enough = self._runs_apart(compute_loss, outputs, shard)
            self._needs_inputs |= is_enough
            self.has_custom_forward |= not is_enough
        for needs_inputs in (self._needs_inputs, True):
            self._needs_inputs = needs_inputs
            with contextlib.suppress(Exception):
                logs = self._update_metrics(outputs.predictions, shard, ())
                return not logs or logs.keys() <= self._model.get_metrics_result().keys()
        return False

    def _runs_apart(
        self, function: Callable[[Comparison], None], outputs: ModelOutputs, shard: Shard
    ) -> bool:
        """Whether `function` needs no tensors of the forward pass but those that are gathered."""
        try:
            columns = Comparison.of(self, outputs, shard).columns()
            apart = graph_function(lambda given: function(columns.decode(given, count_rows(given))))
            traced = apart.get_concrete_function(columns.tensors)
        except Exception:
            return False
        return not any(map(tf.is_symbolic_tensor, traced.captured_inputs))

    def _arguments(self, shard: Shard) -> tuple[object, Nest, Nest]:
        """Returns `x`, `y` and the sample weights from a shard, or from the gathered batch."""
        y, weights = self.targets_of(shard.batch)
        return (*y, weights) if self._needs_inputs else (_NO_INPUTS, y, weights)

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
        model, (x, y, weights) = self._model, self._arguments(shard)
        with patched(model, get_metrics_result=dict):  # They are read on the host.
            return call_user_code(model.compute_metrics, x, y, predictions, weights)

    def _log(
        self, tracker: Metric | None, terms: Sequence[Term], shard: Shard, training: bool
    ) -> None:
        if flavour_of(self._model) is Flavour.KERAS_3:  # In tf_keras, `compute_loss` does this.
            super()._log(tracker, terms, shard, training)


class _LossAlone(OwnLossObjective):
    """The model's loss without its metrics, for the probe."""

    def _update_metrics(self, *_: object, **__: object) -> None:
        pass


def refuse_coupling(model: CompiledModel, feed: Feed, placement: Placement, training: bool) -> None:
    """Stops if Keras's own step, which sees one shard, is to run a loss that needs the whole batch.

    A step or a loss that the user has written for replicas keeps Keras's meaning.
    """
    step = "train_step" if training else "test_step"
    if not compiled.is_stock(getattr(model, step)):
        return
    objective = _LossAlone(model, placement, "eager")
    objective.prepare(feed, training)
    if objective.is_for_replicas:
        return
    found = CouplingCheck(objective, placement, feed, lambda: [model], "batch", training).find()
    if found and not found.is_sum:
        reason = own_code.reason_in_step(model, step) or "the model's code needs Keras's own step"
        raise Refused(
            "The loss compares examples or is a masked mean, so it needs the whole batch. But it "
            f"would get each shard by itself, as {reason}. Reduce the loss, and return from "
            "`compute_metrics` only the results of `metrics`. Or accept other numbers than one "
            'device gives, with `loss_scope="shard"`.'
        )


@contextlib.contextmanager
def _without_layers(model: CompiledModel) -> Iterator[None]:
    """Context manager in which a call of any of the model's layers raises."""

    def refuse(call: layer_calls.Call) -> NoReturn:
        raise ValueError(f"`compute_loss` calls {call.layer.name!r}.")

    with contextlib.ExitStack() as stack:
        for layer in models.all_layers(model):
            stack.enter_context(layer_calls.intercepting(layer, refuse))
        yield
