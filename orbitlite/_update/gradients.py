"""The kinds of gradient (dense, sparse rows, float8 replacement), and arithmetic on lists of them.

Gradients stay TensorFlow's own values, which pass through `tf.cond` and `tf.function`. `kind_of`
returns the object that knows how to add, scale and zero one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Nest, Variable
from orbitlite._compat import tf_private
from orbitlite._graph.rewriting import mesh_layouts
from orbitlite._update import lookups
from orbitlite._update.precision import widened
from orbitlite._update.rows import Rows, needs_static_shapes

_SMALL = 1 << 14  # Copying fewer elements costs about as much as starting a kernel.


class Replacement(tf.experimental.ExtensionType):
    """A variable's next value, which a float8 layer returns in place of a scale's gradient."""

    value: tf.Tensor


# In a list, None stands for a variable that the loss does not use.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | Replacement
_Elementwise: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


class GradientSums(NamedTuple):
    """A loss and its gradients, summed over examples so that batches and replicas add up.

    Both are still to be divided by `divisor`, unless that is None.
    """

    loss: tf.Tensor
    divisor: tf.Tensor | None
    gradients: list[Gradient]

    def mean(self, total: tf.Tensor) -> tf.Tensor:
        """Returns `total`, such as the summed loss, divided by `divisor`. Dividing by 0 gives 0."""
        if self.divisor is None:
            return total
        return tf.math.divide_no_nan(total, tf.cast(self.divisor, total.dtype))


class DenseKind:
    """Arithmetic on dense gradients, and the base class of that on sparse and float8 ones."""

    def values(self, gradient: Gradient) -> tf.Tensor:
        return gradient

    def norm_values(self, gradient: Gradient) -> tf.Tensor:
        """Returns the tensor whose L2 norm is the gradient's."""
        return gradient

    def scale(self, gradient: Gradient, function: _Elementwise) -> Gradient:
        """Applies an elementwise `function`, such as a scaling or a clip, to the gradient."""
        return function(gradient)

    def weighted(self, gradient: Gradient, weight: tf.Tensor) -> Gradient:
        """Returns `gradient * weight`. A weight of 0 (an empty shard) gives 0 even for NaN."""
        return self.scale(gradient, lambda v: tf.math.multiply_no_nan(v, tf.cast(weight, v.dtype)))

    def add(self, first: Gradient, second: Gradient) -> Gradient:
        return tf.convert_to_tensor(first) + tf.convert_to_tensor(second)

    def zero(self, like: Gradient) -> Gradient:
        """Returns a zero gradient with the static shape and the dtype of `like`."""
        return tf.zeros(like.shape, like.dtype)

    def zero_unless(self, condition: tf.Tensor, gradient: Gradient) -> Gradient:
        return tf.where(condition, gradient, tf.zeros_like(gradient))

    def start_sum(self, like: Gradient, count: int) -> Nest:
        """Returns the initial state of a `tf.while_loop` that adds up `count` such gradients."""
        return self.zero(like)

    def add_to_sum(self, state: Nest, index: tf.Tensor, gradient: Gradient) -> Nest:
        """Adds iteration `index`'s gradient to the `tf.while_loop` state from `start_sum`."""
        return self.add(state, gradient)

    def finish_sum(self, state: Nest) -> Gradient:
        """Returns the summed gradient from the final `state` of an accumulating `tf.while_loop`."""
        return state

    def pad_for_xla(self, gradient: Gradient) -> Gradient:
        """Pads a sparse gradient to a power of two rows, since XLA recompiles for each shape."""
        return gradient

    def for_optimizer(self, gradient: Gradient, variable: Variable) -> Gradient:
        return self.values(gradient)


