"""Changes what kind of variable an object is: one on a mesh, or an ordinary one again."""

# ruff: noqa: SLF001

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._compat import tf_private


class MeshVariable(dtensor.DVariable):
    """A `DVariable` that saves as its `numpy`, and whose subclass has a say in each read."""

    def _as_read(self, read: Callable[[], tf.Tensor]) -> tf.Tensor:
        raise NotImplementedError

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self._as_read(super()._read_variable_op)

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


def move_to_mesh(variable: tf.Variable, cls: type[MeshVariable], value: tf.Tensor) -> None:
    """Makes `variable` a `cls` that holds this DTensor, for all who hold a reference to it."""
    vars(variable).pop("_pending", None)  # The initializer of a lazy one.
    _become(variable, cls, dtensor.DVariable(value).handle)
    variable.layout, variable._save_as_bf16 = dtensor.fetch_layout(value), False


@contextlib.contextmanager
def on_host(variable: MeshVariable) -> Iterator[None]:
    """Makes it an ordinary variable of the same value, and then gives it its shards back."""
    # One stand-in serves each time, so that what was traced for one export fits the next.
    with tf.device(variable.device):
        if "_stand_in" not in vars(variable):
            variable._stand_in = tf_private.UninitializedVariable(
                shape=variable.shape, dtype=variable.dtype
            ).handle
        tf.raw_ops.AssignVariableOp(resource=variable._stand_in, value=variable.numpy())
    cls, shards = type(variable), variable.handle
    _become(variable, tf_private.ResourceVariable, variable._stand_in)
    try:
        yield
    finally:
        nothing = tf.zeros([0], variable.dtype)
        tf.raw_ops.AssignVariableOp(resource=variable._stand_in, value=nothing)
        _become(variable, cls, shards)


def _become(variable: tf.Variable, cls: type, handle: tf.Tensor) -> None:
    handle._name, handle._unique_id = variable.name, variable._unique_id
    handle._parent_trackable = weakref.ref(variable)
    variable.__class__, variable._handle = cls, handle
