"""Models that bring their own `fit`, steps or train function, and what `compile` asks for."""

import os
import signal

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import TrainerOptions
from orbitlite._keras import arguments
from orbitlite._placement.placement import placement_of
from orbitlite.checkpoint._folder import RunFolder
from tests._engine.test_captures import SEQUENCES, recurrent
from tests._keras import models, programs
from tests._keras.models import CLASSES, VALUES, X
from tests._keras.test_like_keras import both


def like_the_classifier(keras, kind, *middle, **settings):
    plain = models.classifier(keras, *middle)
    model = kind(plain.inputs[0], plain.outputs[0])
    model.compile(keras.optimizers.Adam(0.02), plain.loss, metrics=["accuracy"], **settings)
    return model


@pytest.mark.costly
def test_the_models_own_fit_evaluate_and_predict_are_applied(keras):
    class Scaling(keras.Model):
        def fit(self, x, y, *args, scale=255, **settings):
            return super().fit(x / scale, y, *args, **settings)

        def evaluate(self, x, y, **settings):
            return keras.Model.evaluate(self, x / 255, y, **settings)

        def predict(self, x):
            return super().predict(x / 255, 5, verbose=0).argmax(-1)

        def predict_step(self, data):
            return -self(data)

    stock, x = [keras.Model.fit, keras.Model.evaluate], X * 255
    model = both(lambda: like_the_classifier(keras, Scaling), x, CLASSES, 8, scale=99, epochs=1)
    assert model.train_function is None
    found = orbitlite.evaluate(model, x, CLASSES, verbose=0), orbitlite.predict(model, x)
    assert model.test_function is model.predict_function is None
    assert found[0] == pytest.approx(model.evaluate(x, CLASSES, verbose=0), rel=1e-5)
    np.testing.assert_equal(found[1], model.predict(x))
    assert stock == [keras.Model.fit, keras.Model.evaluate]


def test_a_fit_that_never_reaches_that_of_keras_takes_no_model_dir(caplog):
    class Wrapper(keras_3.Model):
        def fit(self, x):
            return x + 1

    with pytest.raises(ValueError, match="would ignore `model_dir`"):
        orbitlite.fit(Wrapper(), 1, model_dir="unused")
    assert orbitlite.fit(Wrapper(), 1) == 2
    assert "ran without orbitlite" in caplog.text


def with_outputs_in_its_logs(keras):
    class Chatty(keras.Model):
        def train_step(self, data):
            return {**super().train_step(data), "outputs": self(data[0])[:1, :2]}

    return Chatty


@pytest.mark.parametrize(
    ("keras", "kind", "reason"),
    [
        (keras_3, programs.own_function, "the model overrides `make_train_function`"),
        (tf_keras, with_outputs_in_its_logs, "the engine cannot trace its step (ValueError"),
    ],
)
def test_the_models_own_function_is_the_last_resort_and_resumes(
    keras, kind, reason, tmp_path, caplog
):
    def run(fit, signal_at=None, **settings):
        def hear(batch, logs):
            if int(model.optimizer.iterations.numpy()) == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        dropout = keras.layers.Dropout(0.3 * (keras is keras_3), seed=1)
        model = like_the_classifier(keras, kind(keras), dropout)
        hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=hear)]
        fit(model, X, CLASSES, 8, 2, 0, hooks, 0.2, shuffle=False, **settings)
        return model

    with pytest.raises(orbitlite.Preempted):
        run(orbitlite.fit, signal_at=6, model_dir=tmp_path)
    assert caplog.text.count("own train function runs, since " + reason) == 1
    model, expected = run(orbitlite.fit, model_dir=tmp_path), run(keras.Model.fit)
    models.assert_same_weights(model, expected, 0)
    models.assert_same_history(model.history, expected.history, 1e-6)


