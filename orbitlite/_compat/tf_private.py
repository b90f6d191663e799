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
from tensorflow.python.ops import control_flow_util, resource_variable_ops, summary_ops_v2
from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable

__all__ = ["DeferredTensor", "ResourceVariable", "UninitializedVariable", "watch_on_tapes"]


def last_variable_creator(creator: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Like `tf.variable_creator_scope`, but it runs after all such scopes, however nested."""
    # Public scopes have the priority 100, and that of `tf.function` has 50.
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=75)


def dtensor_has_started() -> bool:
    """Whether DTensor's device exists. It reads its settings when it is made."""
    return _dtensor_api._dtensor_singleton is not None


def evaluated(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the value of a tensor that is being traced, which must depend on no argument."""

    def copy() -> tf.Tensor:
        return lift_to_graph.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    with tf.init_scope():
        return tf.function(copy, autograph=False).get_concrete_function()()


def gather_alike(tensor: tf.Tensor) -> tf.Tensor:
    """Joins tensors of one shape from the replicas of all workers. Call it on each replica.

    The public gather first exchanges shapes, and copies its input and its result several times.
    """
    context = tf.distribute.get_replica_context()
    extended = context.strategy.extended
    launcher = extended._cross_device_ops._launchers[context._replica_id]
    return launcher._all_gather(tensor, extended._communication_options)


def is_in_xla() -> bool:
    """Whether XLA will compile the graph that is being traced."""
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

    Unlike `tf.custom_gradient`, this takes the handles of variables, and walks no graph.
    """
    with record.stop_recording():
        result = tf.identity(value)
    record.record_operation("WithGradients", [result], list(sources), gradients)
    return result


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Returns `tensor`, which XLA then computes apart from what uses it. Only XLA can run this."""
    return tf.ensure_shape(gen_xla_ops.xla_optimization_barrier([tensor])[0], tensor.shape)


def pipeline_stages(iterator: tf.data.Iterator) -> set[str]:
    """Returns the class names of the transformations in an iterator's pipeline, less options."""
    found, unseen = set(), [iterator._dataset]
    while unseen:
        found.add(type(stage := unseen.pop()).__name__)
        unseen += stage._inputs()
    return found - {"_OptionsDataset"}


def variable_creators() -> list[Callable[..., Any]]:
    """Returns the creators that are in force in this thread, the innermost last."""
    return [creator for _, creator in tf.compat.v1.get_default_graph()._variable_creator_stack]


def traced_function_is_asking() -> bool:
    """Whether the caller was called because a traced function is about to use a variable.

    Under a tape or in a graph, such a function reads the `trainable` of each of its variables
    before it runs. There is no other hook.
    """
    frame = sys._getframe(2)
    noting = frame.f_code is resource_variable_ops.variable_accessed.__code__
    return noting and frame.f_back is not None and frame.f_back.f_code.co_name == "_call_flat"


@contextlib.contextmanager
def keeping_default_writer() -> Iterator[None]:
    """Undoes a summary writer's `as_default`, which lasts for good if its closing flush fails."""
    state = summary_ops_v2._summary_state
    writer = state.writer
    try:
        yield
    except tf.errors.OpError:
        state.writer = writer
        raise
