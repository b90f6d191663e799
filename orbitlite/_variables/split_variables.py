"""Turns a mirrored variable into one whose copies each hold a part, and which still reads whole."""

# ruff: noqa: SLF001

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from orbitlite._compat import tf_private


class _Split:
    """On the host it is the whole array. Where it spans workers, all must read it together."""

    _whole_shape: tf.TensorShape
    _join: Callable[[list[tf.Tensor]], tf.Tensor]
    values: Sequence[Any]
    dtype: tf.DType
    name: str

    @property
    def shape(self) -> tf.TensorShape:
        return self._whole_shape

    def get_shape(self) -> tf.TensorShape:
        return self._whole_shape

    def read_value(self) -> tf.Tensor:
        self._check_on_host()
        return self._join([copy.read_value() for copy in self.values])

    def value(self) -> tf.Tensor:
        return self.read_value()

    def assign(self, value: Any, *_: Any, **__: Any) -> "_Split":
        self._check_on_host()
        value = tf.convert_to_tensor(value, self.dtype)
        self._whole_shape.assert_is_compatible_with(value.shape)
        for copy in self.values:
            copy.assign(_own_part(copy, value))
        return self

    def assign_add(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse()

    assign_sub = scatter_add = scatter_sub = scatter_update = assign_add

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

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"`shard_optimizer` has split {self.name!r} among the replicas, so only orbitlite can "
            "train with it. Use `orbitlite.fit` or a Trainer, or compile with a new optimizer."
        )


def split(
    variable: Any, shares: Sequence[Any], join: Callable[[list[tf.Tensor]], tf.Tensor]
) -> None:
    """Leaves each local copy its share alone, for all who hold a reference to the variable.

    Args:
        variable: A mirrored variable.
        shares: For each copy, what `cut`s its part from the whole.
        join: Makes the whole from the parts of this process.
    """
    if isinstance(variable, _Split):
        return
    variable._whole_shape, variable._join = variable.shape, join
    for copy, share in zip(variable.values, shares, strict=True):
        copy._share = share
        with tf.device(copy.device):
            part = tf_private.ResourceVariable(_own_part(copy, copy.read_value()))
        handle = part.handle
        handle._name, handle._unique_id = copy.name, copy._unique_id
        handle._parent_trackable = copy.handle._parent_trackable
        copy._handle, copy._shape = handle, part.shape
    variable.__class__ = _split_kind_of(variable.__class__)


def share_of(copy: Any) -> Any:
    """Returns what `split` was given for this copy, or None if it holds the whole."""
    return vars(copy).get("_share")


def _own_part(copy: Any, whole: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.DeepCopy(x=copy._share.cut(whole))  # A slice would keep all of it alive.


@functools.cache
def _split_kind_of(mirrored: type) -> type:
    return type(f"Split{mirrored.__name__}", (_Split, mirrored), {})
