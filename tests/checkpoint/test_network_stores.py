"""What a save and a restore cost on an object store, and what NFS does to them. Both are mocks."""

import collections
import errno
import json
import os
import tempfile
import threading

import numpy as np
import pytest
import tensorflow as tf

from orbitlite import CheckpointError, CheckpointManager
from orbitlite._base import files
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import _bundles, _reading
from orbitlite.checkpoint._folder import Retention, RunFolder
from orbitlite.checkpoint._manifest import WorkerRecord
from orbitlite.checkpoint._saving import Saver
from orbitlite.checkpoint._snapshot import Receipt
from orbitlite.reporting import MetricsFile, _metrics_file
from tests.checkpoint.test_manager import Run, restored

CALLS = "copy exists glob isdir listdir makedirs remove rename rmtree stat walk"


class Store:
    """Counts the calls that reach `ram://`, and the bytes that an object store would move."""

    def __init__(self, monkeypatch, tmp_path):
        self.folder = f"ram://{tmp_path.name}"
        self.calls, self.bytes = collections.Counter(), collections.Counter()
        gfile, store = tf.io.gfile, self
        self.size = lambda path, stat=gfile.stat: stat(path).length

        class Counted(gfile.GFile):
            def __init__(self, name, mode="r", exists=gfile.exists, remove=gfile.remove):
                if "w" in mode and exists(name):  # TensorFlow 2.21's `ram://` would append.
                    remove(name)
                super().__init__(name, mode)

            def read(self, n=-1):
                store.note("read", "down", len(data := super().read(n)))
                return data

            def close(self):
                super().close()
                if "r" not in self.mode:  # Even to append, it uploads all.
                    store.note("write", "up", store.size(self.name))

        def counted(name, call):
            def wrapper(path, *args, **kwargs):
                self.calls[name] += 1
                result = call(path, *args, **kwargs)
                if name == "copy":
                    self.bytes["down" if "://" in path else "up"] += self.size(args[0])
                return result

            return wrapper

        def local(name, op):
            def wrapper(prefix, **kwargs):
                assert "://" not in os.fsdecode(prefix)
                self.ops[name] += 1
                return op(prefix=prefix, **kwargs)

            return wrapper

        self.ops = collections.Counter()
        monkeypatch.setattr(gfile, "GFile", Counted)
        for name in CALLS.split():
            monkeypatch.setattr(gfile, name, counted(name, getattr(gfile, name)))
        for name in ("SaveV2", "RestoreV2"):
            monkeypatch.setattr(tf.raw_ops, name, local(name, getattr(tf.raw_ops, name)))

    def note(self, call, direction, size):
        self.calls[call] += 1
        self.bytes[direction] += size

    def cost_of(self, action):
        for counter in (self.calls, self.bytes, self.ops):
            counter.clear()
        action()
        return self.calls.total(), self.bytes["up"], self.bytes["down"]


