"""`pack` makes a checkpoint that needs nothing outside its own folder."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite.checkpoint import pack
from tests.checkpoint.small_runs import bits, source, trainer_of
from tests.checkpoint.test_format_2 import Tuning


@pytest.mark.parametrize("in_place", [False, True])
def test_a_packed_checkpoint_can_go_anywhere_and_tensorflow_reads_it(
    tmp_path, monkeypatch, in_place
):
    monkeypatch.setattr("orbitlite.checkpoint._pack._FILE_BYTES", 1 << 20)
    run = Tuning(tmp_path / "run")
    loose = shutil.copytree(run.save(2), tmp_path / "loose")
    shutil.rmtree(loose / "frozen")  # As on a file system without hard links.
    with pytest.raises(CheckpointError, match="is missing.*`orbitlite pack`"):
        run.is_restored_from(loose)
    with pytest.raises(CheckpointError, match="`destination` is .*which has files"):
        pack(tmp_path / "run", loose)
    (notes := tmp_path / "run" / "ckpt-2" / "notes.txt").touch()
    packed = pack(tmp_path / "run", None if in_place else tmp_path / "copy")
    assert notes.exists()
    newest = tf.train.latest_checkpoint(tmp_path / "run" if in_place else packed)
    assert np.array_equal(tf.train.load_variable(newest, "model/1"), run.module.base[0])
    assert run.is_restored_from(shutil.move(packed, tmp_path / "elsewhere"))


@pytest.mark.costly
def test_a_run_resumes_from_a_packed_checkpoint_to_the_same_bits(keras, tmp_path):
    first, second = trainer_of(keras, source()), trainer_of(keras, source(), seed=1)
    first.train(2)
    with CheckpointManager(tmp_path / "run", first) as manager:
        manager.save()
    orbitlite.checkpoint.pack(tmp_path / "run", tmp_path / "moved" / "ckpt-2")
    CheckpointManager(tmp_path / "moved", second).restore_or_initialize()
    assert bits(second) == bits(first)
    assert second.checkpointed_input().get_state()["cursor"] == 24
