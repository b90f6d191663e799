"""Layers, optimizers and strategies under a stateless scope."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from orbitlite._compat.variables import variables_of
from orbitlite.state import StatelessScope, stateless_call

X = np.random.default_rng(0).uniform(0, 3, (4, 3, 2)).astype("float32")


def stock_layers(keras):
    layers, x = keras.layers, keras.Input((3, 2))
    y = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")(x)
    y = layers.PReLU()(layers.BatchNormalization()(layers.Conv1D(2, 2, padding="same")(y)))
    y = layers.LayerNormalization()(layers.MultiHeadAttention(1, 3, output_shape=3)(y, y))
    y = layers.LSTM(2)(y)
    return keras.Model(x, [y, layers.Embedding(3, 2)(x), layers.Dense(2, dtype="mixed_float16")(x)])


def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def total_loss(outputs, losses):
    return tf.add_n([*losses, *(tf.reduce_sum(tf.cast(y, tf.float32)) for y in outputs)])


def values_of(*owners):
    return [variable.numpy() for owner in owners for variable in variables_of(owner)]


def assert_close(ours, real, tolerance=1e-5):
    for mine, other in zip(tf.nest.flatten(ours), tf.nest.flatten(real), strict=True):
        mine, other = (tf.convert_to_tensor(t).numpy() for t in (mine, other))
        rough = 1e-2 if mine.dtype == np.float16 else tolerance
        np.testing.assert_allclose(mine, other, rtol=rough, atol=rough, strict=True)


@pytest.fixture(scope="module")
def stock(keras):
    model = stock_layers(keras)
    model(X)
    return model


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.sampled
def test_stateless_calls_of_stock_layers_match_real_assignments(stock, mode):
    weights, start = stock.trainable_variables, stock.get_weights()

    def call(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = stateless_call(stock, zip(weights, values, strict=True), X, training=True)
            loss = total_loss(result.outputs, result.losses)
        assert [id(v) for v, _ in result.updates] == list(map(id, stock.non_trainable_weights))
        return (
            result.outputs,
            loss,
            [v for _, v in result.updates],
            tape.gradient(loss, values),
        )

    if mode != "eager":
        call = tf.function(call, jit_compile=mode == "xla", autograph=False)

    @settings(max_examples=2)
    @given(st.integers(0, 1000))
    def check(seed):
        random = np.random.default_rng(seed)
        values = [tf.constant(random.normal(size=tuple(w.shape)), tf.float32) for w in weights]
        before = values_of(stock), [float(loss) for loss in stock.losses]
        ours = call(values)
        np.testing.assert_equal((values_of(stock), [float(x) for x in stock.losses]), before)

        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
        with tf.GradientTape() as tape:
            outputs = stock(X, training=True)
            loss = total_loss(outputs, stock.losses)
        gradients = tape.gradient(loss, weights)
        assert_close(ours, (outputs, loss, stock.non_trainable_weights, gradients), 1e-3)
        stock.set_weights(start)

    check()


def learner(keras):
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3, 2)), layers.Embedding(3, 2), layers.BatchNormalization(), layers.Dense(1)]
    )
    optimizer = keras.optimizers.AdamW(0.1, epsilon=0.01)
    optimizer.build(model.trainable_variables)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - x[..., None]) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return model, optimizer, step


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_stateless_scope_captures_a_training_step(keras, mode):
    model, optimizer, step = learner(keras)
    state, before = variables_of(model) + variables_of(optimizer), values_of(model, optimizer)

    def two_steps():
        with StatelessScope(zip(state, state, strict=True)) as scope:
            step(tf.constant(X))
            step(tf.constant(X))
        return [scope.get_current_value(variable) for variable in state]

    ours = tf.function(two_steps, jit_compile=True)() if mode == "xla" else two_steps()
    np.testing.assert_equal(values_of(model, optimizer), before)
    step(tf.constant(X))
    step(tf.constant(X))
    assert_close(ours, values_of(model, optimizer), 1e-4)


@pytest.mark.parametrize(("where", "in_graph"), [("inside", True), ("around", False)])
def test_a_mirrored_training_step_is_captured(keras, where, in_graph):
    strategy = two_replicas()
    with strategy.scope():
        model, optimizer, step = learner(keras)
    state, before = variables_of(model) + variables_of(optimizer), values_of(model, optimizer)
    batch = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(X[context.replica_id_in_sync_group :: 2])
    )

    def read():
        return [tf.convert_to_tensor(variable) for variable in state]

    def replica(x):
        with StatelessScope(zip(state, state, strict=True)) as scope:
            step(x)
        return [scope.get_current_value(variable) for variable in state]

    def run():
        if where == "inside":
            return strategy.run(replica, (batch,))
        with StatelessScope(zip(state, state, strict=True)):
            strategy.run(step, (batch,))
            return strategy.run(read)

    ours = tf.function(run, autograph=False)() if in_graph else run()
    np.testing.assert_equal(values_of(model, optimizer), before)
    strategy.run(step, (batch,))
    assert_close(*map(strategy.experimental_local_results, (ours, strategy.run(read))), 1e-4)


def test_a_sum_over_replicas_reads_as_it_was_mapped():
    strategy = two_replicas()
    with strategy.scope():
        on_read, summed = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
        total = tf.Variable(0.0, synchronization=on_read, aggregation=summed)
    with StatelessScope([(total, 10.0)]) as scope:
        strategy.run(lambda: total.assign_add(1.0))
        assert total.numpy() == 12
    assert (scope.get_current_value(total), total.numpy()) == (12, 0)


def test_replicas_aggregate_into_a_central_variable():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        total = tf.Variable(1.0, aggregation=tf.VariableAggregation.SUM)

    def replica():
        with StatelessScope([(total, 10.0)]):
            total.assign_add(tf.constant(2.0))
            return total + 0

    assert list(map(float, strategy.experimental_local_results(strategy.run(replica)))) == [14, 14]
    assert total.numpy() == 1


def test_compiled_replicas_use_their_own_values(keras):
    strategy = two_replicas()
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    @tf.function(jit_compile=True)
    def compiled(value):
        return stateless_call(model, [(model.weights[0], [[value]])], tf.ones((1, 1))).outputs[0, 0]

    values = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(context.replica_id_in_sync_group + 3.0)
    )
    results = strategy.run(lambda value: compiled(value), (values,))
    assert list(map(float, strategy.experimental_local_results(results))) == [3, 4]


@pytest.mark.parametrize("collect", [True, False])
def test_keras_3_losses_land_in_a_collecting_scope(collect):
    layer = keras_3.layers.ActivityRegularization(l1=1.0)
    with StatelessScope(collect_losses=collect) as scope:
        layer(tf.constant([[3.0]]))
        assert layer.losses == [3]
    assert (scope.losses, layer.losses) == ([3] if collect else [], [])


def test_a_layer_built_inside_a_scope_keeps_its_weights(keras):
    layer = keras.layers.Dense(2)
    with StatelessScope():
        inside = layer(X)
    np.testing.assert_array_equal(inside, layer(X))


def test_stateless_call_handles_a_module_with_layers_dropout_and_control_flow():
    class Network(tf.Module):
        def __init__(self):
            self.calls = tf.Variable(0)
            self.dropout = keras_3.layers.Dropout(0.5, seed=1)

        def __call__(self, x):
            self.calls.assign_add(1)
            if tf.reduce_sum(x) > 0:
                x = -x
            return self.dropout(x, training=True)

    network = Network()
    network(X)

    @tf.function
    def twice(x):
        first, updates, _ = stateless_call(network, None, x)
        second, updates, _ = stateless_call(network, updates, x)
        return first, second, updates[0][1]

    assert_close(twice(tf.constant(X)), (network(X), network(X), network.calls))


def test_stateless_call_refuses_what_it_cannot_leave_unchanged(keras):
    with pytest.raises(ValueError, match=r"would have to build \['raw'\]"):
        stateless_call(keras.layers.Dense(1, name="raw"), [], X)
    with pytest.raises(ValueError, match="must be a Keras layer or a tf.Module"):
        stateless_call(abs, [], X)
