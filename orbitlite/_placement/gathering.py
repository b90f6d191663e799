"""Joins the rows of all replicas, differentiably, whether or not their shards are equally long."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat.patches import PerThread, overridden_properties
from orbitlite._placement.placement import Placement, placement_of

T = TypeVar("T")

# Set when this thread calls `all_gather`, so that the engine can tell that the user's code does.
is_called: PerThread[bool] = PerThread(False)
# Set while this thread runs a loss on a batch that the engine has gathered already.
is_whole: PerThread[bool] = PerThread(False)
# False while this thread runs an empty shard on a row of zeros, which must not be gathered.
has_rows: PerThread[tf.Tensor | None] = PerThread(None)
# What the probe, which runs on one device, has `all_gather` do in place of the replicas.
stand_in: PerThread[Callable[[Nest], Nest] | None] = PerThread(None)


@tf.autograph.experimental.do_not_convert
def all_gather(tensor: T) -> T:
    """Returns the rows of all replicas, in the order of the batch. Gradients flow back to each.

    Call it in a layer, a loss or `compute_loss`, on every replica, and not inside a `tf.function`,
    branch or graph loop of your own. Shards may be uneven or empty. It works under every plan,
    though XLA does not compile the forward and backward pass around it. On one device and on a
    mesh it returns its argument. It does not reach the other batches of an accumulated step.

    Args:
        tensor: A dense tensor whose first axis is that of the examples, or a structure of them.
            Other axes are padded with zeros to the longest replica's.

    Examples:
        >>> def in_batch_loss(queries, documents):
        ...     queries, documents = orbitlite.distribute.all_gather((queries, documents))
        ...     scores = tf.matmul(queries, documents, transpose_b=True)
        ...     return -tf.linalg.diag_part(tf.nn.log_softmax(scores))
        >>> in_batch_loss(tf.eye(2), tf.eye(2)).numpy().round(2)
        array([0.31, 0.31], dtype=float32)
    """
    leaves = tf.nest.flatten(tensor)
    for leaf in leaves:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) or tf.TensorShape(leaf.shape) == []:
            raise ValueError(
                f"`all_gather` got {leaf!r}. Pass a dense tensor with a row for each example."
            )
    is_called.value = True
    if stand_in.value:
        return stand_in.value(tensor)
    context = tf.distribute.get_replica_context()  # None while a model is built in the scope.
    with overridden_properties.set_to({}):  # A Keras model's `compute_loss` is told of one replica.
        if is_whole.value or context is None or context.num_replicas_in_sync == 1:
            return tensor
        own = [*map(tf.convert_to_tensor, leaves)]
        if has_rows.value is not None:
            own = [each[: tf.where(has_rows.value, tf.shape(each)[0], 0)] for each in own]
        gathered = gather_rows(placement_of(context.strategy), own)
    return tf.nest.pack_sequence_as(tensor, gathered)


def gather_rows(placement: Placement, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Concatenates each tensor over the replicas. Call it on each; its gradient is summed back."""
    if placement.num_replicas == 1:
        return [*tensors]
    if placement.static_shapes:  # TensorFlow's own gather is differentiable, for equal shards.
        return [*map(placement.all_gather, tensors)]

    @tf.custom_gradient
    def gather(*local: tf.Tensor) -> Nest:
        rows = tf.stack([tf.shape(tensor)[0] for tensor in local])
        join = _between_workers if placement.workers.count > 1 else _within_process
        whole, counts = join(placement, local, rows)
        starts = tf.unstack(tf.reduce_sum(counts[: placement.replica_id()], axis=0), len(local))

        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            # The loss of an empty shard does not count, and may be NaN.
            own = {
                i: tf.where(rows[i] > 0, tf.convert_to_tensor(g), tf.zeros([], g.dtype))
                for i, g in enumerate(upstream)
                if local[i].dtype.is_floating
            }
            totals = _sum_over_replicas(placement, own)
            return [
                cropped(totals[i][starts[i] :], like=tensor) if i in totals else None
                for i, tensor in enumerate(local)
            ]

        return whole, gradient

    return tf.nest.flatten(gather(*tensors))


