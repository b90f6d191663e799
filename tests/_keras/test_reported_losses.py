"""The losses that `fit` and `evaluate` report do not depend on how the batches are split."""

import os
import signal

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import TrainerOptions
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from tests._keras import models

rng = np.random.default_rng(0)
LENGTHS = np.array([1, 1, 2, 1, 6, 6, 5, 6, 1, 6, 3])
TOKENS = rng.integers(1, 7, (11, 6)) * (np.arange(6) < LENGTHS[:, None])
LABELS = rng.integers(5, size=(11, 6))
WEIGHTS = rng.uniform(0, 2, (11, 6)).astype("float32") * (LENGTHS[:, None] / 6)
thorough = pytest.mark.thorough


def tagger(keras, masks=True, **settings):
    """Has two outputs of other counts, loss weights and regularizers."""
    tokens, layers = keras.Input((6,), dtype="int32"), keras.layers
    table = layers.Embedding(7, 3, embeddings_regularizer="l2", mask_zero=masks)
    outputs = [layers.Dense(5, name=name, bias_regularizer="l1")(table(tokens)) for name in "ab"]
    model, loss = keras.Model(tokens, outputs), keras.losses.SparseCategoricalCrossentropy
    second = loss(True, **settings) if settings else loss(True, ignore_class=2)
    model.compile(keras.optimizers.SGD(0.0), [loss(True), second], loss_weights=[1.0, 0.3])
    return models.seeded(model)


def as_one_batch(model, weights=None):
    """Keras's own numbers, which are means over tokens if there is one batch."""
    given = {"sample_weight": weights, "verbose": 0, "return_dict": True}
    return pytest.approx(model.evaluate(TOKENS, [LABELS, LABELS], len(TOKENS), **given), rel=2e-5)


def fitted(model, batch_size, weights=None, **settings):
    """Returns the last epoch's training logs and validation logs, under the same names."""
    data = TOKENS, [LABELS, LABELS]
    given = {"sample_weight": weights, "validation_data": (*data, weights), "shuffle": False}
    history = orbitlite.fit(model, *data, batch_size, verbose=0, **given, **settings).history
    names = [name for name in history if not name.startswith("val_")]
    return [{name: history[prefix + name][-1] for name in names} for prefix in ("", "val_")]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (2, {"accumulation_steps": 2}),
        pytest.param(1, {}, marks=thorough),
        pytest.param(1, {"plan": "eager"}, marks=thorough),
        pytest.param(1, {"plan": "xla_loop"}, marks=thorough),
        pytest.param(2, {"plan": "xla_step"}, marks=thorough),
    ],
)
def test_masked_losses_are_means_over_all_tokens(keras, strategy_of, replicas, options):
    with strategy_of(replicas).scope():
        model = tagger(keras)
    wanted = as_one_batch(tagger(keras))
    assert fitted(model, 5, epochs=2, options=TrainerOptions(**options)) == [wanted, wanted]


@thorough
def test_a_mean_by_sample_weights_is_over_all_weights(strategy_of):
    def build():
        return tagger(keras_3, masks=False, reduction="mean_with_sample_weight")

    with strategy_of(2).scope():
        model = build()
    wanted = as_one_batch(build(), [WEIGHTS, WEIGHTS])
    assert fitted(model, 4, [WEIGHTS, WEIGHTS]) == [wanted, wanted]


