"""From a batch to its loss terms and metrics: what training and evaluation have in common."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Model, Nest
from orbitlite._compat import losses as keras_losses
from orbitlite._compat import models
from orbitlite._engine.objective import chunks
from orbitlite._engine.objective.chunks import Chunking, reduced
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy
from orbitlite._engine.objective.losses import Term, term_of
from orbitlite._engine.objective.metrics import Metrics
from orbitlite._engine.objective.outputs import for_each_output, unpacked
from orbitlite._engine.tracing import call_user_code
from orbitlite._input.shards import Shard, count_rows
from orbitlite._placement.placement import Placement

# Takes a batch and `training`. Returns the unreduced losses and the predictions, nested alike.
ComputeLoss = Callable[[Nest, bool], tuple[Nest, Nest]]


class Objective(abc.ABC):
    """What a Trainer lowers and an Evaluator measures. Either takes one in place of its `loss`.

    Attributes:
        own_loss: The user's override of `compute_loss`, if there is one.
        chunking: What runs the model, where the objective knows its losses.
        losses: Those losses.
        pieces: Into how many micro-batches the Trainer cuts each replica's batch.
    """

    own_loss: ComputeLoss | None = None
    chunking: Chunking | None = None
    losses: Sequence[object] = ()
    pieces = 1

    def __init__(self, placement: Placement) -> None:
        self._is_padded = placement.static_shapes

    @abc.abstractmethod
    def measure(self, shard: Shard, training: bool) -> list[Term]:
        """Runs the model, adds to the metrics, and returns all loss terms. Traced, on a replica."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Starts the metrics afresh for a loop. On the host."""

    @abc.abstractmethod
    def results(self) -> Mapping[str, Nest]:
        """Returns the value of each metric. On the host."""

    def metric_objects(self) -> Mapping[str, object]:
        """Returns the metric behind each of those results, as far as it is known."""
        return {}

    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        """The `ComputeLoss` that the user's override may call."""
        raise ValueError(f"A {type(self).__name__} has no `compute_loss`. Use its `measure`.")

    def use_own_loss(self, compute_loss: ComputeLoss) -> None:
        """Takes the user's override, or raises ValueError if that cannot work."""
        if self.chunking:
            raise ValueError(
                "`loss` is a ChunkedCrossentropy, which never holds the predictions that your "
                "`compute_loss` has to return. Drop the override: change batches in the dataset, "
                "and add other losses with `add_loss`. Or use SparseCategoricalCrossentropy."
            )
        self.own_loss = compute_loss

    def has_own_code(self) -> bool:
        """Whether the user's code computes a loss, which may then compare the rows of a batch."""
        named = (type(None), str, ChunkedCrossentropy)
        are_stock = (isinstance(one, named) or keras_losses.is_stock(one) for one in self.losses)
        return self.own_loss is not None or not all(are_stock)

    def real_rows(self, shard: Shard) -> tf.Tensor | None:
        """Returns a mask that leaves out the padding, if there can be any. Traced."""
        return tf.range(count_rows(shard.batch)) < shard.rows if self._is_padded else None


class ModelObjective(Objective):
    """A model with the `loss` and the `metrics` that a Trainer or an Evaluator was given."""

    def __init__(self, model: Model, loss: Nest, metrics: Metrics, placement: Placement) -> None:
        super().__init__(placement)
        remedy = "Use a loss object, such as `keras.losses.Huber()`, or a function of `(y, y_pred)`"
        for one in tf.nest.flatten(loss):
            is_loss = one is None or (callable(one) and not isinstance(one, type))
            require("loss", loss, is_loss, remedy)
        self._model = model
        self._loss = loss
        self._metrics = metrics
        self.losses = tf.nest.flatten(loss)
        self.chunking: Chunking = Chunking(model, self.losses, placement)

    def reset(self) -> None:
        self._metrics.reset()

    def results(self) -> Mapping[str, Nest]:
        return self._metrics.results()

    def metric_objects(self) -> Mapping[str, object]:
        return self._metrics.by_name()

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, batch: Nest, training: bool) -> tuple[Nest, Nest]:
        x, y, _ = unpacked(batch)
        if y is None or self._loss is None:
            raise ValueError(
                "The built-in objective needs a `loss`, and batches of `(x, y)` or `(x, y, "
                "sample_weight)`. For anything else, override `compute_loss`."
            )
        predictions, losses_of = self.chunking.call(x, training)
        losses = [
            None if loss is None else losses_of(loss, labels, output)
            for loss, labels, output in zip(
                self._each(predictions, self._loss, "loss"),
                self._each(predictions, y, "y"),
                tf.nest.flatten(predictions),
                strict=True,
            )
        ]
        return tf.nest.pack_sequence_as(predictions, losses), predictions

    def measure(self, shard: Shard, training: bool) -> list[Term]:
        result = call_user_code(self.own_loss or self.compute_loss, shard.batch, training)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"`compute_loss` returned {result!r}. Return `(unreduced losses, predictions)`; "
                "the predictions may be None if there are no metrics."
            )
        losses, predictions = result
        _, y, weights = unpacked(shard.batch)
        outputs, each = tf.nest.flatten(predictions), tf.nest.flatten(losses)
        if self._metrics:
            self._update_metrics(y, predictions, weights, shard, each)

        matches_outputs = len(each) == len(outputs) and predictions is not None
        like = predictions if matches_outputs else losses
        terms = [
            reduced(
                values,
                rows=shard.rows,
                weights=weight,
                masks=(self.real_rows(shard), keras_losses.mask_of(output)),
                divisor=keras_losses.divisor_of(loss),
                one_row_each=training and self.own_loss is None,
            )
            for values, output, weight, loss in zip(
                each,
                outputs if matches_outputs else [None] * len(each),
                self._each(like, weights, "sample_weight"),
                self._each(like, self._loss, "loss"),
                strict=True,
            )
            if values is not None
        ]
        added = [tf.reduce_sum(loss) for loss in models.added_losses(self._model)]
        return terms + [term_of(loss, shard.rows) for loss in added]

    def _update_metrics(
        self, y: Nest, predictions: Nest, weights: Nest, shard: Shard, losses: list[Nest]
    ) -> None:
        if y is None or predictions is None:
            raise ValueError(
                "`metrics` compare labels with predictions, but one of the two is missing. Use "
                "batches of `(x, y)`, and return the predictions from `compute_loss`."
            )
        for names, labels, output, weight in zip(
            self._each(predictions, self._metrics.names, "metrics"),
            self._each(predictions, y, "y"),
            tf.nest.flatten(predictions),
            self._each(predictions, weights, "sample_weight"),
            strict=True,
        ):
            masks = [self.real_rows(shard), keras_losses.mask_of(output)]
            for name in filter(None, tf.nest.flatten(names)):
                update = functools.partial(self._metrics.update, name, labels, weight, masks)
                chunks.feed(losses, name, self._metrics[name], output, update)

    def _each(self, outputs: Nest, values: Nest, setting: str) -> list[Nest]:
        return for_each_output(self._model, outputs, values, setting)
