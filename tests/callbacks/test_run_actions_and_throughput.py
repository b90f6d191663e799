"""`RunActions` and `Throughput` in the real `model.fit`."""

import csv
import itertools
import math

import pytest
import tensorflow as tf

import orbitlite
from orbitlite._compat.callbacks import private_state
from orbitlite.callbacks import RunActions, Throughput
from tests._keras import models
from tests._keras.models import CLASSES, X


def test_real_steps_count_under_steps_per_execution(keras, tmp_path):
    model, steps, scores = models.classifier(keras, steps_per_execution=3), [], []
    periodic = RunActions(
        lambda logs: steps.append((periodic.step, type(logs["loss"]))), every_steps=4
    )
    stopper = orbitlite.actions.EarlyStopping(lambda logs: 1.0, True, patience=2)
    now = [0.0]

    def spend(seconds):
        return lambda *_, **__: now.__setitem__(0, now[0] + seconds)

    class Slow(keras.callbacks.Callback):
        on_train_batch_begin, on_test_batch_begin = spend(1.0), spend(100.0)

    callbacks = [
        keras.callbacks.CSVLogger(str(tmp_path / "log.csv")),
        Slow(),
        Throughput(clock=lambda: now[0]),
        periodic,
        RunActions([stopper, scores.append]),
    ]
    history = model.fit(X, CLASSES, 8, 9, 0, callbacks, validation_data=(X, CLASSES)).history

    assert periodic.step == int(model.optimizer.iterations.numpy()) == 15  # 3 + 2 in each epoch.
    assert steps == [(5, float), (8, float), (13, float)]
    assert [logs["loss"] for logs in scores] == history["val_loss"]
    assert history["steps_per_second"] == [2.0, 2.5, 2.5]
    assert history["examples_per_second"] == [13.0, 18.5, 18.5]
    with open(tmp_path / "log.csv") as file:
        assert [row["steps_per_second"] for row in csv.DictReader(file)] == ["2.0", "2.5", "2.5"]


def test_run_actions_counts_real_steps_on_data_of_unknown_length():
    import keras

    model, counter = models.classifier(keras, steps_per_execution=3), RunActions(len, every_steps=1)
    data = tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(8).filter(lambda *_: True)
    model.fit(data, verbose=0, shuffle=False, callbacks=[counter])
    assert counter.step == 5


def test_throughput_uses_a_given_batch_size_in_orbitlite_fit(keras):
    meter = Throughput(batch_size=8, clock=itertools.count().__next__)
    model, data = models.with_own_step(keras), (X, models.VALUES)
    history = orbitlite.fit(model, *data, 8, 2, 0, [meter]).history
    assert math.isnan(history["steps_per_second"][0])  # All of it was the first execution.
    assert (history["steps_per_second"][1], history["examples_per_second"][1]) == (5, 40)


def test_run_actions_and_throughput_refuse_bad_settings():
    with pytest.raises(ValueError, match="`actions` is 3"):
        RunActions(3)
    with pytest.raises(ValueError, match="`every_steps` is -1"):
        RunActions(print, every_steps=-1)
    with pytest.raises(ValueError, match="`batch_size` is 0"):
        Throughput(batch_size=0)


@pytest.mark.parametrize(
    "kind, counter",
    [("TensorBoard", "_global_train_batch"), ("ModelCheckpoint", "_last_batch_seen")],
)
def test_a_private_counter_that_keras_renamed_raises(keras, kind, counter):
    callback = getattr(keras.callbacks, kind)("unused.keras")
    assert counter in private_state(callback)
    delattr(callback, counter)
    with pytest.raises(AttributeError, match=counter):
        private_state(callback)
