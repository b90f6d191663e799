"""A save costs the same however many checkpoints are kept, and prunes only what it has seen."""

import collections
import os
import shutil

import keras
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager
from orbitlite._base import files
from orbitlite.checkpoint._folder import Retention, RunFolder
from tests.checkpoint.small_runs import X, Y, source, trainer_of
from tests.checkpoint.test_format_2 import Tuning
from tests.checkpoint.test_manager import Run, flip

BEST = {"keep_best": 2, "best_metric": "loss"}


def calls_of(action):
    """Counts the calls that reach the file system."""
    calls = collections.Counter()

    def counted(name, call):
        return lambda *args, **kwargs: calls.update([name]) or call(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("listdir", "scandir", "stat", "lstat", "open", "unlink", "link", "replace"):
            patch.setattr(os, name, counted(name, getattr(os, name)))
        patch.setattr(files, "_open", counted("read or write", files._open))
        action()
    return calls


@pytest.mark.parametrize("best", [{}, BEST])
@pytest.mark.parametrize("prunes", [True, False])
def test_each_save_makes_the_same_calls_however_many_are_kept(tmp_path, prunes, best):
    def costs(kept):
        def step():
            number = int(run.save().name.removeprefix("ckpt-"))
            run.manager.record_metrics(number, {"loss": 1 / number})
            run.manager.sync()
            assert run.manager.latest_checkpoint.endswith(f"-{number}")

        options = {"max_to_keep": kept if prunes else None, **best}
        with (run := Tuning(tmp_path / str(kept), **options)).manager:
            for _ in range(kept + 1):
                step()
        with (run := Tuning(tmp_path / str(kept), **options)).manager:
            run.manager.restore_or_initialize()
            found = [calls_of(step), calls_of(step)]
            assert len(run.manager.checkpoints) == (kept if prunes else kept + 3)
        return found

    few, many = costs(3), costs(12)
    assert few == many and few[0]["listdir"]


def test_checkpoints_that_the_user_removes_adds_or_damages_are_noticed(tmp_path):
    Run(tmp_path / "other").save(1)
    run = Run(folder := tmp_path / "run", max_to_keep=3).save(2, 3, 4)
    shutil.rmtree(folder / "ckpt-4")
    assert run.save(5).steps() == [2, 3, 5]
    shutil.copytree(tmp_path / "other" / "ckpt-1", folder / "ckpt-1")
    flip(folder / "ckpt-2" / "manifest.json")
    assert run.save(6, 7).steps() == [2, 5, 6, 7]


def test_until_the_direction_is_known_no_scored_checkpoint_is_pruned(tmp_path):
    with Run(tmp_path, max_to_keep=None, **BEST).manager as manager:
        for step in range(1, 5):
            manager.save(step)
            manager.record_metrics(step, {"loss": step})
    folder, retention = RunFolder(str(tmp_path)), Retention(1, 1, "loss", None)
    folder.prune(4, retention)
    assert folder.steps() == [1, 2, 3, 4]
    retention.higher_is_better = False
    folder.prune(4, retention)
    assert folder.steps() == [1, 4]


def test_the_direction_of_the_best_checkpoint_follows_from_the_metric(tmp_path):
    def controller_of(metric):
        trainer, loss = trainer_of(keras, source()), keras.losses.MeanSquaredError()
        data = orbitlite.data.ArraySource((X, Y), 44)
        return orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=orbitlite.Evaluator(trainer.model, loss, data, metrics=[metric]),
            steps_per_loop=2,
            checkpoint_manager=CheckpointManager(tmp_path, trainer, keep_best=1, best_metric="m"),
        )

    with controller_of(keras.metrics.MeanAbsoluteError(name="m")).checkpoint_manager as manager:
        for step, error in enumerate([0.5, 0.1, 0.9]):
            manager.record_metrics(step, {"m": error})
            manager.save(step)
        assert manager.best_checkpoint == f"{tmp_path}/ckpt-1"
    best = {"keep_best": 1, "best_metric": "val_m", "higher_is_better": False}  # As `fit` takes it.
    reader = CheckpointManager(tmp_path, {"a": tf.Variable(1)}, read_only=True, **best)
    assert reader.best_checkpoint == f"{tmp_path}/ckpt-1"
    with pytest.raises(ValueError, match="`higher_is_better` is not set.*'m'"):
        controller_of(keras.metrics.Mean(name="m"))
