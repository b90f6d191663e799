"""What callbacks hear of `orbitlite.fit`, and what they may do to the model."""

import functools
import os
import signal

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._keras.callbacks import needs_each_batch
from tests._keras import models
from tests._keras.models import CLASSES, X
from tests._keras.test_like_keras import both
from tests.toy_runners import summary_steps

QUIET = {"batch_size": 8, "shuffle": False, "verbose": 0}


def own(keras, **hooks):
    return type("Own", (keras.callbacks.Callback,), hooks)()


def test_only_a_callback_that_uses_its_batch_hooks_shortens_the_loops(keras):
    stock = keras.callbacks
    deaf = [
        *(stock.History(), stock.ProgbarLogger(), stock.EarlyStopping(), stock.TensorBoard("b")),
        *(stock.ModelCheckpoint("m.keras"), stock.BackupAndRestore("b"), own(keras)),
        *(stock.LambdaCallback(on_epoch_end=print), orbitlite.callbacks.Throughput()),
    ]
    hearing = [
        *(stock.TerminateOnNaN(), stock.TensorBoard("b", update_freq="batch")),
        *(stock.ModelCheckpoint("m.keras", save_freq=3), own(keras, on_batch_begin=print)),
        stock.LambdaCallback(on_train_batch_end=lambda *_: None),
        orbitlite.callbacks.RunActions(print, every_steps=3),
    ]
    assert [one for one in deaf + hearing if needs_each_batch(one, "train")] == hearing


@pytest.mark.costly
def test_batch_hooks_see_every_batch(keras, tmp_path):
    def hear(callback, batch, logs=None):
        rates.append(0.01 / (len(rates) % 108 + 1))
        callback.model.optimizer.learning_rate = rates[-1]

    def save(filepath, **_):
        saves.append(int(saver.model.optimizer.iterations.numpy()))

    rates, saves, trained = [], [], []
    for fit in (keras.Model.fit, orbitlite.fit):
        trained.append(model := models.classifier(keras))
        vars(model)["save_weights"] = save
        saver = keras.callbacks.ModelCheckpoint(
            tmp_path / "m.weights.h5", save_weights_only=True, save_freq=30
        )
        callbacks = [own(keras, on_train_batch_end=hear), saver]
        fit(model, X[:36], CLASSES[:36], 1, 3, 0, callbacks, shuffle=False)
    assert (len(rates), saves) == (2 * 108, [30, 60, 90] * 2)
    models.assert_same_weights(*trained)


@pytest.mark.costly
@pytest.mark.parametrize("ours", [False, True])
def test_an_evaluation_inside_a_hook_leaves_the_epochs_metrics_alone(keras, ours):
    def evaluate(callback, batch, logs=None):
        if batch == 3:
            model = callback.model
            method = functools.partial(orbitlite.evaluate, model) if ours else model.evaluate
            losses.append(method(X * 50, CLASSES[::-1], verbose=0)[0])

    losses, hook = [], own(keras, on_train_batch_end=evaluate)
    both(lambda: models.classifier(keras), X, CLASSES, 8, epochs=1, ours={"callbacks": [hook]})
    assert len(losses) == 1 and "evaluate" not in vars(hook.model)


@pytest.mark.costly
def test_terminate_on_nan_stops_at_the_batch_and_keeps_the_weights(keras, capsys):
    x, expected, model = X.copy(), models.classifier(keras), models.classifier(keras)
    x[20] = np.nan
    expected.fit(X[:16], CLASSES[:16], **QUIET)
    stopper = keras.callbacks.TerminateOnNaN()
    history = orbitlite.fit(model, x, CLASSES, epochs=3, callbacks=[stopper], **QUIET)
    assert history.epoch == [0] and np.isnan(history.history["loss"])
    assert "Batch 2: Invalid loss" in capsys.readouterr().out
    models.assert_same_weights(model, expected)


@pytest.mark.costly
def test_a_forced_train_function_trains_a_layer_that_was_unfrozen(keras):
    def unfreeze(callback, epoch, logs=None):
        kernels.append(first.kernel.numpy())
        if epoch == 1:
            first.trainable = True
            model.train_function = None
            model.make_train_function(force=keras is keras_3)

    model, kernels = models.classifier(keras), []
    (first := model.layers[0]).trainable = False
    model.compile("adam", model.loss)
    orbitlite.fit(model, X, CLASSES, 8, 3, 0, [own(keras, on_epoch_begin=unfreeze)])
    assert [np.array_equal(kernel, kernels[0]) for kernel in kernels] == [True, True, False]
    assert int(model.optimizer.iterations.numpy()) == 15


