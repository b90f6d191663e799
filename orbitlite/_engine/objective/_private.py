"""Tells in what kind of graph a random op is being made."""

import tensorflow as tf
from tensorflow.python.ops import control_flow_v2_func_graphs


def is_vectorized() -> bool:
    """Whether an op made now is in the body of a `tf.vectorized_map`, or in a function of it."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and "loop_body" not in graph.get_name_scope():
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_inline_in(graph: tf.Graph | None) -> bool:
    """Whether an op made now is in `graph`, or in a loop or a branch of it. None stands for eager.

    It is False in a `tf.function`, whose trace is kept and may be exported, and in the body of a
    `tf.vectorized_map`, where one seed would give all rows the same numbers.
    """
    if tf.executing_eagerly():
        return graph is None
    current = tf.compat.v1.get_default_graph()
    while "loop_body" not in current.get_name_scope():
        if current is graph:
            return True
        if not isinstance(current, control_flow_v2_func_graphs.ControlFlowFuncGraph):
            return False
        current = current.outer_graph
    return False
