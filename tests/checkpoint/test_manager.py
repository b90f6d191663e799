"""What a manager holds, when it saves, what it keeps, and what it refuses."""

import contextlib
import json
import pathlib
import resource
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite._base import files as _files
from orbitlite._compat.variables import variables_of
from orbitlite.checkpoint import _bundles, _format
from orbitlite.checkpoint._errors import Damaged

FIXTURE = pathlib.Path(__file__).with_name("format_1")


class Notes:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Run:
    """A step, a weight that follows from it, an iterator and some state on the host."""

    def __init__(self, folder, **options):
        self.step, self.weight = tf.Variable(0, dtype=tf.int64), tf.Variable(tf.zeros(64))
        self.data, self.notes = iter(tf.data.Dataset.range(100)), Notes()
        state = {"weight": self.weight, "data": self.data, "notes": self.notes}
        self.manager = CheckpointManager(folder, state, step_counter=self.step, **options)

    def go_to(self, step):
        self.step.assign(step)
        self.weight.assign(tf.fill([64], float(step)))
        return self

    def save(self, *steps):
        for step in steps:
            self.go_to(step).manager.save(check_interval=False)
        self.manager.sync()
        return self

    def steps(self):
        return [int(path.rpartition("-")[2]) for path in self.manager.checkpoints]


def restored(folder, **options):
    run = Run(folder, **options)
    with run.manager:
        run.manager.restore_or_initialize()
    assert np.all(run.weight == float(run.step))
    return int(run.step)


def values(*owners):
    return [variable.numpy().tolist() for owner in owners for variable in variables_of(owner)]


def model_of(keras, *widths):
    return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(width) for width in widths)])


def update(optimizer, model):
    variables = model.trainable_variables
    optimizer.apply_gradients([(tf.ones(v.shape), v) for v in variables])


# What is restored.


def test_a_dict_is_restored_whole_even_into_optimizers_that_are_not_built(keras, tmp_path):
    def state():
        adam = keras.optimizers.Adam()
        scaled = keras.mixed_precision.LossScaleOptimizer(adam)
        is_old = keras.__name__ == "tf_keras"
        other = keras.optimizers.legacy.Adam() if is_old else keras.optimizers.RMSprop()
        return {
            "models": [model_of(keras, 3), model_of(keras, 4, 1)],
            "optimizers": [scaled, other],
            "metric": keras.metrics.Mean(),
            "random": tf.random.Generator.from_seed(1),
        }

    def advance(state):
        for optimizer, model in zip(state["optimizers"], reversed(state["models"]), strict=True):
            update(optimizer, model)
        state["metric"].update_state(state["random"].normal([]))
        scaled = state["optimizers"][0]
        good_steps = getattr(scaled, "dynamic_counter", None)
        counted = int((scaled.step_counter if good_steps is None else good_steps).numpy())
        return values(*state["models"], *state["optimizers"], state["metric"]), counted

    first, second = state(), state()
    advance(first)
    with CheckpointManager(tmp_path, first) as manager:
        assert manager.save() == f"{tmp_path}/ckpt-1"
    assert CheckpointManager(tmp_path, second).restore_or_initialize() == f"{tmp_path}/ckpt-1"
    assert advance(second) == advance(first)