def test_dropout_that_would_not_resume_in_the_models_own_function_is_refused(tmp_path):
    kind, dropout = programs.own_function(tf_keras), tf_keras.layers.Dropout(0.3)
    model = like_the_classifier(tf_keras, kind, dropout, run_eagerly=True)
    with pytest.raises(ValueError, match="exact_resume=False"):
        orbitlite.fit(model, X, CLASSES, verbose=0, model_dir=tmp_path)
    assert not model.optimizer.iterations.numpy()
    options = TrainerOptions(exact_resume=False)
    orbitlite.fit(model, X, CLASSES, verbose=0, model_dir=tmp_path, options=options)
    assert (tmp_path / "ckpt-2").is_dir()


def test_the_plan_is_the_one_that_compile_asked_for(keras):
    def plan(given="auto", **settings):
        model = keras.Sequential([keras.layers.Identity()])
        model.compile(**settings)
        return arguments.options_for(model, TrainerOptions(plan=given), placement_of(None)).plan

    assert [plan(), plan(run_eagerly=True), plan(jit_compile=True)] == ["auto", "eager", "xla_step"]
    assert plan("graph", jit_compile=True) == "graph"
    assert plan(jit_compile=False) == ("graph" if keras is tf_keras else "auto")


def test_averages_come_back_through_a_loss_scale():
    def build():
        model = keras_3.Sequential([keras_3.Input((4,)), keras_3.layers.Dense(2)])
        model.dtype_policy = "mixed_float16"
        model.compile(keras_3.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9), "mse")
        assert isinstance(model.optimizer, keras_3.optimizers.LossScaleOptimizer)
        return models.seeded(model)

    both(build, X, VALUES, 8, epochs=1)


def test_a_multi_optimizer_trains():
    def build():
        kinds = keras_3.optimizers
        by_name = kinds.OptimizerMap(kinds.SGD(0.1), {".*kernel": kinds.Adam(0.02)})
        return models.classifier(keras_3, optimizer=kinds.MultiOptimizer(by_name))

    both(build, X, CLASSES, 8, epochs=1)


@pytest.mark.costly
def test_the_seed_is_that_of_keras_and_a_resumed_run_keeps_its_own(keras, tmp_path):
    def run(seed, epochs=2, **settings):
        keras.utils.set_random_seed(seed)
        model = models.classifier(keras, keras.layers.Dropout(0.3), metrics=None)
        orbitlite.fit(model, X, CLASSES, 8, epochs, 0, **settings)
        return model.history.history["loss"]

    first_epoch = run(1, epochs=1, model_dir=tmp_path)
    resumed = run(2, model_dir=tmp_path)
    assert resumed == run(1) and first_epoch != run(2, epochs=1)


@pytest.mark.costly
def test_unseeded_fits_differ_and_each_resumes_with_its_own_seed(keras, unseeded, tmp_path):
    def run(signal_at=None, **settings):
        def hear(batch, logs):
            if batch == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        model = models.classifier(keras, keras.layers.Dropout(0.3), metrics=None)
        hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=hear)]
        orbitlite.fit(model, X, CLASSES, 8, 2, 0, hooks, **settings)
        return model

    with pytest.raises(orbitlite.Preempted):
        run(signal_at=2, model_dir=tmp_path)
    seed = RunFolder(str(tmp_path)).manifest(3).config["seed"]
    resumed = run(model_dir=tmp_path)
    models.assert_same_weights(resumed, run(options=TrainerOptions(seed=seed)), 0)
    assert run().history.history != resumed.history.history


def test_unseeded_fits_shuffle_arrays_in_other_orders(unseeded):
    def loss(**settings):
        model = models.classifier(tf_keras, run_eagerly=True, metrics=None)
        return orbitlite.fit(model, X, CLASSES, 13, verbose=0, **settings).history["loss"]

    assert loss() != loss()
    tf.random.set_seed(7)
    assert loss(options=TrainerOptions(seed=0)) != loss() == loss()


@pytest.mark.costly
def test_the_models_own_function_resumes_a_stateful_rnn(keras, tmp_path):
    def run(epochs, **settings):
        plain = recurrent(keras, 10)
        model = programs.own_function(keras)(plain.inputs[0], plain.outputs[0])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        orbitlite.fit(model, SEQUENCES[:20], X[:20, :1], 10, epochs, 0, shuffle=False, **settings)
        return model

    run(1, model_dir=tmp_path)
    models.assert_same_weights(run(2, model_dir=tmp_path), run(2), 0)


