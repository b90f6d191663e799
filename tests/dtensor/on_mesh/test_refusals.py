"""What meshes.md says that a mesh refuses."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.data import ArraySource
from orbitlite.dtensor import Sharding, create_mesh

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

X = np.ones((4, 2), np.float32)


def trainer_with(keras, function):
    own = keras.layers.Lambda(function, output_shape=(2,), name="own")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), own])
    given = model, keras.optimizers.SGD(), keras.losses.Huber(), ArraySource((X, X), 4)
    return orbitlite.Trainer(*given, strategy=Sharding(create_mesh({"batch": 2}), fsdp=True))


def in_an_array(x):
    return tf.TensorArray(x.dtype, size=2).write(0, x).write(1, 2 * x).stack()[1]


def in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, tf.tanh(x)), (0, x))[1]


@pytest.mark.parametrize("function", [in_an_array, in_a_loop])
def test_an_array_and_the_gradient_of_a_loop_are_refused_with_their_layer(keras, function):
    with pytest.raises(ValueError, match=r"cannot run the layer 'own' \(Lambda\).*TensorList"):
        trainer_with(keras, function).train(1)


def test_a_sharded_model_cannot_be_called_on_a_plain_array(keras):
    (trainer := trainer_with(keras, tf.tanh)).train(1)
    with pytest.raises(tf.errors.OpError, match="expecting a DTensor"):
        trainer.model(X)
