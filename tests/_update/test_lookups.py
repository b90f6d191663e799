"""However a table's rows are looked up, a split step has the numbers of Keras on one device."""

import functools

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from tests.conformance import scenarios

ROWS, LENGTH = 6, 3
IDS = np.random.default_rng(0).integers(ROWS - 1, size=(4, LENGTH), dtype=np.int32)
TARGETS = np.random.default_rng(1).normal(size=(4, LENGTH, 2)).astype(np.float32)


def positions(table, ids):
    return table(tf.range(tf.shape(ids)[1]))


def relative(table, ids):
    steps = tf.range(LENGTH)
    return tf.reduce_sum(table(tf.abs(steps[:, None] - steps[None])), axis=1)


def tiled(table, ids):
    return table(tf.tile(tf.range(LENGTH)[None], [tf.shape(ids)[0], 1]))


def unique(table, ids):
    distinct, places = tf.unique(tf.reshape(ids, [-1]))
    return tf.gather(table(distinct), tf.reshape(places, tf.shape(ids)))


def bags(table, ids):
    weights = getattr(table.embeddings, "_value", table.embeddings)
    ids = tf.sparse.from_dense(ids + 1)
    return tf.nn.embedding_lookup_sparse(weights, ids, None)[:, None]


def in_function(table, ids):
    return tf.function(lambda ids: positions(table, ids))(ids)


STATIC = [
    lambda table, ids: table(ids),
    lambda table, ids: table(tf.zeros_like(ids)),
    lambda table, ids: table(ids) * positions(table, ids) + relative(table, ids),
    positions,
    relative,
    tiled,
]
ALL = [*STATIC, unique, bags, lambda table, ids: unique(table, ids) * positions(table, ids)]
RULES = {
    "adam": lambda keras: keras.optimizers.Adam(0.1, epsilon=0.01),
    "clipnorm": lambda keras: keras.optimizers.SGD(1.0, clipnorm=0.01),
    "global_clipnorm": lambda keras: keras.optimizers.SGD(1.0, global_clipnorm=0.1),
    "clipvalue": lambda keras: keras.optimizers.Adagrad(1.0, clipvalue=0.02),
    "unfused": lambda keras: keras.optimizers.Adamax(0.1, clipnorm=0.01, epsilon=0.01),
}


def model_of(keras, ways, rule, has_own_step=False):
    """Returns a compiled model with a table for each way of looking rows up."""

    class Tables(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables = [keras.layers.Embedding(ROWS, 2) for _ in ways]
            for table in self.tables:
                table.build((None,))

        def call(self, ids):
            found = [way(table, ids) for way, table in zip(ways, self.tables, strict=True)]
            return sum(found, tf.zeros([tf.shape(ids)[0], LENGTH, 2]))

    class OwnStep(Tables):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                loss /= tf.distribute.get_strategy().num_replicas_in_sync
            variables = self.trainable_variables
            found = tape.gradient(loss, variables)
            self.optimizer.apply_gradients(zip(found, variables, strict=True))
            return {}

    model = OwnStep() if has_own_step else Tables()
    model(IDS)
    model.compile(RULES[rule](keras), "mse")
    return scenarios.seeded(model)


@functools.cache
def by_keras(keras, ways, rule):
    model = model_of(keras, ways, rule, has_own_step=True)
    model.optimizer.jit_compile = False
    for _ in range(2):
        model.train_step((tf.constant(IDS), TARGETS))
    return scenarios.weights_of(tf.distribute.get_strategy(), model)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("keras", "rule", "replicas", "options"),
    [
        (keras_3, "adam", 1, {"accumulation_steps": 4}),
        (tf_keras, "clipnorm", 1, {"accumulation_steps": 2, "plan": "eager"}),
        thorough(keras_3, "adam", 2, {}),
        thorough(keras_3, "adam", 2, {"plan": "eager"}),
        thorough(keras_3, "adam", 2, {"shard_optimizer": True}),
        thorough(keras_3, "adam", 2, {"plan": "xla_step"}),
        thorough(keras_3, "adam", 1, {"accumulation_steps": 2, "plan": "xla_loop"}),
        thorough(keras_3, "adam", 2, {"has_own_step": True}),
        thorough(keras_3, "clipvalue", 1, {"accumulation_steps": 2, "has_own_step": True}),
        thorough(keras_3, "unfused", 1, {"accumulation_steps": 2, "plan": "xla_loop"}),
        thorough(keras_3, "global_clipnorm", 2, {"accumulation_steps": 2}),
        thorough(tf_keras, "global_clipnorm", 2, {"has_own_step": True}),
        thorough(tf_keras, "unfused", 2, {"plan": "xla_step"}),
        thorough(tf_keras, "clipvalue", 2, {"lazy_rows": True}),
    ],
)
def test_a_split_step_has_the_slices_of_one_device(keras, strategy_of, rule, replicas, options):
    options = {"plan": "graph", **options}
    ways = tuple(STATIC if options["plan"].startswith("xla") else ALL)
    strategy, has_own_step = strategy_of(replicas), options.pop("has_own_step", False)
    with strategy.scope():
        model = model_of(keras, ways, rule, has_own_step)
    options = orbitlite.TrainerOptions(**options)
    size = len(IDS) // options.accumulation_steps
    settings = {"epochs": 2, "shuffle": False, "verbose": 0}
    orbitlite.fit(model, IDS, TARGETS, batch_size=size, options=options, **settings)
    actual, wanted = scenarios.weights_of(strategy, model), by_keras(keras, ways, rule)
    tables = (each.reshape(len(ways), -1) for each in (actual, wanted))
    np.testing.assert_allclose(*tables, rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("way", [in_function, unique])
def test_microbatches_have_the_slices_of_the_whole_batch(way):
    model = model_of(keras_3, (way,), "adam")
    data, options = [(IDS, TARGETS)] * 2, orbitlite.TrainerOptions(plan="graph")
    loss = keras_3.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(model, model.optimizer, loss, data, options=options)
    trainer._learner.num_microbatches = 2
    trainer.train(2)
    actual = scenarios.weights_of(trainer.strategy, model)
    np.testing.assert_allclose(actual, by_keras(keras_3, (way,), "adam"), rtol=1e-4, atol=1e-5)


@pytest.mark.thorough
def test_a_loss_on_the_whole_batch_has_the_slices_of_one_device(strategy_of):
    def loss(labels, outputs):
        return tf.reduce_logsumexp(labels * outputs)

    def trained(replicas, steps):
        with (strategy := strategy_of(replicas)).scope():
            model = model_of(keras_3, (positions, unique), "adam")
        data = orbitlite.data.ArraySource((IDS, TARGETS), len(IDS) // steps, repeat=True)
        options = orbitlite.TrainerOptions(plan="graph", accumulation_steps=steps)
        given = {"strategy": strategy, "options": options}
        orbitlite.Trainer(model, model.optimizer, loss, data, **given).train(2)
        return scenarios.weights_of(strategy, model)

    np.testing.assert_allclose(trained(2, 2), trained(1, 1), rtol=1e-4, atol=1e-5)
