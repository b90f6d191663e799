"""Reads and writes a few rows of a large table, at a cost that does not depend on its size."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._compat import tf_private
from orbitlite._graph.rewriting import mesh_layouts
from orbitlite._update import _private


def needs_static_shapes() -> bool:
    """Whether the ops being traced are for XLA or DTensor, where no length may depend on data."""
    return tf_private.is_in_xla() or mesh_layouts() is not None


class Rows(NamedTuple):
    """The distinct table rows that a sparse gradient touches.

    Attributes:
        indices: Each row's index, once. If shapes must be static, the list is padded with
            negative indices, to which XLA writes nothing.
        segments: For each slice of the gradient, the position of its row in `indices`.
    """

    indices: tf.Tensor
    segments: tf.Tensor

    @classmethod
    def of(cls, slices: tf.IndexedSlices) -> "Rows":
        if not needs_static_shapes():
            return cls(*tf.unique(slices.indices))
        order = tf.argsort(slices.indices)
        rising = tf.gather(slices.indices, order)
        is_new = tf.cast(rising != tf.concat([rising[:1], rising[:-1]], axis=0), tf.int32)
        segments = tf.scatter_nd(order[:, None], tf.cumsum(is_new), tf.shape(order))
        return cls(tf.math.unsorted_segment_max(slices.indices, segments, tf.size(order)), segments)

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """Sums a sparse gradient's `values` by table row, giving one sum per `self.indices`."""
        return tf.math.unsorted_segment_sum(values, self.segments, tf.size(self.indices))


def deduplicate(gradients: Sequence[tf.Tensor | tf.IndexedSlices]) -> list[tf.Tensor]:
    """Sums the repeated rows of each sparse gradient, in static shapes under XLA or on a mesh."""
    if mesh_layouts():
        return [*map(tf.convert_to_tensor, gradients)]
    return [
        tf.IndexedSlices((rows := Rows.of(g)).sum(g.values), rows.indices, g.dense_shape)
        if isinstance(g, tf.IndexedSlices)
        else g
        for g in gradients
    ]


def write_rows(table: tf.Variable, indices: tf.Tensor, values: tf.Tensor) -> None:
    """Replaces distinct rows of a table, in place."""
    values = tf.cast(values, table.dtype)
    if tf_private.is_in_xla():
        table.assign(tf.tensor_scatter_nd_update(table, indices[:, None], values))
        return
    if "GPU" in table.device and _private.is_deterministic():
        # TensorFlow would scatter on the host, and copy the table there and back. This op stays on
        # the GPU. It ignores who else holds its input, such as a save, so it gets a copy.
        copy = tf.raw_ops.DeepCopy(x=table.read_value())
        table.assign(tf.raw_ops.InplaceUpdate(x=copy, i=tf.cast(indices, tf.int32), v=values))
        return
    tf.raw_ops.ResourceScatterUpdate(resource=table.handle, indices=indices, updates=values)
    # After a sparse access, TensorFlow copies a variable at each dense read. Keras 3 makes one for
    # every lookup, so that would copy the table in each step.
    tf.raw_ops.DisableCopyOnRead(resource=table.handle)
