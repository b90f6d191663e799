"""Runs the graph passes on code while it is traced."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._compat.patches import PerThread
from orbitlite._graph import _private
from orbitlite._graph.passes import PASSES
from orbitlite._graph.passes.interface import Context, MeshLayouts

# The context of the innermost `scope`. Each mirrored replica has a thread.
current: PerThread[Context | None] = PerThread(None)


@contextlib.contextmanager
def scope(**settings: Any) -> Iterator[None]:
    """Context manager that applies the graph passes to what this thread traces. No-op if eager.

    `settings` set fields of the passes' `Context`. A nested scope inherits the other fields, and
    makes the current default graph the `Context.graph`.
    """
    if tf.executing_eagerly():
        yield
        return
    graph, outer = tf.compat.v1.get_default_graph(), current.value
    with current.set_to(dataclasses.replace(outer or Context(graph), graph=graph, **settings)):
        if outer:
            yield
            return
        with _private.on_each_op(_rewrite_op), _private.on_each_graph(_rewrite_graph):
            yield
            _rewrite_graph(graph)


def mesh_layouts() -> MeshLayouts:
    """Returns the mesh's layouts if this thread is tracing a step on a mesh, else None."""
    return current.value.layouts if current.value else None


def after_backward() -> None:
    """Runs the passes' `after_backward` hooks. Call it between the gradients and the update."""
    if context := current.value:
        for graph_pass in PASSES:
            graph_pass.after_backward(tf.compat.v1.get_default_graph(), context)


def _rewrite_graph(graph: tf.Graph) -> None:
    if context := current.value:
        for graph_pass in PASSES:
            graph_pass.rewrite_graph(graph, context)


def _rewrite_op(_: str, __: object, outputs: Sequence[tf.Tensor] | None) -> list[tf.Tensor] | None:
    context = current.value
    if context and outputs and len(outputs) == 1 and tf.is_symbolic_tensor(old := outputs[0]):
        for graph_pass in PASSES:
            if (new := graph_pass.rewrite_op(old.op, context)) is not None:
                return [tf.ensure_shape(new, new.shape.merge_with(old.shape))]
    return None
