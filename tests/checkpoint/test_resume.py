"""A resumed Trainer ends with the bits of an unbroken one."""

import importlib
import threading

import pytest
import tensorflow as tf
import tf_keras

from orbitlite import CheckpointManager
from orbitlite.checkpoint import _bundles
from tests.checkpoint.small_runs import bits, shuffled, source, trainer_of


def mirrored(count):
    devices = [f"CPU:{i}" for i in range(count)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


@pytest.mark.parametrize(
    "flavour, replicas, data, options",
    [
        ("keras", 1, shuffled, {"ema_decay": 0.9, "plan": "xla_loop"}),
        ("tf_keras", 1, source, {"accumulation_steps": 2}),
        ("keras", 2, lambda: shuffled, {}),
        ("tf_keras", 3, shuffled, {"ema_decay": 0.9}),
    ],
)
@pytest.mark.sampled
def test_a_resumed_trainer_has_the_bits_of_an_unbroken_one(
    tmp_path, monkeypatch, flavour, replicas, data, options
):
    keras, strategy = importlib.import_module(flavour), mirrored(replicas) if replicas > 1 else None
    first, second = (trainer_of(keras, data(), strategy, seed=i, **options) for i in range(2))
    # The files are written only once training has moved on, so the snapshot must hold still.
    moved_on, write = threading.Event(), _bundles.write
    monkeypatch.setattr(_bundles, "write", lambda *a: moved_on.wait(120) and write(*a))
    with CheckpointManager(tmp_path, first) as manager:
        first.train(8)
        manager.save()
        first.train(7)
        moved_on.set()
    assert CheckpointManager(tmp_path, second).restore_or_initialize() == f"{tmp_path}/ckpt-8"
    second.train(7)
    assert bits(second) == bits(first)


def test_another_replica_count_keeps_the_state_and_the_place(tmp_path):
    first, second = trainer_of(tf_keras, source()), trainer_of(tf_keras, source(), mirrored(2))
    with CheckpointManager(tmp_path, first) as manager:
        first.train(5)
        manager.save()
    CheckpointManager(tmp_path, second).restore_or_initialize()
    assert bits(second) == bits(first)
    batches = [next(trainer.checkpointed_input().iterator)[0] for trainer in (first, second)]
    assert batches[0].numpy().tolist() == batches[1].numpy().tolist()


def test_the_tuned_plan_and_the_loss_scale_come_back(tmp_path, monkeypatch):
    def trainer(plan):
        tf_keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return trainer_of(tf_keras, source(), plan=plan)
        finally:
            tf_keras.mixed_precision.set_global_policy("float32")

    first, second = trainer("xla_step"), trainer("auto")
    first.checkpointed_variables()["updater_0/1"].assign(64.0)
    with CheckpointManager(tmp_path, first) as manager:
        manager.save()
    CheckpointManager(tmp_path, second).restore_or_initialize()
    assert (second.plan, second.checkpointed_variables()["updater_0/1"]) == ("xla_step", 64.0)

    elsewhere = trainer("auto")
    monkeypatch.setattr("os.cpu_count", lambda: 1000)
    CheckpointManager(tmp_path, elsewhere, read_only=True).restore_or_initialize()
    assert elsewhere.plan == "auto"
