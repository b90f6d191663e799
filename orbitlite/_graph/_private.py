"""The private parts of TensorFlow that reading and editing a graph needs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import (
    auto_control_deps_utils,
    func_graph,
    op_callbacks,
    ops,
    random_seed,
)
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import resource_variable_ops, script_ops
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph as specialized_graph
from tensorflow.python.ops.handle_data_util import copy_handle_data

from orbitlite._compat.patches import PerThread, patched

__all__ = ["copy_handle_data", "specialized_graph", "value_container"]

_trace_graph = func_graph.func_graph_from_py_func
_variable_accessed = resource_variable_ops.variable_accessed


def function_graph(graph: tf.Graph, name: str) -> tf.Graph:
    """Returns the graph of the function `name` in `graph`'s library."""
    function = graph._functions[name]
    if not hasattr(function, "graph"):  # It came from a SavedModel of TensorFlow 1.
        with graph.as_default():
            function.graph = function_def_to_graph(function.cached_definition)
    return function.graph


def function_graphs(graph: tf.Graph) -> list[tf.Graph]:
    return [function_graph(graph, name) for name in [*graph._functions]]


def read_only_inputs(graph: tf.Graph) -> list[int]:
    """Returns the indices of a function graph's inputs that are variables which it only reads."""
    return auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)


def creation_order(variable: tf.Variable) -> int:
    return variable.handle._id


def define_like(name: str, owner: tf.Graph, build: Callable[[tf.Graph], None]) -> str:
    """Adds a function to the default graph's library, and returns its name.

    `build` fills the new function's graph. The attributes are those of `owner`'s function `name`.
    """
    graph = func_graph.FuncGraph(name)
    with graph.as_default():
        build(graph)
    attributes = dict(owner._functions[name].cached_definition.attr)
    attributes.pop("_input_shapes", None)
    function = atomic_function.from_func_graph(f"{name}_{ops.uid()}", graph, attributes)
    tf.compat.v1.get_default_graph()._add_function_recursive(function)
    return tf.compat.as_str(function.name)


def share_function(name: str, owner: tf.Graph) -> None:
    """Lets ops of the default graph call the function `name` of `owner`'s library."""
    tf.compat.v1.get_default_graph()._add_function_recursive(owner._functions[name])


def create_op(
    op_type: str, inputs: Sequence[tf.Tensor], attributes: Mapping[str, Any]
) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(op_type, list(inputs), attrs=dict(attributes))


def automatic_seeds(graph: tf.Graph) -> int:
    """Returns how many op seeds TensorFlow made up in `graph`. It counts them up from 0."""
    return random_seed._graph_to_seed_dict.get(graph, 0)


def python_function(op: tf.Operation) -> Callable[..., Any]:
    """Returns the function that an op of `tf.numpy_function` or `tf.py_function` calls."""
    function = script_ops._py_funcs.get(tf.compat.as_str(op.get_attr("token")))
    return function._func if isinstance(function, script_ops.EagerFunc) else function


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    new = tf.compat.v1.get_default_graph()._create_op_internal(
        op.type,
        list(inputs),
        [tensor.dtype for tensor in op.outputs],
        attrs={name: value for name, value in op.node_def.attr.items() if name != "_class"},
    )
    for old, output in zip(op.outputs, new.outputs, strict=True):
        output.set_shape(old.shape)
        copy_handle_data(old, output)
    return new


def replace_input(op: tf.Operation, old: tf.Tensor, new: tf.Tensor) -> None:
    for index, tensor in enumerate(list(op.inputs)):
        if tensor is old:
            op._update_input(index, new)


@contextlib.contextmanager
def on_each_op(callback: Callable[[str, Any, Any], Any]) -> Iterator[None]:
    """Context manager that calls `callback(type, inputs, outputs)` after each op of this thread.

    The callback may return tensors to replace the outputs of a traced op.
    """
    is_own_thread = PerThread(False)  # The threads of replicas share one list of callbacks.

    def on_op(op_type: str | bytes, inputs: Any, _: Any, outputs: Any, *__: Any, **___: Any) -> Any:
        new = callback(tf.compat.as_str(op_type), inputs, outputs) if is_own_thread.value else None
        # The next callback is given this result, and the gradient of a loop assigns to it.
        return new or (None if outputs is None else list(outputs))

    op_callbacks.add_op_callback(on_op)
    try:
        with is_own_thread.set_to(True):
            yield
    finally:
        op_callbacks.remove_op_callback(on_op)


def on_each_graph(callback: Callable[[tf.Graph], None]) -> contextlib.AbstractContextManager:
    """Context manager that passes each newly traced function, loop body or branch to `callback`.

    TensorFlow has not serialized the graph yet, so the callback can still edit it. The graphs of
    all threads are passed, each in its own thread.
    """

    def trace(*args: Any, **kwargs: Any) -> tf.Graph:
        with (graph := _trace_graph(*args, **kwargs)).as_default():
            callback(graph)
        return graph

    return patched(func_graph, func_graph_from_py_func=trace)


def on_each_variable(callback: Callable[[tf.Variable], Any]) -> contextlib.AbstractContextManager:
    """Context manager that calls `callback(variable)` before each use of a variable."""

    def accessed(variable: tf.Variable) -> None:
        callback(variable)
        _variable_accessed(variable)

    return patched(resource_variable_ops, variable_accessed=accessed)
