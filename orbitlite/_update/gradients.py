"""Gradients as sums, which add up over batches and replicas to those of the whole batch."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat import tf_private
from orbitlite._update.rows import Rows

_SMALL = 1 << 14  # Copying fewer elements costs about as much as starting a kernel.


class Replacement(tf.experimental.ExtensionType):
    """A variable's next value, which comes in the place of its gradient, as float8's scales do.

    It is never scaled or clipped. Of those of several batches or replicas, the largest counts.
    """

    value: tf.Tensor

    @classmethod
    def missing(cls, shape: tf.TensorShape, dtype: tf.DType) -> "Replacement":
        """Returns that of a shard without examples."""
        return cls(tf.fill(shape, tf.constant(dtype.min, dtype)))

    def only_if(self, counts: tf.Tensor) -> "Replacement":
        """Returns this one if it `counts`, else a missing one."""
        return Replacement(tf.where(counts, self.value, self.value.dtype.min))


# In a list, None stands for a variable that the loss does not use.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | Replacement


class Part(NamedTuple):
    """A loss and its gradients, both still to be divided by `divisor` unless that is None."""

    total: tf.Tensor
    divisor: tf.Tensor | None
    gradients: list[Gradient]


def given(
    gradients: Sequence[Gradient],
    variables: Sequence[Variable],
    scale: tf.Tensor | None,
    *,
    rows: tf.Tensor | None,
    share: float,
) -> Part:
    """Returns a part for gradients that were computed elsewhere, whose loss is not known.

    Args:
        gradients: Those of a mean over one shard, times `share` and `scale`.
        variables: What they belong to.
        scale: The loss scale, if any.
        rows: The length of that shard, or None if it is the whole batch.
        share: The weight that the caller gave the shard.
    """
    if all(gradient is None for gradient in gradients):
        raise ValueError(
            "An optimizer was given no gradient. Check that the model is not frozen, and that the "
            "loss is computed from its output, inside the `tf.GradientTape`."
        )
    gradients = divided(portable(gradients, variables), scale)
    if rows is None:
        return Part(tf.constant(0.0), None, gradients)

    def weighted(values: tf.Tensor) -> tf.Tensor:  # The gradient of an empty shard may be NaN.
        return tf.math.multiply_no_nan(values, tf.cast(rows / share, values.dtype))

    own = [g.only_if(rows > 0) if isinstance(g, Replacement) else g for g in gradients]
    return Part(tf.constant(0.0), rows, [mapped(weighted, gradient) for gradient in own])


def added(first: Gradient, second: Gradient) -> Gradient:
    """Adds what two batches gave. Sparse gradients stay sparse."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, Replacement):
        return Replacement(tf.maximum(first.value, values_of(second)))
    if isinstance(first, tf.IndexedSlices) and isinstance(second, tf.IndexedSlices):
        values = tf.concat([first.values, second.values], axis=0)
        indices = tf.concat([first.indices, tf.cast(second.indices, first.indices.dtype)], axis=0)
        return tf.IndexedSlices(values, indices, first.dense_shape)
    return tf.convert_to_tensor(first) + tf.convert_to_tensor(second)


def norm(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Returns the global norm, which is finite only if they all are. It reads each once."""
    values = [
        Rows.of(g).sum(g.values) if isinstance(g, tf.IndexedSlices) else g
        for g in gradients
        if g is not None and not isinstance(g, Replacement)
    ]
    values += [0 * g.value for g in gradients if isinstance(g, Replacement)]  # NaN if not finite.
    values = _fewer([tf.cast(value, tf.float32) for value in values])
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(value) for value in values]))


def clipped(gradients: Sequence[Gradient], norm: tf.Tensor, clip_norm: float) -> list[Gradient]:
    """Scales gradients of that global `norm` down to one of at most `clip_norm`."""
    return divided(gradients, tf.maximum(norm / clip_norm, 1.0))


def divided(gradients: Sequence[Gradient], divisor: tf.Tensor | None) -> list[Gradient]:
    """Divides each. A divisor of 0 gives zeros, and None changes nothing."""
    if divisor is None:
        return list(gradients)
    factor = tf.math.reciprocal_no_nan(divisor)
    return [mapped(lambda values: values * tf.cast(factor, values.dtype), g) for g in gradients]


def mapped(function: Callable[[tf.Tensor], tf.Tensor], gradient: Gradient) -> Gradient:
    """Applies a function to the numbers of a gradient, unless it is a `Replacement`."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return gradient if gradient is None or isinstance(gradient, Replacement) else function(gradient)


def values_of(gradient: Gradient) -> tf.Tensor:
    """Returns the numbers of a gradient."""
    if isinstance(gradient, Replacement):
        return gradient.value
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def portable(gradients: Sequence[Gradient], variables: Sequence[Variable]) -> list[Gradient]:
    """Marks replacements, and leaves only static shapes, from which an empty shard's are made."""
    results = []
    for gradient, variable in zip(gradients, variables, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            values = tf.ensure_shape(gradient.values, [None, *variable.shape[1:]])
            gradient = tf.IndexedSlices(values, gradient.indices)
        elif gradient is not None:
            gradient.set_shape(variable.shape)  # DTensor has no `ensure_shape`.
            gradient = Replacement(gradient) if is_replaced(variable) else gradient
        results.append(gradient)
    return results


def is_replaced(variable: Variable) -> bool:
    """Whether Keras's optimizers overwrite it with what comes as its gradient."""
    return getattr(variable, "overwrite_with_gradient", False)


def merged(gradient: Gradient) -> Gradient:
    """Gives a sparse gradient one slice for each of its rows. Under XLA its shapes stay static."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = Rows.of(gradient)
    return tf.IndexedSlices(rows.sum(gradient.values), rows.indices, gradient.dense_shape)


def in_few_shapes(gradient: Gradient) -> Gradient:
    """Fills slices up to a power of two with zeros, or XLA would compile for each count."""
    if not isinstance(gradient, tf.IndexedSlices) or gradient.values.shape[0] is not None:
        return gradient
    count, powers = tf.size(gradient.indices), tf.constant([1 << bit for bit in range(31)])
    extra = tf.reduce_min(powers[powers >= count]) - count
    values = tf.pad(gradient.values, [[0, extra]] + [[0, 0]] * (gradient.values.shape.rank - 1))
    in_use = tf.reduce_sum(gradient.indices[:1])  # No other row may count as touched.
    return tf.IndexedSlices(values, tf.pad(gradient.indices, [[0, extra]], constant_values=in_use))


def for_optimizer(gradient: Gradient, variable: Variable) -> Gradient:
    """Gives a sparse gradient its dense shape again, and takes a replacement's mark away."""
    if not isinstance(gradient, tf.IndexedSlices):
        return values_of(gradient)
    shape = tf.constant(variable.shape.as_list(), gradient.indices.dtype)
    return tf.IndexedSlices(gradient.values, gradient.indices, shape)


def _fewer(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the same numbers, with small tensors joined if XLA would compile a sum for each."""

    def is_small(tensor: tf.Tensor) -> bool:
        return 0 < (tensor.shape.num_elements() or 0) < _SMALL

    small = list(filter(is_small, tensors))
    if len(small) < 2 or not tf_private.is_in_xla():
        return list(tensors)
    joined = tf.concat([tf.reshape(tensor, [-1]) for tensor in small], axis=0)
    return [tf_private.optimization_barrier(joined), *itertools.filterfalse(is_small, tensors)]