def test_iterators_and_host_state_are_a_snapshot_of_the_moment_of_saving(tmp_path):
    run, best = Run(tmp_path), np.arange(3.0)
    next(run.data)
    run.notes.state = {"best": [best], "score": np.float32(0.1), "worst": -np.inf, "pair": (1, "a")}
    run.go_to(5).manager.save()
    best += 1
    run.weight.assign_add(tf.ones(64))
    next(run.data)
    run.manager.close()

    again = Run(tmp_path)
    again.manager.restore_or_initialize()
    assert (again.step, again.weight[0], next(again.data)) == (5, 5.0, 1)
    assert again.notes.state.pop("best")[0].tolist() == [0, 1, 2]
    assert again.notes.state == {"score": np.float32(0.1), "worst": -np.inf, "pair": [1, "a"]}
    again.notes.state = {"thing": object()}
    with pytest.raises(TypeError, match="`notes/thing` is <object"):
        again.manager.save()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"b": tf.zeros(3)}, r"`b` is .*shape \[3\] here, but .*shape \[2\] in it"),
        ({"b": tf.zeros(2, tf.int32)}, "`b` is .*int32"),
        ({"b": None}, r"`b` \(float32 .*is only in it"),
        ({"c": tf.zeros(2)}, r"`c` \(float32 .*is not in it"),
        ({"notes": Notes()}, "`notes` is not in it"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_nothing_is_loaded(tmp_path, change, message):
    with CheckpointManager(tmp_path, {k: tf.Variable([1.0, 1.0], name=k) for k in "ab"}) as manager:
        manager.save()
    given = {"a": tf.zeros(2), "b": tf.zeros(2), **change}
    state = {
        key: tf.Variable(value, name=key) if tf.is_tensor(value) else value
        for key, value in given.items()
        if value is not None
    }
    with pytest.raises(ValueError, match=message):
        CheckpointManager(tmp_path, state).restore_or_initialize()
    assert not state["a"].numpy().any()


def test_an_iterator_of_another_pipeline_leaves_everything_as_it_was(tmp_path):
    run = Run(tmp_path)
    run.notes.state = "saved"
    run.save(1).manager.close()
    notes, weight = Notes("fresh"), tf.Variable(tf.zeros(64))
    state = {"notes": notes, "weight": weight, "data": iter(tf.data.Dataset.range(4).batch(2))}
    with pytest.raises(ValueError, match="data has changed.*is now `batch`"):
        CheckpointManager(tmp_path, state).restore_or_initialize()
    assert (notes.state, weight[0]) == ("fresh", 0)


def test_a_reader_and_a_warm_start_take_the_model_alone_and_so_can_tensorflow(keras, tmp_path):
    model, optimizer = model_of(keras, 3), keras.optimizers.Adam()
    update(optimizer, model)
    writer = CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}, background=False)
    path = writer.save()

    read, warm = model_of(keras, 3), model_of(keras, 3)
    reader = CheckpointManager(tmp_path, {"model": read}, read_only=True)
    assert reader.restore_or_initialize() == orbitlite.warm_start(warm, tmp_path) == path
    assert values(read) == values(warm) == values(model)
    for source in (path, tf.train.latest_checkpoint(tmp_path)):
        assert tf.train.load_variable(source, "model/0").tolist() == values(model)[0]
    with pytest.raises(ValueError, match="it lacks dense_1/kernel, dense_1/bias"):
        orbitlite.warm_start(model_of(keras, 3, 1), path)
    with pytest.raises(ValueError, match="read_only=True"):
        reader.save()


def test_a_changed_config_is_listed(tmp_path, caplog):
    Run(tmp_path, config={"task": {"rate": 0.1, "width": 8}, "old": 1}).save(1).manager.close()
    restored(tmp_path, config={"task": {"rate": 0.2, "width": 8}})
    assert "task.rate: 0.1 -> 0.2; old: 1 -> not set." in caplog.text


def test_tensorflows_own_checkpoints_are_not_passed_over_in_silence(tmp_path):
    old = tf.train.Checkpoint(weight=tf.Variable(tf.fill([64], 7.0))).save(tmp_path / "ckpt")
    with pytest.raises(ValueError, match="tf.train.CheckpointManager"):
        restored(tmp_path)
    weight = tf.Variable(tf.zeros(64))
    load = tf.train.Checkpoint(weight=weight).restore
    manager = CheckpointManager(tmp_path, {"weight": weight}, init_fn=lambda: load(old))
    assert manager.restore_or_initialize() is None
    assert weight[0] == 7


