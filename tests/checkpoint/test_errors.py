"""Failed saves, refused restores and overtaken readers each get an error or a warning."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from orbitlite import CheckpointError, CheckpointManager
from orbitlite.checkpoint import _bundles, _loading, _reading
from orbitlite.data import ArraySource
from tests.checkpoint.failing_workers import fail_on_each_in_turn, no_space
from tests.checkpoint.test_format_2 import X, restore, saved, stack
from tests.checkpoint.test_manager import Run, flip, values


@pytest.mark.parametrize("call", ["is_due", "save", "sync", "close"])
def test_a_failed_background_save_is_raised_by_the_next_call(tmp_path, monkeypatch, call):
    manager = Run(tmp_path).manager
    monkeypatch.setattr(_bundles, "write", no_space)
    manager.save()
    assert manager.checkpoints == []
    with pytest.raises(CheckpointError, match="Cannot write to .*ckpt-0: No space") as error:
        getattr(manager, call)()
    assert isinstance(error.value, OSError)


def test_a_failed_background_save_is_raised_on_every_worker(tmp_path):
    with forked.job(fail_on_each_in_turn, tmp_path, num_workers=2) as workers:
        assert [worker.receive() for worker in workers * 2] == [(True, True)] * 4


def test_a_refused_save_and_a_refused_start_are_checkpoint_errors_too(tmp_path):
    run = Run(tmp_path).save(1)
    run.weight.assign(run.weight * np.nan)
    run.manager.save(2)
    with pytest.raises(CheckpointError, match="Step 2 was not saved") as error:
        run.manager.sync()
    assert isinstance(error.value, FloatingPointError)
    flip(tmp_path / "ckpt-1" / "manifest.json")
    with pytest.raises(CheckpointError, match="ckpt-1 is damaged"):
        run.manager.restore(tmp_path / "ckpt-1")


@pytest.mark.parametrize(
    "before, after, culprit",
    [
        ({}, {"ema_decay": 0.9}, "is not in it"),
        ({"ema_decay": 0.9}, {}, "is only in it"),
        ({}, {"is_frozen": True}, "is only in it"),
    ],
)
def test_averages_that_come_or_go_and_other_trained_weights_stop_a_resume(
    tmp_path, before, after, culprit
):
    def trainer_with(is_frozen=False, **options):
        model = stack(keras, "a", "b")
        model.get_layer("a").trainable = not is_frozen
        given = model, keras.optimizers.Adam(), keras.losses.Huber(), ArraySource((X, X), 2)
        return orbitlite.Trainer(*given, options=orbitlite.TrainerOptions(plan="graph", **options))

    saved(tmp_path, trainer=trainer_with(**before))
    weights = values((trainer := trainer_with(**after)).model)
    with pytest.raises(CheckpointError, match=f"a/kernel[^;]* {culprit}"):
        restore(tmp_path, trainer=trainer)
    assert values(trainer.model) == weights


def test_a_distributed_iterator_cannot_be_in_state(tmp_path):
    data = tf.data.Dataset.range(4).batch(2)
    batches = iter(tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(data))
    with pytest.raises(ValueError, match=r"state\['data'\].*not distributed"):
        CheckpointManager(tmp_path, {"data": batches})


def test_a_follower_that_is_always_overtaken_warns_and_takes_the_next(
    tmp_path, monkeypatch, caplog
):
    writer, verify = Run(tmp_path, max_to_keep=1).save(1), _reading.CheckpointReader.verify

    def overtaken(*args):
        if writer.step < 3:
            writer.save(int(writer.step) + 1)
        verify(*args)

    monkeypatch.setattr(_loading, "ATTEMPTS", 2)
    monkeypatch.setattr(_reading.CheckpointReader, "verify", overtaken)
    assert next(Run(tmp_path, read_only=True).manager.follow(30)) == f"{tmp_path}/ckpt-3"
    assert "2 times in a row" in caplog.text


def test_with_strict_a_checkpoint_that_differs_in_names_alone_is_an_error(tmp_path):
    path, model = saved(tmp_path, model=stack(keras, "a")), stack(keras, "b")
    before = values(model)
    with pytest.raises(CheckpointError, match="it lacks b/kernel, b/bias; the model lacks a/"):
        orbitlite.warm_start(model, path, strict=True)
    assert values(model) == before
