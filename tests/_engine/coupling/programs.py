"""Small programs whose losses, metrics or layers compare examples, and a way to split them."""

import numpy as np
import tensorflow as tf

import orbitlite

ROWS = 29  # Batches of 12 leave 5, and batches of 4 leave one row: fewer than there are replicas.
ROUNDING = {"rtol": 2e-4, "atol": 2e-6}
_RANDOM = np.random.default_rng(0)
X = _RANDOM.normal(size=(ROWS, 3)).astype("float32")
Y = (_RANDOM.random((ROWS, 4)) < 0.4).astype("float32")


def in_batch_softmax(_, outputs):
    scores = tf.matmul(outputs[:, :2], outputs[:, 2:], transpose_b=True)
    return -tf.linalg.diag_part(tf.nn.log_softmax(scores))


def next_row(labels, outputs):
    """Depends on the order of the rows, too."""
    return tf.reduce_sum((outputs - tf.roll(labels, 1, axis=0)) ** 2, axis=1)


def dice(labels, outputs):
    outputs = tf.sigmoid(outputs)
    return 1 - 2 * tf.reduce_sum(labels * outputs) / (tf.reduce_sum(labels + outputs) + 1e-7)


def masked_mean(labels, outputs):
    return tf.reduce_sum(labels * outputs**2) / (tf.reduce_sum(labels) + 1)


def summed(labels, outputs):
    return tf.reduce_sum((labels - outputs) ** 2) / 10


def mean(labels, outputs):
    return tf.reduce_mean((labels - outputs) ** 2)


def squares(labels, outputs):
    return tf.reduce_mean((labels - outputs) ** 2, axis=-1)


def batch_f1(labels, outputs):
    hits = tf.cast(outputs > 0.5, tf.float32)
    return 2 * tf.reduce_sum(hits * labels) / (tf.reduce_sum(hits + labels) + 1e-7)


def running_maximum(keras):
    class Largest(keras.metrics.Metric):
        def __init__(self, name="largest", **kwargs):
            super().__init__(name=name, **kwargs)
            self.value = self.add_weight(name="value", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(tf.maximum(self.value, tf.reduce_max(y_pred)))

        def result(self):
            return tf.identity(self.value)

    return Largest()


def layer_of(keras, function, name="odd"):
    """Returns a layer that computes `function(layer, x)`, and has a `gate` that starts at 0."""

    class Odd(keras.layers.Layer):
        def build(self, shape):
            self.gate = self.add_weight(name="gate", shape=(), initializer="zeros")
            self.built = True

        def call(self, x):
            return function(self, x) + 0 * self.gate

        def compute_output_shape(self, shape):
            return shape

    return Odd(name=name)


def model_of(keras, *inner, batch_size=None):
    def dense(units, seed, **kwargs):
        kernel = keras.initializers.GlorotUniform(seed=seed)
        return keras.layers.Dense(units, kernel_initializer=kernel, **kwargs)

    first = dense(5, 1, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    return keras.Sequential([keras.Input((3,), batch_size), first, *inner, dense(4, 2)])


def outcome(
    keras, strategy, loss, *, layers=tuple, metrics=list, data=(X, Y), kind=None, **options
):
    """Trains an epoch with 12 examples a step, evaluates, and returns all numbers by name."""
    batches = orbitlite.data.ArraySource(data, 12 // options.get("accumulation_steps", 1))
    with strategy.scope():
        model = model_of(keras, *layers())
        optimizer = keras.optimizers.SGD(0.3, momentum=0.5)
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
    shared = {"strategy": strategy, "metrics": metrics()}
    trainer = (kind or orbitlite.Trainer)(
        model, optimizer, loss, batches, options=options, **shared
    )
    results = trainer.train(-1)
    if kind is None:
        held_out = orbitlite.data.ArraySource(data, 14)
        settings = {"plan": options.plan, "loss_scope": options.loss_scope}
        evaluator = orbitlite.Evaluator(model, loss, held_out, **settings, **shared)
        results |= {f"val_{name}": value for name, value in evaluator.evaluate().items()}
    return results | {f"weight_{i}": weight for i, weight in enumerate(model.get_weights())}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, err_msg=name, **ROUNDING)