# When it saves, and what it keeps.


def test_saves_are_due_on_crossing_a_multiple_or_by_the_clock(tmp_path):
    now = [0.0]
    run = Run(tmp_path, every_steps=10, every_secs=60, max_to_keep=None, clock=lambda: now[0])
    for step, now[0] in [(3, 0), (7, 1), (14, 2), (19, 3), (21, 4), (22, 63), (23, 64), (24, 65)]:
        if run.go_to(step).manager.is_due():
            run.manager.save()
    assert run.manager.save() is None
    assert run.steps() == [14, 21, 23]


def test_the_last_and_the_best_are_kept_across_restarts_and_nan_is_never_best(tmp_path):
    options = {"max_to_keep": 1, "keep_best": 2, "best_metric": "loss", "higher_is_better": False}
    for step, loss in enumerate([5.0, 2.0, np.nan, 1.0, -np.inf, 2.0, 3.0], start=1):
        run = Run(tmp_path, **options).save(step)
        assert not run.manager.record_metrics(step, {"loss": tf.constant(loss)})
        run.manager.close()
    assert run.steps() == [2, 4, 7]
    assert run.manager.best_checkpoint == f"{tmp_path}/ckpt-4"

    run = Run(tmp_path, **options)
    assert not run.manager.record_metrics(8, {"loss": 9.0})
    assert run.manager.record_metrics(9, {"loss": 0.5})
    assert run.save(9, 10).steps() == [4, 9, 10]
    with pytest.raises(ValueError, match="`best_metric` is 'loss'. Use one of error"):
        run.manager.record_metrics(10, {"error": 1.0})


def test_a_run_that_goes_back_sets_the_later_checkpoints_aside(tmp_path):
    run = Run(tmp_path).save(1, 5)
    run.manager.restore(tmp_path / "ckpt-1")
    assert run.save(2).steps() == [1, 2]
    run.manager.restore(tmp_path / "set-aside" / "ckpt-5.1")
    assert run.weight[0] == 5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"every_steps": 0}, "`every_steps` is 0"),
        ({"every_steps": 5, "step_counter": None}, "`step_counter` is None"),
        ({"every_secs": -1}, "`every_secs` is -1"),
        ({"max_to_keep": 0}, "`max_to_keep` is 0"),
        ({"keep_best": 1}, "`best_metric` is None"),
        ({"state": {}}, "`state` is {}"),
        ({"state": tf.train.Checkpoint()}, "Pass an `orbitlite.Trainer`, or a dict"),
        ({"state": {"rate": 0.1}}, r"`state\['rate'\]` is of type float"),
    ],
)
def test_bad_settings_are_refused_before_the_folder_is_made(tmp_path, options, message):
    step = tf.Variable(0)
    with pytest.raises(ValueError, match=message):
        CheckpointManager(tmp_path / "a", **{"state": {"s": step}, "step_counter": step, **options})
    assert not list(tmp_path.iterdir())


# Nothing lost.


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 4
    file.write_bytes(content)


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip, truncate, pathlib.Path.unlink])
def test_damage_to_any_file_of_a_checkpoint_is_survived(tmp_path, caplog, damage):
    sound = tmp_path / "sound"
    Run(sound).save(1, 2).manager.close()
    files = [file.relative_to(sound) for file in sound.rglob("*") if file.is_file()]
    assert len(files) == 2 + 2 * 6
    for index, file in enumerate(files):
        folder = shutil.copytree(sound, tmp_path / str(index))
        damage(folder / file)
        left = {path.name for path in (folder / "ckpt-2").iterdir()}
        caplog.clear()
        if file.parent.name != "ckpt-2" or file.name == "checkpoint":
            assert restored(folder) == 2, file
            continue
        assert restored(folder) == 1, file
        assert f"ckpt-2 is damaged: {file.name}" in caplog.text
        assert {path.name for path in (folder / "set-aside" / "ckpt-2.1").iterdir()} == left


