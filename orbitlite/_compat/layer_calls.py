"""Intercepts the calls of Keras layers, and reads the masks and logits attached to tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import patched

_MASK_READERS = {
    "keras": ("keras.src.backend.common.masking", "get_keras_mask"),
    "tf_keras": ("tf_keras.src.utils.losses_utils", "get_mask"),
}


class Call(NamedTuple):
    """One intercepted call of a layer. `run` calls the layer's own method with these arguments."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run: Callable[[], Any]


def intercepting(
    layer: Any, handle: Callable[[Call], Any]
) -> contextlib.AbstractContextManager[None]:
    """Context manager that routes the layer's `call` to `handle`. Its `__call__` still runs."""
    is_quantized = flavour_of(layer) is Flavour.KERAS_3 and layer.quantization_mode is not None
    name = "quantized_call" if is_quantized else "call"
    own = getattr(layer, name)
    # tf_keras converts a `call` of the user's wherever it runs, and must not convert ours instead.
    status = tf.__internal__.autograph.control_status_ctx

    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_converted = flavour_of(layer) is Flavour.TF_KERAS
        method = tf.__internal__.autograph.tf_convert(own, status()) if is_converted else own
        return handle(Call(layer, args, kwargs, lambda: method(*args, **kwargs)))

    call.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph calls it as it is.
    return patched(layer, **{name: call})


def inner_layers(layer: Any) -> list[Any]:
    """Returns the direct sublayers of `layer`, in order, leaving out metrics."""
    inner = layer._flatten_layers(include_self=False, recursive=False)
    return [one for one in inner if not is_keras(one, "metrics.Metric")]


def marked_like(tensor: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, with the mask and the logits that Keras has attached to `other`."""
    return marked(tensor, marks_of(other))


def marks_of(tensor: Any) -> dict[str, tf.Tensor]:
    """Returns a layer's mask, and the logits behind a softmax, which losses prefer to it."""
    found = {
        "_keras_mask": mask_of(tensor),
        "_keras_logits": getattr(tensor, "_keras_logits", None),
    }
    return {name: mark for name, mark in found.items() if mark is not None}


def marked(tensor: tf.Tensor, marks: Mapping[str, tf.Tensor]) -> tf.Tensor:
    for name, mark in marks.items():
        setattr(tensor, name, mark)
    return tensor


def masked(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def mask_of(tensor: Any) -> tf.Tensor | None:
    """Returns the Keras mask that a layer or a loss attached to `tensor`, or None."""
    # A tensor has no flavour. But only a Keras that is imported can have attached anything.
    for package, (module, name) in _MASK_READERS.items():
        read = getattr(sys.modules[module], name) if package in sys.modules else None
        if read and (mask := read(tensor)) is not None:
            return mask
    return None


def to_float32(predictions: tf.Tensor) -> tf.Tensor:
    """Casts `predictions` to float32, and with them the logits that a softmax has attached."""
    widened = tf.cast(predictions, tf.float32)
    if (logits := getattr(predictions, "_keras_logits", None)) is not None:
        widened._keras_logits = tf.cast(logits, tf.float32)
    return widened
