"""Reduces losses as Keras does, but keeps sum and divisor apart, so that batches can be added."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat.layer_calls import mask_of

# What a weighted sum of losses is divided by: their number, the sum of their weights, or nothing.
Divisor = Literal["elements", "weights", "none"]


class Term(NamedTuple):
    """One loss over some examples, as a sum and a divisor.

    Attributes:
        total: The weighted sum.
        divisor: What to divide `total` by, or None for a plain sum.
        by_rows: Whether `divisor` is the number of examples, which terms can share.
        was_scalar: Whether the loss returned a scalar, assumed to be a mean over the examples.
    """

    total: tf.Tensor
    divisor: tf.Tensor | None
    by_rows: bool = False
    was_scalar: bool = False


def divided(total: tf.Tensor, count: tf.Tensor | None) -> tf.Tensor:
    """Returns `total / count`, which is 0 for a count of 0."""
    return total if count is None else tf.math.divide_no_nan(total, tf.cast(count, total.dtype))


def to_loss_term(
    losses: Nest,
    rows: tf.Tensor,
    *,
    weights: tf.Tensor | None = None,
    masks: Sequence[tf.Tensor | None] = (),
    divisor: Divisor = "elements",
    one_row_each: bool = False,
) -> Term:
    """Masks, weights and reduces one array of losses to a `Term`.

    Args:
        losses: Unreduced losses. A scalar counts as the mean over the examples.
        rows: The number of real examples.
        weights: Sample weights for the leading axes of `losses`.
        masks: Each tells which elements count, again by the leading axes.
        divisor: What the weighted sum is to be divided by.
        one_row_each: Whether the first axis of `losses` is known to be that of the examples.
    """
    masks = [mask for mask in (*masks, mask_of(losses)) if _fits(mask, losses)]
    losses = _as_float(losses)
    examples = tf.cast(rows, losses.dtype)
    if losses.shape.rank == 0:
        if weights is not None:
            raise ValueError(
                "The loss returned a scalar, so the batch's sample weights cannot be applied. "
                "Return one loss for each example."
            )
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

    if divisor == "none":
        return Term(total, None)
    if divisor == "weights" and weights is not None:
        return Term(total, tf.reduce_sum(combined_weights(losses, weights, masks)))
    if one_row_each and not masks and losses.shape[1:].is_fully_defined():
        return Term(total * divided(examples, count), examples, by_rows=True)
    return Term(total, count)


def combined_weights(
    values: tf.Tensor, weights: tf.Tensor | None, masks: Sequence[tf.Tensor | None]
) -> tf.Tensor:
    """Multiplies weights and masks into one array that broadcasts against `values`, or None."""
    product = None
    for factor in (weights, *masks):
        if factor is not None:
            factor = _with_rank(tf.cast(factor, values.dtype), values)
            product = factor if product is None else product * factor
    return product


def metric_weights(weights: Nest, masks: Sequence[tf.Tensor | None]) -> tf.Tensor | None:
    """Multiplies sample weights and masks into a metric's `sample_weight`, or returns None."""
    if not (factors := [factor for factor in (weights, *masks) if factor is not None]):
        return None
    widest = tf.cast(max(factors, key=lambda factor: factor.shape.rank or 0), tf.float32)
    return widest if len(factors) == 1 else combined_weights(widest, weights, masks)


def _as_float(losses: Nest) -> tf.Tensor:
    if not isinstance(losses, tf.RaggedTensor):
        losses = tf.convert_to_tensor(losses)
    return losses if losses.dtype == tf.float64 else tf.cast(losses, tf.float32)


def _fits(mask: tf.Tensor, losses: Nest) -> bool:
    """Whether a mask applies. One over time steps does not, to losses that have no such axis."""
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
