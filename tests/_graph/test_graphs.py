"""Walking and querying graphs. These also pin the private names in `_graph/_private.py`."""

import pytest
import tensorflow as tf

from orbitlite._graph import _private, graphs
from orbitlite._graph.traced_step import TracedStep


def test_traced_step_tells_which_variables_a_function_and_its_branches_write():
    read, written = tf.Variable(1.0), tf.Variable(2.0)

    def step(x):
        tf.cond(x > read, lambda: written.assign_add(read), written.read_value)

    function = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert [TracedStep.of(function).writes(v) for v in (read, written)] == [False, True]


@pytest.mark.parametrize("is_random", [False, True])
def test_a_result_is_repeatable_unless_a_function_behind_it_has_state(is_random):
    variable = tf.Variable(1.0)
    inner = tf.function(lambda: variable + (tf.random.uniform([]) if is_random else 1.0))

    def outer(x):
        return tf.cond(x > 0, inner, lambda: x)

    traced = tf.function(outer, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert graphs.is_repeatable(traced.outputs[0]) != is_random


def test_copy_handle_data_keeps_the_element_shape_of_a_list_in_a_copied_op():
    def stacked(x):
        made = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])
        bare = tf.compat.v1.placeholder(tf.variant)
        _private.copy_handle_data(made, bare)
        return tf.raw_ops.TensorListStack(
            input_handle=bare, element_shape=-1, element_dtype=x.dtype
        )

    with tf.Graph().as_default():
        assert stacked(tf.zeros([2, 3])).shape[1:] == [3]


def test_bodies_with_shapes_opens_the_body_of_a_loop_and_both_branches():
    @tf.function(autograph=False)
    def both(x):
        (y,) = tf.while_loop(lambda y: y < 9, lambda y: [tf.exp(y)], [x])
        return tf.cond(y > 0, lambda: tf.sin(y), lambda: tf.cos(y))

    ops = both.get_concrete_function(tf.TensorSpec([])).graph.get_operations()
    inner = [
        op for outer in ops for g in graphs.bodies_with_shapes(outer) for op in g.get_operations()
    ]
    assert {"Exp", "Sin", "Cos"} <= {op.type for op in inner}


def test_ops_in_yields_an_op_in_a_function_in_a_branch_in_a_loop_once():
    def body(x):
        return [tf.cond(x > 0, lambda: tf.function(tf.exp)(x), lambda: x + 1)]

    loop = tf.function(lambda x: tf.while_loop(lambda x: x < 9, body, [x]), autograph=False)
    graph = loop.get_concrete_function(tf.TensorSpec([])).graph
    assert [op.type for op in graphs.ops_in(graph)].count("Exp") == 1


def test_the_walker_enters_the_functions_of_a_tensorflow_1_saved_model(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [])
        y = tf.cond(x > 0, lambda: tf.sin(x), lambda: x)
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    signature = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    function = tf.function(lambda x: signature(x=x)).get_concrete_function(tf.TensorSpec([]))
    assert "Sin" in TracedStep.of(function).op_types
