"""Batches of any size give one device's numbers on a mesh: padding reaches no result."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from orbitlite.dtensor import Sharding, _placement, create_mesh

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

X, Y = np.random.default_rng(0).normal(size=(2, 64, 4)).astype(np.float32)


def on_two_devices():
    return Sharding(create_mesh({"batch": 2}), fsdp=True)


def batches(*sizes):
    bounds = np.cumsum([0, *sizes])
    spans = tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:]))
    return spans.map(lambda start, stop: (tf.constant(X)[start:stop], tf.constant(Y)[start:stop]))


def penalty(keras):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    return Penalty()


def results(keras, sharding, layers, sizes, loss=None, metrics=lambda: [], **options):
    """Returns the logs of an epoch and of an evaluation, and the weights."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), *layers()])
    given = loss or keras.losses.MeanSquaredError(), batches(*sizes)
    options = orbitlite.TrainerOptions(plan="graph", **options)
    trainer = orbitlite.Trainer(
        model,
        keras.optimizers.SGD(0.5),
        *given,
        strategy=sharding,
        metrics=metrics(),
        options=options,
    )
    logs = trainer.train(-1)
    evaluator = orbitlite.Evaluator(model, *given, strategy=sharding, metrics=metrics())
    return logs, evaluator.evaluate(), model.get_weights()


def assert_close(actual, expected):
    compare = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)
    tf.nest.map_structure(compare, actual, expected)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("sizes", "accumulation_steps"),
    [((32, 3), 1), thorough((32, 4, 5, 5, 1), 1), thorough((6, 4, 4, 4, 3), 2)],
)
def test_batch_norm_and_an_added_mean_see_no_padding(keras, sizes, accumulation_steps):
    def run(sharding):
        def layers():
            return [keras.layers.BatchNormalization(momentum=0.5), penalty(keras)]

        return results(keras, sharding, layers, sizes, accumulation_steps=accumulation_steps)

    assert_close(run(on_two_devices()), run(None))


@pytest.mark.thorough
def test_short_batches_have_fewer_micro_batches(keras, monkeypatch):
    monkeypatch.setattr(Budget, "_candidates", lambda *_: [MemoryPlan(3)])
    run = functools.partial(results, keras, layers=lambda: [penalty(keras)], sizes=(12, 7, 1))
    assert_close(run(on_two_devices(), memory_limit="1TiB"), run(None))


def row_counter(keras):
    class Rows(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.ones_like(y_true[:, 0]))

    return Rows(name="rows")


@pytest.mark.parametrize(
    ("layer", "metric", "is_padded"),
    [
        (None, lambda keras: keras.metrics.MeanAbsoluteError(), True),
        thorough(None, row_counter, False),
        thorough(penalty, None, False),
        thorough(lambda keras: keras.layers.BatchNormalization(trainable=False), None, True),
    ],
    ids=["a sum", "a metric without weights", "add_loss", "a frozen BatchNorm"],
)
def test_batches_that_do_not_divide_stay_split_if_padding_is_harmless(
    keras, layer, metric, is_padded, monkeypatch
):
    sent, scatter = [], _placement.scatter

    def noting(whole, layout):
        sent.append((whole.shape.rank, "batch" in layout.sharding_specs))
        return scatter(whole, layout)

    def run(sharding):
        layers, metrics = (
            lambda make=make: [make(keras)] if make else [] for make in (layer, metric)
        )
        return results(keras, sharding, layers, (5, 5, 5), metrics=metrics)

    monkeypatch.setattr(_placement, "scatter", noting)
    assert_close(run(on_two_devices()), run(None))
    assert {is_split for rank, is_split in sent if rank == 3} == {is_padded}


@pytest.mark.thorough
def test_padding_ends_when_a_batch_norm_is_unfrozen(keras):
    def weights(sharding):
        keras.utils.set_random_seed(0)
        norm = keras.layers.BatchNormalization(momentum=0.5, trainable=False)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), norm])
        given = keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError(), batches(5, 5)
        trainer = orbitlite.Trainer(model, *given, strategy=sharding)
        trainer.train(1)
        trainer.set_trainable(norm, True)
        trainer.train(1)
        return model.get_weights()

    assert_close(weights(on_two_devices()), weights(None))