def test_no_flipped_bit_of_a_manifest_is_believed_or_taken_for_a_newer_format(monkeypatch):
    path = str(FIXTURE / "ckpt-7")
    sound, text = _format.read_manifest(path), _files.read(f"{path}/manifest.json")
    for bit in range(8 * len(text)):
        flipped = (int.from_bytes(text) ^ 1 << bit).to_bytes(len(text))
        monkeypatch.setattr(_files, "read", lambda _, flipped=flipped: flipped)
        with contextlib.suppress(Damaged):
            assert _format.read_manifest(path) == sound, flipped


def test_every_start_raises_when_all_checkpoints_are_damaged(tmp_path, caplog):
    Run(tmp_path).save(1, 2).manager.close()
    (tmp_path / "ckpt-1" / "manifest.json").unlink()
    flip(next(tmp_path.glob("ckpt-2/variables-*.index")))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="ckpt-2 is damaged.*ckpt-1 is damaged"):
            restored(tmp_path)
    for folder in tmp_path.glob("ckpt-*"):
        shutil.rmtree(folder)
    assert restored(tmp_path) == 0
    assert "Starting afresh" in caplog.text


@pytest.mark.parametrize("before, step", [([], 1), ([1], 2), ([1], 1)])
def test_a_save_cut_short_before_any_file_operation_leaves_the_old_or_the_new(
    tmp_path, monkeypatch, before, step
):
    run, copies = Run(tmp_path / "run", max_to_keep=1).save(*before), []

    def copying_first(operation):
        def wrapper(*args, **kwargs):
            copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
            return operation(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("write", "sync", "rename", "remove", "remove_if_empty"):
            patch.setattr(_files, name, copying_first(getattr(_files, name)))
        run.save(step)
    found = [restored(folder) for folder in copies]
    assert found == sorted(found) and {*found} == {max(before, default=0), step}
    for folder in copies:
        assert not (folder / "set-aside").exists()
        assert Run(folder, max_to_keep=1).save(3).steps() == [3]
        assert [path.name for path in folder.glob("ckpt-*")] == ["ckpt-3"]


def test_files_are_synced_before_the_commit_and_that_before_any_removal(tmp_path, monkeypatch):
    run, events = Run(tmp_path, max_to_keep=1).save(1), []
    sync, rename, remove = _files.sync, _files.rename, _files.remove
    monkeypatch.setattr(_files, "sync", lambda path: (events.append(path), sync(path)))
    monkeypatch.setattr(_files, "rename", lambda a, b: (events.append(f"to {b}"), rename(a, b)))
    monkeypatch.setattr(_files, "remove", lambda a: (events.append(f"remove {a}"), remove(a)))
    run.save(2)
    commit = events.index(f"to {tmp_path}/ckpt-2/manifest.json")
    removal = events.index(f"remove {tmp_path}/ckpt-1/manifest.json")
    assert {str(file) for file in tmp_path.glob("ckpt-2/*-*")} <= set(events[:commit])
    assert {f"{tmp_path}/ckpt-2", str(tmp_path)} <= set(events[commit:removal])


def test_a_file_system_that_is_not_local_works(tmp_path):
    folder = f"ram://{tmp_path.name}"
    assert Run(folder, max_to_keep=2).save(1, 2, 3).steps() == [2, 3]
    assert restored(folder) == 3


def test_a_full_disk_is_raised_on_the_training_thread_and_costs_nothing(tmp_path):
    weight = tf.Variable(tf.zeros(1 << 22))
    manager = CheckpointManager(tmp_path, {"weight": weight}, max_to_keep=1, background=False)
    manager.save()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write to .*ckpt-2.*Earlier checkpoints are"):
            manager.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.glob("ckpt-*")] == ["ckpt-1"]
    assert manager.restore_or_initialize() == f"{tmp_path}/ckpt-1"
    assert manager.save() == manager.latest_checkpoint == f"{tmp_path}/ckpt-2"


