"""Reads what Keras attaches to a tensor for its losses: a mask, and a softmax's logits."""

import sys
from typing import Any

import tensorflow as tf

_MASK_READERS = {
    "keras": ("keras.src.backend.common.masking", "get_keras_mask"),
    "tf_keras": ("tf_keras.src.utils.losses_utils", "get_mask"),
}


def mask_of(tensor: Any) -> tf.Tensor | None:
    """Returns the mask that a layer or a loss attached to its result, as its own Keras reads it."""
    # A tensor has no flavour. But only a Keras that is imported can have attached anything.
    for package, (module, name) in _MASK_READERS.items():
        if package in sys.modules:
            mask = getattr(sys.modules[module], name)(tensor)
            if mask is not None:
                return mask
    return None


def to_float32(predictions: tf.Tensor) -> tf.Tensor:
    """Casts `predictions` to float32, and keeps the logits that are attached to them."""
    widened = tf.cast(predictions, tf.float32)
    # A softmax attaches its logits, from which cross-entropy is computed without underflow.
    if (logits := getattr(predictions, "_keras_logits", None)) is not None:
        widened._keras_logits = tf.cast(logits, tf.float32)
    return widened