class SparseKind(DenseKind):
    """Arithmetic on `tf.IndexedSlices`, which stay sparse. Slices of index -1 are padding."""

    def values(self, gradient: Gradient) -> tf.Tensor:
        return gradient.values

    def norm_values(self, gradient: Gradient) -> tf.Tensor:
        if mesh_layouts():  # Summed by distinct row, the slices would be whole on every device.
            return tf.convert_to_tensor(gradient)
        return Rows.of(gradient).sum(gradient.values)

    def scale(self, gradient: Gradient, function: _Elementwise) -> Gradient:
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)

    def add(self, first: Gradient, second: Gradient) -> Gradient:
        if kind_of(second) is not self:
            return super().add(first, second)
        join = (
            layouts.joined if (layouts := mesh_layouts()) else functools.partial(tf.concat, axis=0)
        )
        indices = join([first.indices, tf.cast(second.indices, first.indices.dtype)])
        return tf.IndexedSlices(join([first.values, second.values]), indices, first.dense_shape)

    def zero(self, like: Gradient) -> Gradient:
        # XLA needs one shape from both branches of a `tf.cond`, and skips a negative index.
        count = (like.values.shape[0] or 0) if needs_static_shapes() else 0
        values = tf.zeros([count, *like.values.shape[1:]], like.dtype)
        return tf.IndexedSlices(values, -tf.ones([count], like.indices.dtype))

    def zero_unless(self, condition: tf.Tensor, gradient: Gradient) -> Gradient:
        values = super().zero_unless(condition, gradient.values)
        return tf.IndexedSlices(values, tf.where(condition, gradient.indices, -1))

    def start_sum(self, like: Gradient, count: int) -> Nest:
        def array_of(part: tf.Tensor) -> tf.TensorArray:
            # A batch that is missing has no slices, unless XLA needs them all alike.
            shape = part.shape if tf_private.is_in_xla() else [None, *part.shape[1:]]
            return tf.TensorArray(part.dtype, count, infer_shape=False, element_shape=shape)

        return [array_of(like.values), array_of(like.indices)]

    def add_to_sum(self, state: Nest, index: tf.Tensor, gradient: Gradient) -> Nest:
        return [state[0].write(index, gradient.values), state[1].write(index, gradient.indices)]

    def finish_sum(self, state: Nest) -> Gradient:
        return tf.IndexedSlices(*(array.concat() for array in state))

    def pad_for_xla(self, gradient: Gradient) -> Gradient:
        values, indices = gradient.values, gradient.indices
        if values.shape[0] is not None:
            return gradient
        count, powers = tf.size(indices), tf.constant([1 << bit for bit in range(31)])
        extra = tf.reduce_min(powers[powers >= count]) - count
        values = tf.pad(values, [[0, extra]] + [[0, 0]] * (values.shape.rank - 1))
        in_use = tf.reduce_sum(indices[:1])  # No other row may count as touched.
        return tf.IndexedSlices(values, tf.pad(indices, [[0, extra]], constant_values=in_use))

    def for_optimizer(self, gradient: Gradient, variable: Variable) -> Gradient:
        shape = tf.constant(variable.shape.as_list(), gradient.indices.dtype)
        indices = gradient.indices
        if mesh_layouts():  # Unlike XLA, it fails to read at -1. No other row may count as touched.
            indices = tf.where(indices < 0, tf.maximum(tf.reduce_max(indices), 0), indices)
        return tf.IndexedSlices(gradient.values, indices, shape)


class ReplacementKind(DenseKind):
    """Arithmetic on float8 `Replacement` values: scaling does nothing, and adding takes the max."""

    def values(self, gradient: Gradient) -> tf.Tensor:
        return gradient.value

    def norm_values(self, gradient: Gradient) -> tf.Tensor:
        return 0 * gradient.value  # NaN if the value is not finite.

    def scale(self, gradient: Gradient, function: _Elementwise) -> Gradient:
        return gradient

    def weighted(self, gradient: Gradient, weight: tf.Tensor) -> Gradient:
        return self.zero_unless(weight > 0, gradient)

    def add(self, first: Gradient, second: Gradient) -> Gradient:
        return Replacement(tf.maximum(first.value, values_of(second)))

    def zero(self, like: Gradient) -> Gradient:
        dtype = like.value.dtype
        return Replacement(tf.fill(like.value.shape, tf.constant(dtype.min, dtype)))

    def zero_unless(self, condition: tf.Tensor, gradient: Gradient) -> Gradient:
        return Replacement(tf.where(condition, gradient.value, gradient.value.dtype.min))