def test_a_folder_that_cannot_be_written_says_so_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write to .*file/run"):
        Run(tmp_path / "file" / "run")


def test_a_background_save_does_not_block_training(tmp_path, monkeypatch):
    may_write, write = threading.Event(), _bundles.write
    monkeypatch.setattr(_bundles, "write", lambda *a: may_write.wait(30) and write(*a))
    run = Run(tmp_path)
    run.go_to(1).manager.save()
    run.weight.scatter_nd_add([[0]], [1.0])
    assert Run(tmp_path, read_only=True).manager.restore_or_initialize() is None
    may_write.set()
    run.manager.close()
    assert restored(tmp_path) == 1


@pytest.mark.parametrize("name, bad", [("weight", np.nan), ("weight", np.inf), ("mean", np.inf)])
def test_non_finite_values_never_replace_a_good_checkpoint(tmp_path, name, bad):
    state = {
        "weight": tf.Variable([3e38, 3e38]),
        "mean": tf.Variable([0.0, 0.0], trainable=False),
        "mask": tf.Variable([0.0, -np.inf], trainable=False),
    }
    manager = CheckpointManager(tmp_path, state, max_to_keep=1)
    manager.save(), manager.save()
    state[name].assign([0.0, bad])
    manager.save()
    manager.checkpoints  # noqa: B018 (It waits.)
    with pytest.raises(FloatingPointError, match=f"Step 3 was not saved: `{name}`"):
        manager.is_due()
    assert manager.checkpoints == [f"{tmp_path}/ckpt-2"]


def test_a_second_job_is_refused_until_the_first_is_closed_or_killed(tmp_path):
    first = Run(tmp_path)
    with pytest.raises(CheckpointError, match="close()"):
        Run(tmp_path)
    first.manager.close()
    hold = (
        "import os, sys; f = open('.lock', 'r+'); os.lockf(f.fileno(), os.F_TLOCK, 0); input('!')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], cwd=tmp_path, **pipes) as other:
        assert other.stdout.read(1) == b"!"
        with pytest.raises(CheckpointError, match=r"Another job \(process \d+ on"):
            Run(tmp_path)
        other.kill()
    assert Run(tmp_path).save(1).steps() == [1]


def test_a_follower_survives_a_removal_says_what_it_waits_for_and_ends(
    tmp_path, monkeypatch, caplog
):
    writer, reader = Run(tmp_path, max_to_keep=1).save(1), Run(tmp_path, read_only=True)
    read, moves = _bundles.Bundle.read, [2]

    def overtaken(*args):
        writer.save(*moves)
        moves.clear()
        return read(*args)

    def finish(seconds):
        if seconds:
            writer.go_to(3).manager.save(final="finished")
            writer.manager.sync()

    monkeypatch.setattr(_bundles.Bundle, "read", overtaken)
    monkeypatch.setattr("orbitlite.checkpoint._manager.time.sleep", finish)
    caplog.set_level("INFO", "absl")
    assert [int(reader.weight[0]) for _ in reader.manager.follow()] == [2, 3]
    assert f"Waiting for a new checkpoint in {tmp_path}" in caplog.text


# The format.


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    Run(tmp_path).save(1, 2).manager.close()
    manifest = tmp_path / "ckpt-2" / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 5}))
    with pytest.raises(ValueError, match="has format 5.*Upgrade orbitlite"):
        restored(tmp_path)
    assert manifest.exists()


def test_a_managers_config_is_stored_without_credentials(tmp_path):
    config = {"uri": "postgresql://ada:hunter2@db/runs"}
    with CheckpointManager(tmp_path, {"a": tf.Variable(1)}, config=config) as manager:
        manager.save()
    manifest = (tmp_path / "ckpt-1/manifest.json").read_text()
    assert "db/runs" in manifest and "hunter2" not in manifest
