"""Finds the call of the layer that makes a model's logits, so that it can be repeated in chunks.

The model is traced whole, head included. Nothing reads those logits, so they are never computed.
"""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import layer_calls, models
from orbitlite._compat.detect import is_keras
from orbitlite._compat.layer_calls import Call
from orbitlite._engine.tracing import call_user_code
from orbitlite._graph import graphs

_SAME_VALUES = ("Identity", "Cast", "EnsureShape")
_REMEDY = (
    "Let the model end in a Dense layer without an activation or in a tied embedding, or pass as "
    "`head` a layer that makes the logits from each position by itself."
)


class HeadCall(NamedTuple):
    """One call of a layer that may be the model's head, with its input and its output."""

    call: Call
    hidden: tf.Tensor
    logits: tf.Tensor

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        """Calls the layer again, with the same arguments but on `hidden`."""
        layer, (_, *args), kwargs, _ = self.call
        kwargs = {name: value for name, value in kwargs.items() if name != "mask"}
        return call_user_code(lambda: layer(hidden, *args, **kwargs))


def candidates(model: Model, head: Model | str | None) -> list[Model]:
    """Returns the layers that may be the head, or raises ValueError if there is none."""
    layers = models.all_layers(model)
    named = (layer for layer in layers if layer is head or layer.name == head)
    if not (found := list(filter(_can_be_a_head, layers) if head is None else named)):
        raise ValueError(f"`head` is {head!r}, and the model has no such layer. {_REMEDY}")
    return found


def _can_be_a_head(layer: Any) -> bool:
    """Whether `layer` is of a kind that makes logits from each position by itself."""
    if is_keras(layer, "layers.Embedding"):
        return "reverse" in inspect.signature(type(layer).call).parameters
    return is_keras(layer, "layers.Dense") or is_keras(layer, "layers.EinsumDense")


@contextlib.contextmanager
def recording(layers: Sequence[Model]) -> Iterator[list[HeadCall]]:
    """Yields a list, to which each call of one of `layers` is appended."""
    heads: list[HeadCall] = []

    def record(call: Call) -> Nest:
        output = call.run()
        if call.args and isinstance(call.args[0], tf.Tensor) and isinstance(output, tf.Tensor):
            heads.append(HeadCall(call, call.args[0], output))
        return output

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer_calls.intercepting(layer, record))
        yield heads


def producer_of(output: tf.Tensor, heads: Sequence[HeadCall], model: Model) -> HeadCall:
    """Returns the call among `heads` that produced `output`, or raises ValueError."""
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
