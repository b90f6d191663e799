"""Variables that live on a mesh, and how values get there from the host and back."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._base import regions
from orbitlite._base.regions import Region, RegionReader
from orbitlite._base.types import Json, Model
from orbitlite._compat import models, tf_private
from orbitlite._compat.patches import PerThread, swap_class
from orbitlite._compat.variables import set_handle, stored_variable, variables_of
from orbitlite._variables.layouts import HeldRegion, VariableLayout
from orbitlite._variables.lazy import needs_no_values
from orbitlite.dtensor._initializers import DeferredInitializers
from orbitlite.dtensor._layouts import TensorLayouts

# Whether a graph reads weights as they are, and does not gather them along the batch axis.
reads_as_stored = PerThread(False)
_whole_reads: PerThread[dict[int, tf.Tensor] | None] = PerThread(None)
_earlier_reads: PerThread[dict[int, tf.Tensor]] = PerThread({})


class MeshLayout(VariableLayout):
    """The layout of a `ShardedVariable`, whose DTensor layout says which device holds what."""

    def regions(self) -> list[Region]:
        return regions_of(self.variable.layout, self.variable.shape)

    def fill(self, read: RegionReader) -> None:
        self.variable.assign(_packed(read(self.regions()), self.variable.layout))

    def partition(self, num_workers: int) -> list[HeldRegion]:
        values = dict(zip(self.regions(), dtensor.unpack(self.variable.read_value()), strict=True))
        holders: dict[Region, set[int]] = {}
        everywhere = regions_of(self.variable.layout, self.variable.shape, everywhere=True)
        for device, region in enumerate(everywhere):
            holders.setdefault(region, set()).add(device * num_workers // len(everywhere))
        return [
            HeldRegion(region, sorted(workers), functools.partial(values.get, region))
            for region, workers in holders.items()
        ]


class ShardedVariable(dtensor.DVariable):
    """A `DVariable` that the host can treat as one whole array.

    So `get_weights`, `set_weights`, metrics and checkpoints work as they are. Where a variable
    spans processes, all of them must read it together.

    Attributes:
        distribute_strategy: Its `Sharding`, under the name that a mirrored variable uses.
        initializers: The deferred initializers of its mesh, which may include its own.
    """

    layout_class = MeshLayout
    initializers: DeferredInitializers
    _save_as_bf16 = False

    @property
    def device(self) -> str:
        """This process's host, since optimizers compute a slot's first value on this device."""
        return self.layout.mesh.host_mesh().local_devices()[0]

    def numpy(self) -> np.ndarray:
        """Returns the whole value."""
        return gather(self.read_value())

    def value(self) -> tf.Tensor:
        """Returns a DTensor, but on the host a plain tensor for a counter, which any op accepts."""
        if self.shape.rank == 0 and not self.trainable and tf.executing_eagerly():
            return tf.constant(self.numpy())
        return super().value()

    def assign(self, value: tf.Tensor, *args: object, **kwargs: object) -> tf.Variable:
        """Sets the value, from a DTensor or from a whole array."""
        if not tf.executing_eagerly():
            self._ensure_initialized()
            return super().assign(value, *args, **kwargs)
        value = tf.convert_to_tensor(value, self.dtype)
        if not dtensor.is_dtensor(value) and value.shape == self.shape:
            value = scatter(value, self.layout)
        result = super().assign(value, *args, **kwargs)
        self.initializers.deferred.pop(id(self), None)
        return result

    def assign_add(self, *args: object, **kwargs: object) -> tf.Variable:
        """Adds to the value."""
        self._ensure_initialized()
        return super().assign_add(*args, **kwargs)

    def assign_sub(self, *args: object, **kwargs: object) -> tf.Variable:
        """Subtracts from the value."""
        self._ensure_initialized()
        return super().assign_sub(*args, **kwargs)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """Gathers from an ordinary read, whose gradient is dense. DTensor has no sparse one."""
        return tf.gather(self.value(), indices, name=name)

    def _ensure_initialized(self) -> None:
        is_needed = tf.executing_eagerly() or not needs_no_values.value
        if is_needed and id(self) in self.initializers.deferred:
            self.initializers.run()

    # DTensor's own way to save needs its own kind of checkpoint once there are several processes.

    def _serialize_to_tensors(self) -> dict[str, Any]:
        read = tf_private.DeferredTensor(lambda: tf.constant(self.numpy()), self.dtype, self.device)
        return {"VARIABLE_VALUE": read}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"The variable {self.name!r} is on a mesh, which a SavedModel cannot hold. Export "
            "inside `with orbitlite.dtensor.gathered(model):`."
        )

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        read = super()._read_variable_op
        self._ensure_initialized()
        if (earlier := _earlier_reads.value.get(id(self))) is not None:
            return tf_private.with_gradients(earlier, [self.handle], lambda gradient: [gradient])
        if not self.trainable or tf.executing_eagerly():
            return read()
        if (reads := _whole_reads.value) is not None:
            if id(self) not in reads:
                whole = dtensor.Layout.replicated(self.layout.mesh, self.shape.rank)
                reads[id(self)] = dtensor.relayout(read(), whole)
            return reads[id(self)]
        if reads_as_stored.value:
            return read()
        # Many ops fail on a weight that is split as the batch is. And even where this moves
        # nothing, its gradient does: into the variable's own layout.
        batch_axis = self.distribute_strategy.batch_axis
        axes = [dtensor.UNSHARDED if a == batch_axis else a for a in self.layout.sharding_specs]
        return dtensor.relayout(read(), dtensor.Layout(axes, self.layout.mesh))


def gathering_once() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a graph gathers each weight whole, and only once."""
    return _whole_reads.set_to(dict(_whole_reads.value or {}))