@thorough
@pytest.mark.parametrize(
    ("replicas", "batch_size", "microbatches"), [(2, 11, 1), (1, 11, 3), (2, 4, 1)]
)
def test_a_summed_loss_is_that_of_the_whole_step(
    keras, strategy_of, replicas, batch_size, microbatches, monkeypatch
):
    with strategy_of(replicas).scope():
        model = tagger(keras, masks=False, reduction="sum")
    options = TrainerOptions(accumulation_steps=-(-11 // batch_size))
    if microbatches > 1:
        monkeypatch.setattr(Budget, "_candidates", lambda *_: [MemoryPlan(microbatches)])
        options = TrainerOptions(memory_limit="100GiB")
    logs = fitted(model, batch_size, options=options, validation_batch_size=11)
    assert logs == [as_one_batch(tagger(keras, masks=False, reduction="sum"))] * 2


@thorough
@pytest.mark.parametrize("has_sums", [True, False])
def test_a_masked_loss_resumes_in_mid_epoch(keras, has_sums, tmp_path, monkeypatch):
    def run(**settings):
        model = tagger(keras)
        given = {"verbose": 0, "shuffle": False, "model_dir": tmp_path, **settings}
        history = orbitlite.fit(model, TOKENS, [LABELS, LABELS], 4, **given).history
        return {name: value for name, (value,) in history.items()}

    def preempt(batch, logs):
        os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(orbitlite.Preempted):
        if not has_sums:  # As in the checkpoints of earlier releases.
            patch.setattr("orbitlite._keras.loss_log.LossLog.variables", lambda _: [])
        run(callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=preempt)])
    if has_sums:
        assert run() == as_one_batch(tagger(keras))
    else:
        by_rows = tagger(keras).evaluate(TOKENS, [LABELS, LABELS], 4, verbose=0, return_dict=True)
        assert run()["loss"] == pytest.approx(by_rows["loss"], rel=1e-5)


def with_a_step_like_a_recommenders(keras, reduce):
    """Its steps return their loss as a tensor, as those of TensorFlow Recommenders do."""

    class Own(keras.Sequential):
        def logs_of(self, data):
            errors = tf.square(self(data[0]) - data[1])[:, 0]
            seen.update_state(errors)
            return {"own": reduce(errors), "seen": seen.result(), "constant": 3.0}

        def train_step(self, data):
            with tf.GradientTape() as tape:
                logs = self.logs_of(data)
            variables = self.trainable_variables
            gradients = tape.gradient(logs["own"], variables)
            self.optimizer.apply_gradients(zip(gradients, variables, strict=True))
            return logs

        def test_step(self, data):
            return self.logs_of(data)

    model, seen = Own([keras.Input((4,)), keras.layers.Dense(2)]), keras.metrics.Mean()
    model.compile(keras.optimizers.SGD(0.02))
    return models.seeded(model)


def mean_for_replicas(errors):
    return tf.reduce_mean(errors) / tf.distribute.get_strategy().num_replicas_in_sync


@pytest.mark.parametrize(
    ("keras", "reduce"),
    [
        (tf_keras, tf.reduce_sum),
        pytest.param(tf_keras, tf.reduce_mean, marks=thorough),
        pytest.param(tf_keras, mean_for_replicas, marks=thorough),
        pytest.param(keras_3, tf.reduce_sum, marks=thorough),
        pytest.param(keras_3, tf.reduce_mean, marks=thorough),
        pytest.param(keras_3, mean_for_replicas, marks=thorough),
    ],
)
def test_an_own_step_on_replicas_logs_and_updates_as_in_keras(keras, reduce, strategy_of):
    def run(fit):
        with strategy_of(2).scope():
            model = with_a_step_like_a_recommenders(keras, reduce)
        # Keras 3 fails if the first batch splits unevenly, and logs the last without weights.
        arrays = tf.cast(models.X, tf.float32), tf.cast(models.VALUES, tf.float32)
        ends = tf.data.Dataset.from_tensor_slices(([0, 4, 9], [4, 9, 11]))
        data = ends.map(lambda start, stop: tuple(array[start:stop] for array in arrays))
        history = fit(model, data, verbose=0, shuffle=False, validation_data=data).history
        return model, history

    (model, history), (expected, theirs) = run(orbitlite.fit), run(keras.Model.fit)
    models.assert_same_weights(model, expected)
    for name in ["own", "constant", *["seen"] * (keras is tf_keras)]:
        for key in (name, f"val_{name}"):
            assert history[key] == pytest.approx(theirs[key], rel=1e-5), key


@thorough
@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_an_own_step_that_sums_trains_as_on_one_device(keras, accumulation_steps, strategy_of):
    def run(replicas):
        with strategy_of(replicas).scope():
            model = with_a_step_like_a_recommenders(keras, tf.reduce_sum)
        options = TrainerOptions(accumulation_steps=accumulation_steps)
        data = models.X[:16], models.VALUES[:16].astype("float32")  # One replica ends with no row.
        orbitlite.fit(model, *data, 5, verbose=0, shuffle=False, options=options)
        return model

    models.assert_same_weights(run(2), run(1))
