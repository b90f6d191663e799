"""Computes losses as Keras does, but keeps sum and divisor apart, so that batches add up."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.layer_calls import mask_of, to_float32
from orbitlite._engine.tracing import call_user_code

Masks: TypeAlias = Sequence[tf.Tensor | None]  # Each tells which elements count, by leading axes.


class Term(NamedTuple):
    """One loss over some examples, as a weighted sum and a divisor."""

    total: tf.Tensor
    divisor: tf.Tensor | None  # None for a plain sum.
    by_rows: bool = False  # Whether `divisor` is the number of examples, which terms can share.
    was_scalar: bool = False  # Whether the loss returned a scalar, and not one for each example.


def divided(total: tf.Tensor, count: tf.Tensor | None) -> tf.Tensor:
    """Returns `total / count`: 0 if `count` is 0, and `total` if `count` is None."""
    return total if count is None else tf.math.divide_no_nan(total, tf.cast(count, total.dtype))


def is_stock_loss(loss: Any) -> bool:
    """Whether `loss` is one of Keras's built-in losses, which return one row for each example."""
    while is_keras(loss, "losses.Loss") and hasattr(loss, "fn"):
        if not compiled.is_stock(type(loss).call):
            return False
        loss = loss.fn
    return compiled.is_stock(loss)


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
        y_true, y_pred = tf.nest.map_structure(
            lambda y: y if y.dtype in (loss.dtype, tf.string) else tf.cast(y, loss.dtype),
            (y_true, y_pred),
        )
    return call_user_code(loss.call, y_true, y_pred)


def to_loss_term(
    losses: Nest,
    rows: tf.Tensor,
    *,
    weights: tf.Tensor | None = None,
    masks: Masks = (),
    reduction: str | None = None,
    one_row_each: bool = False,
    is_sum: bool = False,
) -> Term:
    """Masks, weights and reduces one array of losses to a `Term`.

    Args:
        losses: Unreduced losses. A scalar counts as the mean over the examples, unless `is_sum`.
        rows: The number of real examples.
        weights: Sample weights for the leading axes of `losses`.
        reduction: A Keras loss's `reduction`. By default, the divisor is the number of losses.
        one_row_each: Whether the first axis of `losses` is known to be that of the examples.
    """
    masks = [mask for mask in (*masks, mask_of(losses)) if _fits(mask, losses)]
    losses = losses if isinstance(losses, tf.RaggedTensor) else tf.convert_to_tensor(losses)
    losses = losses if losses.dtype == tf.float64 else tf.cast(losses, tf.float32)
    examples = tf.cast(rows, losses.dtype)
    if losses.shape.rank == 0:
        if weights is not None:
            raise ValueError(
                "The loss returned a scalar, so the batch's sample weights cannot be applied. "
                "Return one loss for each example."
            )
        if is_sum:
            return Term(losses, None, was_scalar=True)
        return Term(tf.math.multiply_no_nan(losses, examples), examples, True, was_scalar=True)

    if masks:
        counted = combined_weights(losses, None, masks)
        losses = tf.where(counted > 0, losses, tf.zeros_like(losses))
        # Where the mask alone can tell, a count needs no forward pass.
        rank = losses.shape.rank
        is_full = rank is not None and counted.shape.rank == rank and 1 not in counted.shape
        count = tf.reduce_sum(counted if is_full else counted * tf.ones_like(losses))
    else:
        count = tf.cast(tf.size(losses), losses.dtype)
    weighted = losses if weights is None else losses * combined_weights(losses, weights, ())
    total = tf.reduce_sum(weighted)

    if reduction == "sum":
        return Term(total, None)
    if reduction == "mean_with_sample_weight" and weights is not None:
        return Term(total, tf.reduce_sum(combined_weights(losses, weights, masks)))
    if one_row_each and not masks and losses.shape[1:].is_fully_defined():
        return Term(total * divided(examples, count), examples, by_rows=True)
    return Term(total, count)


def combined_weights(values: tf.Tensor, weights: tf.Tensor | None, masks: Masks) -> tf.Tensor:
    """Multiplies weights and masks into one array that broadcasts against `values`, or None."""
    product = None
    for factor in (weights, *masks):
        if factor is not None:
            factor = _with_rank(tf.cast(factor, values.dtype), values)
            product = factor if product is None else product * factor
    return product


def metric_weights(weights: Nest, masks: Masks) -> tf.Tensor | None:
    """Multiplies sample weights and masks into a metric's `sample_weight`, or returns None."""
    if not (factors := [factor for factor in (weights, *masks) if factor is not None]):
        return None
    widest = tf.cast(max(factors, key=lambda factor: factor.shape.rank or 0), tf.float32)
    return widest if len(factors) == 1 else combined_weights(widest, weights, masks)


def _fits(mask: tf.Tensor, losses: Nest) -> bool:
    """Whether `mask` can apply to `losses`, by rank: a per-token mask can't to per-row losses."""
    rank = getattr(getattr(losses, "shape", None), "rank", 0)
    return mask is not None and (rank is None or (mask.shape.rank or 0) <= rank)


def _with_rank(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    if weights.shape.rank is None or values.shape.rank is None:
        return weights
    while weights.shape.rank > values.shape.rank and weights.shape[-1] == 1:
        weights = tf.squeeze(weights, -1)
    if weights.shape.rank > values.shape.rank:
        raise ValueError(
            f"Sample weights of shape {weights.shape} do not fit losses of shape {values.shape}. "
            "Give one weight for each example, or for each loss."
        )
    return weights[(..., *[None] * (values.shape.rank - weights.shape.rank))]
