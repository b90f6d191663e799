"""`fit` on a mesh gives one device's weights."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.dtensor import Sharding, create_mesh
from tests.conformance import scenarios

pytestmark = pytest.mark.xdist_group("dtensor")


def assert_fits_alike(keras, kind, rules):
    def weights(strategy):
        model = scenarios.seeded(kind([keras.Input((3,)), keras.layers.Dense(2, name="head")]))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        x, y = scenarios.FEATURES[:11], scenarios.TARGETS[:11]
        orbitlite.fit(model, x, y, 8, shuffle=False, verbose=0, strategy=strategy)
        return np.hstack([np.ravel(weight.numpy()) for weight in model.trainable_variables])

    sharded = weights(Sharding(create_mesh({"batch": 2, "model": 2}), rules))
    np.testing.assert_allclose(sharded, weights(None), rtol=1e-5, atol=1e-6)


def test_a_models_own_train_step_runs_on_a_mesh(keras):
    class Own(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*batch, self(batch[0]))
            weights = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    assert_fits_alike(keras, Own, {})


def test_labels_meet_an_output_that_is_split_by_columns(keras):
    assert_fits_alike(keras, keras.Sequential, {"head/kernel": (None, "model")})


@pytest.mark.thorough
def test_a_metric_of_a_whole_batch_gets_no_mask(keras):
    def spread(_, outputs):
        return tf.reduce_max(outputs) - tf.reduce_min(outputs)

    def history(strategy):
        model = scenarios.seeded(keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]))
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=[spread, "mae"])
        data = scenarios.FEATURES[:11], scenarios.TARGETS[:11]
        settings = {"shuffle": False, "verbose": 0, "validation_data": data, "strategy": strategy}
        return orbitlite.fit(model, *data, 8, **settings).history

    found, expected = history(Sharding(create_mesh({"batch": 2}))), history(None)
    assert found == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
