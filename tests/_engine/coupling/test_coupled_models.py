"""A model that couples examples stops a split, unless it gathers them or the user accepts it."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.distribute import all_gather
from tests._engine.coupling import programs
from tests._engine.coupling.programs import assert_equal, outcome, squares

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("a_mib_a_row")]


def centred(_, x):
    return x - tf.reduce_mean(x, axis=0)


def centred_behind_a_gate(layer, x):
    return x - layer.gate * tf.reduce_mean(x, axis=0)


def balanced(layer, x):
    layer.add_loss(tf.reduce_sum(tf.reduce_mean(tf.nn.softmax(x), axis=0) ** 2))
    return x


def clipped_by_norm(_, x):
    return tf.custom_gradient(lambda x: (x + 0, lambda g: tf.clip_by_norm(g, 1.0)))(x)


def clipped(_, x):
    return tf.custom_gradient(lambda x: (x + 0, lambda g: tf.clip_by_value(g, -0.01, 0.01)))(x)


def with_layer(keras, function):
    return {"layers": lambda: [programs.layer_of(keras, function)]}


@pytest.mark.parametrize(
    ("function", "culprit", "replicas", "options"),
    [
        (centred, "The layer 'odd'.*over 2 replicas", 2, {}),
        (
            centred_behind_a_gate,
            "The layer 'odd'.*into 2 accumulated",
            1,
            {"accumulation_steps": 2},
        ),
        (balanced, "add_loss", 2, {}),
        (clipped_by_norm, "The custom gradient", 2, {}),
    ],
)
def test_a_split_stops_and_names_the_cause_and_the_remedies(
    keras, strategy_of, function, culprit, replicas, options
):
    with pytest.raises(ValueError, match=f'{culprit}.*all_gather.*loss_scope="shard"'):
        outcome(keras, strategy_of(replicas), squares, **with_layer(keras, function), **options)


@pytest.mark.thorough
def test_the_shard_scope_gives_each_replica_its_own_batch(keras, strategy_of, one):
    settings = {"loss_scope": "shard", "data": (programs.X[:24], programs.Y[:24])}
    settings |= with_layer(keras, centred)
    found = outcome(keras, strategy_of(2), programs.dice, **settings)
    in_turn = outcome(keras, one, programs.dice, accumulation_steps=2, **settings)
    whole = outcome(keras, one, programs.dice, **settings)
    np.testing.assert_allclose(found["weight_0"], in_turn["weight_0"], **programs.ROUNDING)
    assert np.abs(found["weight_0"] - whole["weight_0"]).max() > 1e-4


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda keras: [programs.layer_of(keras, centred)], "the layer 'odd' .* couples"),
        (lambda keras: [keras.layers.BatchNormalization()], "each would update .*moving_"),
    ],
)
def test_a_memory_limit_uses_no_microbatches_that_would_change_the_numbers(
    keras, one, layers, reason
):
    with pytest.raises(ValueError, match=f"Micro-batches would change the numbers, since {reason}"):
        outcome(keras, one, squares, layers=lambda: layers(keras), memory_limit="2MiB")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("replicas", "options"),
    [(2, {}), (1, {"accumulation_steps": 2, "plan": "eager"}), (1, {"memory_limit": "2MiB"})],
)
def test_a_layer_that_clips_its_gradient_sees_one_devices(
    keras, strategy_of, one, replicas, options
):
    layer = with_layer(keras, clipped)
    found = outcome(keras, strategy_of(replicas), squares, **layer, **options)
    assert_equal(found, outcome(keras, one, squares, **layer))


@pytest.mark.thorough
@pytest.mark.parametrize("plan", ["graph", "xla_step", "eager"])
def test_a_layer_that_gathers_gives_one_devices_numbers(keras, strategy_of, one, plan):
    layer = with_layer(
        keras, lambda _, x: x + 0 * x[0] - tf.reduce_mean(all_gather(x) ** 2, axis=0)
    )
    settings = {"metrics": lambda: [programs.running_maximum(keras)], **layer}
    found = outcome(keras, strategy_of(4), squares, plan=plan, **settings)
    assert_equal(found, outcome(keras, one, squares, **settings))


@pytest.mark.thorough
def test_a_gather_in_a_layer_does_not_excuse_the_loss_from_the_whole_batch(keras, strategy_of, one):
    layer = with_layer(keras, lambda _, x: x - tf.reduce_mean(all_gather(x), axis=0))
    found = outcome(keras, strategy_of(2), programs.in_batch_softmax, **layer)
    assert_equal(found, outcome(keras, one, programs.in_batch_softmax, **layer))


def test_nor_does_a_gather_in_the_loss_excuse_a_layer(keras, strategy_of):
    def loss(labels, outputs):
        return programs.in_batch_softmax(labels, all_gather(outputs))

    with pytest.raises(ValueError, match="The layer 'odd'"):
        outcome(keras, strategy_of(2), loss, **with_layer(keras, centred))


class Contrastive(orbitlite.Trainer):
    """Calls the model for each of two views, and compares them."""

    gather = staticmethod(tf.identity)
    noise = 0.0

    def compute_loss(self, batch, training):
        x = batch[0] + (tf.random.normal([3], stddev=self.noise) if self.noise else 0.0)
        first, second = (self.model(view, training=training) for view in (x, x[:, ::-1]))
        outputs = tf.concat([first[:, :2], second[:, 2:]], axis=1)
        return programs.in_batch_softmax(None, self.gather(outputs)), outputs


class Gathering(Contrastive):
    gather = staticmethod(all_gather)


class Noisy(Contrastive):
    noise = 0.1


@pytest.mark.parametrize(
    ("kind", "replicas", "options"),
    [
        (Contrastive, 1, {"memory_limit": "2MiB"}),
        (Gathering, 2, {}),
        pytest.param(Contrastive, 3, {}, marks=pytest.mark.thorough),
        pytest.param(Contrastive, 2, {"accumulation_steps": 3}, marks=pytest.mark.thorough),
        pytest.param(Contrastive, 2, {"plan": "eager"}, marks=pytest.mark.thorough),
        pytest.param(Gathering, 2, {"accumulation_steps": 2}, marks=pytest.mark.thorough),
    ],
)
def test_a_compute_loss_that_compares_examples_gets_the_whole_batch(
    keras, strategy_of, one, kind, replicas, options
):
    settings = {"layers": lambda: [keras.layers.Dropout(0.2)], "metrics": lambda: [squares]}
    found = outcome(keras, strategy_of(replicas), None, kind=kind, **settings, **options)
    assert_equal(found, outcome(keras, one, None, kind=Contrastive, **settings))


@pytest.mark.thorough
def test_one_that_draws_before_its_layers_cannot_be_run_twice_and_stops(keras, strategy_of):
    with pytest.raises(ValueError, match=r"`compute_loss` makes.*all_gather"):
        outcome(keras, strategy_of(2), None, kind=Noisy)


@pytest.mark.thorough
def test_all_gather_in_a_layer_does_not_reach_accumulated_batches(keras, strategy_of):
    layer = with_layer(keras, lambda _, x: x - tf.reduce_mean(all_gather(x), axis=0))
    with pytest.raises(ValueError, match="use one batch a step"):
        outcome(keras, strategy_of(2), squares, accumulation_steps=2, **layer)


@pytest.mark.thorough
def test_a_loss_that_counts_from_its_replica_is_not_given_the_whole_batch(keras, strategy_of):
    def loss(_, outputs):
        rows = tf.shape(outputs)[0]
        first = tf.distribute.get_replica_context().replica_id_in_sync_group * rows
        scores = tf.matmul(outputs[:, :2], all_gather(outputs[:, 2:]), transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(first + tf.range(rows), scores)

    with pytest.raises(ValueError, match="The loss, which is written for replicas"):
        outcome(keras, strategy_of(2), loss, accumulation_steps=2)


@pytest.mark.thorough
def test_added_losses_and_statistics_survive_a_synchronized_layer(keras, strategy_of, one):
    def penalized(layer, x):
        layer.add_loss(tf.reduce_mean(x**2))
        return x

    def layers():
        norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=True)
        return [programs.layer_of(keras, penalized), norm]

    settings = {"layers": layers, "data": (programs.X[:26], programs.Y[:26])}  # A shard is empty.
    found = outcome(keras, strategy_of(3), squares, **settings)
    assert_equal(found, outcome(keras, one, squares, **settings))


def test_all_gather_keeps_order_types_and_structure_in_a_step_of_ones_own(strategy_of):
    strategy, values = strategy_of(3), [[1.0, 2.0], [], [3.0]]

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            whole = all_gather({"x": x, "is_large": x > 1.5})
            total = tf.reduce_sum(whole["x"] * [1.0, 10, 100])
        return whole, tape.gradient(total, x)

    shards = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group])
    )
    results = strategy.experimental_local_results(
        tf.function(lambda: strategy.run(step, [shards]))()
    )
    assert [whole["is_large"].numpy().tolist() for whole, _ in results] == [[False, True, True]] * 3
    assert [own.numpy().tolist() for _, own in results] == [[2, 20], [], [200]]


@pytest.mark.thorough
@pytest.mark.parametrize("plan", ["graph", "xla_step"])
def test_predict_gives_a_layer_that_gathers_no_padding(keras, strategy_of, plan):
    layer = programs.layer_of(keras, lambda _, x: x - tf.reduce_mean(all_gather(x), axis=0))
    with strategy_of(3).scope():
        model = keras.Sequential([keras.Input((3,)), layer])
        found = orbitlite.predict(model, programs.X[:6], batch_size=4, plan=plan)
    expected = [part - part.mean(axis=0) for part in (programs.X[:4], programs.X[4:6])]
    assert_equal({"rows": found}, {"rows": tf.concat(expected, axis=0)})
