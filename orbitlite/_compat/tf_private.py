"""Accessors of TensorFlow's private names that several packages share. Each name has a test."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.dtensor.python import api as _dtensor_api
from tensorflow.python.checkpoint.tensor_callable import Callable as DeferredTensor
from tensorflow.python.eager import lift_to_graph, record
from tensorflow.python.eager.tape import variable_accessed as watch_on_tapes
from tensorflow.python.ops import (
    control_flow_util,
    custom_gradient,
    resource_variable_ops,
    summary_ops_v2,
)
from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable

from orbitlite._compat.patches import PerThread, patched

__all__ = ["DeferredTensor", "ResourceVariable", "UninitializedVariable", "watch_on_tapes"]

_VARIABLE_ACCESSED = resource_variable_ops.variable_accessed.__code__


def last_variable_creator(creator: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Like `tf.variable_creator_scope`, but `creator` runs after those of all public scopes."""
    # Public scopes have the priority 100, and that of `tf.function` has 50.
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=75)


def dtensor_has_started() -> bool:
    """Whether DTensor's device exists yet. DTensor reads its settings only when creating it."""
    return _dtensor_api._dtensor_singleton is not None


def evaluated(tensor: tf.Tensor) -> tf.Tensor:
    """Eagerly computes a symbolic tensor, which must not depend on its function's arguments."""

    def copy() -> tf.Tensor:
        return lift_to_graph.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    with tf.init_scope():
        return tf.function(copy, autograph=False).get_concrete_function()()


def gather_alike(tensor: tf.Tensor) -> tf.Tensor:
    """All-gathers `tensor`, which has one shape on all replicas. Call it in a replica context.

    The public gather first exchanges shapes, and copies its input and its result several times.
    """
    context = tf.distribute.get_replica_context()
    extended = context.strategy.extended
    launcher = extended._cross_device_ops._launchers[context._replica_id]
    return launcher._all_gather(tensor, extended._communication_options)


def is_in_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape may want the gradient of a tensor, or of the variable with that handle."""
    return bool(record.should_record_backprop([tensor]))


def with_gradients(
    value: tf.Tensor,
    sources: Sequence[tf.Tensor],
    gradients: Callable[[tf.Tensor], Sequence[tf.Tensor]],
) -> tf.Tensor:
    """Returns `value` with a custom gradient: `gradients(upstream)` gives those of `sources`.

    Unlike with `tf.custom_gradient`, a source may be a variable's handle, and no graph is searched.
    """
    with record.stop_recording():
        result = tf.identity(value)
    record.record_operation("WithGradients", [result], list(sources), gradients)
    return result


@contextlib.contextmanager
def finding_custom_gradients() -> Iterator[list[str]]:
    """Yields a list of the names of the user's custom gradients that this thread calls."""
    found: list[str] = []
    lists = _custom_gradients.set_to([*_custom_gradients.value, found])
    with lists, patched(custom_gradient, **_NOTING_DECORATORS):
        yield found


def _noting(decorator: Callable[..., Any]) -> Callable[..., Any]:
    def note(function: Any, *args: Any) -> Any:
        # The gradients that these define are linear, except float8's, which the engine knows.
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if package not in ("tensorflow", "keras", "orbitlite"):
            for found in _custom_gradients.value:
                found.append(getattr(function, "__name__", "a layer"))
        return decorator(function, *args)

    return note


_custom_gradients = PerThread[list[list[str]]]([])
_NOTING_DECORATORS = {
    name: _noting(getattr(custom_gradient, name))
    for name in ("_eager_mode_decorator", "_graph_mode_decorator")
}


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """An identity that stops XLA from fusing across it. It only runs under XLA."""
    return tf.ensure_shape(gen_xla_ops.xla_optimization_barrier([tensor])[0], tensor.shape)


def pipeline_stages(iterator: tf.data.Iterator) -> set[str]:
    """Returns the class names of all datasets in an iterator's pipeline, except `with_options`."""
    found, unseen = set(), [iterator._dataset]
    while unseen:
        found.add(type(stage := unseen.pop()).__name__)
        unseen += stage._inputs()
    return found - {"_OptionsDataset"}


def variable_creators() -> list[Callable[..., Any]]:
    """Returns the functions of this thread's open variable creator scopes, the innermost last."""
    return [creator for _, creator in tf.compat.v1.get_default_graph()._variable_creator_stack]


def traced_function_is_asking() -> bool:
    """Whether a `tf.function` is reading a variable's `trainable`. Call this from the getter.

    Under a tape or in a graph, a `tf.function` reads the `trainable` of each of its variables
    before it runs. There is no other way to notice that it is about to run.
    """
    frame = sys._getframe(2)
    if frame.f_code is not _VARIABLE_ACCESSED:
        return False
    # A watcher of variables may have wrapped that function.
    while frame.f_back is not None and frame.f_code.co_name.endswith("accessed"):
        frame = frame.f_back
    return frame.f_code.co_name == "_call_flat"


@contextlib.contextmanager
def keeping_default_writer() -> Iterator[None]:
    """Context manager that restores the default summary writer, which a failed flush leaves set."""
    state = summary_ops_v2._summary_state
    writer = state.writer
    try:
        yield
    except tf.errors.OpError:
        state.writer = writer
        raise
