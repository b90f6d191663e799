"""From a batch to its loss terms and metrics, for training and evaluation alike.

`Objective` runs the model, masks, weights and reduces. A subclass tells it which loss and which
metrics belong to each output: `ModelObjective` here, and `CompiledObjective` for `fit`.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Metric, Model, Nest
from orbitlite._compat import models
from orbitlite._compat.layer_calls import mask_of
from orbitlite._engine.objective import chunks
from orbitlite._engine.objective.chunks import ChunkedOutput, HeadCall
from orbitlite._engine.objective.crossentropy import (
    ChunkedCrossentropy,
    chunked_loss_in,
    reduction_of,
)
from orbitlite._engine.objective.losses import Term, to_loss_term, unreduced
from orbitlite._engine.objective.metrics import Metrics
from orbitlite._engine.over_all_examples import recording
from orbitlite._engine.over_all_examples.metric import OverAllExamples
from orbitlite._engine.tracing import call_model, call_user_code
from orbitlite._input.conversion import unpacked
from orbitlite._input.shards import Shard, count_rows
from orbitlite._placement.placement import Placement
from orbitlite.keras_utils._sample_weights import per_output


class ModelOutputs(NamedTuple):
    """The predictions of one forward pass, and what else computing the losses needs from it."""

    predictions: Nest
    head_calls: Sequence[HeadCall] | None = None  # For a chunked loss to repeat, if any.
    losses: Nest = None  # Unreduced, if the user's `compute_loss` has computed them already.
    added: Sequence[tf.Tensor] | None = None  # By default, `added_losses` of the latest pass.


class OutputLosses(NamedTuple):
    """The unreduced losses of one model output, with the weights and settings to reduce them."""

    values: Nest  # An array, or a `ChunkedOutput` that computes it.
    output: Nest  # The model's output, whose mask applies, or None.
    sample_weight: Nest
    loss: Nest  # The loss object, whose `reduction` applies, or a function.
    one_row_each: bool  # Whether `values` is known to have one row for each example.
    factor: Nest = None  # The output's entry in the `loss_weights` of `compile`.
    tracker: Metric | None = None  # The metric that reports this output's loss.
    is_sum: bool = False  # Whether a scalar is the sum over the examples, and not their mean.


class Objective(abc.ABC):
    """What a Trainer minimizes and an Evaluator reports, in two phases.

    `forward` runs the model, and `loss_terms` compares its outputs with the labels. Both run
    traced on a replica. Metrics change only where `loss_terms` is asked to update them, so either
    phase may run more than once on a batch.
    """

    metrics: Metrics
    has_custom_forward = False  # Whether the user's code, and not the objective, calls the model.
    loss_updates_metrics = False  # Whether the user's loss may update metrics by itself.
    sees_whole_batch = False  # Whether every replica now passes the same whole batch.
    defers_metrics = False  # Whether `loss_terms` now leaves the metrics to `update_metrics`.
    summed_terms: tuple[int, ...] = ()  # The scalar terms that are sums, as indices from the end.

    def __init__(self, model: Model, losses: Sequence[object], placement: Placement) -> None:
        self._model, self._losses, self._placement = model, losses, placement
        self._heads = [loss.head for loss in losses if isinstance(loss, ChunkedCrossentropy)]
        self.is_chunked = bool(self._heads)
        if self.is_chunked and models.is_built(model):
            self._head_layers()  # Refuses a wrong `head` before anything is traced.

    def measure(self, shard: Shard, training: bool) -> list[Term]:
        """Runs the model on one replica's batch, updates the metrics, and returns the losses."""
        outputs = self.forward(shard.batch, training)
        return self.loss_terms(outputs, shard, training, update_metrics=True)

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        model, x = self._model, unpacked(batch)[0]
        if not self.is_chunked or tf.executing_eagerly():  # Eagerly, the logits exist at once.
            return ModelOutputs(call_model(model, x, training))
        if not models.is_built(model):  # Its `build` may create the head.
            call_model(model, x, training=False)
        with chunks.recording_calls(self._head_layers()) as calls:
            return ModelOutputs(call_model(model, x, training), calls)

    def loss_terms(
        self, outputs: ModelOutputs, shard: Shard, training: bool, *, update_metrics: bool
    ) -> list[Term]:
        """Returns a sum and a divisor for each output's loss, regularizer and `add_loss` loss."""
        added = self.added_losses() if outputs.added is None else outputs.added
        output_losses = self._output_losses(outputs, shard.batch)
        # First, as a chunked loss computes its metrics while it is reduced.
        if update_metrics and not self.defers_metrics:
            chunked = [one.values for one in output_losses if isinstance(one.values, ChunkedOutput)]
            self.update_metrics(outputs, shard, chunked)
        summed = () if self.sees_whole_batch else self.summed_terms
        is_sum = (index in summed for index in range(-len(output_losses) - len(added), 0))
        output_losses = [one._replace(is_sum=next(is_sum)) for one in output_losses]
        terms = [self._reduce(one, shard, training, update_metrics) for one in output_losses]
        return terms + [to_loss_term(loss, shard.rows, is_sum=next(is_sum)) for loss in added]

    def update_metrics(
        self, outputs: ModelOutputs, shard: Shard, chunked: Sequence[ChunkedOutput] = ()
    ) -> None:
        recording.start(shard, is_on_all_replicas=self.sees_whole_batch)
        self._update_metrics(outputs.predictions, shard, chunked)

    def targets_of(self, batch: Nest) -> tuple[Nest, Nest]:
        """Returns what `loss_terms` needs of `batch`: the labels, and the sample weights."""
        return unpacked(batch)[1:]

    def added_losses(self) -> list[tf.Tensor]:
        """Returns the regularizers, and the `add_loss` losses of the latest forward pass."""
        return [tf.reduce_sum(loss) for loss in models.added_losses(self._model)]

    def is_built(self) -> bool:
        """Whether `measure` is sure to create no variable."""
        return models.is_built(self._model) and not self.has_custom_forward

    def padding_mask(self, shard: Shard) -> tf.Tensor | None:
        """Returns which rows of a shard are real, or None if all of them must be."""
        is_padded = self._placement.static_shapes and self._placement.pads
        return tf.range(count_rows(shard.batch)) < shard.rows if is_padded else None

    def _head_layers(self) -> list[Model]:
        return [layer for head in self._heads for layer in chunks.possible_heads(self._model, head)]

    def _unreduced(self, loss: Nest, labels: Nest, output: Nest, outputs: ModelOutputs) -> Nest:
        """Returns the per-element `loss` of `output`, or a `ChunkedOutput` to compute it later."""
        if (inner := chunked_loss_in(loss)) is None:
            return unreduced(loss, labels, output)
        if outputs.head_calls is None:
            return inner.per_position(labels, output)
        head = chunks.head_of(output, outputs.head_calls, self._model)
        return ChunkedOutput(inner, labels, output, head, self._placement)

    def _by_output(self, outputs: Nest, **settings: Nest) -> Iterator[tuple[Nest, ...]]:
        """Pairs each output with its entry, or None, in each of `settings` (labels, losses, etc.).

        A setting that is no list, tuple or dict serves all outputs. A dict may use the output names
        of a functional model that returns a tensor or a list.
        """
        names = getattr(self._model, "output_names", None)
        flat, columns = tf.nest.flatten(outputs), []
        for setting, values in settings.items():
            if names and isinstance(values, Mapping) and not isinstance(outputs, Mapping):
                in_order = [*per_output(dict.fromkeys(names), values, setting).values()]
                columns.append(_matched(flat, in_order, setting))
            else:
                columns.append(_matched(outputs, values, setting))
        return zip(flat, *columns, strict=True)

    def _reduce(self, losses: OutputLosses, shard: Shard, training: bool, track: bool) -> Term:
        """Reduces one output's losses. With `track`, a subclass may also log them in a metric."""
        reduce = functools.partial(
            to_loss_term,
            rows=shard.rows,
            weights=losses.sample_weight,
            masks=(self.padding_mask(shard), mask_of(losses.output)),
            reduction=reduction_of(losses.loss),
            one_row_each=training and losses.one_row_each,
            is_sum=losses.is_sum,
        )
        values = losses.values
        return values.to_loss_term(reduce) if isinstance(values, ChunkedOutput) else reduce(values)

    # What a subclass supplies.

    @abc.abstractmethod
    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        """Matches labels, weights and losses with the outputs, and computes unreduced losses."""

    @abc.abstractmethod
    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> None:
        """Matches the metrics with the outputs, and passes each to `chunks.update_metric`."""


