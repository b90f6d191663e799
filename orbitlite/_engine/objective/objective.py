"""From a batch to its loss terms and metrics, for training and evaluation alike.

`Objective` runs the model, masks, weights and reduces. An adapter tells it which loss and which
metrics belong to each output: `ModelObjective` here, and `CompiledObjective` for `fit`.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Metric, Model, Nest
from orbitlite._compat import models
from orbitlite._compat.layer_calls import mask_of
from orbitlite._engine.objective import chunks, loss_functions
from orbitlite._engine.objective.chunks import ChunkedModel, ChunkedOutput
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy
from orbitlite._engine.objective.heads import HeadCall
from orbitlite._engine.objective.losses import Term, to_loss_term
from orbitlite._engine.objective.metrics import Metrics, MetricSet
from orbitlite._engine.tracing import call_user_code
from orbitlite._input.conversion import unpacked
from orbitlite._input.shards import Shard, count_rows
from orbitlite._placement.placement import Placement
from orbitlite.keras_utils._sample_weights import per_output

# Takes a batch and `training`. Returns the unreduced losses and the predictions, nested alike.
ComputeLoss = Callable[[Nest, bool], tuple[Nest, Nest]]


class ModelOutputs(NamedTuple):
    """The result of one forward pass.

    Attributes:
        head_calls: The calls of the layers that a chunked loss may repeat, or None for no chunks.
        losses: The unreduced losses, if the user's `compute_loss` has computed them already.
    """

    predictions: Nest
    head_calls: Sequence[HeadCall] | None = None
    losses: Nest = None


class OutputLosses(NamedTuple):
    """The unreduced losses of one output, with all that reducing them needs.

    Attributes:
        values: An array of losses, or a `ChunkedOutput` that computes them.
        output: The model's output, whose mask applies, or None.
        loss: The loss object or function, whose `reduction` applies.
        one_row_each: Whether `values` is known to have one row for each example.
        factor: The output's entry in the `loss_weights` of `compile`.
        tracker: The metric that reports this output's loss.
    """

    values: Nest
    output: Nest
    sample_weight: Nest
    loss: object
    one_row_each: bool
    factor: Nest = None
    tracker: Metric | None = None


class Objective(abc.ABC):
    """What a Trainer minimizes and an Evaluator reports, in two phases.

    `forward` runs the model, and `loss_terms` compares its outputs with the labels. Both run
    traced on a replica. Metrics change only where `loss_terms` is asked to update them, so either
    phase may run more than once on a batch.

    Attributes:
        has_custom_forward: Whether the user's code, and not the objective, calls the model.
    """

    metrics: MetricSet
    has_custom_forward = False

    def __init__(self, model: Model, losses: Sequence[object], placement: Placement) -> None:
        self._model, self._losses, self._placement = model, losses, placement
        self._chunked_model = ChunkedModel(model, losses, placement)

    def measure(self, shard: Shard, training: bool) -> list[Term]:
        """Runs both phases on a shard, and updates the metrics."""
        outputs = self.forward(shard.batch, training)
        return self.loss_terms(outputs, shard, training, update_metrics=True)

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        """Calls the model on the inputs of `batch`."""
        return ModelOutputs(*self._chunked_model(unpacked(batch)[0], training))

    def loss_terms(
        self, outputs: ModelOutputs, shard: Shard, training: bool, *, update_metrics: bool
    ) -> list[Term]:
        """Returns a term for each output's loss, and for each that the latest `forward` added."""
        output_losses = self._output_losses(outputs, shard.batch)
        if update_metrics:  # First, as a chunked loss computes its metrics while it is reduced.
            chunked = [one.values for one in output_losses if isinstance(one.values, ChunkedOutput)]
            self._update_metrics(outputs.predictions, shard, chunked)
        terms = []
        for one in output_losses:
            term = self._reduce(one, shard, training)
            if update_metrics:
                self._track_loss(one.tracker, [term], shard, training)
            if one.factor is not None:
                term = term._replace(total=term.total * tf.cast(one.factor, term.total.dtype))
            terms.append(term)
        added = [tf.reduce_sum(loss) for loss in models.added_losses(self._model)]
        return terms + [to_loss_term(loss, shard.rows) for loss in added]

    def padding_mask(self, shard: Shard) -> tf.Tensor | None:
        """Returns which rows of a shard are real, or None where shards are never padded."""
        is_padded = self._placement.static_shapes
        return tf.range(count_rows(shard.batch)) < shard.rows if is_padded else None

    @property
    def is_chunked(self) -> bool:
        """Whether any loss is a `ChunkedCrossentropy`."""
        return bool(self._chunked_model.losses)

    def has_custom_loss(self) -> bool:
        """Whether the user's code computes a loss, which may then compare the rows of a batch."""
        named = (type(None), str, ChunkedCrossentropy)
        are_stock = (isinstance(x, named) or loss_functions.is_stock(x) for x in self._losses)
        return self.has_custom_forward or not all(are_stock)

    def _per_output(self, outputs: Nest, values: Nest, setting: str) -> list[Nest]:
        """Returns the entry of `values` for each of `tf.nest.flatten(outputs)`, or None.

        A value that is no list, tuple or dict serves all outputs. A dict may use the output names
        of a functional model that returns a tensor or a list.
        """
        names = getattr(self._model, "output_names", None)
        if isinstance(values, Mapping) and not isinstance(outputs, Mapping) and names:
            values = list(per_output(dict.fromkeys(names), values, setting).values())
            outputs = tf.nest.flatten(outputs)
        return _matched(outputs, values, setting)

    def _reduce(self, losses: OutputLosses, shard: Shard, training: bool) -> Term:
        reduce = functools.partial(
            to_loss_term,
            rows=shard.rows,
            weights=losses.sample_weight,
            masks=(self.padding_mask(shard), mask_of(losses.output)),
            divisor=loss_functions.divisor_of(losses.loss),
            one_row_each=training and losses.one_row_each,
        )
        values = losses.values
        return values.to_loss_term(reduce) if isinstance(values, ChunkedOutput) else reduce(values)

    # What an adapter supplies.

    @abc.abstractmethod
    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        """Matches labels, weights and losses with the outputs, and computes unreduced losses."""

    @abc.abstractmethod
    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> None:
        """Matches the metrics with the outputs, and passes each to `chunks.update_metric`."""

    def _track_loss(  # noqa: B027
        self, tracker: Metric | None, terms: Sequence[Term], shard: Shard, training: bool
    ) -> None:
        """Adds the sum of `terms` to the metric `tracker`."""