def read_ahead(variables: Iterable[tf.Variable]) -> contextlib.AbstractContextManager[None]:
    """Reads variables now, and returns a context in which loops and tapes use those values."""
    return _earlier_reads.set_to({id(variable): variable.read_value() for variable in variables})


def shard(variable: tf.Variable, value: tf.Tensor, layout: dtensor.Layout, owner: Any) -> None:
    """Makes `variable` a `ShardedVariable` of that value in place, on the placement `owner`."""
    if dtensor.is_dtensor(value) and dtensor.fetch_layout(value) != layout:
        value = gather(value)
    if not dtensor.is_dtensor(value):
        value = scatter(value, layout)
    handle = dtensor.DVariable(value).handle
    vars(variable).pop("pending_value", None)  # The initializer of a lazy variable.
    swap_class(variable, ShardedVariable)
    set_handle(variable, handle)
    variable.layout = dtensor.fetch_layout(value)
    variable.distribute_strategy, variable.initializers = owner.strategy, owner.initializers


def zeros_like(variable: tf.Variable, layout: dtensor.Layout) -> tf.Tensor:
    """Returns a DTensor of zeros in a variable's shape, without allocating the whole array."""
    shapes = (
        [*map(len, region)] or variable.shape for region in regions_of(layout, variable.shape)
    )
    return _packed([tf.zeros(shape, variable.dtype) for shape in shapes], layout)


@contextlib.contextmanager
def gathered(model: object) -> Iterator[None]:
    """Makes a sharded model an ordinary one for a while, to export it. It must fit on the host.

    Every process of the mesh must enter. The shards stay where they are, and what is assigned
    inside is dropped at the end.

    Args:
        model: A model, a layer or a `tf.Module`. Variables that are on no mesh are left alone.
    """
    with contextlib.ExitStack() as stack:
        # Without DTensor there is nothing to do, and `model` may be any object.
        for variable in variables_of(model) if tf_private.dtensor_has_started() else ():
            if isinstance(stored := stored_variable(variable), ShardedVariable):
                stack.enter_context(_on_host(stored))
        yield


@contextlib.contextmanager
def _on_host(variable: ShardedVariable) -> Iterator[None]:
    """Makes a variable an ordinary one of the same value, and then gives it its shards back."""
    # One resource serves each time, so that what was traced for one export fits the next.
    with tf.device(variable.device):
        if "host_handle" not in vars(variable):
            empty = tf_private.UninitializedVariable(shape=variable.shape, dtype=variable.dtype)
            variable.host_handle = empty.handle
        assign = functools.partial(tf.raw_ops.AssignVariableOp, resource=variable.host_handle)
        assign(value=variable.numpy())
    shards, swap_back = variable.handle, swap_class(variable, tf_private.ResourceVariable)
    set_handle(variable, variable.host_handle)
    try:
        yield
    finally:
        assign(value=tf.zeros([0], variable.dtype))
        swap_back()
        set_handle(variable, shards)