DENSE, SPARSE, REPLACEMENT = DenseKind(), SparseKind(), ReplacementKind()


def kind_of(gradient: Gradient) -> DenseKind:
    if isinstance(gradient, tf.IndexedSlices):
        return SPARSE
    return REPLACEMENT if isinstance(gradient, Replacement) else DENSE


def of_kind(kind: DenseKind, gradients: Sequence[Gradient]) -> dict[int, Gradient]:
    return {i: g for i, g in enumerate(gradients) if g is not None and kind_of(g) is kind}


def canonical(gradients: Sequence[Gradient], variables: Sequence[Variable]) -> list[Gradient]:
    """Readies one shard's gradients to be added to others: of static shape, and at least 32 bits.

    Those of float8 scales become a `Replacement`, and sparse ones may get keys; see `lookups`.
    """
    results = []
    for gradient, variable in zip(gradients, variables, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            values = widened(tf.ensure_shape(gradient.values, [None, *variable.shape[1:]]))
            keys = lookups.with_keys(tf.IndexedSlices(values, gradient.indices), variable).indices
            if layouts := mesh_layouts():
                values, keys = layouts.pinned_slices(values, keys, like=gradient.indices)
            gradient = tf.IndexedSlices(values, keys)
        elif gradient is not None:
            gradient = tf.convert_to_tensor(gradient)  # A custom step may pass a variable.
            gradient.set_shape(variable.shape)  # DTensor has no `ensure_shape`.
            gradient = Replacement(gradient) if is_replaced(variable) else widened(gradient)
        results.append(gradient)
    return results


def is_replaced(variable: Variable) -> bool:
    """Whether optimizers overwrite the variable with its "gradient", as for float8's scales."""
    return getattr(variable, "overwrite_with_gradient", False)


def values_of(gradient: Gradient) -> tf.Tensor:
    return kind_of(gradient).values(gradient)


def add(*structures: Nest) -> Nest:
    """Adds equal structures of gradients and tensors, leaf by leaf. None counts as zero."""

    def add_two(first: Gradient, second: Gradient) -> Gradient:
        if first is None or second is None:
            return second if first is None else first
        return kind_of(first).add(first, second)

    return tf.nest.map_structure(lambda *leaves: functools.reduce(add_two, leaves), *structures)


def map_by_kind(function: Callable[[DenseKind, Gradient], Nest], structure: Nest) -> Nest:
    """Maps `function(kind_of(gradient), gradient)` over a nest of gradients. None stays None."""
    return tf.nest.map_structure(
        lambda leaf: function(kind_of(leaf), leaf) if isinstance(leaf, Gradient) else leaf,
        structure,
    )


def cast(gradient: Gradient, dtype: tf.DType) -> Gradient:
    return kind_of(gradient).scale(gradient, lambda values: tf.cast(values, dtype))


def divide(gradients: Sequence[Gradient], divisor: tf.Tensor | None) -> list[Gradient]:
    """Divides each gradient. A divisor of 0 gives zeros, and None changes nothing."""
    if divisor is None:
        return list(gradients)
    factor = tf.math.reciprocal_no_nan(divisor)
    return map_by_kind(
        lambda kind, g: kind.scale(g, lambda v: v * tf.cast(factor, v.dtype)), list(gradients)
    )


def global_norm(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Returns the global L2 norm of the gradients, which is finite only if all of them are."""
    used = sorted((g for g in gradients if g is not None), key=lambda g: kind_of(g) is REPLACEMENT)
    values = [tf.cast(kind_of(g).norm_values(g), tf.float32) for g in used]
    small = [value for value in values if _is_small(value)]
    if len(small) > 1 and tf_private.is_in_xla():  # XLA would compile a reduction for each.
        joined = tf.concat([tf.reshape(value, [-1]) for value in small], axis=0)
        large = [value for value in values if not _is_small(value)]
        values = [tf_private.optimization_barrier(joined), *large]
    return tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(value) for value in values]))


def _is_small(tensor: tf.Tensor) -> bool:
    return 0 < (tensor.shape.num_elements() or 0) < _SMALL
