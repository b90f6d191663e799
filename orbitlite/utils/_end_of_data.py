"""Makes a traced step meet the end of its data as an eager step would."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

END_OF_DATA = (tf.errors.OutOfRangeError, StopIteration)


def can_end(datasets: Any) -> bool:
    """Whether any dataset of a nest is not known to repeat for ever."""
    for dataset in tf.nest.flatten(datasets):
        size = getattr(dataset, "cardinality", None)  # A method, but a property once distributed.
        size = size() if callable(size) else size
        if size is None or size != tf.data.INFINITE_CARDINALITY:
            return True
    return False


def fetch_in_order(step_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a step so that, when traced, no side effect crosses the taking of a batch.

    TensorFlow orders only operations that share a tensor or a resource. Counting the step or
    decaying a weight needs no batch, so it may run although `next(iterator)` then fails.
    """
    if isinstance(step_fn, tf.types.experimental.PolymorphicFunction) and not step_fn._jit_compile:
        step_fn = step_fn.python_function  # Its own graph would be closed to us.

    def ordered_step(iterator: Any) -> Any:
        if tf.executing_eagerly():
            return step_fn(iterator)
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        outputs = step_fn(iterator)
        _order(graph, start, iterator)
        return outputs

    return ordered_step


@tf.autograph.experimental.do_not_convert
def _order(graph: tf.Graph, start: int, iterator: Any) -> None:
    """Adds control edges to the operations from `start` on. They all follow program order."""
    operations: Sequence[tf.Operation] = graph.get_operations()[start:]
    handles = {
        graph.capture(part).ref()
        for part in tf.nest.flatten(iterator, expand_composites=True)
        if isinstance(part, tf.Tensor) and part.dtype == tf.resource
    }
    fetches: list[tf.Operation] = []
    effects: list[tf.Operation] = []  # Since the latest fetch.
    for op in operations:
        if not op.op_def.is_stateful or op.type == "ReadVariableOp":
            continue
        # A distributed iterator fails inside a `cond`, which is known only by taking its handle.
        if op.type == "IteratorGetNext" or any(tensor.ref() in handles for tensor in op.inputs):
            op._add_control_inputs(effects)
            fetches.append(op)
            effects = []
        else:
            op._add_control_inputs(fetches)
            effects.append(op)
