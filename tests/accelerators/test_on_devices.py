"""Equal numbers and resume on the GPUs or the TPU here, and on CPUs that take their paths."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from benchmarks.accelerators import tpu_address
from orbitlite._graph import graphs
from orbitlite._placement import placement
from tests.checkpoint import small_runs
from tests.conformance import expected, scenarios
from tests.conformance.scenarios import FEATURES, TARGETS


class Place(NamedTuple):
    """Where to run, and how far its results may be from those of one CPU."""

    strategy: Callable[[], contextlib.AbstractContextManager]
    plan: str
    tolerance: dict


@contextlib.contextmanager
def all_gpus():
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield orbitlite.distribute.get_strategy("mirrored")


@functools.cache
def the_tpu():
    strategy = orbitlite.distribute.get_strategy("tpu", tpu_address=tpu_address())
    return contextlib.nullcontext(strategy)


@contextlib.contextmanager
def cpus_as_gpus():
    with mock.patch.object(placement, "_is_on_cpu", lambda _: False):
        yield tf.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        )


@contextlib.contextmanager
def cpu_as_tpu():
    """Static shapes, the whole loop compiled, and no branch around a batch that is missing."""
    with (
        mock.patch.object(placement.Placement, "static_shapes", True),
        mock.patch.object(graphs, "has_collective", lambda _: True),
    ):
        yield tf.distribute.get_strategy()


ON_A_GPU = {"rtol": 1e-4, "atol": 1e-5}
ON_A_TPU = {"rtol": 0.02, "atol": 0.01}  # It multiplies in bfloat16.
PLACES = {
    "GPUs, graph": (Place(all_gpus, "graph", ON_A_GPU), pytest.mark.gpu),
    "GPUs, xla_step": (Place(all_gpus, "xla_step", ON_A_GPU), pytest.mark.gpu),
    "TPU": (Place(the_tpu, "xla_loop", ON_A_TPU), pytest.mark.tpu),
    "CPUs as GPUs": (Place(cpus_as_gpus, "graph", expected.ROUNDING), pytest.mark.thorough),
    "CPU as TPU": (Place(cpu_as_tpu, "xla_loop", expected.ROUNDING), pytest.mark.thorough),
}
everywhere = pytest.mark.parametrize(
    "place", [pytest.param(place, marks=mark, id=name) for name, (place, mark) in PLACES.items()]
)


def one_cpu():
    return tf.distribute.OneDeviceStrategy("CPU:0")


def in_uneven_batches(keras, strategy, plan):
    """With no penalty on the activations, which a TPU's padding would enter."""
    return scenarios.uneven_batches(keras, strategy, plan, activity_l1=0.0)


def in_uneven_windows(keras, strategy, plan):
    """The first batch is the longest, as static shapes need."""
    return scenarios.accumulated(keras, strategy, plan, (7, 1, 4, 4, 4, 4, 4, 1))


def rows_by_keras_own_update(keras, strategy, plan):
    with strategy.scope():
        layers = [keras.layers.Embedding(6, 2), keras.layers.GlobalAveragePooling1D()]
        model = scenarios.seeded(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))
        optimizer = keras.optimizers.Adamax(0.1, epsilon=0.1)
    data = orbitlite.data.ArraySource((scenarios.TOKENS, TARGETS[:17]), 4)
    loss, options = keras.losses.Huber(), orbitlite.TrainerOptions(plan=plan, accumulation_steps=2)
    orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options).train(-1)
    return {"weights": scenarios.weights_of(strategy, model)}


def synchronized(keras, strategy, plan, sizes=None):
    with strategy.scope():
        norm = keras.layers.BatchNormalization(synchronized=True)
        layers = [keras.Input((3,)), keras.layers.Dense(2, "tanh"), norm]
        model, optimizer = scenarios.seeded(keras.Sequential(layers)), keras.optimizers.SGD(0.1)
    full = orbitlite.data.ArraySource((FEATURES[:16], TARGETS[:16]), 8)  # As a TPU needs here.
    data = scenarios.batches((FEATURES, TARGETS), sizes) if sizes else full
    options = orbitlite.TrainerOptions(plan=plan)
    loss = keras.losses.MeanSquaredError()
    orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options).train(-1)
    return {"weights": np.hstack([v.numpy().ravel() for v in model.trainable_variables])}


