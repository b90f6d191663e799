"""Variables that are split among replicas, as the slots of a sharded optimizer are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from orbitlite._base import regions
from orbitlite._base.regions import Region, RegionReader
from orbitlite._compat import tf_private
from orbitlite._compat.patches import swap_class
from orbitlite._compat.variables import set_handle
from orbitlite._variables.layouts import HeldRegion, VariableLayout

# With fewer rows for each replica, rounding up would waste more than another axis does.
_FEW_ROWS = 8


class Share(NamedTuple):
    """One replica's slice of a split variable: `size` of the `length` entries along `axis`.

    All shares of a variable have the same `size`, so the last may overlap the one before it.
    """

    axis: int
    start: int
    size: int
    length: int

    @classmethod
    def of(cls, shape: Sequence[int], replica: int, replicas: int) -> "Share | None":
        """Returns a replica's share of an array, or None if the array is too small to split."""
        is_by_rows = len(shape) < 3 or shape[0] >= _FEW_ROWS * replicas  # As tables must be.
        axis = 0 if is_by_rows else list(shape).index(max(shape))
        if replicas == 1 or not shape or (length := shape[axis]) < replicas:
            return None
        size = -(-length // replicas)
        return cls(axis, min(replica * size, length - size), size, length)

    def region(self, shape: regions.Shape) -> Region:
        along = range(self.start, self.start + self.size)
        return regions.region_of([*map(range, shape[: self.axis]), along], shape)

    def cut(self, whole: tf.Tensor) -> tf.Tensor:
        """Slices this replica's part out of the full, unsharded array."""
        return whole[(*[slice(None)] * self.axis, slice(self.start, self.start + self.size))]

    def joined(self, parts: tf.Tensor) -> tf.Tensor:
        """Returns the whole array, given the shares of all replicas along a new first axis."""
        if self.axis:
            parts = tf.concat(tf.unstack(parts), self.axis)
        else:
            parts = tf.reshape(parts, [-1, *parts.shape[2:]])
        if parts.shape[self.axis] == self.length:
            return parts
        ends = [self.length - self.size, parts.shape[self.axis] - self.length, self.size]
        first, _, last = tf.split(parts, ends, self.axis)
        return tf.concat([first, last], self.axis)


class SplitLayout(VariableLayout):
    """The layout of a mirrored variable whose copies each hold one `Share`."""

    def regions(self) -> list[Region]:
        return [copy.share.region(self.variable.shape) for copy in self.variable.values]

    def fill(self, read: RegionReader) -> None:
        for copy, value in zip(self.variable.values, read(self.regions()), strict=True):
            copy.assign(value)

    def partition(self, num_workers: int) -> list[HeldRegion]:
        shape, copies, held = self.variable.shape.as_list(), self.variable.values, []
        share: Share = copies[0].share

        def read(copy: tf.Variable, region: Region) -> tf.Tensor:
            return regions.cut(copy.read_value(), region, copy.share.region(shape))

        for replica, start in enumerate(range(0, share.length, share.size)):
            worker, local = divmod(replica, len(copies))
            size = min(share.size, share.length - start)  # Less the overlap with the one before.
            region = share._replace(start=start, size=size).region(shape)
            read_region = functools.partial(read, copies[local], region)
            held.append(HeldRegion(region, [worker], read_region))
        return held


class _SplitVariable:
    """Mixin that reads and assigns a sharded variable whole, eagerly. Reads are collectives."""

    layout_class = SplitLayout
    whole_shape: tf.TensorShape
    join: Callable[[list[tf.Tensor]], tf.Tensor]
    values: Sequence[Any]
    dtype: tf.DType
    name: str

    def get_shape(self) -> tf.TensorShape:
        return self.whole_shape

    def read_value(self) -> tf.Tensor:
        self._check_on_host()
        return self.join([copy.read_value() for copy in self.values])

    def assign(self, value: Any, *_: Any, **__: Any) -> "_SplitVariable":
        self._check_on_host()
        value = tf.convert_to_tensor(value, self.dtype)
        self.whole_shape.assert_is_compatible_with(value.shape)
        for copy in self.values:
            copy.assign(_own_part(copy, value))
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read_value(), dtype)

    def _dense_var_to_tensor(self, dtype: Any = None, *_: Any, **__: Any) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        read = tf_private.DeferredTensor(self.read_value, self.dtype, self.values[0].device)
        return {"VARIABLE_VALUE": read}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])

    def _check_on_host(self) -> None:
        if not tf.executing_eagerly() or (
            tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        ):
            self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"`shard_optimizer` has split {self.name!r} among the replicas, so only orbitlite can "
            "train with it. Use `orbitlite.fit` or a Trainer, or compile with a new optimizer."
        )

    shape, value = property(get_shape), read_value
    assign_add = assign_sub = scatter_add = scatter_sub = scatter_update = _refuse


def split(
    variable: Any, shares: Sequence[Share], join: Callable[[list[tf.Tensor]], tf.Tensor]
) -> None:
    """Shrinks each local copy of a mirrored variable to its share in place, unless already split.

    `join` makes the whole value from the values of the local copies. It may be a collective.
    """
    if isinstance(variable, _SplitVariable):
        return
    variable.whole_shape, variable.join = variable.shape, join
    for copy, share in zip(variable.values, shares, strict=True):
        copy.share = share
        with tf.device(copy.device):
            part = tf_private.ResourceVariable(_own_part(copy, copy.read_value()))
        set_handle(copy, part.handle, part.shape)
    swap_class(variable, _split_class_of(variable.__class__))


def share_of(copy: tf.Variable) -> Share | None:
    """Returns the slice of a sharded variable that a replica's `copy` holds. None if unsharded."""
    return vars(copy).get("share")


def _own_part(copy: Any, whole: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.DeepCopy(x=copy.share.cut(whole))  # A slice would keep all of it alive.


@functools.cache
def _split_class_of(mirrored: type) -> type:
    return type(f"Split{mirrored.__name__}", (_SplitVariable, mirrored), {})
