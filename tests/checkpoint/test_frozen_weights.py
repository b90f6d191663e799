"""A checkpoint with frozen weights outlives its run's folder, and damage to those weights."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from orbitlite import CheckpointError, CheckpointManager
from orbitlite._base import files
from orbitlite.checkpoint import _snapshot, pack
from tests.checkpoint.frozen_workers import BASE, resume_past_damage
from tests.checkpoint.test_any_sequence import killed_after
from tests.checkpoint.test_format_2 import Tuning, frozen_files, size_of
from tests.checkpoint.test_manager import flip, truncate


def pretrained(folder, **options):
    """A program that loads the same frozen weights at each start."""
    run = Tuning(folder, **options)
    load_base(run)
    return run


def load_base(run):
    for variable, value in zip(run.module.base, BASE, strict=True):
        variable.assign(value)


def damage_all(folder, damage, kind="data"):
    """Damages the store's file, and leaves no sound link to it in any checkpoint."""
    shared = [*folder.glob(f"**/frozen/*.{kind}*")]
    for file in shared if damage is os.unlink else shared[:1]:
        damage(file)


@pytest.fixture
def no_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)


# Copies.


@pytest.mark.parametrize("saves", [1, 3])
def test_a_copy_of_one_checkpoint_is_whole_when_its_run_is_deleted(tmp_path, saves):
    run = Tuning(tmp_path / "run")
    path = run.save(saves)
    assert size_of(tmp_path / "run") < 1.2 * BASE.nbytes
    copy = shutil.copytree(path, tmp_path / "kept" / path.name)
    shutil.rmtree(tmp_path / "run")
    assert run.is_restored_from(copy)

    resumed = Tuning(tmp_path / "kept", max_to_keep=2)
    assert resumed.manager.restore_or_initialize() == str(copy)
    resumed.save()
    assert run.is_restored_from(copy)
    assert resumed.is_restored_from(resumed.save())
    assert not copy.exists()


def test_a_copy_of_one_checkpoint_is_whole_on_an_object_store(tmp_path):
    run = Tuning(tmp_path)
    path, copy = str(run.save(2)), f"ram://{tmp_path.name}/best"
    for file in files.below(path):
        files.make_folder(os.path.dirname(target := copy + file.removeprefix(path)))
        tf.io.gfile.copy(file, target)
    assert run.is_restored_from(copy)


def test_a_run_in_the_copys_own_folder_does_not_prune_its_frozen_weights(tmp_path):
    run = Tuning(tmp_path / "run")
    copy = shutil.copytree(run.save(), tmp_path / "copy")
    Tuning(copy).save()
    assert frozen_files(tmp_path / "run") < frozen_files(copy)


def test_frozen_weights_are_written_once_without_hard_links(tmp_path, no_hard_links):
    run = Tuning(tmp_path)
    assert run.is_restored_from(path := run.save(3))
    assert size_of(tmp_path) < 1.2 * BASE.nbytes
    assert not (path / "frozen").exists()


def test_a_run_without_hard_links_resumes_with_the_same_frozen_files(tmp_path):
    first = Tuning(tmp_path / "run")
    first.save(2)
    first.manager.close()
    for folder in tmp_path.glob("run/ckpt-*/frozen"):
        shutil.rmtree(folder)
    before, second = frozen_files(tmp_path / "run"), Tuning(tmp_path / "run")
    second.manager.restore_or_initialize()
    assert np.array_equal(second.module.base, first.module.base)
    copy = shutil.copytree(second.save(), tmp_path / "copy")
    assert frozen_files(tmp_path / "run") == before
    assert second.is_restored_from(copy)


def test_either_copy_of_a_frozen_file_restores_when_the_other_is_damaged(tmp_path):
    run = Tuning(tmp_path / "run")
    run.save()
    for index, damaged in enumerate(["frozen", "ckpt-1/frozen"]):
        copy = shutil.copytree(tmp_path / "run", tmp_path / str(index))
        flip(next(copy.glob(f"{damaged}/*.data-*")))
        assert run.is_restored_from(copy / "ckpt-1")


# Damage.


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("kind", ["data", "index"])
@pytest.mark.parametrize("damage", [flip, truncate, os.unlink])
def test_the_programs_own_weights_stand_in_and_the_next_save_repairs_the_run(
    tmp_path, request, caplog, damage, kind, links
):
    if not links:
        request.getfixturevalue("no_hard_links")
    first = pretrained(tmp_path)
    first.save(3)
    first.manager.close()
    damaged = frozen_files(tmp_path)
    damage_all(tmp_path, damage, kind)

    second = pretrained(tmp_path)
    assert second.manager.restore_or_initialize() == f"{tmp_path}/ckpt-3"
    assert np.array_equal(second.module.base, BASE) and second.module.adapter[0] == 3
    assert "is damaged: frozen/" in caplog.text and "Nothing is lost" in caplog.text
    caplog.clear()
    assert second.is_restored_from(second.save())  # Into a model with other weights.
    assert first.is_restored_from(tmp_path / "ckpt-3")
    assert damaged.isdisjoint(file.name for file in tmp_path.rglob("*"))
    assert not caplog.text and not (tmp_path / "set-aside").exists()