@pytest.mark.costly
@pytest.mark.parametrize(("replicas", "plan"), [(1, "graph"), (1, "eager"), (2, "graph")])
@pytest.mark.sampled
def test_an_own_train_step_accumulates(keras, replicas, plan):
    def build():
        tokens = keras.Input((2,), dtype="int32")
        vectors = keras.layers.Flatten()(keras.layers.Embedding(3, 2)(tokens))
        model = programs.own_step(keras)(tokens, keras.layers.Dense(2)(vectors))
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
        return models.seeded(model)

    two = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    with (two if replicas == 2 else tf.distribute.get_strategy()).scope():
        model = build()
    # The second update has one full batch, one of a single row, and one that is missing.
    x, y, expected = np.stack([CLASSES, CLASSES[::-1]], 1)[:33], VALUES[:33], build()
    options = TrainerOptions(plan=plan, accumulation_steps=3)
    history = orbitlite.fit(model, x, y, 8, 2, 0, shuffle=False, options=options).history
    theirs = expected.fit(x, y, 24, 2, 0, shuffle=False).history
    models.assert_same_weights(model, expected)
    np.testing.assert_allclose(history["mae"], theirs["mae"], rtol=1e-5)


def test_an_optimizers_own_aggregation_applies_once():
    class Halving(tf_keras.optimizers.SGD):
        def aggregate_gradients(self, pairs):
            return [(gradient / 2, v) for gradient, v in super().aggregate_gradients(pairs)]

    def build():
        return models.classifier(tf_keras, optimizer=Halving(0.5), run_eagerly=True)

    both(build, X, CLASSES, epochs=1)


def test_an_optimizers_own_methods_apply_once(keras):
    def halved(pairs):
        return [(gradient / 2, variable) for gradient, variable in pairs]

    class Halving(keras.optimizers.SGD):
        def compute_gradients(self, *args, **kwargs):
            return halved(super().compute_gradients(*args, **kwargs))

        def apply_gradients(self, pairs, name=None):
            return super().apply_gradients(halved(pairs))

    def build():
        kind = programs.own_loss(keras) if keras is keras_3 else keras.Model
        model = like_the_classifier(keras, kind)
        model.compile(Halving(0.5), model.loss, run_eagerly=True)
        return model

    both(build, X, CLASSES, epochs=1)


def test_a_metric_may_give_a_dict(keras):
    class Twice(keras.metrics.MeanAbsoluteError):
        def result(self):
            return {"once": super().result(), "twice": 2 * super().result()}

    def build():
        return models.classifier(keras, metrics=[Twice()], run_eagerly=True)

    both(build, X, CLASSES[:, None], epochs=1, validation_split=0.2)


def test_an_override_may_call_orbitlite_itself(tmp_path):
    class Halving(keras_3.Model):
        def fit(self, x, y, **settings):
            return orbitlite.fit(self, x / 2, y, **settings)

        def predict(self, x):
            return orbitlite.predict(self, {"x": x / 2})

        def predict_step(self, data):
            return self(data["x"])

    own, through, plain = (
        like_the_classifier(keras_3, kind, run_eagerly=True)
        for kind in (Halving, Halving, keras_3.Model)
    )
    settings = {"shuffle": False, "verbose": 0}
    plain.fit(X / 2, CLASSES, **settings)
    own.fit(X, CLASSES, **settings)
    orbitlite.fit(through, X, CLASSES, model_dir=tmp_path, **settings)
    assert (tmp_path / "ckpt-2").is_dir()
    for model in (own, through):
        models.assert_same_weights(model, plain)
    np.testing.assert_allclose(orbitlite.predict(own, X), plain(X / 2), atol=1e-5)


def test_a_model_without_a_loss_is_evaluated():
    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(2)])
    model.compile(metrics=["mae"], run_eagerly=True)
    expected = model.evaluate(X, VALUES, verbose=0)
    assert orbitlite.evaluate(model, X, VALUES, verbose=0) == pytest.approx(expected)
