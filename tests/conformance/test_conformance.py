"""Every strategy, Keras and plan gives the same numbers. `test_workers` adds worker processes."""

import importlib
import itertools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._update import rules
from tests import thinning
from tests.conformance import expected, scenarios

PLACES = [
    *[(1, plan) for plan in ("eager", "graph", "xla_step", "xla_loop")],
    *[(2, plan) for plan in ("eager", "xla_step")],
    (4, "graph"),
]
CASES = [
    (flavour, *place, scenario)
    for flavour, place, scenario in itertools.product(thinning.FLAVOURS, PLACES, scenarios.ALL)
]


@pytest.mark.parametrize(("flavour", "replicas", "plan", "scenario"), thinning.pairwise(CASES))
def test_a_scenario_gives_the_reference_numbers(flavour, strategy_of, replicas, plan, scenario):
    keras = importlib.import_module(flavour)
    expected.check(scenario, keras, scenario(keras, strategy_of(replicas), plan))


@pytest.mark.costly
@pytest.mark.parametrize("scenario", scenarios.ALL[:3])
@pytest.mark.parametrize(("replicas", "plan"), [(1, "xla_loop"), (2, "graph")])
@pytest.mark.sampled
def test_the_optimizers_own_update_gives_the_reference_numbers(
    keras, strategy_of, replicas, plan, scenario
):
    with mock.patch.object(rules, "RULES", [rules.UpdateRule]):
        results = scenario(keras, strategy_of(replicas), plan)
    expected.check(scenario, keras, results)


@pytest.mark.costly
@pytest.mark.parametrize(("name", "lazy"), [("Adagrad", False), ("Adam", False), ("Adam", True)])
@pytest.mark.parametrize(("replicas", "plan"), [(1, "xla_loop"), (2, "xla_step"), (4, "graph")])
@pytest.mark.sampled
def test_rows_move_as_on_one_device(keras, strategy_of, replicas, plan, name, lazy):
    def run(strategy, plan, batch_size, window):
        with strategy.scope():
            layers = [keras.layers.Embedding(12, 2), keras.layers.GlobalAveragePooling1D()]
            model = scenarios.seeded(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))
            optimizer = getattr(keras.optimizers, name)(0.1, epsilon=0.1)
        arrays = (scenarios.TOKENS * [1, 2], scenarios.TARGETS[:17])
        data = tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)
        options = orbitlite.TrainerOptions(
            plan=plan, accumulation_steps=window, clip_norm=0.3, lazy_rows=lazy
        )
        loss = keras.losses.MeanSquaredError()
        orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options).train(3)
        return scenarios.weights_of(strategy, model)

    actual, wanted = run(strategy_of(replicas), plan, 3, 2), run(strategy_of(1), "eager", 6, 1)
    np.testing.assert_allclose(actual, wanted, **expected.ROUNDING)


def test_the_large_batches_are_what_the_optimizer_gives_by_itself(keras):
    model = scenarios.mlp(keras)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.7)
    optimizer = keras.optimizers.AdamW(schedule, 0.1, epsilon=0.1, global_clipnorm=0.5)
    averages = scenarios.weights_of(tf.distribute.get_strategy(), model)
    for x, y in scenarios.batches((scenarios.FEATURES, scenarios.TARGETS), (12, 12, 5)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        assert tf.linalg.global_norm(gradients) > 0.5
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        weights = scenarios.weights_of(tf.distribute.get_strategy(), model)
        averages = 0.6 * averages + 0.4 * weights
    results = expected.large_batches(keras)
    np.testing.assert_allclose(results["weights"], weights, **expected.ROUNDING)
    np.testing.assert_allclose(results["averages"], averages, **expected.ROUNDING)


def test_dropout_repeats_for_the_same_seed_only(keras, strategy_of):
    first, again, other = (
        scenarios.dropped(keras, strategy_of(2), "graph", seed)["masks"] for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert np.mean(first != other) > 0.4


def test_models_and_metrics_that_build_late_evaluate_on_replicas(keras, strategy_of):
    labels = (scenarios.FEATURES[:, :2] > 0).astype(np.float32)

    def evaluate(strategy):
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(2, "sigmoid", kernel_initializer="ones")])
        metrics = [keras.metrics.F1Score(threshold=0.5), keras.metrics.AUC(multi_label=True)]
        data = orbitlite.data.ArraySource((scenarios.FEATURES, labels), 14)
        loss = keras.losses.BinaryCrossentropy()
        evaluator = orbitlite.Evaluator(model, loss, data, strategy=strategy, metrics=metrics)
        return np.hstack(list(evaluator.evaluate().values()))

    np.testing.assert_allclose(evaluate(strategy_of(2)), evaluate(strategy_of(1)), rtol=1e-5)