@everywhere
@pytest.mark.parametrize(
    "scenario",
    [in_uneven_batches, in_uneven_windows, rows_by_keras_own_update, synchronized],
)
def test_an_accelerator_gives_the_numbers_of_one_cpu(keras, place, scenario):
    wanted = scenario(keras, one_cpu(), "graph")
    with place.strategy() as strategy:
        results = scenario(keras, strategy, place.plan)
    for name, value in wanted.items():
        np.testing.assert_allclose(results[name], value, err_msg=name, **place.tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", [scenarios.overflowing, scenarios.in_bfloat16])
@pytest.mark.parametrize("plan", ["graph", "xla_step"])
def test_mixed_precision_trains_on_gpus(keras, plan, scenario):
    with all_gpus() as strategy:
        expected.check(scenario, keras, scenario(keras, strategy, plan))


@everywhere
def test_a_resumed_run_keeps_the_plan_and_the_bits_of_an_unbroken_one(keras, place, tmp_path):
    def values_of(trainer):
        return [variable.numpy() for variable in trainer.checkpointed_variables().values()]

    with place.strategy() as strategy:
        unbroken, resumed = (
            small_runs.trainer_of(keras, small_runs.source(), strategy, seed=i, plan=place.plan)
            for i in range(2)
        )
        unbroken.train(4)
        with orbitlite.CheckpointManager(tmp_path, unbroken) as manager:
            manager.save()
        orbitlite.CheckpointManager(tmp_path, resumed).restore_or_initialize()
        assert small_runs.bits(resumed) == small_runs.bits(unbroken)
        unbroken.train(4), resumed.train(4)
    # Some of a GPU's kernels add in no fixed order.
    for value, wanted in zip(values_of(resumed), values_of(unbroken), strict=True):
        np.testing.assert_allclose(value, wanted, **ON_A_GPU)


@pytest.mark.thorough
@pytest.mark.parametrize("window", [1, 2])
def test_batches_of_any_kind_reach_a_gpu(window):
    class Sums(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(1.0)

        def __call__(self, x):
            parts = [tf.reduce_sum(x["ragged"], 1), tf.sparse.reduce_sum(x["sparse"], 1)]
            return self.scale * tf.add_n([*parts, tf.strings.to_number(x["text"])])

    def scale_after_a_pass(strategy):
        keras = importlib.import_module("keras")
        with strategy.scope():
            model, optimizer = Sums(), keras.optimizers.SGD(0.01)
        x = {"ragged": tf.ragged.constant([[1.0], [2, 3], [], [4], [5]]), "text": [*"12345"]}
        x["sparse"] = tf.sparse.from_dense(FEATURES[:5])
        data = tf.data.Dataset.from_tensor_slices((x, TARGETS[:5, 0])).batch(2)
        data = data.map(lambda x, y: (x, y, None))
        options = orbitlite.TrainerOptions(plan="graph", accumulation_steps=window)
        trainer = orbitlite.Trainer(
            model, optimizer, lambda y, p: (y - p) ** 2, data, strategy=strategy, options=options
        )
        trainer.train(-1)
        return model.scale.numpy()

    wanted = scale_after_a_pass(one_cpu())
    with cpus_as_gpus() as strategy:
        assert scale_after_a_pass(strategy) == pytest.approx(wanted, rel=1e-4)


def on_a_worker(send, flavour, sizes):
    strategy = orbitlite.distribute.get_strategy(num_gpus=0)
    send(synchronized(importlib.import_module(flavour), strategy, "graph", sizes))


@pytest.mark.thorough
def test_a_worker_without_examples_still_joins_a_synchronized_batch_norm(keras):
    sizes = (8, 1, 8)
    with forked.job(on_a_worker, keras.__name__, sizes, num_workers=2) as workers:
        results = workers[0].receive(timeout=120)
    wanted = synchronized(keras, one_cpu(), "graph", sizes)
    np.testing.assert_allclose(results["weights"], wanted["weights"], **ON_A_GPU)
