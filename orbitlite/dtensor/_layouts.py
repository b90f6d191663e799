"""The two layouts in which DTensor's rules are reliable, for tensors that are being traced.

DTensor has no `TensorArray`, so a loop writes into a *stack*: a plain tensor with the iterations as
its first axis, and the batch as its second.
"""

import tensorflow as tf
from tensorflow.experimental import dtensor

Tensors = list[tf.Tensor]


class TensorLayouts:
    """Fixes a tensor's layout, which DTensor would otherwise guess from the ops around it."""

    def __init__(self, mesh: dtensor.Mesh, batch_axis: str | None) -> None:
        self._mesh, self._batch_axis = mesh, batch_axis

    def whole(self, tensor: tf.Tensor) -> tf.Tensor:
        """Replicates a tensor on every device."""
        return _moved(tensor, dtensor.Layout.replicated(self._mesh, tensor.shape.rank))

    def groups_of(self, rows: int) -> int:
        """Returns into how many parts `by_rows` splits that many rows."""
        size = self._mesh.dim_size(self._batch_axis) if self._batch_axis else 1
        return 1 if rows % size else size

    def by_rows(self, tensor: tf.Tensor, row_axis: int = 0) -> tf.Tensor:
        """Splits a tensor's `row_axis` along the batch axis, if its length divides."""
        mesh, axis, rank = self._mesh, self._batch_axis, tensor.shape.rank
        rows = tensor.shape[row_axis] if rank > row_axis else None
        if axis is None or rows is None or rows % mesh.dim_size(axis):
            return self.whole(tensor)
        return _moved(tensor, dtensor.Layout.batch_sharded(mesh, axis, rank, row_axis))

    def blank(self, slices: Tensors, length: int) -> Tensors:
        """Returns, for each slice, a stack of `length` zero tensors of its shape."""
        return [self.by_rows(tf.zeros([length, *like.shape], like.dtype), 1) for like in slices]

    def read(self, stacks: Tensors, index: tf.Tensor) -> Tensors:
        """Returns a slice of each stack."""
        return [self.by_rows(tf.gather(self.by_rows(stack, 1), index)) for stack in stacks]

    def written(self, stacks: Tensors, index: tf.Tensor, slices: Tensors) -> Tensors:
        """Returns the stacks with one slice of each replaced."""

        def one(stack: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            place, row = tf.reshape(index, [1, 1]), tf.expand_dims(self.by_rows(new), 0)
            return tf.tensor_scatter_nd_update(self.by_rows(stack, 1), place, row)

        return [self.by_rows(one(*pair), 1) for pair in zip(stacks, slices, strict=True)]


def _moved(tensor: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    # DTensor's compiler crashes the process on a `relayout` of a loop's variable itself.
    return dtensor.relayout(tf.identity(tensor), layout)
