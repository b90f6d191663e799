import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite._graph import rewriting


def gradients_both_ways(function, *shapes):
    """Checks the rewritten gradients against TensorFlow's. Returns whether any was rewritten."""
    random = np.random.default_rng(0)
    inputs = [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]

    def gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.sin(function(*inputs)))
        with rewriting.scope(is_on_cpu=True):
            return tape.gradient(loss, inputs)

    compiled = tf.function(gradients, jit_compile=True, autograph=False)
    for ours, theirs in zip(compiled(*inputs), gradients(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    operations = compiled.get_concrete_function(*inputs).graph.get_operations()
    return any(op.type == "XlaOptimizationBarrier" for op in operations)


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(1, 4), st.integers(1, 4), st.sampled_from(["SAME", "VALID"]))
def test_restated_convolution_gradients_equal_tensorflows(height, width, padding):
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, 1, padding)

    assert gradients_both_ways(convolve, (2, 5, 6, 3), (height, width, 3, 4))


def test_strided_convolutions_are_not_restated():
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, 2, "SAME")

    assert not gradients_both_ways(convolve, (2, 5, 6, 3), (3, 3, 3, 4))


@hypothesis.given(
    st.lists(st.integers(0, 3), min_size=1, max_size=2),
    st.sampled_from(["left", "right", "both"]),
    *[st.booleans()] * 3,
)
def test_restated_products_with_a_shared_matrix_equal_tensorflows(
    batch, batched, adjoint_a, adjoint_b, is_static
):
    random = np.random.default_rng(0)
    left = [*batch * (batched != "right"), *((3, 2) if adjoint_a else (2, 3))]
    right = [*batch * (batched != "left"), *((4, 3) if adjoint_b else (3, 4))]
    inputs = [tf.constant(random.normal(size=shape), tf.float32) for shape in (left, right)]

    def differentiate(*inputs):
        with rewriting.scope(is_on_cpu=True):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = tf.sin(tf.matmul(*inputs, adjoint_a=adjoint_a, adjoint_b=adjoint_b))
            return outputs, *tape.gradient(outputs, inputs)

    shapes = [s if is_static else [None] * (len(s) - 2) + s[-2:] for s in (left, right)]
    function = tf.function(differentiate, autograph=False)
    traced = function.get_concrete_function(*map(tf.TensorSpec, shapes))
    for ours, theirs in zip(traced(*inputs), differentiate(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    names = [output.op.name for output in traced.outputs]
    needed = tf.compat.v1.graph_util.extract_sub_graph(traced.graph.as_graph_def(), names).node
    if not adjoint_a:
        assert ("BatchMatMulV2" in {node.op for node in needed}) == (batched != "left")


def test_passes_work_beside_enable_check_numerics():
    def loss():
        dense = keras.layers.EinsumDense("abc,cd->abd", (4, 2), kernel_initializer="ones")
        layers = [keras.Input((4, 3)), dense]
        data = tf.data.Dataset.from_tensors((tf.ones([8, 4, 3]), tf.ones([8, 4, 2])))
        parts = keras.Sequential(layers), keras.optimizers.SGD(), keras.losses.MeanSquaredError()
        return orbitlite.Trainer(*parts, data).train(1)["loss"]

    tf.debugging.enable_check_numerics()
    try:
        assert loss() == 4
    finally:
        tf.debugging.disable_check_numerics()