@pytest.fixture
def store(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return Store(monkeypatch, tmp_path)


def weights(count, value=0.0):
    return {f"w{i}": tf.Variable(tf.fill([1 << 14], value + i)) for i in range(count)}


@pytest.mark.parametrize("count", [2, 40])
def test_each_byte_moves_once_in_calls_that_do_not_grow_with_the_model(store, tmp_path, count):
    state = {"data": iter(tf.data.Dataset.range(9))}
    manager = CheckpointManager(store.folder, state | weights(count, 1.0), background=False)
    for _ in range(3):
        manager.save()
    calls, up, down = store.cost_of(manager.save)
    sizes = {name: store.size(name) for name in files.below(f"{store.folder}/ckpt-4")}
    total, manifest = sum(sizes.values()), sizes[f"{store.folder}/ckpt-4/manifest.json"]
    assert (calls, up) == (35, total + store.size(f"{store.folder}/checkpoint"))
    assert down == pytest.approx(3 * manifest, rel=0.02)

    again = weights(count)
    reader = CheckpointManager(store.folder, state | again, read_only=True)
    calls, up, down = store.cost_of(reader.restore_or_initialize)
    assert (calls, up, down) == (11, 0, total - sizes[f"{store.folder}/ckpt-4/checkpoint"])
    assert store.ops == {"RestoreV2": 2}
    assert [float(v[-1]) for v in again.values()] == [*range(1, count + 1)]
    assert not list(tmp_path.iterdir())


def test_a_save_and_a_followers_look_cost_the_same_however_many_are_kept(store):
    run, costs = Run(store.folder, max_to_keep=None, background=False).save(1), set()
    for step in range(2, 6):
        save = store.cost_of(run.go_to(step).manager.save)[0]
        costs.add((save, store.cost_of(RunFolder(store.folder).newest_save)[0]))
    assert costs == {(20, 3)}


def test_tensors_are_read_ahead_within_a_limit_and_each_once(store, monkeypatch):
    monkeypatch.setattr(_reading, "AHEAD_BYTES", 4 << 16)
    with CheckpointManager(store.folder, weights(10, 1.0)) as manager:
        manager.save()
    read, batches = _bundles.Bundle.read, []
    monkeypatch.setattr(_bundles.Bundle, "read", lambda b, r: batches.append(len(r)) or read(b, r))
    CheckpointManager(store.folder, again := weights(10)).restore_or_initialize()
    assert batches == [4, 4, 2]
    assert np.array_equal([v[0] for v in again.values()], range(1, 11))


def test_damage_on_an_object_store_is_found_and_set_aside(store):
    Run(store.folder).save(1, 2).manager.close()
    files.write(tf.io.gfile.glob(f"{store.folder}/ckpt-2/variables-*.data-*")[0], "torn")
    assert restored(store.folder) == 1
    assert len(files.names_in(f"{store.folder}/set-aside/ckpt-2.1")) == 6


def test_with_no_room_for_the_copies_a_restore_says_so_and_sets_nothing_aside(store, monkeypatch):
    Run(store.folder).save(1, 2).manager.close()

    def full(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(tf.io.gfile, "copy", full)
    with pytest.raises(CheckpointError, match="Cannot read .*ckpt-2: No space left.*TMPDIR"):
        restored(store.folder)
    assert RunFolder(store.folder).steps() == [1, 2]


def steps_in(path):
    return [json.loads(line)["step"] for line in files.read(path).splitlines()]


def test_a_long_history_is_not_uploaded_for_each_line_and_a_kill_loses_none(store, monkeypatch):
    monkeypatch.setattr(_metrics_file, "_UPLOAD_BYTES", 1000)
    history = MetricsFile(path := f"{store.folder}/metrics.jsonl")
    costs = [store.cost_of(lambda i=i: history.trained(i, {}, 1.0)) for i in range(200)]
    whole = [up for _, up, _ in costs[20:] if up > 1000]
    assert len(whole) <= store.size(path) / 900
    assert collections.Counter(calls for calls, _, _ in costs[20:])[1] == 180 - len(whole)
    history.saved(199, "")
    assert steps_in(path) == [*range(200)]

    history.trained(200, {}, 1.0)
    history.trained(201, {}, 1.0)
    waiting = files.read(f"{path}.recent")
    files.append(path, waiting.splitlines(keepends=True)[0])  # Killed in a merge, too.
    MetricsFile(path).rewound(201, evaluated=False)
    assert steps_in(path) == [*range(202)]
    assert files.names_in(store.folder) == ["metrics.jsonl"]


# NFS.


@pytest.mark.parametrize(
    "owner, name, victim, error",
    [
        (os, "listdir", "ckpt-1", OSError(errno.ESTALE, "Stale file handle")),
        (files, "_open", "manifest.json", OSError(errno.ESTALE, "Stale file handle")),
        (files, "_open", ".index", OSError(errno.ESTALE, "Stale file handle")),
        (tf.raw_ops, "RestoreV2", "", tf.errors.UnknownError(None, None, "Stale file handle")),
    ],
)
def test_a_follower_takes_a_stale_handle_for_a_removal(
    tmp_path, monkeypatch, owner, name, victim, error
):
    writer, reader = Run(tmp_path, max_to_keep=1).save(1), Run(tmp_path, read_only=True)
    call = getattr(owner, name)

    def stale(*args, **kwargs):
        if args and not args[0].endswith(victim):
            return call(*args, **kwargs)
        monkeypatch.setattr(owner, name, call)
        writer.save(2)
        raise error

    monkeypatch.setattr(owner, name, stale)
    assert next(reader.manager.follow(timeout=30)) == f"{tmp_path}/ckpt-2"
    assert reader.weight[0] == 2


def test_a_manifest_that_is_replaced_under_its_reader_is_not_damaged(tmp_path, monkeypatch):
    Run(tmp_path).save(1, 2).manager.close()
    opened = files._open

    def stale(*_):
        monkeypatch.setattr(files, "_open", opened)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(files, "_open", stale)
    assert restored(tmp_path, read_only=True) == 2


def test_no_wait_looks_up_a_name_that_nfs_would_remember_as_missing(tmp_path, monkeypatch):
    saver = Saver(folder := RunFolder(str(tmp_path)), Retention(1, 0, None, True), Workers())
    saver.destination.workers = [0, 1]
    (path := tmp_path / "ckpt-1").mkdir()
    receipt, missed, stat = Receipt(WorkerRecord(1, "", {}, {}, {}), {}, []), [], os.stat

    def remembering(call):
        def wrapper(name, *args, **kwargs):
            try:
                stat(name)
            except FileNotFoundError:
                missed.append(name)
            return call(name, *args, **kwargs)

        return wrapper

    def other_host(*_):
        (path / "worker-1-0123abcd.json").write_text(receipt.to_text())

    with monkeypatch.context() as patch:
        for owner, name in [(os, "stat"), (os, "lstat"), (files, "_open"), (tf.io.gfile, "exists")]:
            patch.setattr(owner, name, remembering(getattr(owner, name)))
        patch.setattr(threading.Event, "wait", other_host)
        assert folder.newest_save() is None
        assert folder.save_path(2) == f"{tmp_path}/ckpt-2"
        assert saver._collect(str(path), "0123abcd") == [receipt]
    assert not missed


def test_frozen_weights_are_not_read_again_by_each_save(tmp_path, monkeypatch):
    base = tf.Variable(tf.ones(1 << 18), trainable=False)
    manager = CheckpointManager(tmp_path, {"base": base}, background=False)
    manager.save(), manager.save()
    monkeypatch.setattr(files, "fingerprint", None)
    assert manager.save() == f"{tmp_path}/ckpt-3"