@pytest.mark.costly
@pytest.mark.sampled
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end"])
def test_a_run_whose_callback_compiles_again_resumes_to_the_same_bits(keras, hook, tmp_path):
    def run(signal_at=None, **settings):
        def recompile(_, epoch, logs=None):
            if epoch == (hook == "on_epoch_begin"):
                model.layers[0].trainable = True
                model.compile(keras.optimizers.SGD(0.1, momentum=0.5), model.loss)

        def hear(_, batch, logs=None):
            batches.append(batch)
            if len(batches) == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        model, batches = models.classifier(keras, keras.layers.Dropout(0.3)), []
        model.layers[0].trainable = False
        model.compile("adam", model.loss)
        callbacks = [own(keras, on_train_batch_end=hear, **{hook: recompile})]
        orbitlite.fit(model, X, CLASSES, 8, 3, 0, callbacks, **settings)
        return model, len(batches)

    settings = {"model_dir": tmp_path, "checkpoint_every_steps": 4}
    with pytest.raises(orbitlite.Preempted):
        run(signal_at=7, **settings)
    assert (tmp_path / "stage-2" / "ckpt-7").is_dir()
    (model, calls), (expected, _) = run(**settings), run()
    assert calls == 1 + 8  # From the first stage's last checkpoint, and from the second's.
    models.assert_same_weights(model, expected, 0)
    models.assert_same_history(model.history, expected.history, 0)


@pytest.mark.costly
def test_backup_and_restore_resumes_from_a_backup_of_keras(keras, tmp_path):
    def fail(_, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError

    broken, model = models.classifier(keras), models.classifier(keras)
    callbacks = [
        keras.callbacks.BackupAndRestore(str(tmp_path / "b")),
        own(keras, on_epoch_begin=fail),
    ]
    with pytest.raises(InterruptedError):
        broken.fit(X, CLASSES, epochs=3, callbacks=callbacks, **QUIET)
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "b"))
    history = orbitlite.fit(model, X, CLASSES, epochs=3, callbacks=[backup], **QUIET)
    assert history.epoch == [2] and not list(tmp_path.glob("b/*"))
    expected = models.classifier(keras)
    expected.fit(X, CLASSES, epochs=3, **QUIET)
    models.assert_same_weights(model, expected)


def test_a_backup_gives_way_to_a_model_dir_and_asks_no_metadata_server(
    tmp_path, caplog, monkeypatch
):
    def ask():
        raise AssertionError("It asked whether this is a cloud machine.")

    monkeypatch.setattr("tf_keras.src.distribute.distributed_file_utils._on_gcp", ask)
    backup = tf_keras.callbacks.BackupAndRestore(str(tmp_path / "b"), save_before_preemption=True)
    model = models.classifier(tf_keras)
    for settings in ({}, {"model_dir": tmp_path / "run"}):
        orbitlite.fit(model, X, CLASSES, epochs=0, callbacks=[backup], **QUIET, **settings)
    assert "`save_before_preemption` is not used" in caplog.text
    assert "`BackupAndRestore` is left out" in caplog.text
    backup = tf_keras.callbacks.BackupAndRestore(str(tmp_path), False, save_before_preemption=True)
    with pytest.raises(ValueError, match="`save_freq` is False"):
        orbitlite.fit(model, X, CLASSES, callbacks=[backup], **QUIET)


def test_tensorboard_gets_batch_summaries_and_those_of_the_step(keras, tmp_path):
    class Noting(keras.layers.Layer):
        def call(self, x):
            tf.summary.scalar("inside", tf.reduce_mean(x))
            return x

    board = keras.callbacks.TensorBoard(str(tmp_path), update_freq=2, write_graph=False)
    model = keras.Sequential([keras.layers.Dense(1), Noting()])
    model.compile("sgd", "mse")
    orbitlite.fit(model, X, CLASSES, callbacks=[board], **QUIET)
    steps = summary_steps(tmp_path / "train")
    assert steps["batch_loss"] == [2, 4]
    assert [steps[name] for name in steps if name.endswith("inside")] == [[0, 2, 4]]


def test_evaluate_returns_and_calls_what_keras_does():
    def run(method, **settings):
        def noting(name):
            return lambda _, *args, logs=None: calls.append((name, "batch" in name and args[0]))

        calls, names = [], ("begin", "batch_begin", "batch_end", "end")
        hooks = {f"on_test_{name}": noting(name) for name in names}
        return method(model, X, labels, 16, 0, callbacks=[own(keras_3, **hooks)], **settings), calls

    model, labels = models.two_headed(keras_3, run_eagerly=True), [CLASSES, models.VALUES]
    for settings in ({}, {"return_dict": True, "steps": 2}):
        (found, calls), (expected, their_calls) = (
            run(method, **settings) for method in (orbitlite.evaluate, keras_3.Model.evaluate)
        )
        assert (type(found), calls) == (type(expected), their_calls)
        assert found == pytest.approx(expected, rel=1e-5)


def test_a_stop_at_the_beginning_of_an_epoch_comes_after_one_batch():
    hook = own(tf_keras, on_epoch_begin=lambda self, *_: setattr(self.model, "stop_training", True))
    both(lambda: models.classifier(tf_keras, run_eagerly=True), X, CLASSES, 8, callbacks=[hook])


def test_hooks_of_tf_keras_run_in_the_models_strategy():
    strategy, seen = tf.distribute.OneDeviceStrategy("CPU:0"), []
    with strategy.scope():
        model = models.classifier(tf_keras, run_eagerly=True)
    hook = own(tf_keras, on_train_begin=lambda *_: seen.append(tf.distribute.get_strategy()))
    orbitlite.fit(model, X, CLASSES, epochs=0, callbacks=[hook], **QUIET)
    assert seen == [strategy]
