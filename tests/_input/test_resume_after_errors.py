"""A run that is saved after its input has raised goes on from the batch that failed."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager
from orbitlite._input.iterators import holds_error
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite._input.tfdata.source import DatasetSource
from tests.checkpoint.small_runs import X, Y, bits
from tests.checkpoint.test_resume import mirrored

thorough = pytest.mark.thorough


def pipeline(bad, holder=tf.Variable):
    """With the bad batch in a variable, the pipeline is the same with and without one."""
    bad = holder(bad, dtype=tf.int64)

    def checked(index, batch):
        zero = tf.strings.to_number(tf.where(index == bad, "bad batch", "0"))
        return batch[0] + zero, batch[1]

    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44, seed=1).repeat().batch(4)
    return data.enumerate().map(checked).prefetch(3)


def python(bad, misshapen=-1):
    def batches():
        for index in range(99):
            if index == bad:
                raise OSError("bad batch")
            yield X[index % 40 :][: 3 if index == misshapen else 4], Y[index % 40 :][:4]

    return orbitlite.data.Batches(
        batches, element_spec=tuple(tf.TensorSpec([4, n]) for n in (3, 1))
    )


def trainer_of(data, replicas=1, loss=None, **options):
    strategy = mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        start = keras.initializers.GlorotUniform(1)
        layers = [keras.layers.Dense(units, kernel_initializer=start) for units in (2, 1)]
        model, optimizer = (
            keras.Sequential([keras.Input((3,)), *layers]),
            keras.optimizers.SGD(0.01),
        )
        options, loss = orbitlite.TrainerOptions(**options), loss or keras.losses.MeanSquaredError()
        return orbitlite.Trainer(model, optimizer, loss, data, options=options)


@pytest.mark.parametrize(
    "data, settings",
    [
        (pipeline, {"plan": "graph", "replicas": 2}),  # An error cancels transfers between them.
        (python, {"plan": "eager", "accumulation_steps": 2}),  # It fails in mid-window.
        pytest.param(pipeline, {"plan": "graph"}, marks=thorough),
        pytest.param(pipeline, {"plan": "graph", "accumulation_steps": 2}, marks=thorough),
        pytest.param(pipeline, {"plan": "eager"}, marks=thorough),
        pytest.param(pipeline, {"plan": "xla_step"}, marks=thorough),
        pytest.param(pipeline, {"plan": "xla_loop"}, marks=thorough),
        pytest.param(python, {"plan": "graph"}, marks=thorough),
        pytest.param(python, {"plan": "xla_loop"}, marks=thorough),
    ],
)
def test_the_position_is_that_of_the_steps(tmp_path, caplog, data, settings):
    broken, resumed, unbroken = (trainer_of(data(bad), **settings) for bad in (13, -1, -1))
    with CheckpointManager(tmp_path, broken) as manager:
        with pytest.raises((tf.errors.InvalidArgumentError, OSError), match="bad batch"):
            for _ in range(3):
                broken.train(5)
        manager.save()
    step, window = int(broken.global_step.numpy()), broken.options.accumulation_steps
    assert broken.checkpointed_input().get_state()["batches"] == step * window
    assert step == 13 // window or settings["plan"] == "xla_loop"  # That reads a block at a time.
    CheckpointManager(tmp_path, resumed).restore_or_initialize()
    resumed.train(16 - step)
    unbroken.train(16)
    assert bits(resumed) == bits(unbroken)
    assert "broke off" not in caplog.text


def test_a_run_that_trains_on_passes_over_the_bad_batch_and_resumes_after_it(tmp_path):
    broken, resumed = (trainer_of(pipeline(2, tf.constant), plan="eager") for _ in range(2))
    with CheckpointManager(tmp_path, broken) as manager:
        with pytest.raises(tf.errors.InvalidArgumentError):
            broken.train(5)
        broken.train(1)
        manager.save()
    assert broken.checkpointed_input().get_state()["batches"] == 4
    CheckpointManager(tmp_path, resumed).restore_or_initialize()
    for trainer in (broken, resumed):
        trainer.train(2)
    assert bits(resumed) == bits(broken)


@pytest.mark.parametrize("bad, misshapen", [(5, -1), (-1, 5)])
def test_a_python_source_that_has_raised_raises_again_and_takes_no_step(bad, misshapen):
    trainer = trainer_of(python(bad, misshapen), plan="eager", accumulation_steps=2)
    for _ in range(2):
        with pytest.raises((OSError, ValueError), match="bad batch|element spec"):
            trainer.train(5)
        assert trainer.global_step.numpy() == 2


@pytest.mark.parametrize(
    "ahead",
    [
        lambda data, read: data.map(read).prefetch(4),
        lambda data, read: data.map(read, num_parallel_calls=4),
        lambda data, read: data.map(read, num_parallel_calls=4).batch(2),
        lambda data, read: data.map(read).batch(2, num_parallel_calls=2),
        lambda data, read: data.interleave(
            lambda i: tf.data.Dataset.from_tensors(i).map(read), 4, num_parallel_calls=4
        ),
    ],
    ids=["prefetch", "map", "map and batch", "batch", "interleave"],
)
def test_an_error_that_was_only_fetched_ahead_is_not_resumed(tmp_path, ahead):
    def read(index):
        return tf.io.read_file(tf.strings.join([f"{tmp_path}/part", tf.as_string(index)]))

    for index in (0, 1, 3, 4, 5):
        (tmp_path / f"part{index}").write_text(str(index))
    data = ahead(tf.data.Dataset.range(6), read)
    source, shard = DatasetSource(data, ReadOptions()), tf.distribute.InputContext()
    source.prepare_to_save()

    def position(iterator):
        return {"batches": 1, "kind": source.identity, **source.position(PassProgress(iterator))}

    next(iterator := source.open(None, shard))
    deadline = time.monotonic() + 20
    while not holds_error((saved := position(iterator))["bookmark"]["iterator"]):
        assert time.monotonic() < deadline
    (tmp_path / "part2").write_text("2")
    np.testing.assert_array_equal([*source.open(saved, shard)], [*data][1:])
    assert not holds_error(position(source.open(None, shard))["bookmark"]["iterator"])


def test_an_error_in_the_step_itself_is_not_saved(tmp_path):
    def loss(y, predicted):
        tf.debugging.assert_none_equal(y[0], Y[8], message="bad label")
        return tf.square(y - predicted)

    trainer = trainer_of(orbitlite.data.ArraySource((X, Y), 4), loss=loss, plan="eager")
    with CheckpointManager(tmp_path, trainer) as manager:
        with pytest.raises(tf.errors.InvalidArgumentError):
            trainer.train(5)
        with pytest.raises(RuntimeError, match=r"The last step broke off \(InvalidArgumentError"):
            manager.save()
        assert not manager.checkpoints
    assert np.array_equal(
        [trainer.global_step, trainer.checkpointed_input().get_state()["cursor"]], [2, 8]
    )
