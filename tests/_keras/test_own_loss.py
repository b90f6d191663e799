"""A model's own `compute_loss` gives one device's numbers when its step is split, or stops."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import TrainerOptions
from tests._keras import models, programs

X, Y = models.X[:13].astype("float32"), models.VALUES[:13].astype("float32")
thorough = pytest.mark.thorough


def in_batch_softmax(y, y_pred):
    scores = tf.nn.log_softmax(tf.matmul(y_pred, y, transpose_b=True))
    return -tf.reduce_mean(tf.linalg.diag_part(scores))


def contrastive(model, stock, x, y, y_pred):
    return stock() + in_batch_softmax(y, y_pred)


def tracked_mean(model, stock, x, y, y_pred):
    model.extra.update_state(extra := tf.reduce_mean(y_pred**2))
    return stock() + extra


def written_for_replicas(model, stock, x, y, y_pred):
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    return stock() + tf.reduce_mean(y_pred**2) / replicas


def summed(model, stock, x, y, y_pred):
    return tf.reduce_sum((y - y_pred) ** 2) / 8 + tf.add_n(model.losses)


def mean_with_inputs(model, stock, x, y, y_pred):
    return stock() + tf.reduce_mean((x[:, :2] - y_pred) ** 2)


def gathered_with_inputs(model, stock, x, y, y_pred):
    return stock() + in_batch_softmax(*orbitlite.distribute.all_gather((x[:, :2], y_pred)))


def contrastive_with_inputs(model, stock, x, y, y_pred):
    return in_batch_softmax(x[:, :2], y_pred)


def masked_by_inputs(model, stock, x, y, y_pred):
    """As in a new language model, all tokens have nearly the same loss."""
    mask = tf.cast(x[:, :2] > 0, tf.float32)
    return tf.reduce_sum(mask * (1000 + y_pred)) / (tf.reduce_sum(mask) + 1e-9)


def contrastive_with_a_layer(model, stock, x, y, y_pred):
    return stock() + in_batch_softmax(model.dense(-x), y_pred)


def contrastive_with_a_kept_tensor(model, stock, x, y, y_pred):
    return in_batch_softmax(model.kept(), y_pred)


def build(keras, loss):
    """Has a regularizer and an `add_loss`, which `stock()` includes."""

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2, kernel_regularizer="l2")
            self.extra = keras.metrics.Mean(name="extra")

        def call(self, x):
            outputs = self.dense(x)
            vars(self)["kept"] = lambda: x[:, :2]
            self.add_loss(0.1 * tf.reduce_mean(tf.abs(outputs)))
            return outputs

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            stock = super().compute_loss
            return loss(self, lambda: stock(x, y, y_pred, sample_weight), x, y, y_pred)

    model = Own()
    model(X[:1])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
    return models.seeded(model)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("loss", "replicas", "batches"),
    [
        (contrastive, 2, 1),
        pytest.param(contrastive, 1, 2, marks=thorough),
        pytest.param(tracked_mean, 2, 2, marks=thorough),
        pytest.param(written_for_replicas, 2, 1, marks=thorough),
        pytest.param(summed, 2, 2, marks=thorough),
        pytest.param(mean_with_inputs, 2, 2, marks=thorough),
        pytest.param(gathered_with_inputs, 2, 1, marks=thorough),
        pytest.param(contrastive_with_inputs, 2, 2, marks=thorough),
        pytest.param(masked_by_inputs, 2, 1, marks=thorough),
        pytest.param(contrastive_with_a_layer, 2, 1, marks=thorough),
    ],
)
def test_an_own_loss_gives_the_numbers_of_keras_on_one_device(
    keras, strategy_of, loss, replicas, batches
):
    with strategy_of(replicas).scope():
        model = build(keras, loss)
    expected, options = build(keras, loss), TrainerOptions(accumulation_steps=batches)
    given = {"verbose": 0, "shuffle": False, "validation_data": (X, Y), "validation_batch_size": 6}
    history = orbitlite.fit(model, X, Y, 6 // batches, options=options, **given)
    models.assert_same_history(history, expected.fit(X, Y, 6, **given), 2e-5)
    models.assert_same_weights(model, expected)


@thorough
def test_a_coupled_loss_that_needs_a_kept_tensor_stops(keras, strategy_of):
    loss = contrastive_with_a_kept_tensor
    with strategy_of(2).scope():
        model = build(keras, loss)
    with pytest.raises(ValueError, match="`compute_loss` makes .*all_gather.*loss_scope"):
        orbitlite.fit(model, X, Y, 6, verbose=0)
    models.assert_same_weights(model, build(keras, loss), 0)


@thorough
@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_summed_compiled_loss_is_logged_whole(keras, strategy_of, is_kept):
    def loss(model, stock, x, y, y_pred):
        return stock() + tf.reduce_sum((model.kept() if is_kept else x[:, :2]) * y_pred) * 1e-2

    def compiled():
        model = build(keras, loss)
        model.compile(keras.optimizers.SGD(0.01), keras.losses.MeanSquaredError("sum"))
        return model

    with strategy_of(2).scope():
        model = compiled()
    data, given = (X[:12], Y[:12], 6), {"verbose": 0, "shuffle": False}
    history = orbitlite.fit(model, *data, **given)
    models.assert_same_history(history, compiled().fit(*data, **given), 2e-5)


@thorough
def test_keras_step_stops_only_for_a_loss_that_compares_examples(keras, strategy_of):
    class Own(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight):
            return super().compute_metrics(x, y, y_pred, sample_weight) | {"x": tf.reduce_mean(x)}

    def compiled(loss):
        with strategy_of(2).scope():
            model = Own([keras.Input((4,)), keras.layers.Dense(2)])
            model.compile("sgd", loss)
        return model

    assert "x" in orbitlite.fit(compiled("mse"), X, Y, 6, verbose=0).history
    for run in (orbitlite.fit, orbitlite.evaluate):
        with pytest.raises(ValueError, match="needs the whole batch.*loss_scope"):
            run(compiled(in_batch_softmax), X, Y, 6, verbose=0)


@thorough
def test_a_run_with_an_own_loss_goes_on_with_another_split(keras, strategy_of, tmp_path):
    def run(replicas, epochs, **settings):
        with strategy_of(replicas).scope():
            model = build(keras, contrastive)
        orbitlite.fit(model, X, Y, 6, epochs, 0, shuffle=False, **settings)
        return model

    run(1, 1, model_dir=tmp_path)
    models.assert_same_weights(run(2, 2, model_dir=tmp_path), run(1, 2))


def largest_error(keras):
    class Largest(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_weight(name="value", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(tf.maximum(self.value, tf.reduce_max(tf.abs(y_true - y_pred))))

        def result(self):
            return tf.convert_to_tensor(self.value)

    return Largest()


@thorough
def test_an_own_step_on_replicas_refuses_only_a_metric_that_does_not_add_up(keras, strategy_of):
    class Halved(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.abs(y_true - y_pred) / 2)

    with strategy_of(2).scope():
        inputs = keras.Input((4,))
        model = programs.own_step(keras)(inputs, keras.layers.Dense(2)(inputs))
        model.compile("sgd", "mse", metrics=[Halved(), largest_error(keras)])
    with pytest.raises(ValueError, match="updates the metric 'largest'.*loss_scope"):
        orbitlite.fit(model, X, Y, verbose=0)


@thorough
def test_a_trainers_own_step_refuses_a_metric_that_does_not_add_up(keras, strategy_of):
    class Own(orbitlite.Trainer):
        def step(self, batch):
            self.largest.update_state(batch[1], self.model(batch[0]))

    with (strategy := strategy_of(2)).scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        trainer = Own(model, None, None, orbitlite.data.ArraySource((X, Y), 6), strategy=strategy)
        trainer.largest = largest_error(keras)
    with pytest.raises(ValueError, match="updates the metric 'largest'.*loss_scope"):
        trainer.train(1)


@thorough
def test_a_metric_that_does_not_add_up_stops_beside_a_chunked_loss(keras, strategy_of):
    def evaluate(metric):
        with strategy_of(2).scope():
            inputs = keras.Input((4,))
            model = keras.Model(inputs, [keras.layers.Dense(size)(inputs) for size in (3, 2)])
            losses = [orbitlite.losses.ChunkedCrossentropy(), "mse"]
            model.compile("sgd", losses, metrics=[["accuracy"], [metric()]])
        return orbitlite.evaluate(model, X, [models.CLASSES[:13], Y], verbose=0)

    assert np.isfinite(evaluate(keras.metrics.RootMeanSquaredError)).all()
    with pytest.raises(ValueError, match="A metric, which beside a ChunkedCrossentropy"):
        evaluate(lambda: largest_error(keras))


@thorough
def test_own_metrics_and_a_loss_with_its_own_call_see_the_whole_batch(keras, strategy_of):
    class InBatch(keras.losses.Loss):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return in_batch_softmax(y_true, y_pred)

    class Own(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight):
            return super().compute_metrics(x, y + x[:, :2], y_pred, sample_weight)

    def compiled():
        model = Own([keras.Input((4,)), keras.layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.1), InBatch(), metrics=[largest_error(keras)])
        return models.seeded(model)

    with strategy_of(2).scope():
        model = compiled()
    expected, given = compiled(), {"verbose": 0, "shuffle": False}
    history = orbitlite.fit(model, X, Y, 6, **given)
    models.assert_same_history(history, expected.fit(X, Y, 6, **given), 2e-5)
    models.assert_same_weights(model, expected)
