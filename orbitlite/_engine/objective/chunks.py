"""Computes a head, its loss, its metrics and their gradients, a chunk of tokens at a time.

A loss is a weighted sum over the tokens, whose weights are known before the head runs. So each
chunk is differentiated while its logits exist, and the backward pass only scales the results.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import metrics, models, tf_private
from orbitlite._compat.detect import is_keras
from orbitlite._compat.layer_calls import mask_of, masked
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.objective import heads, loss_functions
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy, labels_of
from orbitlite._engine.objective.heads import HeadCall
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.tracing import call_model, call_user_code
from orbitlite._graph import graphs
from orbitlite._placement.chunk_loop import Tensors
from orbitlite._placement.placement import Placement

UpdateMetric: TypeAlias = Callable[[Nest, Nest], None]  # Takes a metric and the predictions.

# Each chunk reads the kernel and adds to its gradient. At 256 tokens a step is a third slower.
_LEAST_TOKENS = 1024
_LEAST_LOGITS = 1 << 23


class ChunkedModel:
    """Calls a model, and records the calls of its head for the losses that are computed in chunks.

    Attributes:
        losses: The model's losses that are a `ChunkedCrossentropy`.
    """

    def __init__(self, model: Model, losses: Iterable[object], placement: Placement) -> None:
        self._model, self._placement = model, placement
        self.losses = [loss for loss in losses if isinstance(loss, ChunkedCrossentropy)]
        for loss in self.losses if models.is_built(model) else ():
            heads.candidates(model, loss.head)

    def __call__(self, x: Nest, training: bool) -> tuple[Nest, list[HeadCall] | None]:
        """Returns the predictions, and the calls of the possible heads or None for no chunks."""
        if not self.losses or tf.executing_eagerly():  # Eagerly, the logits exist at once.
            return call_model(self._model, x, training), None
        if not models.is_built(self._model):  # Its `build` may create the head.
            call_model(self._model, x, training=False)
        layers = [h for loss in self.losses for h in heads.candidates(self._model, loss.head)]
        with heads.recording(layers) as calls:
            return call_model(self._model, x, training), calls

    def losses_of(
        self, loss: object, labels: Nest, output: Nest, head_calls: Sequence[HeadCall] | None
    ) -> Nest:
        """Returns the unreduced losses of one output, or a `ChunkedOutput` that computes them."""
        inner = loss_functions.unwrapped(loss)
        if head_calls is None or not isinstance(inner, ChunkedCrossentropy):
            return loss_functions.unreduced(loss, labels, output)
        head = heads.producer_of(output, head_calls)
        if any(graphs.depends_on(a, head.logits) for a in models.added_losses(self._model)):
            raise ValueError(
                f"The model adds a loss on the output of {head.call.layer.name!r}, which needs "
                "the whole logits. Drop it, or use SparseCategoricalCrossentropy."
            )
        return ChunkedOutput(inner, labels, output, head, self._placement)


def update_metric(
    chunked: Sequence["ChunkedOutput"], name: str, metric: Nest, output: Nest, update: UpdateMetric
) -> None:
    """Calls `update(metric, output)`: at once, or for a chunked output when its loss is reduced."""
    for one in chunked:
        if one.output is output:
            return one.metrics.append(_TokenMetric(name, metric, update))
    return update(metric, output)


class _TokenMetric:
    """A metric in two parts: its value for each token, and the running mean of those values.

    Raises:
        ValueError: If `metric` is neither a function nor the mean of one.
    """

    def __init__(self, name: str, metric: Nest, update: UpdateMetric) -> None:
        self._name, self._metric, self._update = name, metric, update
        self._slot = metrics.function_slot(metric)
        if self._slot is None and is_keras(metric, "metrics.Metric"):
            raise self._needs_whole_logits()

    def per_token(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Returns the metric's value for each token of one chunk."""
        function = self._metric
        if slot := self._slot:
            function = functools.partial(getattr(slot.owner, slot.name), **slot.kwargs)
            labels = tf.cast(labels, self._metric.dtype)
        values = tf.convert_to_tensor(call_user_code(function, labels, logits))
        if values.shape.rank != labels.shape.rank:
            raise self._needs_whole_logits()
        return values

    def update(self, values: tf.Tensor, placeholder: tf.Tensor) -> None:
        """Updates the metric with the per-token `values`. `placeholder` stands for the logits."""

        @tf.autograph.experimental.do_not_convert
        def precomputed(*_: Nest, **__: Nest) -> tf.Tensor:
            return values

        if self._slot is None:
            return self._update(precomputed, placeholder)
        with patched(self._slot.owner, **{self._slot.name: precomputed}):
            return self._update(self._metric, placeholder)

    def _needs_whole_logits(self) -> ValueError:
        return ValueError(
            f"The metric {self._name!r} needs the whole logits, which ChunkedCrossentropy never "
            "holds. Use one that is a mean of a value for each token, as accuracy and "
            "cross-entropy are: a `MeanMetricWrapper`, or a function. keras-hub's `Perplexity` "
            "works too."
        )


