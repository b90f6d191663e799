"""Keras 3's MultiOptimizer trains as it does in Keras, and resumes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import orbitlite
from tests.checkpoint.small_runs import X, Y, bits

LOSS = keras.losses.MeanSquaredError()
pytestmark = pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="older Keras")


def by_map(rate=0.1):
    others = {".*up/.*": optimizers.Adam(0.05)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(rate, 0.5), others))


def by_function():
    adam = optimizers.Adam(optimizers.schedules.ExponentialDecay(0.05, 1, 0.8))
    return optimizers.MultiOptimizer(lambda v: adam if v.ndim > 1 else optimizers.Adagrad(0.1))


def scaled():
    return optimizers.LossScaleOptimizer(by_map(), initial_scale=8.0)


def new_model():
    start = keras.initializers.GlorotUniform(1)
    up = keras.layers.Dense(4, "tanh", kernel_initializer=start, name="up")
    return keras.Sequential([keras.Input((3,)), up, keras.layers.Dense(1, None, True, start)])


def trainer_of(make, strategy=None, frozen=False, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        model, optimizer = new_model(), make()
    model.layers[0].trainable = not frozen
    data, loss = orbitlite.data.ArraySource((X, Y), 44, repeat=True), LOSS
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
    return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)


def assert_as_keras(trainer, make, steps):
    model = new_model()
    model.compile(make(), LOSS, run_eagerly=True)
    for _ in range(steps):
        model.train_on_batch(X, Y)
    for ours, theirs in zip(trainer.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "make, replicas, plan",
    [
        (by_map, 1, "graph"),
        pytest.param(by_function, 2, "graph", marks=pytest.mark.thorough),
        pytest.param(scaled, 1, "xla_loop", marks=pytest.mark.thorough),
    ],
)
def test_a_multi_optimizer_trains_as_in_keras_and_resumes(
    tmp_path, strategy_of, make, replicas, plan
):
    first, second = (trainer_of(make, strategy_of(replicas), plan=plan) for _ in range(2))
    with orbitlite.CheckpointManager(tmp_path, first) as manager:
        first.train(2)
        manager.save()
    orbitlite.CheckpointManager(tmp_path, second).restore_or_initialize()
    for trainer in (first, second):
        trainer.train(2)
    assert bits(second) == bits(first)
    assert_as_keras(second, make, 4)
    assert int(second.optimizer.iterations.numpy()) == 4
    rate = 0.05 * 0.8**3 if make is by_function else 0.1
    assert second.diagnostics()["learning_rate"] == pytest.approx(rate)
    paths = [entry.path for entry in second.checkpointed_variables().entries()]
    assert "optimizer/model/up/kernel/velocities" in paths


@pytest.mark.thorough
def test_a_group_scales_the_rate_inside_a_multi_optimizer():
    trainer = trainer_of(by_map, groups=[orbitlite.ParameterGroup("dense", learning_rate_scale=3)])
    trainer.train(3)
    assert_as_keras(trainer, lambda: by_map(0.3), 3)


@pytest.mark.thorough
@pytest.mark.parametrize("make", [by_map, by_function])
def test_an_unfrozen_layer_joins_its_member_of_a_multi_optimizer(make):
    trainer = trainer_of(make, frozen=True)
    trainer.set_trainable(trainer.model.layers[0], True)
    trainer.train(3)
    assert_as_keras(trainer, make, 3)
