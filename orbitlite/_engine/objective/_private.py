"""Tells in what kind of graph a random op is being made, and keeps seeded traces apart."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.ops import control_flow_v2_func_graphs

from orbitlite._compat.patches import PerThread, patched

_make_context = function_context.make_function_context
_owner: PerThread[object] = PerThread(None)


@contextlib.contextmanager
def traces_of(owner: object) -> Iterator[None]:
    """Context manager in which a `tf.function` reuses only traces made with the same `owner`."""
    with _owner.set_to(owner), patched(function_context, make_function_context=_owned_context):
        yield


def _owned_context(*args: Any, **kwargs: Any) -> Any:
    key = _make_context(*args, **kwargs)
    return key if _owner.value is None else key._replace(context=(key.context, _owner.value))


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
