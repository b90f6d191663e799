"""Warnings and errors that the manual promises, where no test of their feature meets them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from orbitlite import CheckpointError, CheckpointManager
from orbitlite.checkpoint import _bundles, _loading, _reading
from orbitlite.data import ArraySource
from orbitlite.state import StatelessScope
from tests._input.test_position import feed_of, take
from tests._keras import programs
from tests.accelerators import stand_ins
from tests.accelerators.test_graphs import runners
from tests.checkpoint.failing_workers import fail_on_each_in_turn, no_space
from tests.checkpoint.test_format_2 import X, restore, saved, stack
from tests.checkpoint.test_manager import Run, flip, values
from tests.test_standard_runner import Hasher

# checkpoints.md


@pytest.mark.parametrize("call", ["is_due", "save", "sync", "close"])
def test_a_failed_background_save_is_raised_by_the_next_call(tmp_path, monkeypatch, call):
    manager = Run(tmp_path).manager
    monkeypatch.setattr(_bundles, "write", no_space)
    manager.save()
    assert manager.checkpoints == []
    with pytest.raises(CheckpointError, match="Cannot write to .*ckpt-0: No space") as error:
        getattr(manager, call)()
    assert isinstance(error.value, OSError)


@pytest.mark.thorough
def test_it_is_raised_on_every_worker(tmp_path):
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


@pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function])
def test_a_pipeline_with_a_python_function_warns_at_the_start(caplog, call):
    rows = tf.data.Dataset.range(8).batch(2)
    feed_of(rows.map(lambda x: tf.ensure_shape(call(abs, [x], tf.int64), [None])))
    assert "Python function" in caplog.text and "To cure this" in caplog.text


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


def test_an_array_source_of_another_length_warns_and_starts_from_its_beginning(caplog):
    feed, longer = (feed_of(ArraySource(np.arange(rows), 2)) for rows in (8, 9))
    take(feed)
    longer.set_state(feed.get_state())
    assert take(longer) == [0, 1]
    assert "starts from its beginning" in caplog.text


def test_a_distributed_iterator_cannot_be_in_state(tmp_path):
    data = tf.data.Dataset.range(4).batch(2)
    batches = iter(tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(data))
    with pytest.raises(ValueError, match=r"state\['data'\].*not distributed"):
        CheckpointManager(tmp_path, {"data": batches})


# run_folders.md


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


# custom_loops.md


def test_use_ema_is_refused_beside_a_groups_own_optimizer():
    options = orbitlite.TrainerOptions(groups=[{"pattern": "a/bias", "optimizer": "SGD"}])
    data = ArraySource((X, X), 2)
    given = stack(keras, "a"), keras.optimizers.SGD(use_ema=True), keras.losses.Huber(), data
    with pytest.raises(ValueError, match="`use_ema`.*option `ema_decay`"):
        orbitlite.Trainer(*given, options=options)


# fine-tuning.md


def test_with_strict_a_checkpoint_that_differs_in_names_alone_is_an_error(tmp_path):
    path, model = saved(tmp_path, model=stack(keras, "a")), stack(keras, "b")
    before = values(model)
    with pytest.raises(CheckpointError, match="it lacks b/kernel, b/bias; the model lacks a/"):
        orbitlite.warm_start(model, path, strict=True)
    assert values(model) == before


# keras.md


def with_own_step(loss="mse", kind=None):
    inputs = keras.Input((4,))
    model = (kind or programs.own_step(keras))(inputs, keras.layers.Dense(4)(inputs))
    model.compile("sgd", loss)
    return model


def test_fit_raises_at_an_update_that_is_not_finite_and_drops_it():
    before = values(model := with_own_step(kind=keras.Model))
    with pytest.raises(FloatingPointError, match="at step 1"):
        orbitlite.fit(model, X * np.nan, X, verbose=0)
    assert values(model) == before


def test_a_loss_in_chunks_is_refused_beside_a_models_own_step():
    model = with_own_step(orbitlite.losses.ChunkedCrossentropy())
    with pytest.raises(ValueError, match="overrides `train_step`. Refused: `ChunkedCrossentropy`"):
        orbitlite.fit(model, X, np.zeros(len(X), int), verbose=0)


def test_so_are_batches_that_a_tpu_would_pad():
    with stand_ins.tpu().scope():
        model = with_own_step()
    with pytest.raises(ValueError, match="padded to a multiple of 2.*`drop_remainder=True`"):
        orbitlite.fit(model, *[np.ones((3, 4))] * 2, batch_size=2, verbose=0)


@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"accumulation_steps": 2}])
def test_an_optimizer_in_a_function_of_its_own_is_neither_clipped_nor_accumulated(option):
    class Nested(programs.own_step(keras)):
        def train_step(self, data):
            return tf.function(super().train_step)(data)

    before = values(model := with_own_step(kind=Nested))
    with pytest.raises(ValueError, match="calls an optimizer inside a `tf.function`"):
        orbitlite.fit(model, X, X, 1, verbose=0, options=orbitlite.TrainerOptions(**option))
    assert values(model) == before


# memory.md


def test_a_tpu_refuses_to_shard_the_optimizer():
    with pytest.raises(ValueError, match="`shard_optimizer` is True, but a TPUStrategy"):
        runners(keras, stand_ins.tpu(), "graph", shard_optimizer=True)


# monitoring.md


# orbit.md


def test_a_standard_trainers_dataset_for_tpus_warns_at_the_start(tmp_path, caplog):
    data = tf.data.Dataset.range(8).batch(2)
    trainer = Hasher(data, 1)
    trainer.train_dataset = stand_ins.tpu().experimental_distribute_dataset(data)
    trainer.manager(tmp_path).close()
    assert "has a DistributedDataset, whose position cannot be saved" in caplog.text


# state.md


def test_a_scope_refuses_predict_and_an_assignment_in_a_branch():
    model, variable = stack(keras, "a"), tf.Variable(1.0)
    with (
        StatelessScope([(weight, weight) for weight in model.weights]),
        pytest.raises(RuntimeError, match="was called inside a StatelessScope"),
    ):
        model.predict(np.ones((1, 4)), verbose=0)

    @tf.function(autograph=False)
    def branch(flag):
        with StatelessScope([(variable, 10.0)]):
            return tf.cond(flag, lambda: variable.assign_add(1.0) + 0, lambda: 0.0)

    with pytest.raises(RuntimeError, match="assigned to in a tf.cond"):
        branch(tf.constant(True))
    assert variable == 1
