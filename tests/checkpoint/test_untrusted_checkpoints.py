"""A checkpoint from anyone touches nothing outside its folder, and fails only with our errors."""

import contextlib
import functools
import json
import operator
import os
import pathlib
import shutil
import tempfile
import zlib

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite._base import regions
from orbitlite.checkpoint import _format, _manifest, _schema, _snapshot, export_weights, pack
from orbitlite.cli._commands import _listing
from tests.checkpoint.test_format_2 import Tuning, cuts, manifest_at
from tests.checkpoint.test_manager import FIXTURE, Notes, Run, restored
from tests.checkpoint.test_run_folders import contents


def rewrite(path, record):
    """Stores a manifest with a valid checksum."""
    if isinstance(record, dict):
        record.pop("crc32", None)
        record["crc32"] = zlib.crc32(json.dumps(record).encode())
    pathlib.Path(path, "manifest.json").write_text(json.dumps(record))


def state():
    model = tf.Module()
    model.table = tf.Variable(tf.ones([128, 2]), trainable=False)
    model.kernel = tf.Variable([1.0, 2.0])
    data = iter(tf.data.Dataset.range(9))
    return {"model": model, "data": data, "notes": Notes({"best": np.arange(2.0)})}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with frozen weights in two pieces, an iterator, an array on the host and a config."""
    folder = tmp_path_factory.mktemp("original")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_snapshot, "SMALL_BYTES", 1)
        patch.setattr(_snapshot, "BLOCK_BYTES", 512)
        with CheckpointManager(folder, state(), config={"task": {"rate": 1}}) as manager:
            manager.save()
    return folder


@pytest.fixture
def received(original, tmp_path):
    (tmp_path / "private").mkdir()
    return shutil.copytree(original / "ckpt-1", tmp_path / "run" / "ckpt-1")


def resume(path):
    with CheckpointManager(path.parent, state(), config={"task": {"rate": 2}}) as manager:
        manager.restore_or_initialize()
        manager.save()


def out(path, name):
    return path.parent.parent / "out" / name


READERS = {
    "pack": lambda path: pack(path, out(path, "packed")),
    "export": lambda path: export_weights(path, out(path, "model.safetensors")),
    "warm_start": lambda path: orbitlite.warm_start(state()["model"], path),
    "list": lambda path: _listing(str(path)),
    "resume": resume,
}


# Names and links.


@pytest.mark.parametrize("name", ["../../private/notes", "frozen/../../../private/notes", None])
@pytest.mark.parametrize("place", ["files", "piece", "part", "bundle"])
def test_a_manifest_that_names_a_file_elsewhere_is_refused(received, tmp_path, place, name):
    name, record = name or f"{tmp_path}/private/notes", manifest_at(received)
    (tmp_path / "private" / "notes.txt").write_text("mine")
    part, piece = record["parts"][0], record["variables"]["model/kernel"]["pieces"][0]
    if place == "files":
        part["files"][f"{name}.txt"] = {"bytes": 4, "crc32": zlib.crc32(b"mine")}
    else:
        {"piece": piece, "part": part, "bundle": record}[place]["bundle"] = name
    rewrite(received, record)
    for read in READERS.values():
        with pytest.raises(
            CheckpointError, match="is not a name .* inside the checkpoint's folder"
        ):
            read(received)
    assert [*contents(tmp_path / "private").values()] == [b"mine"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "pattern", ["manifest.json", "variables-*.data-*", "frozen/*.index", "fr*"]
)
def test_a_link_out_of_a_checkpoint_is_not_read(received, tmp_path, pattern):
    file = next(received.glob(pattern))
    file.symlink_to(file.rename(tmp_path / "private" / "notes"))
    for name in ("pack", "export"):
        with pytest.raises(CheckpointError, match="is a link to .*private.*outside its folder"):
            READERS[name](received)


def test_a_linked_data_file_that_only_tensorflows_index_names_is_not_read(received, tmp_path):
    record, file = manifest_at(received), next(received.glob("variables-*.data-*"))
    del record["parts"][0]["files"][file.name]
    rewrite(received, record)
    file.symlink_to(file.rename(tmp_path / "private" / file.name))
    with pytest.raises(CheckpointError, match="outside its folder"):
        READERS["pack"](received)


@pytest.mark.parametrize("pattern", ["manifest.json", "worker-*.index"])
def test_a_pipe_in_the_place_of_a_file_is_not_waited_for(received, pattern):
    (file := next(received.glob(pattern))).unlink()
    os.mkfifo(file)
    with pytest.raises(CheckpointError, match="is not a regular file"):
        resume(received)


@pytest.mark.parametrize("then", ["prune", "save again", "score", "set aside", "pack in place"])
def test_nothing_is_written_or_removed_through_a_planted_link(received, original, tmp_path, then):
    other = shutil.copytree(original, tmp_path / "private" / "run")
    (notes := tmp_path / "private" / "notes.txt").write_text("mine")
    for folder in (received, received.parent):
        (folder / "checkpoint").unlink(missing_ok=True)
        for name in ("unfinished", "checkpoint", "checkpoint.partial", ".lock"):
            (folder / name).symlink_to(notes)
    shutil.rmtree(received / "frozen")
    (received / "frozen").symlink_to(other / "frozen")
    (received.parent / "ckpt-1.replacement").symlink_to(other / "ckpt-1")
    before = contents(tmp_path / "private")

    if then == "pack in place":
        pack(received)
    else:
        options = {"max_to_keep": 1, "keep_best": 1, "best_metric": "loss", "background": False}
        with CheckpointManager(received.parent, state(), **options) as manager:
            manager.restore_or_initialize()
            if then == "score":
                manager.record_metrics(1, {"loss": 0.5})
            path = manager.save({"prune": 2, "set aside": 0}.get(then, 1))
            assert manager.checkpoints == [path]
    assert contents(tmp_path / "private") == before


def test_a_checkpoint_in_hugging_faces_cache_loads(received, tmp_path):
    repo = tmp_path / "hub" / "models--team--tuned"
    (repo / "blobs").mkdir(parents=True)
    snapshot = shutil.copytree(received, repo / "snapshots" / "0123abcd")
    for index, file in enumerate(contents(snapshot)):
        file.symlink_to(os.path.relpath(file.rename(repo / "blobs" / str(index)), file.parent))
    (model := state()["model"]).table.assign(-model.table)
    orbitlite.warm_start(model, snapshot)
    assert np.all(model.table == 1)


# Malformed manifests.

JSON = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 1, 2**70, 0.5, np.inf, "", "../a", "\ud800", "int32", "0:1"]
    )
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def places_in(value, keys=()):
    yield keys
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_in(item, (*keys, key))


def at(record, keys):
    return functools.reduce(operator.getitem, keys, record)


@st.composite
def altered(draw, record):
    """The manifest with one value dropped, or replaced by any JSON or by another of its values."""
    root = [json.loads(json.dumps(record))]
    places = st.sampled_from([*places_in(root)][1:])
    *parents, last = draw(places)
    if parents and draw(st.integers(0, 4)) == 0:
        del at(root, parents)[last]
    else:
        at(root, parents)[last] = draw(JSON | places.map(lambda keys: at([record], keys)))
    return root[0]


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.data())
def test_a_malformed_manifest_is_read_or_raises_checkpoint_error_in_every_reader(original, data):
    record = data.draw(altered(manifest_at(original / "ckpt-1")))
    with tempfile.TemporaryDirectory() as top:
        rewrite(path := shutil.copytree(original, pathlib.Path(top, "run")) / "ckpt-1", record)
        for read in READERS.values():
            with contextlib.suppress(CheckpointError):
                read(path)
        assert {*os.listdir(top)} <= {"run", "out"}


@hypothesis.given(altered(manifest_at(FIXTURE / "ckpt-7")))
def test_a_malformed_format_1_manifest_restores_or_raises_checkpoint_error(record):
    with tempfile.TemporaryDirectory() as top:
        rewrite(shutil.copytree(FIXTURE, pathlib.Path(top, "run")) / "ckpt-7", record)
        with contextlib.suppress(CheckpointError), Run(f"{top}/run").manager as manager:
            manager.restore_or_initialize()


def test_an_iterators_state_that_is_marked_as_a_numpy_array_is_damage(tmp_path):
    Run(tmp_path).save(1, 2).manager.close()
    record = manifest_at(tmp_path / "ckpt-2")
    record["parts"][0]["objects"]["data"]["inputs"][0]["bookmark"]["iterator"]["numpy"] = True
    rewrite(tmp_path / "ckpt-2", record)
    assert restored(tmp_path) == 1


def test_a_malformed_manifest_names_the_place_and_the_one_before_is_restored(tmp_path, caplog):
    Run(tmp_path).save(1, 2).manager.close()
    record = manifest_at(tmp_path / "ckpt-2")
    record["variables"]["weight"]["shape"] = "64"
    rewrite(tmp_path / "ckpt-2", record)
    assert restored(tmp_path) == 1
    assert "in manifest.json, ['variables']['weight']['shape'] is not a shape" in caplog.text


@pytest.mark.parametrize("depth", [_schema.MAX_DEPTH + 1, 100_000])
def test_a_manifest_that_is_nested_without_end_is_refused(received, depth):
    text = json.dumps({**manifest_at(received), "config": "DEEP"})
    text = text.replace('"DEEP"', "[" * depth + "]" * depth)
    (received / "manifest.json").write_text(text)
    with contextlib.suppress(RecursionError):
        rewrite(received, json.loads(text))
    with pytest.raises(CheckpointError, match="nested more than|cannot be parsed"):
        resume(received)


def test_keys_that_a_later_release_has_added_are_passed_over(received):
    record = manifest_at(received)
    for holder in (record, record["parts"][0], record["variables"]["model/kernel"]):
        holder["new"] = 1
    before = _format.read_manifest(str(received))
    rewrite(received, record)
    assert _format.read_manifest(str(received)) == before


@hypothesis.given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_pieces_pass_exactly_if_they_cover_each_element_once(data, shape):
    pieces = data.draw(cuts(shape))[data.draw(st.integers(0, 1)) :]
    pieces += data.draw(cuts(shape))[: data.draw(st.integers(0, 1))]
    counts = np.zeros(shape)
    for piece in pieces:
        counts[regions.slices(piece)] += 1
    assert _manifest._tile(pieces, shape) == np.all(counts == 1)


# Credentials and schemes.


def test_the_credentials_in_an_earlier_releases_config_are_not_shown_or_copied(tmp_path, caplog):
    Run(tmp_path / "run").save(1).manager.close()
    config = {"data": "https://ada:hunter1@host/a", "key": "hunter2", "rate": 1}
    record = manifest_at(path := tmp_path / "run" / "ckpt-1")
    rewrite(path, {**record, "config": config | {"trackers": {"wandb": {"key": "hunter3"}}}})
    new = {"data": "https://ada:hunter4@host/b", "key": "${oc.env:KEY}", "rate": 2}
    with (run := Run(tmp_path / "run", config=new)).manager:
        run.manager.restore_or_initialize()
        run.save(2)
    assert "host/b" in caplog.text and "rate: 1 -> 2" in caplog.text
    assert "hunter" not in caplog.text + str(manifest_at(tmp_path / "run" / "ckpt-2"))
    copy = str(manifest_at(pack(path, tmp_path / "copy"))["config"])
    assert "host/a" in copy and "hunter1" not in copy and "hunter3" not in copy


def test_an_unknown_url_scheme_is_named_by_every_entry_point(received):
    remote, reader = "s3://bucket/run", Tuning(received.parent, read_only=True)
    doors = [
        Run,
        functools.partial(Run, read_only=True),
        reader.manager.restore,
        pack,
        functools.partial(pack, received),
        functools.partial(orbitlite.warm_start, reader.module),
        lambda path: export_weights(received, f"{path}/model.safetensors"),
        _listing,
    ]
    for door in doors:
        with pytest.raises(ValueError, match="starts with s3://, and this TensorFlow has no file"):
            door(remote)