def concat_padded(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates along the first axis, and pads the other axes with zeros to the longest part."""
    if not all(part.shape[1:].is_fully_defined() for part in parts) or _differ_in_shape(parts):
        longest = tf.reduce_max([tf.shape(part) for part in parts], axis=0)
        parts = [padded_to(p, tf.concat([tf.shape(p)[:1], longest[1:]], 0)) for p in parts]
    return tf.concat(parts, axis=0)


def padded_to(tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Pads the end of each axis with zeros, up to `shape`."""
    missing = shape - tf.shape(tensor)
    paddings = tf.stack([tf.zeros_like(missing), missing], axis=1)
    return tf.pad(tensor, paddings, constant_values=tf.zeros([], tensor.dtype))


def cropped(tensor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Returns the leading corner of `tensor` that has the shape of `like`."""
    shape = tf.shape(like)
    corner = tf.slice(tensor, tf.zeros_like(shape), shape)
    corner.set_shape(like.shape)
    return corner


def _differ_in_shape(parts: Sequence[tf.Tensor]) -> bool:
    return any(part.shape[1:] != parts[0].shape[1:] for part in parts)


def _within_process(placement: Placement, local: Sequence[tf.Tensor], rows: tf.Tensor) -> Nest:
    """Returns the joined tensors, and each replica's `rows`, with no collective.

    Within one run of a graph loop, a collective would have to keep one shape.
    """

    def join(strategy: tf.distribute.Strategy, local: Nest, rows: Nest) -> Nest:
        by_replica = strategy.experimental_local_results
        whole = [concat_padded(by_replica(tensor)) for tensor in local]
        return whole, tf.stack(by_replica(rows))

    context = tf.distribute.get_replica_context()
    # An identity for each: `merge_call` would hand over only once what the replicas share.
    whole, counts = context.merge_call(join, args=([*map(tf.identity, local)], rows))
    return [*map(_keeping_widths, whole, local)], counts


def _between_workers(placement: Placement, local: Sequence[tf.Tensor], rows: tf.Tensor) -> Nest:
    """Is `_within_process` by collectives, for which each tensor is padded to one shape."""
    counts, *shapes = placement.all_stack(
        [tf.cast(s, tf.int64) for s in (rows, *map(tf.shape, local))]
    )
    whole = []
    for tensor, sizes in zip(local, shapes, strict=True):
        if tensor.dtype == tf.string:
            raise ValueError(
                "Workers cannot gather strings, but a label or an output is one. Turn it into "
                "numbers in the input pipeline."
            )
        # A gather of no elements crashes the process.
        shape = tf.cast(tf.maximum(tf.reduce_max(sizes, axis=0), 1), tf.int32)
        sent = tf.cast(padded_to(tensor, shape), _sendable(tensor.dtype))
        is_real = tf.reshape(tf.sequence_mask(sizes[:, 0], shape[0]), [-1])
        received = tf.gather(placement.all_gather(sent), tf.where(is_real)[:, 0])
        whole.append(_keeping_widths(tf.cast(received, tensor.dtype), tensor))
    return whole, tf.cast(counts, tf.int32)


def _sum_over_replicas(placement: Placement, own: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    def add(strategy: tf.distribute.Strategy, values: dict[int, Nest]) -> dict[int, tf.Tensor]:
        return {i: tf.add_n(strategy.experimental_local_results(v)) for i, v in values.items()}

    wide = {i: tf.cast(value, _sendable(value.dtype)) for i, value in own.items()}
    if placement.workers.count > 1:
        totals = placement.all_sum(wide)
    else:
        totals = tf.distribute.get_replica_context().merge_call(add, args=(wide,))
    return {i: tf.cast(totals[i], value.dtype) for i, value in own.items()}


def _sendable(dtype: tf.DType) -> tf.DType:
    """Returns a type that holds `dtype`'s values, and that collectives have on every device."""
    if not dtype.is_floating:
        return tf.int64
    return tf.float64 if dtype == tf.float64 else tf.float32


def _keeping_widths(whole: tf.Tensor, local: tf.Tensor) -> tf.Tensor:
    """Returns this replica's view of `whole`, with the static sizes of `local` past its rows."""
    whole = tf.identity(whole)
    if tf.is_symbolic_tensor(whole) and local.shape.rank is not None:
        whole.set_shape([None, *local.shape[1:]])
    return whole
