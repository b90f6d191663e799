import functools

import pytest
import tensorflow as tf


@functools.cache
def _strategy(replicas):
    if replicas == 1:
        return tf.distribute.get_strategy()
    devices = [f"CPU:{index}" for index in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@pytest.fixture
def strategy_of():
    """Returns the strategy for a number of replicas."""
    return _strategy
