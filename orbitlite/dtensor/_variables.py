"""Variables on a mesh: how they get their first values, and how graphs and the host read them."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._base.regions import Region, RegionReader
from orbitlite._base.types import Model
from orbitlite._compat import models, tf_private
from orbitlite._compat.patches import PerThread, swap_class
from orbitlite._compat.variables import set_handle, stored_variable, variables_of
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import HeldRegion, VariableLayout
from orbitlite._variables.lazy import needs_no_values
from orbitlite.dtensor import _private
from orbitlite.dtensor._layouts import TensorLayouts, gather, packed, regions_of, scatter

# Whether a graph reads weights as they are, and does not gather them along the batch axis.
reads_as_stored = PerThread(False)
# Whether an eager read gathers a variable into a plain tensor. All processes must read alike then.
reads_plain = PerThread(False)
# While this is a dict, a graph gathers each weight whole and only once, and caches it here by id.
whole_reads: PerThread[dict[int, tf.Tensor] | None] = PerThread(None)
# Values that were read before a loop, by their variable's id. Reads inside the loop reuse them.
earlier_reads: PerThread[dict[int, tf.Tensor]] = PerThread({})


class DeferredVariable(NamedTuple):
    """A variable that is zeros until `initializer` runs, in creation `order` to keep its seed."""

    order: int
    path: str
    variable: tf.Variable
    initializer: Callable[[], tf.Tensor]


class DeferredInitializers:
    """The initializers of the variables of one mesh, which run when a value is first needed.

    Attributes:
        deferred: The variables whose initializers have not run, by id. Assigning to one drops it.
    """

    def __init__(self, workers: Workers) -> None:
        self.deferred: dict[int, DeferredVariable] = {}
        self._workers = workers
        self._unchecked: dict[int, tuple[str, int]] = {}  # By id, as two models may share a path.

    def run(self) -> None:
        """Initializes the deferred variables one by one, in creation order. Not a collective."""
        with tf.init_scope():
            for _, path, variable, initializer in sorted(self.deferred.values()):
                value = initializer()
                self.record_checksum(variable, path, value)
                if dtensor.is_dtensor(value):
                    value = dtensor.relayout(value, variable.layout)
                variable.assign(value)
                del value  # Before the next is computed.

    def record_checksum(self, variable: tf.Variable, path: str, value: tf.Tensor) -> None:
        """Hashes a weight's unsharded `value`, to check later that all processes have the same."""
        if path and self._workers.count > 1 and not dtensor.is_dtensor(value):
            self._unchecked[id(variable)] = path, zlib.crc32(np.ravel(value).view(np.uint8).data)

    def compare_checksums(self, ids: Container[int] | None = None) -> None:
        """Collective that raises ValueError if processes hashed a variable in `ids` differently."""
        own = sorted(self._unchecked.pop(i) for i in [*self._unchecked] if ids is None or i in ids)
        everyone = self._workers.exchange([checksum for _, checksum in own]) if own else []
        for (path, _), *sums in zip(own, *everyone, strict=True):
            if len(set(sums)) > 1:
                raise ValueError(
                    f"The processes of the mesh have different values for {path!r}. Give all the "
                    "same seed before the model is built, as with `keras.utils.set_random_seed(0)`."
                )


