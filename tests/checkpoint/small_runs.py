"""A small Trainer with all that makes resuming hard: dropout, BatchNorm, slots and averages."""

import numpy as np
import tensorflow as tf

import orbitlite

_random = np.random.default_rng(0)
X = _random.normal(size=(44, 3)).astype(np.float32)
Y = X[:, :1] - X[:, 1:2]


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44, seed=3).batch(12).repeat()


def source():
    return orbitlite.data.ArraySource((X, Y), 12, shuffle=True, repeat=True)


def trainer_of(keras, data, strategy=None, *, seed=0, **options):
    strategy = strategy or tf.distribute.get_strategy()
    layers, start = keras.layers, keras.initializers.GlorotUniform(seed + 1)
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((3,)),
                layers.Dense(4, kernel_initializer=start, use_bias=False),
                layers.BatchNormalization(),
                layers.Dropout(0.25),
                layers.Dense(1, kernel_initializer=start),
            ]
        )
        optimizer = keras.optimizers.Adam(0.01)
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
    loss = keras.losses.MeanSquaredError()
    return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)


def bits(trainer, *groups):
    """Returns the bytes of each variable, or of those in some groups such as `"model"`."""
    variables = trainer.checkpointed_variables().items()
    return {k: v.numpy().tobytes() for k, v in variables if k.startswith(groups or "")}
