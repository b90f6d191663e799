"""Computes a head, its loss, its metrics and their gradients, a chunk of tokens at a time.

A loss is a weighted sum over the tokens, whose weights are known before the head runs. So each
chunk is differentiated while its logits exist, and the backward pass only scales the results.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import layer_calls, models, tf_private
from orbitlite._compat import losses as keras_losses
from orbitlite._compat.variables import backing_variable
from orbitlite._engine.objective import heads, token_metrics
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy, labels_of
from orbitlite._engine.objective.heads import Head
from orbitlite._engine.objective.losses import Term, term_of
from orbitlite._engine.tracing import call_model, call_user_code
from orbitlite._graph import graphs
from orbitlite._placement.chunk_loop import Tensors
from orbitlite._placement.placement import Placement

Update: TypeAlias = Callable[[Nest, Nest], None]  # Takes a metric and the predictions.
# Takes a loss, labels and an output. Returns unreduced losses, or a `ChunkedOutput` for them.
LossesOf: TypeAlias = Callable[[object, Nest, Nest], Nest]

# Each chunk reads the kernel and adds to its gradient. At 256 tokens a step is a third slower.
_LEAST_TOKENS = 1024
_LEAST_LOGITS = 1 << 23


class Chunking:
    """Calls a model so that those of its `losses` that ask for chunks can have them."""

    def __init__(self, model: Model, losses: Iterable[object], placement: Placement) -> None:
        self._model = model
        self._placement = placement
        self._losses = [loss for loss in losses if isinstance(loss, ChunkedCrossentropy)]
        for loss in self._losses if models.is_built(model) else ():
            heads.candidates(model, loss.head)

    def __bool__(self) -> bool:
        return bool(self._losses)

    def call(self, x: Nest, training: bool) -> tuple[Nest, LossesOf]:
        """Returns the outputs, and what computes the losses of one."""
        if not self._losses or tf.executing_eagerly():  # Eagerly, the logits exist at once.
            return call_model(self._model, x, training), _whole
        if not models.is_built(self._model):  # Its `build` may make the head.
            call_model(self._model, x, training=False)
        layers = [h for loss in self._losses for h in heads.candidates(self._model, loss.head)]
        with heads.listening(layers) as calls:
            outputs = call_model(self._model, x, training)

        def in_chunks(given: object, labels: Nest, output: Nest) -> Nest:
            if not isinstance(loss := keras_losses.unwrapped(given), ChunkedCrossentropy):
                return _whole(given, labels, output)
            head = heads.maker_of(output, calls)
            if any(graphs.depends_on(a, head.logits) for a in models.added_losses(self._model)):
                raise ValueError(
                    f"The model adds a loss on the output of {head.call.layer.name!r}, which needs "
                    "the whole logits. Drop it, or use SparseCategoricalCrossentropy."
                )
            return ChunkedOutput(loss, labels, output, head, self._placement)

        return outputs, in_chunks


def _whole(loss: object, labels: Nest, output: Nest) -> Nest:
    return call_user_code(keras_losses.unreduced(loss, labels, output))


def reduced(losses: Nest, rows: tf.Tensor, **how: Nest) -> Term:
    """Is `term_of`, for whatever a `LossesOf` has returned."""
    reduce: Callable[[Nest], Term] = functools.partial(term_of, rows=rows, **how)
    return losses.term(reduce) if isinstance(losses, ChunkedOutput) else reduce(losses)


def feed(losses: Sequence[Nest], name: str, metric: object, output: Nest, update: Update) -> None:
    """Updates a metric with an output. If one of `losses` has it in chunks, `reduced` will."""
    for chunked in losses:
        if isinstance(chunked, ChunkedOutput) and chunked.output is output:
            return chunked.feed(name, metric, update)
    return update(metric, output)


class _Reader(NamedTuple):
    """A metric that waits for its value at each token."""

    name: str
    metric: object
    function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    update: Update


class ChunkedOutput:
    """One output of one batch, whose logits are not to be read. Traced, on a replica."""

    def __init__(
        self,
        loss: ChunkedCrossentropy,
        y_true: Nest,
        output: tf.Tensor,
        head: Head,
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
        self._readers: list[_Reader] = []

    def feed(self, name: str, metric: object, update: Update) -> None:
        """Has `term` call `update(metric, y_pred)`, with stand-ins that give the true values."""
        if (function := token_metrics.function_of(metric)) is None:
            raise _needs_whole_logits(name)
        self._readers.append(_Reader(name, metric, function, update))

    def term(self, reduce: Callable[[tf.Tensor], Term]) -> Term:
        """Returns what `reduce` makes of the loss of each token, and updates the metrics."""
        zeros = layer_calls.masked(tf.zeros_like(self._labels, self._dtype), self._mask)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(zeros)
            term = reduce(zeros)
        weights = tape.gradient(term.total, zeros)
        # With weights of at most 1, float16 neither overflows nor loses the small probabilities.
        unit = tf.reduce_max(tf.abs(weights))
        head, variables = self._head, map(backing_variable, self._head.variables)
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

        stand_in = layer_calls.masked(
            tf.stack([zeros, zeros], axis=-1), keras_losses.mask_of(self.output)
        )
        for reader, values in zip(self._readers, joined[len(inputs) :], strict=True):
            with token_metrics.answering(reader.metric, values) as metric:
                reader.update(metric, stand_in)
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
        for reader in self._readers:
            values = tf.convert_to_tensor(call_user_code(reader.function, labels, logits))
            if values.shape.rank != labels.shape.rank:
                raise _needs_whole_logits(reader.name)
            joined.append(values)
        return joined, [total, *map(tf.convert_to_tensor, found[len(inputs) :])]


def _needs_whole_logits(name: str) -> ValueError:
    return ValueError(
        f"The metric {name!r} needs the whole logits, which ChunkedCrossentropy never holds. Use "
        "one that is a mean of a value for each token, as accuracy and cross-entropy are: a "
        "`MeanMetricWrapper`, or a function. keras-hub's `Perplexity` works too."
    )
