"""Reads and writes a few rows of a large table, at a cost that does not depend on its size."""

from typing import NamedTuple

import tensorflow as tf

from orbitlite._compat import tf_private


class Rows(NamedTuple):
    """The distinct rows that some slices belong to.

    Attributes:
        indices: Each of those once. XLA needs static shapes, so under it the list is filled up
            with negative indices, to which it writes nothing.
        places: For each slice, the place of its row in that list.
    """

    indices: tf.Tensor
    places: tf.Tensor

    @classmethod
    def of(cls, slices: tf.IndexedSlices) -> "Rows":
        """Finds the rows of a sparse gradient."""
        if not tf_private.is_in_xla():
            return cls(*tf.unique(slices.indices))
        order = tf.argsort(slices.indices)
        rising = tf.gather(slices.indices, order)
        is_new = tf.cast(rising != tf.concat([rising[:1], rising[:-1]], axis=0), tf.int32)
        places = tf.scatter_nd(order[:, None], tf.cumsum(is_new), tf.shape(order))
        return cls(tf.math.unsorted_segment_max(slices.indices, places, tf.size(order)), places)

    @staticmethod
    def between(slices: tf.IndexedSlices, start: int, stop: int) -> tf.IndexedSlices:
        """Drops the slices of all other rows. Under XLA they get a negative index instead."""
        is_kept = (slices.indices >= start) & (slices.indices < stop)
        if tf_private.is_in_xla():
            return tf.IndexedSlices(slices.values, tf.where(is_kept, slices.indices, -1))
        return tf.IndexedSlices(slices.values[is_kept], slices.indices[is_kept])

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """Adds up the slices of each row."""
        return tf.math.unsorted_segment_sum(values, self.places, tf.size(self.indices))

    def read(self, table: tf.Variable) -> tf.Tensor:
        """Returns these rows of a table."""
        return tf.gather(table, self.indices)

    def write(self, table: tf.Variable, values: tf.Tensor) -> None:
        """Replaces these rows of a table, in place."""
        write_rows(table, self.indices, values)


def write_rows(table: tf.Variable, indices: tf.Tensor, values: tf.Tensor) -> None:
    """Replaces distinct rows of a table, in place."""
    if tf_private.is_in_xla():
        table.assign(tf.tensor_scatter_nd_update(table, indices[:, None], values))
        return
    tf.raw_ops.ResourceScatterUpdate(resource=table.handle, indices=indices, updates=values)
    # After a sparse access, TensorFlow copies a variable at each dense read. Keras 3 makes one for
    # every lookup, so that would copy the table in each step.
    tf.raw_ops.DisableCopyOnRead(resource=table.handle)
