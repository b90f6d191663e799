"""What later features build on: objectives, pure seeds and the variable table."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.objective.losses import term_of
from orbitlite._engine.objective.objective import Objective
from orbitlite._engine.objective.op_seeds import OpSeeds
from orbitlite._engine.objective.seeds import LayerSeeds
from orbitlite._placement.placement import placement_of
from tests.conformance.expected import ROUNDING
from tests.conformance.scenarios import FEATURES, TARGETS, mlp

DATA = orbitlite.data.ArraySource((FEATURES, TARGETS), 8)


def test_an_objective_takes_the_place_of_a_loss(keras, strategy_of):
    strategy = strategy_of(2)

    class Absolute(Objective):
        def measure(self, shard, training):
            x, y = shard.batch
            return [term_of(abs(model(x) - y), shard.rows)]

        def reset(self):
            self.resets = getattr(self, "resets", 0) + 1

        def results(self):
            return {"resets": self.resets}

    results = []
    for loss in (keras.losses.MeanAbsoluteError(), Absolute(placement_of(strategy))):
        with strategy.scope():
            model, optimizer = mlp(keras), keras.optimizers.SGD(0.1)
        given = StepBody(model, optimizer, loss) if isinstance(loss, Objective) else loss
        trained = orbitlite.Trainer(model, optimizer, given, DATA, strategy=strategy).train(4)
        evaluated = orbitlite.Evaluator(model, loss, DATA, strategy=strategy).evaluate()
        results.append([trained["loss"], evaluated["loss"]])
    np.testing.assert_allclose(*results, **ROUNDING)
    assert (trained["resets"], evaluated["resets"]) == (1, 2)


def layer_seeds(layer):
    return LayerSeeds([layer], OpSeeds(lambda: tf.constant([0, 0]), placement_of(None)))


def test_a_recomputed_layer_draws_the_same_mask_and_touches_no_state(keras):
    dropout, x = keras.layers.Dropout(0.5), tf.ones([256])
    dropout(x)
    seeds = layer_seeds(dropout)

    def forward(table):
        first = dropout(x, training=True)
        block = seeds.repeatable(lambda: dropout(x, training=True))
        return first, block(table), block(table), dropout(x, training=True)

    @tf.function(autograph=False)
    def masks(seed):
        table = seeds.table(seed)
        return seeds.repeatable(forward)(table, table)

    with seeds.in_use():
        traced = masks.get_concrete_function(tf.TensorSpec([2], tf.int32))
    first, second, again, third = (mask.numpy().tobytes() for mask in traced(tf.constant([1, 2])))
    assert second == again
    assert len({first, second, third}) == 3
    assert not traced.variables


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_layer_draws_alike_inside_and_outside_the_models_own_graphs(keras, is_traced):
    def masks(nests):
        dropout, x = keras.layers.Dropout(0.5), tf.ones([64])
        dropout(x)
        seeds = layer_seeds(dropout)

        def draw():
            return dropout(x, training=True)

        inner = tf.function(draw, autograph=False) if nests else draw

        def step(seed):
            four = seeds.repeatable(lambda: [draw(), inner(), inner(), draw()])
            return four(seeds.table(seed))

        # The second trace finds the first one of `inner`, and so never sees it draw.
        steps = [tf.function(step, autograph=False) if is_traced else step for _ in range(2)]
        with seeds.in_use():
            return [steps[i // 2](tf.constant([0, i])) for i in range(4)]

    np.testing.assert_array_equal(masks(nests=True), masks(nests=False))


def table_of(keras, optimizer, strategy):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
            self.top = keras.layers.Dense(2, use_bias=False, name="head")

        def call(self, x):
            return self.top(self.body(x))

    with strategy.scope():
        model, optimizer = Model(), optimizer()
    options = orbitlite.TrainerOptions(ema_decay=0.5)
    loss = keras.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(model, optimizer, loss, DATA, strategy=strategy, options=options)
    return trainer.checkpointed_variables()


@pytest.mark.parametrize(("name", "slots"), [("Adam", 2), ("Adagrad", 1), ("legacy.Adam", 2)])
def test_the_table_knows_each_variable_by_a_path_that_lasts(keras, strategy_of, name, slots):
    is_legacy = "legacy" in name and keras.__name__ == "tf_keras"
    kind = getattr(keras.optimizers.legacy if is_legacy else keras.optimizers, name.split(".")[-1])
    table, later = (table_of(keras, kind, strategy_of(replicas)) for replicas in (1, 2))
    entries = table.entries()
    assert [(entry.key, id(entry.variable)) for entry in entries] == [
        (key, id(variable)) for key, variable in table.items()
    ]
    assert [entry.path for entry in entries] == [entry.path for entry in later.entries()]
    assert len({entry.path for entry in entries}) == len(entries)

    weights = [entry for entry in entries if entry.role == "weight"]
    assert sorted(entry.path for entry in weights) == [
        "model/body/dense/bias",
        "model/body/dense/kernel",
        "model/body/dense_1/bias",
        "model/body/dense_1/kernel",
        "model/head/kernel",
    ]
    for weight in weights:
        owned = [entry for entry in entries if entry.owner is weight]
        assert sorted(entry.role for entry in owned) == ["average"] + ["slot"] * slots
        assert all(entry.variable.shape == weight.variable.shape for entry in owned)
        assert all(weight.path in entry.path for entry in owned)
    rest = [entry for entry in entries if entry.role != "weight" and entry.owner is None]
    assert {entry.role for entry in rest} == {"counter"}
    assert "global_step" in [entry.path for entry in rest]
