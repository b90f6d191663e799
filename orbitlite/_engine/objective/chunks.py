"""Computes a head, its loss, its metrics and their gradients, a chunk of tokens at a time.

The head is the layer that makes the logits. The model is traced whole, head included, and the
head's call is recorded to be repeated. Nothing reads the whole logits, so they are never computed.

A loss is a weighted sum over the tokens, whose weights are known before the head runs. So each
chunk is differentiated while its logits exist, and the backward pass only scales the results.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Model, Nest
from orbitlite._compat import metrics, models, tf_private
from orbitlite._compat.detect import is_keras
from orbitlite._compat.layer_calls import Call, intercepting, mask_of, masked
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy, labels_of
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.tracing import call_user_code
from orbitlite._graph import graphs
from orbitlite._placement.chunk_loop import Tensors
from orbitlite._placement.placement import Placement

UpdateMetric: TypeAlias = Callable[[Nest, Nest], None]  # Takes a metric and the predictions.

# Each chunk reads the kernel and adds to its gradient. At 256 tokens a step is a third slower.
_LEAST_TOKENS = 1024
_LEAST_LOGITS = 1 << 23
_SAME_VALUES = ("Identity", "Cast", "EnsureShape")
_REMEDY = (
    "Let the model end in a Dense layer without an activation or in a tied embedding, or pass as "
    "`head` a layer that makes the logits from each position by itself."
)


class HeadCall(NamedTuple):
    """One recorded call of a layer that may produce the logits, with its input and its output."""

    call: Call
    hidden: tf.Tensor
    logits: tf.Tensor

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        """Calls the layer again, with the same arguments but on `hidden`."""
        layer, (_, *args), kwargs, _ = self.call
        kwargs = {name: value for name, value in kwargs.items() if name != "mask"}
        return call_user_code(lambda: layer(hidden, *args, **kwargs))

    def parameters(self) -> tuple[list[tf.Variable], Tensors]:
        """Returns the variables, and the tensors besides `hidden`, whose gradients a tape wants.

        A trace finds them, as they may be arguments, or come from a closure or another layer.
        """
        layer, (*positions, width) = self.call.layer, self.hidden.shape
        one_token = tf.TensorSpec([1] * len(positions) + [width], self.hidden.dtype)
        traced = graph_function(lambda x: self(x)).get_concrete_function(one_token)
        used = [*map(backing_variable, variables_of(layer)), *traced.variables]
        by_handle = {id(variable.handle): variable for variable in reversed(used)}
        variables = [v for v in reversed(by_handle.values()) if tf_private.is_watched(v.handle)]
        others = [t for t in traced.captured_inputs if id(t) not in by_handle]
        tensors = [t for t in others if tf.is_symbolic_tensor(t) and tf_private.is_watched(t)]
        logits = traced.structured_outputs.shape
        if (tensors and logits[:-1].num_elements() != 1) or tf.resource in (
            t.dtype for t in tensors
        ):
            raise ValueError(
                f"The head {layer.name!r} uses {[tensor.name for tensor in tensors]} besides its "
                f"input, and turns one position into the shape {logits}, so it cannot be computed "
                f"in chunks. {_REMEDY}"
            )
        return variables, tensors


def possible_heads(model: Model, head: Model | str | None) -> list[Model]:
    """Returns the logits layer that `head` names, or all candidates if None. Raises if none."""
    layers = models.all_layers(model)
    named = (layer for layer in layers if layer is head or layer.name == head)
    if not (found := list(filter(_can_be_a_head, layers) if head is None else named)):
        raise ValueError(f"`head` is {head!r}, and the model has no such layer. {_REMEDY}")
    return found


def _can_be_a_head(layer: Any) -> bool:
    """Whether `layer` is a Dense, an EinsumDense or an embedding that can run in reverse."""
    if is_keras(layer, "layers.Embedding"):
        return "reverse" in inspect.signature(type(layer).call).parameters
    return is_keras(layer, "layers.Dense") or is_keras(layer, "layers.EinsumDense")


@contextlib.contextmanager
def recording_calls(layers: Sequence[Model]) -> Iterator[list[HeadCall]]:
    """Context manager that yields a list, to which each call of one of `layers` is appended."""
    heads: list[HeadCall] = []

    def record(call: Call) -> Nest:
        output = call.run()
        if call.args and isinstance(call.args[0], tf.Tensor) and isinstance(output, tf.Tensor):
            heads.append(HeadCall(call, call.args[0], output))
        return output

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(intercepting(layer, record))
        yield heads


def head_of(output: tf.Tensor, heads: Sequence[HeadCall], model: Model) -> HeadCall:
    """Returns the layer call in `heads` that made the logits `output`. Raises if not chunkable."""
    by_logits, tensor = {head.logits.ref(): head for head in heads}, output
    head = by_logits.get(tensor.ref())
    while tensor.op.type in _SAME_VALUES:
        tensor = tensor.op.inputs[0]
        head = head or by_logits.get(tensor.ref())
    if head is None or tensor.op.type == "Softmax":
        raise ValueError(
            f"ChunkedCrossentropy needs logits that come straight from the head, but the model's "
            f"output comes from the op {tensor.op.name!r}. {_REMEDY}"
        )
    hidden, logits = head.hidden.shape, head.logits.shape
    if not (hidden.rank and hidden[-1] and hidden[:-1].is_compatible_with(logits[:-1])):
        raise ValueError(
            f"The head {head.call.layer.name!r} turns the shape {hidden} into {logits}, so it "
            f"cannot be computed in chunks. {_REMEDY}"
        )
    if any(graphs.depends_on(loss, head.logits) for loss in models.added_losses(model)):
        raise ValueError(
            f"The model adds a loss on the output of {head.call.layer.name!r}, which needs the "
            "whole logits. Drop it, or use SparseCategoricalCrossentropy."
        )
    return head


def update_metric(
    chunked: Sequence["ChunkedOutput"], name: str, metric: Nest, output: Nest, update: UpdateMetric
) -> None:
    """Calls `update(metric, output)`, or defers that to the chunk loop for a `chunked` output."""
    for one in chunked:
        if one.output is output:
            return one.metrics.append(_TokenMetric(name, metric, update))
    return update(metric, output)


class _TokenMetric:
    """Splits a metric into per-token values, computed chunk by chunk, and their running mean."""

    def __init__(self, name: str, metric: Nest, update: UpdateMetric) -> None:
        self._name, self._metric, self._update = name, metric, update
        self._slot = metrics.function_slot(metric)
        if self._slot is None and is_keras(metric, "metrics.Metric"):
            raise self._needs_whole_logits()

    def per_token(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        function = self._metric
        if self._slot:
            owner, name, keywords = self._slot
            function = functools.partial(getattr(owner, name), **keywords)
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
        owner, name, _ = self._slot
        with patched(owner, **{name: precomputed}):
            return self._update(self._metric, placeholder)

    def _needs_whole_logits(self) -> ValueError:
        return ValueError(
            f"The metric {self._name!r} needs the whole logits, which ChunkedCrossentropy never "
            "holds. Use one that is a mean of a value for each token, as accuracy and "
            "cross-entropy are: a `MeanMetricWrapper`, or a function. keras-hub's `Perplexity` "
            "works too."
        )


@dataclasses.dataclass(eq=False)
class ChunkedOutput:
    """A model output whose logits, loss and metrics are computed a chunk of tokens at a time."""

    loss: ChunkedCrossentropy
    y_true: Nest
    output: tf.Tensor
    head: HeadCall
    placement: Placement

    def __post_init__(self) -> None:
        labels, self._mask = labels_of(self.y_true, self.output.shape, self.loss.ignore_class)
        sizes = enumerate(labels.shape)
        self._shape = [tf.shape(labels)[axis] if size is None else size for axis, size in sizes]
        self._labels = tf.reshape(self.y_true, self._shape)
        self._dtype = tf.float64 if self.output.dtype == tf.float64 else tf.float32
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
        hidden = self.head.hidden
        variables, tensors = self.head.parameters()
        trained = [*variables, *tensors]
        totals = [tf.zeros(variable.shape, variable.dtype) for variable in variables]
        totals += [tf.zeros_like(tensor, self._dtype) for tensor in tensors]
        inputs = [hidden] if tf_private.is_watched(hidden) else []

        def on_chunk(x: tf.Tensor, labels: tf.Tensor, scale: tf.Tensor) -> tuple[Tensors, Tensors]:
            sources = [x, *trained] if inputs else trained
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                logits = tf.cast(self.head(x), self._dtype)
                losses = self.loss.per_position(labels, logits)
                total = tf.reduce_sum(tf.math.multiply_no_nan(losses, scale))
            found = tape.gradient(total, sources, unconnected_gradients="zero")
            by_token = [tf.cast(gradient, self._dtype) for gradient in found[: len(inputs)]]
            by_token += [metric.per_token(labels, logits) for metric in self.metrics]
            pairs = zip(map(tf.convert_to_tensor, found[len(inputs) :]), totals, strict=True)
            return by_token, [total, *(tf.cast(gradient, like.dtype) for gradient, like in pairs)]

        joined, sums = self.placement.chunk_loop.run(
            on_chunk,
            [hidden, self._labels, tf.math.divide_no_nan(weights, unit)],
            [tf.zeros([], self._dtype), *totals],
            self._shape,
            self.loss.chunk_size or max(_LEAST_TOKENS, _LEAST_LOGITS // self.output.shape[-1]),
        )

        def gradients(upstream: tf.Tensor) -> Tensors:
            found = [*joined[: len(inputs)], *sums[1:]]
            like = [*inputs, *trained]
            scaled = [g * tf.cast(upstream * unit, g.dtype) for g in found]
            return [tf.cast(g, source.dtype) for g, source in zip(scaled, like, strict=True)]

        placeholder = masked(tf.stack([zeros, zeros], axis=-1), mask_of(self.output))
        for metric, values in zip(self.metrics, joined[len(inputs) :], strict=True):
            metric.update(values, placeholder)
        sources = [*inputs, *(variable.handle for variable in variables), *tensors]
        return term._replace(total=tf_private.with_gradients(sums[0] * unit, sources, gradients))