class ModelObjective(Objective):
    """Computes the `loss` and the `metrics` that were passed to a Trainer or an Evaluator."""

    def __init__(
        self, model: Model, loss: Nest, metrics: Nest, placement: Placement, may_copy: bool = True
    ) -> None:
        remedy = "Use a loss object, such as `keras.losses.Huber()`, or a function of `(y, y_pred)`"
        for one in tf.nest.flatten(loss):
            is_loss = one is None or (callable(one) and not isinstance(one, type))
            require("loss", loss, is_loss, remedy)
        super().__init__(model, tf.nest.flatten(loss), placement)
        self._loss, self.metrics = loss, Metrics(metrics, placement, may_copy=may_copy)

    def override_compute_loss(self, compute_loss: Callable[[Nest, bool], Nest]) -> None:
        """Makes the user's `compute_loss` the forward pass. Refuses a `ChunkedCrossentropy`."""
        if self.is_chunked:
            raise ValueError(
                "`loss` is a ChunkedCrossentropy, which never holds the predictions that your "
                "`compute_loss` has to return. Drop the override: change batches in the dataset, "
                "and add other losses with `add_loss`. Or use SparseCategoricalCrossentropy."
            )
        self._custom_compute_loss, self.has_custom_forward = compute_loss, True

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """Returns `(unreduced losses, predictions)`: the default of `Trainer.compute_loss`."""
        outputs = self._default_forward(batch, training)
        return self._nested_losses(outputs, batch), outputs.predictions

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        if not self.has_custom_forward:
            return self._default_forward(batch, training)
        result = call_user_code(self._custom_compute_loss, batch, training)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"`compute_loss` returned {result!r}. Return `(unreduced losses, predictions)`; "
                "the predictions may be None if there are no metrics."
            )
        return ModelOutputs(predictions=result[1], losses=result[0])

    def _default_forward(self, batch: Nest, training: bool) -> ModelOutputs:
        if unpacked(batch)[1] is None or self._loss is None:
            raise ValueError(
                "The built-in objective needs a `loss`, and batches of `(x, y)` or `(x, y, "
                "sample_weight)`. For anything else, override `compute_loss`."
            )
        return super().forward(batch, training)

    def _nested_losses(self, outputs: ModelOutputs, batch: Nest) -> Nest:
        matched = self._by_output(outputs.predictions, loss=self._loss, y=unpacked(batch)[1])
        losses = [
            None if loss is None else self._unreduced(loss, labels, output, outputs)
            for output, loss, labels in matched
        ]
        return tf.nest.pack_sequence_as(outputs.predictions, losses)

    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        predictions, is_custom = outputs.predictions, self.has_custom_forward
        losses = outputs.losses if is_custom else self._nested_losses(outputs, batch)
        flat = tf.nest.flatten(losses)
        are_paired = predictions is not None and len(flat) == len(tf.nest.flatten(predictions))
        like = predictions if are_paired else losses
        matched = self._by_output(like, sample_weight=unpacked(batch)[2], loss=self._loss)
        return [
            OutputLosses(values, output if are_paired else None, weights, loss, not is_custom)
            for values, (output, weights, loss) in zip(flat, matched, strict=True)
            if values is not None
        ]

    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> None:
        metrics, (_, y, given) = self.metrics, unpacked(shard.batch)
        if not metrics.by_name:
            return
        if y is None or predictions is None:
            raise ValueError(
                "`metrics` compare labels with predictions, but one of the two is missing. Use "
                "batches of `(x, y)`, and return the predictions from `compute_loss`."
            )
        matched = self._by_output(predictions, metrics=metrics.names, y=y, sample_weight=given)
        for output, names, labels, weights in matched:
            masks = [self.padding_mask(shard), mask_of(output)]
            for name in filter(None, tf.nest.flatten(names)):
                if isinstance(metric := metrics.by_name[name], OverAllExamples):
                    recording.record(name, metric, labels, output, weights)
                    continue
                update = functools.partial(metrics.update, name, labels, weights, masks)
                chunks.update_metric(chunked, name, metric, output, update)


def _matched(outputs: Nest, values: Nest, setting: str) -> list[Nest]:
    if not tf.nest.is_nested(outputs):
        return [values]
    entries = per_output(outputs, values, setting)
    keys = sorted(entries)  # The order of `tf.nest`.
    return [value for key in keys for value in _matched(outputs[key], entries[key], setting)]
