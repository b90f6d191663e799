"""`OverAllExamples` among a compiled model's metrics, under `fit` and `evaluate`."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.metrics import OverAllExamples

X = np.random.default_rng(0).normal(size=(9, 2)).astype("float32")
Y = (X.sum(axis=1) > 0).astype("int64")
QUIET = {"batch_size": 4, "verbose": 0}


def f1(labels, predictions):
    assert labels.shape == (9,)  # tf_keras gives its own metrics a column.
    guesses = predictions[:, 0] > 0
    return 2 * (guesses & labels).sum() / (guesses.sum() + labels.sum())


def compiled(keras, kind=None, **settings):
    inputs = keras.Input((2,))
    start = keras.initializers.Constant([[1.0], [-1.0]])
    model = (kind or keras.Model)(inputs, keras.layers.Dense(1, kernel_initializer=start)(inputs))
    settings = settings or {"metrics": [OverAllExamples(f1), "mae"]}
    model.compile(keras.optimizers.SGD(0.1), "mse", **settings)
    return model


@pytest.mark.costly
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_fit_validates_with_it_keeps_the_best_and_stops_early(
    keras, strategy_of, replicas, tmp_path
):
    with strategy_of(replicas).scope():
        model = compiled(keras)
    expected = []
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: expected.append(f1(Y, model(X).numpy()))
    )
    callbacks = [score, keras.callbacks.EarlyStopping("val_f1", mode="max", patience=1)]
    best = {"model_dir": tmp_path, "keep_best": 1, "best_metric": "val_f1"}
    history = orbitlite.fit(
        model, X, Y, validation_data=(X, Y), epochs=30, callbacks=callbacks, **best, **QUIET
    ).history
    assert history.keys() == {"loss", "mae", "val_loss", "val_mae", "val_f1"}
    assert history["val_f1"] == expected
    assert 1 < len(expected) < 30
    assert orbitlite.evaluate(model, X, Y, **QUIET)[1] == expected[-1]


@pytest.mark.costly
@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_own_steps_update_it(keras, strategy_of, replicas):
    class Own(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight)

        def test_step(self, data):
            return self.compute_metrics(*data, self(data[0]), None) | {"extra": 1.0}

    with strategy_of(replicas).scope():
        model = compiled(keras, Own)
    history = orbitlite.fit(model, X, Y, validation_data=(X, Y), **QUIET).history
    assert "f1" not in history
    assert history["val_f1"] == [f1(Y, model(X).numpy())]


def test_outputs_and_weights_are_matched_as_for_other_metrics(keras):
    def total(labels, predictions, sample_weight=1):
        return np.sum(labels * predictions[:, 0] * sample_weight)

    inputs = keras.Input((2,))
    outputs = {name: keras.layers.Activation(name, name=name)(inputs) for name in ("relu", "tanh")}
    model = keras.Model(inputs, outputs)
    model.compile(
        loss=dict.fromkeys(outputs, lambda _, y_pred: y_pred[:, 0]),
        metrics={"relu": [OverAllExamples(total)]},
        weighted_metrics={"tanh": [OverAllExamples(total)]},
    )
    labels, weights = {"relu": Y, "tanh": 1 - Y}, np.arange(9.0)
    logs = orbitlite.evaluate(model, X, labels, sample_weight=weights, return_dict=True, **QUIET)
    assert logs["relu_total"] == pytest.approx(total(Y, X.clip(0)))
    assert logs["tanh_total"] == pytest.approx(total(1 - Y, np.tanh(X), weights))


@pytest.mark.costly
def test_what_cannot_work_is_refused_before_training(keras):
    class OwnFunction(keras.Model):
        def make_test_function(self, force=False):
            return super().make_test_function(force)

    class Nested(keras.Model):
        def test_step(self, data):
            return tf.function(self.compute_metrics)(*data, self(data[0]), None)

    with pytest.raises(ValueError, match="use `orbitlite.fit`"):
        compiled(keras).evaluate(X, Y, **QUIET)
    with pytest.raises(ValueError, match="parameter `sample_weight`"):
        orbitlite.fit(compiled(keras, weighted_metrics=[OverAllExamples(f1)]), X, Y, **QUIET)
    with pytest.raises(ValueError, match="Override `test_step` instead"):
        orbitlite.evaluate(compiled(keras, OwnFunction), X, Y, **QUIET)
    with pytest.raises(ValueError, match="in `test_step` itself"):
        orbitlite.evaluate(compiled(keras, Nested), X, Y, **QUIET)


@pytest.mark.costly
@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_a_saved_model_loads_with_its_function(keras, tmp_path, file):
    model, path = compiled(keras, metrics=[OverAllExamples(f1)]), str(tmp_path / file)
    logs = orbitlite.evaluate(model, X, Y, **QUIET)
    model.save(path)
    known = {"OverAllExamples": OverAllExamples, "mse": keras.losses.MeanSquaredError()}
    with pytest.raises((TypeError, ValueError), match=r"custom_objects\['f1'\]"):
        keras.models.load_model(path, known)
    loaded = keras.models.load_model(path, known | {"f1": f1})
    assert orbitlite.evaluate(loaded, X, Y, **QUIET) == logs


@pytest.mark.thorough
def test_a_run_resumes_with_it_added(keras, tmp_path):
    settings = {"validation_data": (X, Y), "model_dir": tmp_path, **QUIET}
    orbitlite.fit(compiled(keras, metrics=["mae"]), X, Y, **settings)
    history = orbitlite.fit(model := compiled(keras), X, Y, epochs=2, **settings).history
    assert history["val_f1"] == [f1(Y, model(X).numpy())]


@pytest.mark.thorough
def test_it_stands_beside_a_loss_that_compares_examples(keras, strategy_of):
    def centered(y_true, y_pred):
        return tf.square(y_pred - tf.reduce_mean(y_pred))

    with strategy_of(2).scope():
        model = compiled(keras)
        model.compile("sgd", centered, metrics=[OverAllExamples(f1)])
    options = orbitlite.TrainerOptions(accumulation_steps=2)
    history = orbitlite.fit(model, X, Y, validation_data=(X, Y), options=options, **QUIET).history
    assert history["val_f1"] == [f1(Y, model(X).numpy())]
