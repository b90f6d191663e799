"""Nothing that a file of weights names may lie outside its folder."""

import json
import shutil
import zipfile

import h5py
import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from orbitlite import CheckpointError, warm_start
from orbitlite.checkpoint import export_weights
from tests.checkpoint._weights.test_warm_start_and_export import same
from tests.checkpoint.test_format_2 import stack

PRIVATE = np.full(4, 7, "float32")


def _private_h5(folder):
    with h5py.File(folder / "private.h5", "w") as file:
        file["group/values"] = PRIVATE
    return str(folder / "private.h5")


def external_storage(file, address, folder):
    PRIVATE.tofile(folder / "private.bin")
    file.create_dataset(address, (4,), "float32", external=[(str(folder / "private.bin"), 0, 16)])


def external_link(file, address, folder):
    file[address] = h5py.ExternalLink(_private_h5(folder), "group/values")


def soft_link_through_an_external_one(file, address, folder):
    file["zz"] = h5py.ExternalLink(_private_h5(folder), "group")
    file[address] = h5py.SoftLink("/zz/values")


def virtual_dataset(file, address, folder):
    layout = h5py.VirtualLayout((4,), "float32")
    layout[:] = h5py.VirtualSource(_private_h5(folder), "group/values", (4,))
    file.create_virtual_dataset(address, layout)


def assert_refused(model, path, message):
    before = model.get_weights()
    with pytest.raises(CheckpointError, match=message):
        warm_start(model, path, strict=False)
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.parametrize("kind", ["weights.h5", "keras", "weights.json", "h5"])
@pytest.mark.parametrize(
    "reach", [external_storage, external_link, soft_link_through_an_external_one, virtual_dataset]
)
def test_hdf5_that_reads_another_file_is_refused(tmp_path, reach, kind):
    (folder := tmp_path / "given").mkdir()
    path, model = folder / f"a.{kind}", stack(tf_keras if kind == "h5" else keras_3, "a")
    inner = {"keras": "model.weights.h5", "weights.json": "a_00000.weights.h5"}.get(kind, path.name)
    if kind == "weights.json":
        model.save_weights(path, max_shard_size=1)
    else:
        model.save_weights(str(folder / inner))
    with h5py.File(folder / inner, "a") as file:
        del file[address := "a/a/bias:0" if kind == "h5" else "layers/dense/vars/1"]
        reach(file, address, tmp_path)
        assert np.array_equal(file[address], PRIVATE)
    if kind == "keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(folder / inner, inner)
            archive.writestr("config.json", "{}")
    assert_refused(model, path, "from another file, by an external link, external storage")


def indexed(model, folder, kind):
    """Saves a set of one file, and returns its index and that file."""
    folder.mkdir(parents=True)
    if kind == "safetensors":
        export_weights(model, index := folder / "model.safetensors.index.json")
    else:
        model.save_weights(index := folder / "model.weights.json", max_shard_size=1)
    return index, next(file for file in folder.iterdir() if file != index)


@pytest.mark.parametrize("kind", ["safetensors", "keras"])
@pytest.mark.parametrize("way", ["../{name}", "sub/../../{name}", "{top}/{name}", "link"])
def test_an_index_that_names_a_file_outside_its_folder_is_refused(tmp_path, kind, way):
    index, part = indexed(stack(keras_3, "a"), tmp_path / "given", kind)
    (index.parent / "sub").mkdir()
    (index.parent / "link").symlink_to(part.rename(tmp_path / part.name))
    record = json.loads(index.read_text())
    name = way.format(name=part.name, top=tmp_path)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(record["weight_map"], name)}))
    for path in (index, index.parent):
        assert_refused(stack(keras_3, "a"), path, "names a file outside its folder")


@pytest.mark.parametrize("kind", ["safetensors", "keras"])
def test_the_links_in_hugging_faces_cache_load(tmp_path, kind):
    first, repo = stack(keras_3, "a"), tmp_path / "models--some--model"
    index, part = indexed(first, repo / "snapshots" / "0123", kind)
    (repo / "blobs").mkdir()
    for number, file in enumerate([index, part]):
        file.rename(repo / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    for path in (index, index.parent):
        warm_start(second := stack(keras_3, "a"), path)
        assert same(first, second)


def test_only_the_weights_of_a_keras_archive_are_extracted(tmp_path, monkeypatch):
    (scratch := tmp_path / "deep" / "scratch").mkdir(parents=True)
    (first := stack(keras_3, "a")).save(path := tmp_path / "a.keras")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../../escaped", "text")
        archive.writestr(f"{tmp_path}/escaped", "text")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    warm_start(second := stack(keras_3, "a"), path)
    assert same(first, second) and not [*tmp_path.rglob("escaped")]


@pytest.mark.parametrize("pointer", ["{top}/other/ckpt-1", "../other/ckpt-1"])
def test_tensorflows_pointer_leads_only_to_its_own_folder(tmp_path, pointer):
    other, own, model = (stack(tf_keras, "a") for _ in range(3))
    tf.train.Checkpoint(model=other).save(tmp_path / "other" / "ckpt")
    tf.train.Checkpoint(model=own).save(tmp_path / "copy" / "ckpt")
    text = f'model_checkpoint_path: "{pointer.format(top=tmp_path)}"'
    (tmp_path / "copy" / "checkpoint").write_text(text)
    warm_start(model, tmp_path / "copy")
    assert same(model, own)

    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "copy" / "checkpoint", tmp_path / "bare")
    assert_refused(model, tmp_path / "bare", "names a file outside its folder")
