"""Moves arrays between the host and a mesh, and pins the layouts of traced tensors."""

import functools
import json
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._base import regions
from orbitlite._base.regions import Region
from orbitlite._base.types import Json

Tensors = list[tf.Tensor]


class TensorLayouts:
    """Pins traced tensors to DTensor's two reliable layouts: replicated, or split by batch rows.

    DTensor would otherwise guess the layout from the ops around the tensor. It also has no
    `TensorArray`, so a loop writes into a *stack*: a plain tensor with the iterations as its first
    axis, and the batch as its second.
    """

    def __init__(self, mesh: dtensor.Mesh, batch_axis: str | None) -> None:
        self._mesh, self._batch_axis = mesh, batch_axis

    def whole(self, tensor: tf.Tensor) -> tf.Tensor:
        """Replicates a tensor on every device."""
        return _moved(tensor, dtensor.Layout.replicated(self._mesh, tensor.shape.rank))

    def groups_of(self, rows: int) -> int:
        """Returns the size of the mesh's batch axis if that divides `rows`, else 1."""
        size = self._mesh.dim_size(self._batch_axis) if self._batch_axis else 1
        return 1 if rows % size else size

    def by_rows(self, tensor: tf.Tensor, row_axis: int = 0) -> tf.Tensor:
        """Shards dimension `row_axis` over the mesh's batch axis, or replicates if indivisible."""
        return _moved(tensor, self.row_layout(tensor.shape, row_axis))

    def row_layout(self, shape: tf.TensorShape, row_axis: int) -> dtensor.Layout:
        """Returns the layout that `by_rows` gives to a tensor of `shape`."""
        mesh, axis = self._mesh, self._batch_axis
        rows = shape[row_axis] if shape.rank > row_axis else None
        if axis is None or rows is None or rows % mesh.dim_size(axis):
            return dtensor.Layout.replicated(mesh, shape.rank)
        return dtensor.Layout.batch_sharded(mesh, axis, shape.rank, row_axis)

    def pinned_slices(self, *tensors: tf.Tensor, like: tf.Tensor) -> Tensors:
        """Pins the parts of a sparse gradient whose indices are `like`: by rows, if DTensor can.

        It cannot split the concatenation by which TensorFlow adds several lookups' gradients.
        """
        is_joined = tf.is_symbolic_tensor(like) and like.op.type == "ConcatV2"
        return [*map(self.whole if is_joined else self.by_rows, tensors)]

    def like(self, variable: dtensor.DVariable, tensor: tf.Tensor) -> tf.Tensor:
        """Gives a tensor the layout in which `variable` is stored."""
        return _moved(tensor, variable.layout)

    def as_rows_of(self, table: dtensor.DVariable, rows: tf.Tensor) -> tf.Tensor:
        """Like `by_rows`, but also splits the other dimensions as a step reads those of `table`."""
        first = self.row_layout(rows.shape, 0).sharding_specs[0]
        own = table.layout.sharding_specs[1:]
        others = [dtensor.UNSHARDED if axis == self._batch_axis else axis for axis in own]
        return _moved(rows, dtensor.Layout([first, *others], self._mesh))

    def joined(self, tensors: Tensors) -> tf.Tensor:
        """Concatenates rows in an order that lets each device keep its own, if they all divide."""
        groups, rest = min(self.groups_of(t.shape[0]) for t in tensors), tensors[0].shape[1:]
        parts = [self.by_rows(tf.reshape(self.by_rows(t), [groups, -1, *rest])) for t in tensors]
        return self.by_rows(tf.reshape(self.by_rows(tf.concat(parts, axis=1)), [-1, *rest]))

    def blank(self, slices: Tensors, length: int) -> Tensors:
        """Returns zeros shaped `[length, *t.shape]` per `t` in `slices`, for a loop to fill."""
        return [self.by_rows(tf.zeros([length, *like.shape], like.dtype), 1) for like in slices]

    def read(self, stacks: Tensors, index: tf.Tensor) -> Tensors:
        """Returns `stack[index]` for each of `stacks`, sharded by batch rows."""
        return [self.by_rows(tf.gather(self.by_rows(stack, 1), index)) for stack in stacks]

    def written(self, stacks: Tensors, index: tf.Tensor, slices: Tensors) -> Tensors:
        """Returns copies of `stacks` in which each `stack[index]` is its entry of `slices`."""

        def one(stack: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            place, row = tf.reshape(index, [1, 1]), tf.expand_dims(self.by_rows(new), 0)
            return tf.tensor_scatter_nd_update(self.by_rows(stack, 1), place, row)

        return [self.by_rows(one(*pair), 1) for pair in zip(stacks, slices, strict=True)]


def _moved(tensor: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    # DTensor's compiler crashes the process on a `relayout` of a loop's variable itself.
    return dtensor.relayout(tf.identity(tensor), layout)


def scatter(whole: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    """Returns a DTensor of an array that every process holds. Each takes only its own shards."""
    array = np.asarray(whole)
    # Copies, since a slice of a tensor can keep all of that tensor alive.
    shards = (np.array(array[regions.slices(part)]) for part in regions_of(layout, array.shape))
    return packed(shards, layout)


def packed(shards: Iterable[tf.Tensor], layout: dtensor.Layout) -> tf.Tensor:
    """Returns a DTensor, given the shard of each device of this process."""
    placed = []
    for device, shard in zip(layout.mesh.local_devices(), shards, strict=True):
        with tf.device(device):
            placed.append(tf.identity(shard))
    return dtensor.pack(placed, layout)


def gather(tensor: tf.Tensor) -> np.ndarray:
    """Returns a DTensor as one NumPy array. If other processes hold a part, they must call too."""
    layout = dtensor.fetch_layout(tensor)
    local = regions_of(layout, tensor.shape)
    num_shards = np.prod([layout.num_shards(axis) for axis in range(layout.rank)])
    if len(set(local)) < num_shards:
        return gather(dtensor.relayout(tensor, dtensor.Layout.replicated(layout.mesh, layout.rank)))
    shards = dtensor.unpack(tensor)
    if num_shards == 1:
        return shards[0].numpy()
    whole = np.empty(tensor.shape, tensor.dtype.as_numpy_dtype)
    for region, shard in zip(local, shards, strict=True):
        whole[regions.slices(region)] = shard
    return whole


def regions_of(layout: dtensor.Layout, shape: regions.Shape, ids: range = range(0)) -> list[Region]:
    """Returns the region of an array of `shape` on each device in `ids`, or on each local one."""
    mesh = layout.mesh

    def extent(device: int, axis: str, size: int) -> range:
        if axis == dtensor.UNSHARDED:
            return range(size)
        length = size // mesh.dim_size(axis)
        start = mesh.device_location(device)[mesh.dim_names.index(axis)] * length
        return range(start, start + length)

    return [
        regions.region_of(map(functools.partial(extent, at), layout.sharding_specs, shape), shape)
        for at in ids or mesh.local_device_ids()
    ]


def exchange(mesh: dtensor.Mesh, value: Json) -> list[Json]:
    """All-gathers a small JSON value over the mesh's processes, in order of rank."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int32)
    longest = int(_from_each_device(mesh, np.array([len(text)], np.int32)).max())
    # DTensor compiles for each shape, so lengths are rounded up. JSON ignores the spaces.
    length = max(256, 1 << longest.bit_length())
    texts = _from_each_device(mesh, np.pad(text, (0, length - len(text)), constant_values=ord(" ")))
    return [json.loads(row.tobytes()) for row in texts[:: mesh.num_local_devices()].astype("uint8")]


def _from_each_device(mesh: dtensor.Mesh, row: np.ndarray) -> np.ndarray:
    """All-gathers each process's `row`, into a matrix with one row per device, ordered by id."""
    host = mesh.host_mesh()
    block = tf.constant(row.reshape([1] * len(host.dim_names) + [-1]))
    layout = dtensor.Layout([*host.dim_names, dtensor.UNSHARDED], host)
    return gather(dtensor.pack([block] * host.num_local_devices(), layout)).reshape(host.size, -1)
