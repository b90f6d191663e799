"""What Keras callbacks carry into a resumed run, and what they drop if they have changed."""

import contextlib
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from tests._engine.test_captures import SEQUENCES, recurrent
from tests.checkpoint.small_runs import X, Y
from tests.checkpoint.test_hyperparameters import linear


def fit(door, model, folder, epochs, callbacks, data=(X, Y, 22)):
    settings = {"shuffle": False, "validation_data": data[:2]}
    if door == "Resume":
        model.fit(*data, epochs, 0, [*callbacks, orbitlite.callbacks.Resume(folder)], **settings)
    else:
        settings |= {"model_dir": folder, "steps_per_loop": 1}
        orbitlite.fit(model, *data, epochs, 0, callbacks, **settings)


@pytest.mark.sampled
@pytest.mark.parametrize("door", ["orbitlite.fit", "Resume"])
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_test_batch_begin"])
def test_weights_that_are_swapped_with_their_averages_are_swapped_back(tmp_path, door, hook):
    def run(folder, ends):
        model = linear(keras)
        optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8)
        model.compile(optimizer, "mse", run_eagerly=True)
        ending = {hook: lambda *_, **__: ends and signal.raise_signal(signal.SIGTERM)}
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        with pytest.raises(orbitlite.Preempted) if ends else contextlib.nullcontext():
            fit(door, model, tmp_path / folder, 3, [swap, keras.callbacks.LambdaCallback(**ending)])
        return model.get_weights()[0].ravel().tolist()

    run("resumed", ends=True)
    # `Resume` repeats a validation that was cut short, and Keras swaps by adding and subtracting.
    rounding = 1e-6 if (door, hook) == ("Resume", "on_test_batch_begin") else 0
    expected = pytest.approx(run("unbroken", ends=False), rel=0, abs=rounding)
    assert run("resumed", ends=False) == expected


@pytest.mark.sampled
@pytest.mark.parametrize("door", ["orbitlite.fit", "Resume"])
@pytest.mark.parametrize("keras", [tf_keras, keras])
def test_an_rnn_state_is_not_reset_again_when_an_epoch_resumes(tmp_path, keras, door):
    def run(folder, ends):
        model = recurrent(keras, 10)
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], run_eagerly=True)
        hooks = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: model.layers[0].reset_states(),
            on_batch_end=lambda batch, logs: (
                ends and batch == 1 and signal.raise_signal(signal.SIGTERM)
            ),
        )
        with pytest.raises(orbitlite.Preempted) if ends else contextlib.nullcontext():
            fit(door, model, tmp_path / folder, 1, [hooks], (SEQUENCES, Y[:40], 10))
        return [weight.tolist() for weight in model.get_weights()]

    run("resumed", ends=True)
    assert run("resumed", ends=False) == run("unbroken", ends=False)


def test_a_callback_that_watches_another_metric_starts_afresh(tmp_path, caplog):
    for epochs, monitor in enumerate(["loss", "val_big"], start=1):
        model, stopper = linear(keras), keras.callbacks.EarlyStopping(monitor, mode="min")
        big = keras.metrics.MeanMetricWrapper(lambda y, _: 0 * y + 99, name="big")
        model.compile("sgd", "mse", metrics=[big], run_eagerly=True)
        fit("Resume", model, tmp_path, epochs, [stopper])
    assert (stopper.monitor, stopper.best) == ("val_big", 99)
    assert "watched 'loss' and now watches 'val_big'" in caplog.text


@pytest.mark.thorough
def test_central_storage_resumes_between_epochs(tmp_path):
    def run(folder, epochs):
        with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
            model = tf_keras.Sequential(
                [tf_keras.Input([3]), tf_keras.layers.Dense(1, None, 1, "ones")]
            )
            model.compile("adam", "mse")
        fit("Resume", model, tmp_path / folder, epochs, [])
        return model.get_weights()

    run("resumed", 1)
    np.testing.assert_equal(run("resumed", 2), run("whole", 2))
