"""Takes Keras losses apart, so that the engine can reduce them over all replicas."""

from typing import Any

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.layer_calls import to_float32
from orbitlite._engine.objective.losses import Divisor
from orbitlite._engine.tracing import call_user_code


def divisor_of(loss: Any) -> Divisor:
    """Returns what the weighted sum of `loss` is divided by, according to its `reduction`."""
    reduction = loss.reduction if is_keras(loss, "losses.Loss") else None
    if reduction == "mean_with_sample_weight":
        return "weights"
    return "none" if reduction == "sum" else "elements"


def is_stock(loss: Any) -> bool:
    """Whether Keras's own code computes `loss`, which then returns a row for each example."""
    while is_keras(loss, "losses.Loss") and hasattr(loss, "fn"):
        if not compiled.is_stock(type(loss).call):
            return False
        loss = loss.fn
    return compiled.is_stock(loss)


def unwrapped(loss: Any) -> Any:
    """Returns the function that `compile` has wrapped in a loss object, or else `loss` itself."""
    return getattr(loss, "fn", loss) if is_keras(loss, "losses.Loss") else loss


def unreduced(loss: Any, y_true: Nest, y_pred: Nest) -> Nest:
    """Calls a Keras loss without its reduction, or a function, after the casts that Keras makes."""
    if isinstance(y_pred, tf.Tensor) and y_pred.dtype in (tf.float16, tf.bfloat16):
        y_pred = to_float32(y_pred)
    if isinstance(y_true, tf.Tensor) and isinstance(y_pred, tf.Tensor):
        if y_true.shape.rank == 1 and y_pred.shape.rank == 2 and y_pred.shape[1] == 1:
            y_true = y_true[:, None]  # Left alone, the two would broadcast to a square.
        if y_true.dtype.is_floating and y_pred.dtype.is_floating:
            y_true = tf.cast(y_true, y_pred.dtype)
    if not is_keras(loss, "losses.Loss"):
        return call_user_code(loss, y_true, y_pred)
    if flavour_of(loss) is Flavour.KERAS_3:
        y_true, y_pred = (_in_dtype(y, loss.dtype) for y in (y_true, y_pred))
    return call_user_code(loss.call, y_true, y_pred)


def _in_dtype(values: Nest, dtype: str) -> Nest:
    return tf.nest.map_structure(
        lambda value: value if value.dtype in (dtype, tf.string) else tf.cast(value, dtype), values
    )
