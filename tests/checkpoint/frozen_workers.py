"""What each of two real worker processes runs in test_frozen_weights.py."""

import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager
from orbitlite._placement.workers import workers_of

BASE = np.random.default_rng(0).random((2, 1 << 18), np.float32)


def resume_past_damage(send, folder, is_sharded):
    """Each worker writes a part of the frozen weights, and the second one's is then damaged."""
    if is_sharded:
        mesh = orbitlite.dtensor.create_mesh({"batch": 2}, device_type="CPU")
        strategy = orbitlite.dtensor.Sharding(mesh, {"base": ("batch", None)})
    else:
        strategy = orbitlite.distribute.get_strategy()

    def start(base):
        with strategy.scope():
            module = tf.Module()
            module.base = [tf.Variable(value, trainable=False, name="base") for value in base]
        with CheckpointManager(folder, {"model": module}, strategy=strategy) as manager:
            path = manager.restore_or_initialize()
            manager.save()
        return path, np.array_equal([v.numpy() for v in module.base], same)

    same = BASE.reshape(2, -1, 512)
    start(same)
    if orbitlite.distribute.is_chief(strategy):
        with next(folder.glob("frozen/*-1-*.data-*")).open("r+b") as file:
            file.write(b"bad")
    workers_of(strategy).exchange(None)
    send([start(same), start(0 * same)])
