"""Orders a traced step so that, at the end of its data, it stops where an eager step would."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from orbitlite.utils import _private

END_OF_DATA = (tf.errors.OutOfRangeError, StopIteration)


def fetch_in_order(step_fn: Any) -> Callable[[Any], Any]:
    """Wraps a step so that, when traced, no update or summary moves across `next(iterator)`.

    TensorFlow orders only operations that share a tensor or a resource. Counting the step or
    decaying a weight needs no batch, so it could run although `next(iterator)` then fails.
    """
    inlined_fn = step_fn
    is_function = isinstance(step_fn, tf.types.experimental.PolymorphicFunction)
    if is_function and not _private.is_jit_compiled(step_fn):
        inlined_fn = step_fn.python_function  # A graph of its own could not be given more edges.

    def ordered_step(iterator: Any) -> Any:
        if tf.executing_eagerly():
            return step_fn(iterator)
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        outputs = inlined_fn(iterator)
        _order(graph, start, iterator)
        return outputs

    return ordered_step


@tf.autograph.experimental.do_not_convert
def _order(graph: tf.Graph, start: int, iterator: Any) -> None:
    """Adds control edges, in program order, between the fetches and writes from op `start` on."""
    operations: Sequence[tf.Operation] = graph.get_operations()[start:]
    handles = {
        graph.capture(part).ref()
        for part in tf.nest.flatten(iterator, expand_composites=True)
        if isinstance(part, tf.Tensor) and part.dtype == tf.resource
    }
    fetches: list[tf.Operation] = []
    effects: list[tf.Operation] = []  # Since the latest fetch.
    for op in operations:
        resources = {tensor.ref() for tensor in op.inputs if tensor.dtype == tf.resource}
        # Random operations stay free: one may be an initialiser, which gets lifted out of the step.
        if not resources or not op.op_def.is_stateful or op.type == "ReadVariableOp":
            continue
        # A distributed iterator fails inside a `cond`, which is known only by taking its handle.
        if op.type == "IteratorGetNext" or resources & handles:
            _private.add_control_inputs(op, effects)
            fetches.append(op)
            effects = []
        else:
            _private.add_control_inputs(op, fetches)
            effects.append(op)
