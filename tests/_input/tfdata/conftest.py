import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def _no_seeds(unseeded):
    tf.random.set_seed(None)