@contextlib.contextmanager
def sparing_kernels(layers: Iterable[Model], batch_axis: str | None) -> Iterator[None]:
    """Where a batch is smaller than a fully sharded Dense kernel, moves the batch, not the kernel.

    DTensor keeps each weight that it gathers until the backward pass is over, so that gathering all
    of them costs every device the memory of the whole model, and again for the gradients.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            kernel = models.dense_kernel(layer)
            layout = None if kernel is None else getattr(stored_variable(kernel), "layout", None)
            if layout is not None and layout.sharding_specs == [dtensor.UNSHARDED, batch_axis]:
                wrapper = functools.partial(_multiply, kernel.shape, layout)
                stack.enter_context(models.wrapping_linear_part(layer, wrapper))
        yield


@tf.autograph.experimental.do_not_convert
def _multiply(
    shape: tf.TensorShape, layout: dtensor.Layout, linear: Callable[..., tf.Tensor], x: tf.Tensor
) -> tf.Tensor:
    mesh, batch_axis = layout.mesh, layout.sharding_specs[1]
    is_static = isinstance(x, tf.Tensor) and x.shape.is_fully_defined()
    if not is_static or x.shape.rank < 2 or _whole_reads.value is not None or _earlier_reads.value:
        return linear(x)
    rows = x.shape[:-1].num_elements()
    if rows * sum(shape) >= shape.num_elements() or x.shape[0] % mesh.dim_size(batch_axis):
        return linear(x)
    whole = [dtensor.UNSHARDED] * (x.shape.rank - 1)
    x = TensorLayouts(mesh, batch_axis).whole(x)
    with reads_as_stored.set_to(True):
        columns = dtensor.relayout(linear(x), dtensor.Layout([*whole, batch_axis], mesh))
    return dtensor.relayout(columns, dtensor.Layout([batch_axis, *whole], mesh))


def scatter(whole: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    """Returns a DTensor of an array that every process holds. Each takes only its own shards."""
    array = np.asarray(whole)
    # Copies, since a slice of a tensor can keep all of that tensor alive.
    shards = (np.array(array[regions.slices(part)]) for part in regions_of(layout, array.shape))
    return _packed(shards, layout)


def _packed(shards: Iterable[tf.Tensor], layout: dtensor.Layout) -> tf.Tensor:
    placed = []
    for device, shard in zip(layout.mesh.local_devices(), shards, strict=True):
        with tf.device(device):
            placed.append(tf.identity(shard))
    return dtensor.pack(placed, layout)


def gather(tensor: tf.Tensor) -> np.ndarray:
    """Returns all of a DTensor. If other processes hold a part of it, they must call this too."""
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


def regions_of(
    layout: dtensor.Layout, shape: regions.Shape, *, everywhere: bool = False
) -> list[Region]:
    """Returns the part of an array that each device of this process holds, or each of the mesh."""
    mesh = layout.mesh

    def extent(location: Sequence[int], axis: str, size: int) -> range:
        if axis == dtensor.UNSHARDED:
            return range(size)
        length = size // mesh.dim_size(axis)
        start = location[mesh.dim_names.index(axis)] * length
        return range(start, start + length)

    locations = map(
        mesh.device_location, range(mesh.size) if everywhere else mesh.local_device_ids()
    )
    return [
        regions.region_of(map(functools.partial(extent, at), layout.sharding_specs, shape), shape)
        for at in locations
    ]


def exchange(mesh: dtensor.Mesh, value: Json) -> list[Json]:
    """Returns the small JSON value that each process of the mesh passed, in their order."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int32)
    longest = int(_from_each_device(mesh, np.array([len(text)], np.int32)).max())
    # DTensor compiles for each shape, so lengths are rounded up. JSON ignores the spaces.
    length = max(256, 1 << longest.bit_length())
    texts = _from_each_device(mesh, np.pad(text, (0, length - len(text)), constant_values=ord(" ")))
    return [
        json.loads(row.astype(np.uint8).tobytes()) for row in texts[:: mesh.num_local_devices()]
    ]


def _from_each_device(mesh: dtensor.Mesh, row: np.ndarray) -> np.ndarray:
    """Returns a row for each device of the mesh, in the order of their ids."""
    host = mesh.host_mesh()
    block = tf.constant(row.reshape([1] * len(host.dim_names) + [-1]))
    layout = dtensor.Layout([*host.dim_names, dtensor.UNSHARDED], host)
    return gather(dtensor.pack([block] * host.num_local_devices(), layout)).reshape(host.size, -1)
