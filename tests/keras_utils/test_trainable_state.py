import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from tf_keras.src.engine import training_utils

from orbitlite.keras_utils import RespectCompiledTrainableState


def nested_model(keras):
    """Returns a model and its layers, of which one is shared between two depths."""
    shared, norm, last = (
        keras.layers.Dense(2),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1),
    )
    inner = keras.Sequential([keras.Input((2,)), shared, norm])
    x = keras.Input((2,))
    model = keras.Model(x, last(inner(shared(x))))
    return model, [model, inner, shared, norm, last]


@pytest.fixture(scope="module")
def nested(keras):
    return nested_model(keras)


def flags(layers):
    return [(layer.trainable, [id(v) for v in layer.trainable_weights]) for layer in layers]


def apply(layers, edits):
    for index, trainable in edits:
        layers[index].trainable = trainable


edits = st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=4)


@given(before=edits, after=edits, inside=edits)
def test_layers_are_as_compiled_inside_and_as_before_outside(nested, before, after, inside):
    model, layers = nested
    apply(layers, [(0, True), *before])
    model.compile()
    compiled = flags(layers)
    apply(layers, after)
    outside = flags(layers)
    respect = RespectCompiledTrainableState(model)
    for _ in range(2):
        with pytest.raises(KeyError), respect:
            assert flags(layers) == compiled
            apply(layers, inside)
            edited = flags(layers)
            with respect:
                assert flags(layers) == compiled
            assert flags(layers) == edited
            raise KeyError
        assert flags(layers) == outside


def test_compiled_trainable_state_agrees_with_tf_keras():
    inner = tf_keras.Sequential([tf_keras.layers.Dense(1), tf_keras.layers.Dense(1)])
    model = tf_keras.Sequential([tf_keras.Input((1,)), inner, tf_keras.layers.Dense(1)])
    layers = [model, *model.layers, *inner.layers]

    @given(before=edits, after=edits)
    def check(before, after):
        apply(layers, before)
        model.compile()
        apply(layers, after)
        with RespectCompiledTrainableState(model):
            ours = flags(layers)
        with training_utils.RespectCompiledTrainableState(model):
            assert flags(layers) == ours

    check()


def test_nothing_is_written_when_nothing_changed(keras):
    writes = []

    class Watched(keras.layers.Dense):
        def __setattr__(self, name, value):
            writes.append(name)
            super().__setattr__(name, value)

    model = keras.Sequential([keras.Input((1,)), Watched(1)])
    model.compile()
    writes.clear()
    with RespectCompiledTrainableState(model):
        pass
    assert writes == []


def test_a_model_that_was_never_compiled_is_refused(keras):
    with (
        pytest.raises(ValueError, match="'raw' was never compiled"),
        RespectCompiledTrainableState(keras.Sequential(name="raw")),
    ):
        pass


def test_the_gan_recipe_trains_each_part_in_its_turn(keras):
    def dense(inputs, outputs, value):
        start = keras.initializers.Constant(value)
        layer = keras.layers.Dense(outputs, use_bias=False, kernel_initializer=start)
        return keras.Sequential([keras.Input((inputs,)), layer])

    generator, discriminator = dense(1, 2, 0.5), dense(2, 1, 0.25)
    discriminator.compile(keras.optimizers.SGD(0.1), "mse")
    discriminator.trainable = False
    stack = keras.Sequential([keras.Input((1,)), generator, discriminator])
    stack.compile(keras.optimizers.SGD(0.1), "mse")

    noise, real = np.float32([[1.0], [-2.0]]), np.float32([[1.0, 2.0], [3.0, 1.0]])
    labels, fooled = np.float32([[1], [1], [0], [0]]), np.ones((2, 1), "float32")
    g, d = np.full((1, 2), 0.5), np.full((2, 1), 0.25)
    for _ in range(3):
        samples = tf.concat([real, generator(noise)], 0).numpy()
        with RespectCompiledTrainableState(discriminator):
            discriminator.train_on_batch(samples, labels)
        with RespectCompiledTrainableState(stack):
            stack.train_on_batch(noise, fooled)

        x = np.concatenate([real, noise @ g])
        d -= 0.1 * x.T @ (x @ d - labels) * 2 / 4
        g -= 0.1 * noise.T @ (noise @ g @ d - fooled) @ d.T * 2 / 2
    np.testing.assert_allclose(generator.get_weights()[0], g, rtol=1e-5)
    np.testing.assert_allclose(discriminator.get_weights()[0], d, rtol=1e-5)
    assert not discriminator.trainable
