"""Small models and data for the tests of `fit` and of the callbacks, in either Keras."""

import contextlib
from unittest import mock

import numpy as np

_rng = np.random.default_rng(0)
X = _rng.normal(size=(37, 4))  # Float64, as users have it, and with a short last batch of 8s.
CLASSES = (X[:, 0] > 0).astype("int64") + (X[:, 1] > 0)
VALUES = X[:, :2] * 2 + 1
WEIGHTS = _rng.uniform(0.5, 2, size=37)


def seeded(model):
    """Gives the model the same weights every time."""
    rng = np.random.default_rng(1)
    for variable in model.trainable_weights:
        variable.assign(rng.normal(scale=0.5, size=variable.shape).astype("float32"))
    return model


def classifier(keras, *middle, optimizer=None, **settings):
    layers = keras.layers
    hidden = layers.Dense(6, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    model = keras.Sequential([keras.Input((4,)), hidden, *middle, layers.Dense(3, "softmax")])
    settings = {"metrics": ["accuracy"], **settings}
    model.compile(
        optimizer or keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", **settings
    )
    return seeded(model)


def two_headed(keras, **settings):
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(6, "tanh")(inputs)
    kind = keras.layers.Dense(3, "softmax", name="kind")(hidden)
    model = keras.Model(inputs, [kind, keras.layers.Dense(2, name="size")(hidden)])
    model.compile(
        keras.optimizers.Adam(0.02),
        loss={"kind": "sparse_categorical_crossentropy", "size": "mse"},
        loss_weights={"kind": 1.0, "size": 0.3},
        metrics={"kind": ["accuracy"], "size": ["mae"]},
        weighted_metrics={"kind": ["accuracy"], "size": ["mae"]},
        **settings,
    )
    return seeded(model)


def with_own_step(keras, decorate=lambda method: method):
    """A regression whose `train_step` and `test_step` are written as Keras's guides do."""
    import tensorflow as tf

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)
            self.error = keras.metrics.MeanAbsoluteError(name="error")

        def call(self, x):
            return self.dense(x)

        @property
        def metrics(self):
            return [self.error]

        @decorate
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                y_pred = self(x)
                mean = tf.reduce_mean(tf.square(y - y_pred))
                loss = mean / tf.distribute.get_strategy().num_replicas_in_sync
            gradients = tape.gradient(loss, self.trainable_variables)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            self.error.update_state(y, y_pred)
            return {"error": self.error.result(), "last": mean}

        def test_step(self, data):
            self.error.update_state(data[1], self(data[0]))
            return {"error": self.error.result()}

    model = Own()
    model(X[:1].astype("float32"))
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9))
    return seeded(model)


def masked_losses_as_in_keras(is_masked=True):
    """Has `fit` report its trackers' means over rows, and not the means over tokens."""
    by_rows = mock.patch("orbitlite._keras.loss_log.LossLog.results", return_value={})
    return by_rows if is_masked else contextlib.nullcontext()


def assert_same_weights(model, other, tolerance=2e-5):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_same_history(history, other, tolerance=2e-5):
    assert history.epoch == other.epoch
    assert list(history.history) == list(other.history)
    for name, values in other.history.items():
        np.testing.assert_allclose(
            history.history[name], values, rtol=tolerance, atol=tolerance, err_msg=name
        )
