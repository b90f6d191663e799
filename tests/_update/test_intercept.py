"""A plain tape loop gives the optimizer's own numbers when its updates go through an Updater."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._placement.placement import placement_of
from orbitlite._update.intercept import Interceptor
from orbitlite._update.options import UpdateOptions
from orbitlite._update.updater import Updater
from tests.conformance import scenarios

IDS = np.array([[0, 3], [3, 3], [1, 4], [6, 0]])
TARGETS = np.linspace(-1, 1, 8, dtype="f").reshape(4, 2, 1)


def tape_loop(keras, strategy, options=None, is_summed=False):
    """Returns the weights and slots after three steps: intercepted, unless `options` is None."""
    with strategy.scope():
        layers = [keras.Input((2,), dtype="int32"), keras.layers.Embedding(7, 3)]
        model = scenarios.seeded(keras.Sequential([*layers, keras.layers.Dense(1)]))
        optimizer, variables = keras.optimizers.Adagrad(0.1), model.trainable_variables
        optimizer.build(variables)
    interceptor, calls = Interceptor([optimizer], on_nested=pytest.fail), []
    updater = options and Updater(optimizer, variables, placement_of(strategy), options)

    def through_updater(call):
        calls.append(call)
        updater.apply(call.to_sums(updater), call.variables)

    def step():
        context = tf.distribute.get_replica_context()
        own = (context.replica_id_in_sync_group, context.num_replicas_in_sync)
        ids, targets = (tf.constant(array)[own[0] :: own[1]] for array in (IDS, TARGETS))
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(ids) - targets)) / len(IDS)
        gradients = tape.gradient(loss, variables)
        flags = {"skip_gradients_aggregation": True} if is_summed else {}
        if is_summed:
            gradients = context.all_reduce("SUM", [*map(tf.convert_to_tensor, gradients)])
        with interceptor.redirect_to(through_updater) if updater else contextlib.nullcontext():
            optimizer.apply_gradients(zip(gradients, variables, strict=True), **flags)

    run = tf.function(lambda: strategy.run(step), autograph=False)
    with interceptor.installed():
        for _ in range(3):
            run()
    assert bool(calls) == bool(updater)
    return np.hstack([np.ravel(v.numpy()) for v in (*variables, *optimizer.variables)])


@pytest.mark.parametrize(("replicas", "is_sharded"), [(1, False), (2, False), (2, True)])
def test_an_intercepted_tape_loop_gives_the_optimizers_own_numbers(
    keras, strategy_of, replicas, is_sharded
):
    ours = tape_loop(keras, strategy_of(replicas), UpdateOptions(shard_optimizer=is_sharded))
    np.testing.assert_allclose(ours, tape_loop(keras, strategy_of(replicas)), rtol=1e-5, atol=1e-6)


def test_gradients_that_the_caller_has_all_reduced_are_not_added_again(strategy_of):
    import tf_keras

    ours = tape_loop(tf_keras, strategy_of(2), UpdateOptions(), is_summed=True)
    np.testing.assert_allclose(ours, tape_loop(tf_keras, strategy_of(1)), rtol=1e-5, atol=1e-6)


def test_a_call_inside_the_steps_own_function_goes_to_on_nested(keras):
    optimizer, variable, nested = keras.optimizers.SGD(), tf.Variable(1.0), []
    interceptor = Interceptor([optimizer], on_nested=nested.append)
    inner = tf.function(lambda: optimizer.apply_gradients([(variable * 2, variable)]))
    with interceptor.installed(), interceptor.redirect_to(pytest.fail):
        inner()
    assert [call.optimizer for call in nested] == [*interceptor.used.values()] == [optimizer]
    assert variable.numpy() == 1


def test_a_gradient_that_is_held_in_a_variable_is_clipped(keras):
    held = tf.Variable([[30.0], [40.0]], trainable=False)

    class Accumulating(keras.Sequential):
        def train_step(self, batch):
            self.optimizer.apply_gradients([(held, self.trainable_variables[0])])
            return {}

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = Accumulating([keras.Input((2,)), layer])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    options = orbitlite.TrainerOptions(plan="graph", clip_norm=1.0)
    orbitlite.fit(model, np.ones((2, 2)), np.ones((2, 1)), verbose=0, options=options)
    np.testing.assert_allclose(layer.kernel.numpy(), [[-0.6], [-0.8]], rtol=1e-6)