class ModelObjective(Objective):
    """The `loss` and the `metrics` that a Trainer or an Evaluator was given."""

    metrics: Metrics

    def __init__(self, model: Model, loss: Nest, metrics: Metrics, placement: Placement) -> None:
        remedy = "Use a loss object, such as `keras.losses.Huber()`, or a function of `(y, y_pred)`"
        for one in tf.nest.flatten(loss):
            is_loss = one is None or (callable(one) and not isinstance(one, type))
            require("loss", loss, is_loss, remedy)
        super().__init__(model, tf.nest.flatten(loss), placement)
        self._loss, self.metrics = loss, metrics

    def override_compute_loss(self, compute_loss: ComputeLoss) -> None:
        """Uses the user's `compute_loss` as the forward pass. Raises ValueError with chunks."""
        if self.is_chunked:
            raise ValueError(
                "`loss` is a ChunkedCrossentropy, which never holds the predictions that your "
                "`compute_loss` has to return. Drop the override: change batches in the dataset, "
                "and add other losses with `add_loss`. Or use SparseCategoricalCrossentropy."
            )
        self._custom_compute_loss, self.has_custom_forward = compute_loss, True

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """The default `ComputeLoss`, which the user's override may call."""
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
        """Returns the unreduced losses, nested as the predictions are."""
        predictions, losses_of = outputs.predictions, self._chunked_model.losses_of
        losses = [
            None if loss is None else losses_of(loss, labels, output, outputs.head_calls)
            for loss, labels, output in zip(
                self._per_output(predictions, self._loss, "loss"),
                self._per_output(predictions, unpacked(batch)[1], "y"),
                tf.nest.flatten(predictions),
                strict=True,
            )
        ]
        return tf.nest.pack_sequence_as(predictions, losses)

    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> list[OutputLosses]:
        predictions, is_custom = outputs.predictions, self.has_custom_forward
        losses = outputs.losses if is_custom else self._nested_losses(outputs, batch)
        flat_outputs, flat_losses = tf.nest.flatten(predictions), tf.nest.flatten(losses)
        matches_outputs = len(flat_losses) == len(flat_outputs) and predictions is not None
        like = predictions if matches_outputs else losses
        return [
            OutputLosses(values, output, weights, loss, one_row_each=not is_custom)
            for values, output, weights, loss in zip(
                flat_losses,
                flat_outputs if matches_outputs else [None] * len(flat_losses),
                self._per_output(like, unpacked(batch)[2], "sample_weight"),
                self._per_output(like, self._loss, "loss"),
                strict=True,
            )
            if values is not None
        ]

    def _update_metrics(
        self, predictions: Nest, shard: Shard, chunked: Sequence[ChunkedOutput]
    ) -> None:
        metrics, (_, y, sample_weight) = self.metrics, unpacked(shard.batch)
        if not metrics.by_name:
            return
        if y is None or predictions is None:
            raise ValueError(
                "`metrics` compare labels with predictions, but one of the two is missing. Use "
                "batches of `(x, y)`, and return the predictions from `compute_loss`."
            )
        for names, labels, output, weights in zip(
            self._per_output(predictions, metrics.names, "metrics"),
            self._per_output(predictions, y, "y"),
            tf.nest.flatten(predictions),
            self._per_output(predictions, sample_weight, "sample_weight"),
            strict=True,
        ):
            masks = [self.padding_mask(shard), mask_of(output)]
            for name in filter(None, tf.nest.flatten(names)):
                update = functools.partial(metrics.update, name, labels, weights, masks)
                chunks.update_metric(chunked, name, metrics.by_name[name], output, update)


def _matched(outputs: Nest, values: Nest, setting: str) -> list[Nest]:
    if not tf.nest.is_nested(outputs):
        return [values]
    entries = per_output(outputs, values, setting)
    keys = sorted(entries)  # The order of `tf.nest`.
    return [value for key in keys for value in _matched(outputs[key], entries[key], setting)]
