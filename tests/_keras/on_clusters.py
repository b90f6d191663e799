"""What the real processes of test_clusters.py run."""

import importlib
import os
import signal

import pytest
import tensorflow as tf

import orbitlite
from orbitlite._placement.workers import workers_of
from tests._keras import models
from tests._keras.models import CLASSES, WEIGHTS, X


def train(keras, strategy, folder, *, on_batch=lambda batch, logs: None, **settings):
    """Trains for 3 epochs of 5 steps. The last batch has one row, so a replica goes without."""
    with strategy.scope():
        model = models.classifier(keras)
    folder.mkdir(exist_ok=True)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5),
        keras.callbacks.CSVLogger(str(folder / "log.csv")),
        keras.callbacks.LambdaCallback(on_train_batch_end=on_batch),
    ]
    history = orbitlite.fit(
        model,
        X[:33],
        CLASSES[:33],
        batch_size=8,
        epochs=3,
        verbose=0,
        callbacks=callbacks,
        sample_weight=WEIGHTS[:33],
        validation_data=(X, CLASSES),
        strategy=strategy,
        **{"steps_per_loop": 2} | settings,
    )
    return {"weights": model.get_weights(), "history": history.history}


def until_killed(send, folder):
    keras, strategy = importlib.import_module("keras"), orbitlite.distribute.get_strategy()
    # A batch hook that only the chief has must shorten the loops of all.
    hook = {} if workers_of(strategy).is_chief else {"on_batch": None}
    send(train(keras, strategy, folder / "unbroken", steps_per_loop=None, **hook))
    batches = []

    def die(batch, logs):
        batches.append(batch)
        if batches == [1, 3, 4, 1, 3] and workers_of(strategy).index == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    _train_with_checkpoints(keras, strategy, folder, die)


def resumed(send, folder):
    keras, strategy = importlib.import_module("keras"), orbitlite.distribute.get_strategy()
    batches = []
    result = _train_with_checkpoints(keras, strategy, folder, lambda n, logs: batches.append(n))
    send((result, batches))


def _train_with_checkpoints(keras, strategy, folder, on_batch):
    folder = folder / "broken"
    return train(
        keras, strategy, folder, on_batch=on_batch, model_dir=folder, checkpoint_every_steps=2
    )


def on_a_mesh(send, folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    sharding = orbitlite.dtensor.Sharding(orbitlite.dtensor.create_mesh({"batch": 2}), fsdp=True)
    for name in ("keras", "tf_keras"):
        send(train(importlib.import_module(name), sharding, folder))


def on_parameter_servers(send, folder):
    strategy = orbitlite.distribute.get_strategy("parameter_server")
    with pytest.raises(ValueError, match="Set `steps_per_loop`"):
        train(importlib.import_module("keras"), strategy, folder, steps_per_loop=None)
    heard = []
    settings = {"on_batch": lambda batch, logs: heard.append(batch), "steps_per_loop": 100}
    for name in ("keras", "tf_keras"):
        send(train(importlib.import_module(name), strategy, folder, **settings))
    send(heard)