class ChunkedOutput:
    """One output of one batch, whose logits exist only a chunk at a time. Traced, on a replica."""

    def __init__(
        self,
        loss: ChunkedCrossentropy,
        y_true: Nest,
        output: tf.Tensor,
        head: HeadCall,
        placement: Placement,
    ) -> None:
        self.output = output
        self._loss = loss
        self._head = head
        self._placement = placement
        labels, self._mask = labels_of(loss, y_true, output.shape)
        sizes = enumerate(labels.shape)
        self._shape = [tf.shape(labels)[axis] if size is None else size for axis, size in sizes]
        self._labels = tf.reshape(y_true, self._shape)
        self._dtype = tf.float64 if output.dtype == tf.float64 else tf.float32
        self.metrics: list[_TokenMetric] = []  # Updated by `to_loss_term`.

    def to_loss_term(self, reduce: Callable[[tf.Tensor], Term]) -> Term:
        """Returns `reduce(per-token losses)`, computed in chunks, and updates the metrics."""
        zeros = masked(tf.zeros_like(self._labels, self._dtype), self._mask)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(zeros)
            term = reduce(zeros)
        weights = tape.gradient(term.total, zeros)
        # With weights of at most 1, float16 neither overflows nor loses the small probabilities.
        unit = tf.reduce_max(tf.abs(weights))
        head = self._head
        variables = map(backing_variable, variables_of(head.call.layer))
        trained = [v for v in variables if tf_private.is_watched(v.handle)]
        inputs = [head.hidden] if tf_private.is_watched(head.hidden) else []
        joined, sums = self._placement.chunk_loop.run(
            functools.partial(self._on_chunk, bool(inputs), trained),
            [head.hidden, self._labels, tf.math.divide_no_nan(weights, unit)],
            [tf.zeros([], self._dtype), *(tf.zeros(v.shape, v.dtype) for v in trained)],
            self._shape,
            self._loss.chunk_size or max(_LEAST_TOKENS, _LEAST_LOGITS // self.output.shape[-1]),
        )

        def gradients(upstream: tf.Tensor) -> Tensors:
            found = [*joined[: len(inputs)], *sums[1:]]
            like = [*inputs, *trained]
            scaled = [g * tf.cast(upstream * unit, g.dtype) for g in found]
            return [tf.cast(g, source.dtype) for g, source in zip(scaled, like, strict=True)]

        placeholder = masked(tf.stack([zeros, zeros], axis=-1), mask_of(self.output))
        for metric, values in zip(self.metrics, joined[len(inputs) :], strict=True):
            metric.update(values, placeholder)
        sources = [*inputs, *(variable.handle for variable in trained)]
        return term._replace(total=tf_private.with_gradients(sums[0] * unit, sources, gradients))

    def _on_chunk(
        self,
        has_input_gradient: bool,
        trained: Sequence[tf.Variable],
        hidden: tf.Tensor,
        labels: tf.Tensor,
        weights: tf.Tensor,
    ) -> tuple[Tensors, Tensors]:
        inputs = [hidden] if has_input_gradient else []
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([*inputs, *trained])
            logits = tf.cast(self._head(hidden), self._dtype)
            total = tf.reduce_sum(tf.math.multiply_no_nan(self._loss(labels, logits), weights))
        found = tape.gradient(total, [*inputs, *trained], unconnected_gradients="zero")
        joined = [tf.cast(gradient, self._dtype) for gradient in found[: len(inputs)]]
        joined += [metric.per_token(labels, logits) for metric in self.metrics]
        return joined, [total, *map(tf.convert_to_tensor, found[len(inputs) :])]