class MeshLayout(VariableLayout):
    """Tells a checkpoint which slices of a `MeshVariable` a process holds, and fills them."""

    def regions(self) -> list[Region]:
        return regions_of(self.variable.layout, self.variable.shape)

    def fill(self, read: RegionReader) -> None:
        self.variable.assign(packed(read(self.regions()), self.variable.layout))

    def partition(self, num_workers: int) -> list[HeldRegion]:
        values = dict(zip(self.regions(), dtensor.unpack(self.variable.read_value()), strict=True))
        holders: dict[Region, set[int]] = {}
        layout, ids = self.variable.layout, range(self.variable.layout.mesh.size)
        for device, region in enumerate(regions_of(layout, self.variable.shape, ids)):
            holders.setdefault(region, set()).add(device * num_workers // len(ids))
        return [
            HeldRegion(region, sorted(workers), functools.partial(values.get, region))
            for region, workers in holders.items()
        ]


# Not `ShardedVariable`: tf_keras takes any class of that name for a list of variables.
class MeshVariable(dtensor.DVariable):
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
        """Names this process's CPU, not the mesh: optimizers initialize their slots on `device`."""
        return self.layout.mesh.host_mesh().local_devices()[0]

    def numpy(self) -> np.ndarray:
        with reads_plain.set_to(False):
            return gather(self.read_value())

    def value(self) -> tf.Tensor:
        """Returns a DTensor, but a plain tensor for a non-trainable scalar that is read eagerly."""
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

    def assign_add(self, delta: tf.Tensor, *args: object, **kwargs: object) -> tf.Variable:
        return super().assign_add(self._as_operand(delta), *args, **kwargs)

    def assign_sub(self, delta: tf.Tensor, *args: object, **kwargs: object) -> tf.Variable:
        return super().assign_sub(self._as_operand(delta), *args, **kwargs)

    def _as_operand(self, delta: tf.Tensor) -> tf.Tensor:
        self._ensure_initialized()
        is_plain = reads_plain.value and tf.executing_eagerly()
        return scatter(tf.convert_to_tensor(delta, self.dtype), self.layout) if is_plain else delta

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """Reads the whole variable, then gathers rows, since DTensor has no op for both."""
        return tf.gather(self.value(), indices, name=name)

    # Nor has it ops to write some rows of a variable, as optimizers do with a sparse gradient.

    def scatter_add(self, sparse_delta: tf.IndexedSlices, *_: object, **__: object) -> tf.Variable:
        return self.assign_add(self._by_row(sparse_delta.values, sparse_delta))

    def scatter_sub(self, sparse_delta: tf.IndexedSlices, *_: object, **__: object) -> tf.Variable:
        return self.assign_sub(self._by_row(sparse_delta.values, sparse_delta))

    def _by_row(self, values: tf.Tensor, slices: tf.IndexedSlices) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, slices.indices, self.shape[0])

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
        is_plain = reads_plain.value and tf.executing_eagerly()
        value = tf.constant(self.numpy()) if is_plain else earlier_reads.value.get(id(self))
        if value is not None:
            return tf_private.with_gradients(value, [self.handle], lambda gradient: [gradient])
        if not self.trainable or tf.executing_eagerly():
            return read()
        if (reads := whole_reads.value) is not None:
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
        return _private.relayout_keeping_slices(read(), dtensor.Layout(axes, self.layout.mesh))


def shard(variable: tf.Variable, value: tf.Tensor, layout: dtensor.Layout, owner: Any) -> None:
    """Makes `variable` a `MeshVariable` of `value` in place, managed by `owner`'s mesh."""
    if dtensor.is_dtensor(value) and dtensor.fetch_layout(value) != layout:
        value = gather(value)
    if not dtensor.is_dtensor(value):
        value = scatter(value, layout)
    handle = dtensor.DVariable(value).handle
    vars(variable).pop("pending_value", None)  # The initializer of a lazy variable.
    swap_class(variable, MeshVariable)
    set_handle(variable, handle)
    variable.layout = dtensor.fetch_layout(value)
    variable.distribute_strategy, variable.initializers = owner.strategy, owner.initializers


@contextlib.contextmanager
def gathered(model: object) -> Iterator[None]:
    """Context manager that unshards a model, for example to export it. It must fit on the host.

    Every process of the mesh must enter. The shards stay where they are, and what is assigned
    inside is dropped at the end.

    Args:
        model: A model, a layer or a `tf.Module`. Variables that are on no mesh are left alone.
    """
    with contextlib.ExitStack() as stack:
        # Without DTensor there is nothing to do, and `model` may be any object.
        for variable in variables_of(model) if tf_private.dtensor_has_started() else ():
            if isinstance(stored := stored_variable(variable), MeshVariable):
                _move_to_host(stored, stack)
        yield


def _move_to_host(variable: MeshVariable, undo: contextlib.ExitStack) -> None:
    """Turns a sharded variable into an ordinary CPU variable, until the stack `undo` closes."""
    # One resource serves each time, so that what was traced for one export fits the next.
    with tf.device(variable.device):
        if "host_handle" not in vars(variable):
            empty = tf_private.UninitializedVariable(shape=variable.shape, dtype=variable.dtype)
            variable.host_handle = empty.handle
        assign = functools.partial(tf.raw_ops.AssignVariableOp, resource=variable.host_handle)
        assign(value=variable.numpy())
    undo.callback(set_handle, variable, variable.handle)
    undo.callback(swap_class(variable, tf_private.ResourceVariable))
    undo.callback(assign, value=tf.zeros([0], variable.dtype))
    set_handle(variable, variable.host_handle)


@contextlib.contextmanager
def sparing_kernels(layers: Iterable[Model], batch_axis: str | None) -> Iterator[None]:
    """Context manager: FSDP Dense layers all-gather the batch, not the kernel, if that is less.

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
    if not is_static or x.shape.rank < 2 or whole_reads.value is not None or earlier_reads.value:
        return linear(x)
    rows = x.shape[:-1].num_elements()
    if rows * sum(shape) >= shape.num_elements() or x.shape[0] % mesh.dim_size(batch_axis):
        return linear(x)
    whole = [dtensor.UNSHARDED] * (x.shape.rank - 1)
    x = TensorLayouts(mesh, batch_axis).whole(x)
    with reads_as_stored.set_to(True):
        columns = dtensor.relayout(linear(x), dtensor.Layout([*whole, batch_axis], mesh))
    return dtensor.relayout(columns, dtensor.Layout([batch_axis, *whole], mesh))
