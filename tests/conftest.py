"""Gives every test process four logical CPUs, seeded property tests and both Keras flavours."""

import functools
import gc
import importlib
import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["ORBITLITE_CACHE_DIR"] = "off"

import hypothesis
import pytest
import tensorflow as tf

from orbitlite._base import seeds
from tests import thinning

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)

# Runs that set no seed are compared bit for bit. `tf.random.set_seed` would also seed each shuffle
# and each stateful op, and so hide what happens to a program that sets none.
_draw, seeds.draw = seeds.draw, lambda: 0

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items[:] = thinning.selected(items)


def _has_tpu():
    return os.environ.get("ORBITLITE_TEST_TPU") or tf.config.list_physical_devices("TPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("tpu") and not _has_tpu():
        pytest.skip("needs a TPU, or the address of one in ORBITLITE_TEST_TPU")


@pytest.fixture(autouse=True)
def _keep_garbage():
    """Keeps what a test left from being collected during a later one.

    To free an iterator, tf.data may wait for its autotuner to wake, which takes up to a minute.
    """
    yield
    gc.freeze()


@pytest.fixture(autouse=True)
def _forget_the_global_seed():
    """A run that is given no seed takes that one."""
    yield
    if tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)


@pytest.fixture
def unseeded(monkeypatch):
    """Has a run without a seed draw one, as it does outside the tests."""
    monkeypatch.setattr(seeds, "draw", _draw)


@pytest.fixture(scope="session", params=thinning.FLAVOURS)
def keras(request):
    """Each Keras in turn."""
    return importlib.import_module(request.param)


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