@pytest.mark.thorough
def test_a_kill_at_any_point_of_the_repair_leaves_it_to_the_next_start(tmp_path):
    def restart(folder):
        run = pretrained(folder)
        assert run.manager.restore_or_initialize()
        assert np.array_equal(run.module.base, BASE)
        return run

    with (first := pretrained(tmp_path / "run", max_to_keep=None)).manager:
        first.save(2)
    damage_all(tmp_path / "run", flip)
    for operations in itertools.count():
        folder = shutil.copytree(tmp_path / "run", tmp_path / str(operations))
        run, has_finished = restart(folder), False
        with killed_after(operations), run.manager:
            has_finished = bool(run.save())
        with (run := restart(folder)).manager:
            run.save()
        assert first.is_restored_from(folder / "ckpt-2")  # Into a model with other weights.
        shutil.rmtree(folder)
        if has_finished:
            break


def test_if_init_fn_fails_an_older_checkpoint_with_other_frozen_weights_serves(tmp_path, caplog):
    def init_fn():
        raise FileNotFoundError("The pretrained weights are gone")

    with (first := Tuning(tmp_path)).manager:
        first.save()
        sound = frozen_files(tmp_path)
        load_base(first)
        first.save(2)
    for name in frozen_files(tmp_path) - sound:
        for file in tmp_path.glob(f"**/frozen/{name}"):
            file.unlink()
    assert Tuning(tmp_path, init_fn=init_fn).manager.restore_or_initialize().endswith("ckpt-2")
    assert "The pretrained weights are gone" in caplog.text


def test_a_program_with_other_weights_is_refused_and_keeps_them(tmp_path):
    with (run := pretrained(tmp_path)).manager:
        run.save(2)
    damage_all(tmp_path, flip)
    other = Tuning(tmp_path)
    before = np.array(other.module.base)
    with pytest.raises(
        CheckpointError, match="held the frozen `model/base/.`. The program does not"
    ):
        other.manager.restore_or_initialize()
    assert np.array_equal(other.module.base, before) and not other.module.adapter.numpy().any()
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        pack(tmp_path, tmp_path / "packed")


def test_only_the_piece_with_the_bad_byte_has_to_come_from_the_program(tmp_path, monkeypatch):
    monkeypatch.setattr(_snapshot, "BLOCK_BYTES", 1 << 18)
    with (first := pretrained(tmp_path)).manager:
        first.save()
    data = next(tmp_path.glob("frozen/*.data-*"))
    content = bytearray(data.read_bytes())
    content[content.index(BASE[1, -8:].tobytes())] ^= 1
    data.write_bytes(content)
    second = Tuning(tmp_path)
    second.module.base[1][-(1 << 16) :].assign(BASE[1, -(1 << 16) :])
    second.manager.restore_or_initialize()
    assert np.array_equal(second.module.base, BASE) and second.module.statistic[0] == 1


def test_init_fn_is_asked_for_the_weights_only_if_they_are_lost(tmp_path):
    def start():
        calls = []
        run = Tuning(tmp_path, init_fn=lambda: calls.append(load_base(run)))
        with run.manager:
            run.manager.restore_or_initialize()
            run.save(2)
        assert np.array_equal(run.module.base, BASE)
        return len(calls), int(run.module.adapter[0])

    assert [start(), start()] == [(1, 2), (0, 4)]
    damage_all(tmp_path, flip)
    assert [start(), start()] == [(1, 6), (0, 8)]


def test_a_bad_byte_on_an_object_store_is_not_shared_by_later_saves(tmp_path):
    with (first := pretrained(folder := f"ram://{tmp_path.name}")).manager:
        first.save(2)
    (data,) = tf.io.gfile.glob(f"{folder}/frozen/*.data-*")
    size = len(files.read(data))
    files.remove(data)
    files.write(data, "x" * size)
    second = pretrained(folder)
    second.manager.restore_or_initialize()
    second.save()
    assert second.is_restored_from(f"{folder}/ckpt-3")
    assert first.is_restored_from(f"{folder}/ckpt-2")


@pytest.mark.costly
def test_a_trainer_resumes_past_a_bad_byte_to_the_same_bits(keras, tmp_path):
    def trainer():
        start = keras.initializers.RandomUniform(seed=1)
        table = keras.layers.Embedding(1 << 16, 4, embeddings_initializer=start, trainable=False)
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), table, head])
        data = orbitlite.data.ArraySource((np.arange(8), np.ones((8, 1), "float32")), 2)
        options = orbitlite.TrainerOptions(plan="eager", seed=0)
        loss = keras.losses.MeanSquaredError()
        return orbitlite.Trainer(model, keras.optimizers.SGD(0.1), loss, data, options=options)

    first, second = trainer(), trainer()
    with CheckpointManager(tmp_path, first) as manager:
        first.train(2)
        manager.save()
    damage_all(tmp_path, flip)
    CheckpointManager(tmp_path, second).restore_or_initialize()
    first.train(2), second.train(2)
    assert all(map(np.array_equal, first.model.get_weights(), second.model.get_weights()))


@pytest.mark.thorough
@pytest.mark.parametrize("is_sharded", [False, True])
def test_two_workers_get_past_a_bad_byte_together(tmp_path, is_sharded):
    with forked.job(resume_past_damage, tmp_path, is_sharded, num_workers=2) as workers:
        for worker in workers:
            assert worker.receive() == [(f"{tmp_path}/ckpt-{step}", True) for step in (1, 2)]
    packed = pack(tmp_path / "ckpt-1", tmp_path / "packed")  # It has been repaired too.
    assert np.array_equal(tf.train.load_variable(packed, "model/1").ravel(), BASE[1])
