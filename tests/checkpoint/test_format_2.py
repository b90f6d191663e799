"""Variables by name, in pieces, with frozen weights written once."""

import collections
import itertools
import json
import pathlib
import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from orbitlite._base import regions
from orbitlite._variables.paths import variable_nodes_of
from orbitlite.checkpoint import _bundles, _snapshot
from tests.checkpoint.test_manager import flip, update, values

X = np.arange(8.0, dtype=np.float32).reshape(2, 4)


def saved(folder, **state):
    with CheckpointManager(folder, state) as manager:
        return manager.save()


def restore(folder, **state):
    with CheckpointManager(folder, state) as manager:
        return manager.restore_or_initialize()


def manifest_at(path):
    return json.loads(pathlib.Path(path, "manifest.json").read_text())


# By name.


def towers(keras, order):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = keras.layers.Dense(4, name=f"{self.name}_inner")

        def call(self, x):
            return self.inner(x)

    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            for name in order:
                setattr(self, name, keras.layers.Dense(4))
                setattr(self, f"{name}_blocks", [Block()])
            self.tables = {name: keras.layers.Dense(4) for name in order}
            self.both = keras.layers.Bidirectional(keras.layers.SimpleRNN(2))

        def call(self, x):
            x = self.right_blocks[0](self.left_blocks[0](self.right(self.left(x))))
            return self.both(self.tables["right"](self.tables["left"](x))[:, None])

    model = Towers()
    model(X)
    return model


def test_weights_and_slots_follow_their_layers_whatever_was_made_first(keras, tmp_path, caplog):
    first, second = towers(keras, ["left", "right"]), towers(keras, ["right", "left"])
    optimizers = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1)

    def train(model, optimizer):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return model(X).numpy().tolist()

    train(first, optimizers[0])
    saved(tmp_path, model=first, optimizer=optimizers[0])
    restore(tmp_path, model=second, optimizer=optimizers[1])
    assert train(second, optimizers[1]) == train(first, optimizers[0])
    assert "matched by their place" not in caplog.text
    paths = {node.path for node in variable_nodes_of(second)}
    assert {"left/kernel", "tables/right/bias", "left_blocks/0/inner/kernel"} <= paths


def test_a_layer_that_was_frozen_midway_is_found_again_by_its_path(keras, tmp_path):
    loss, data = keras.losses.MeanSquaredError(), orbitlite.data.ArraySource((X, X), 2)
    first, second = (
        orbitlite.Trainer(towers(keras, order), keras.optimizers.SGD(), loss, data)
        for order in (["left", "right"], ["right", "left"])
    )
    first.set_trainable(first.model.tables["left"], False)
    saved(tmp_path, trainer=first)
    restore(tmp_path, trainer=second)
    assert [second.model.tables[name].trainable for name in ("left", "right")] == [False, True]


def stack(keras, *names):
    return keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)])


@pytest.mark.parametrize("names", [("a", "b"), ("dense_0", "dense_1")])
def test_named_layers_that_change_places_keep_their_weights(keras, tmp_path, caplog, names):
    first, second = stack(keras, *names), stack(keras, *names[::-1])
    saved(tmp_path, model=first)
    restore(tmp_path, model=second)
    assert values(*map(second.get_layer, names)) == values(*map(first.get_layer, names))
    assert not caplog.text


def two_tables(keras, swapped=False, extra=False):
    x = keras.Input((4,))
    parts = [keras.layers.Dense(4)(x), keras.layers.Dense(4)(x)]
    y = keras.layers.Subtract()(parts[::-1] if swapped else parts)
    return keras.Model(x, keras.layers.Dense(1)(keras.layers.ReLU()(y) if extra else y))


def test_unnamed_layers_of_a_graph_are_numbered_and_a_swap_is_refused(keras, tmp_path, caplog):
    saved(tmp_path, model=(first := two_tables(keras)))
    assert [node.path for node in variable_nodes_of(first)][::2] == [
        f"dense{n}/kernel" for n in ("", "_1", "_2")
    ]
    restore(tmp_path, model=(second := two_tables(keras, extra=True)))
    assert values(second) == values(first) and not caplog.text
    with pytest.raises(CheckpointError, match="more than one way.*unnamed ones in the same order"):
        restore(tmp_path, model=two_tables(keras, swapped=True))
    with pytest.raises(CheckpointError, match="may have changed places"):
        orbitlite.warm_start(two_tables(keras, swapped=True), tmp_path)


def test_a_layer_that_keeps_a_copy_of_its_weights_sees_the_restored_ones(keras, tmp_path):
    first, second, third = (
        keras.Sequential([keras.Input((4,)), keras.layers.Normalization()]) for _ in range(3)
    )
    first.layers[0].adapt(X)
    saved(tmp_path, model=first)
    restore(tmp_path, model=second)
    orbitlite.warm_start(third, tmp_path)
    assert second(X).numpy().tolist() == third(X).numpy().tolist() == first(X).numpy().tolist()


def test_the_slots_of_another_optimizer_are_not_taken_for_renamed_ones(keras, tmp_path):
    model, adam = stack(keras, "a"), keras.optimizers.Adam()
    update(adam, model)
    saved(tmp_path, model=model, optimizer=adam)
    with pytest.raises(ValueError, match="`optimizer/model/a/kernel/momentums` .* is only in it"):
        restore(tmp_path, model=model, optimizer=keras.optimizers.Adamax())


# In pieces.


@st.composite
def cuts(draw, shape):
    """A partition of an array into a grid."""
    found = [()]
    for size in shape:
        edges = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))})
        found = [(*r, range(a, b)) for r in found for a, b in itertools.pairwise(edges)]
    return [regions.region_of(region, shape) for region in found]


@hypothesis.given(st.data(), st.lists(st.integers(1, 5), max_size=3))
def test_any_regions_are_put_together_from_any_pieces_and_from_no_others(data, shape):
    whole = np.arange(np.prod(shape), dtype=np.float16).reshape(shape)
    pieces, wanted, loaded = data.draw(cuts(shape)), data.draw(cuts(shape))[:2], []

    def loader(piece):
        return lambda: loaded.append(piece) or tf.constant(whole[regions.slices(piece)])

    found = regions.assembled(wanted, [(piece, loader(piece)) for piece in pieces], shape)
    for region, value in zip(wanted, found, strict=True):
        np.testing.assert_array_equal(value, whole[regions.slices(region)], strict=True)
    needed = {element for r in wanted for element in whole[regions.slices(r)].flat}
    assert loaded == [p for p in pieces if needed & {*whole[regions.slices(p)].flat}]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16, tf.int8])
def test_a_large_variable_is_stored_in_blocks(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(_snapshot, "BLOCK_BYTES", 64 * 3 * dtype.size)
    table = tf.Variable(tf.cast(tf.random.uniform([150, 3], -100, 100), dtype), trainable=False)
    path, again = saved(tmp_path, table=table), tf.Variable(tf.zeros_like(table))
    pieces = manifest_at(path)["variables"]["table"]["pieces"]
    assert [piece["region"] for piece in pieces] == ["0:64 0:3", "64:128 0:3", "128:150 0:3"]
    restore(tmp_path, table=again)
    assert again.numpy().tobytes() == table.numpy().tobytes()
    if dtype == tf.float32:
        assert tf.train.load_variable(path, "table/0").tobytes() == table.numpy().tobytes()


def test_variables_of_any_dtype_and_shape_are_restored(tmp_path):
    def state(text, length):
        return {
            "text": tf.Variable([text], trainable=False),
            "flags": tf.Variable([text == "a"], trainable=False),
            "free": tf.Variable(tf.ones(length), shape=tf.TensorShape(None), trainable=False),
            "empty": tf.Variable(tf.zeros([0, 2]), trainable=False),
        }

    first, second = state("a", 3), state("b", 1)
    saved(tmp_path, **first)
    restore(tmp_path, **second)
    assert values(*second.values()) == values(*first.values())


# Frozen weights.


class Tuning:
    """Two frozen weights of 1 MiB, one that trains, and a large statistic that changes."""

    def __init__(self, folder, **options):
        self.module = module = tf.Module()
        module.base = [tf.Variable(tf.random.uniform([1 << 18]), trainable=False) for _ in range(2)]
        module.statistic = tf.Variable(tf.zeros(1 << 12), trainable=False)
        module.adapter = tf.Variable(tf.zeros(4))
        self.manager = CheckpointManager(folder, {"model": module}, background=False, **options)

    def save(self, times=1):
        for _ in range(times):
            for variable in (self.module.statistic, self.module.adapter):
                variable.assign_add(tf.ones_like(variable))
            path = self.manager.save()
        return pathlib.Path(path)

    def is_restored_from(self, path):
        other = Tuning(path, read_only=True)
        other.manager.restore(path)
        return all(np.array_equal(a, b) for a, b in zip(*self._both(other), strict=True))

    def _both(self, other):
        return self.module.variables, other.module.variables


def size_of(folder):
    """The space that removing the folder would free."""
    found = [file.stat() for file in folder.rglob("*") if file.is_file()]
    links = collections.Counter(status.st_ino for status in found)
    return sum({s.st_ino: s.st_size for s in found if links[s.st_ino] == s.st_nlink}.values())


def frozen_files(folder):
    return {file.name for file in folder.glob("frozen/*")}


def test_frozen_weights_are_written_once_also_across_a_restart(tmp_path):
    run = Tuning(tmp_path, max_to_keep=2)
    run.save()
    written, full = frozen_files(tmp_path), size_of(tmp_path)
    assert size_of(run.save(3)) < full / 50
    run.manager.close()
    run = Tuning(tmp_path, max_to_keep=2)
    run.manager.restore_or_initialize()
    assert run.is_restored_from(run.save(2))
    assert frozen_files(tmp_path) == written and len(written) == 2


@pytest.mark.parametrize("kept", ["favourite", "set-aside/ckpt-1"])
def test_a_frozen_weight_that_is_set_is_written_and_files_go_when_unneeded(tmp_path, kept):
    run = Tuning(tmp_path, max_to_keep=1)
    shutil.copytree(run.save(), tmp_path / kept)
    first = frozen_files(tmp_path)
    (tmp_path / "frozen" / "notes.txt").touch()
    for weight in run.module.base:
        weight[7].assign(-1.0)
        assert run.is_restored_from(run.save())
        assert run.is_restored_from(run.save(2))
    assert first < frozen_files(tmp_path)
    shutil.rmtree(tmp_path / kept)
    assert size_of(path := run.save()) < 1 << 16 and run.is_restored_from(path)
    assert not first & frozen_files(tmp_path) and "notes.txt" in frozen_files(tmp_path)


def test_a_checkpoint_that_is_set_aside_or_damaged_keeps_its_frozen_weights(tmp_path):
    run = Tuning(tmp_path, max_to_keep=1)
    flip(run.save() / "manifest.json")
    first = frozen_files(tmp_path)
    run.save()
    assert first < frozen_files(tmp_path)
    run.manager.save(0)
    run.module.base[0].assign(tf.zeros(1 << 18)), run.module.base[1].assign(tf.zeros(1 << 18))
    run.save(2)
    run.manager.restore(tmp_path / "set-aside" / "ckpt-2.1")
    assert run.module.base[0].numpy().any()


@pytest.mark.parametrize("damage", [flip, pathlib.Path.unlink])
def test_damage_to_frozen_weights_is_found_and_no_later_save_builds_on_it(tmp_path, damage):
    run = Tuning(tmp_path)
    before = run.save()
    for file in [*tmp_path.glob("**/frozen/*.data-*")][: 1 if damage is flip else None]:
        damage(file)
    with pytest.raises(CheckpointError, match="ckpt-1 is damaged: frozen/variables-0-"):
        run.is_restored_from(before)
    assert run.is_restored_from(run.save())


def test_a_first_save_that_fails_leaves_no_frozen_files(tmp_path, monkeypatch):
    run, write = Tuning(tmp_path), _bundles.write

    def failing(path, bundle, slices):
        if bundle.startswith("worker"):
            raise OSError("No space left on device")
        return write(path, bundle, slices)

    monkeypatch.setattr(_bundles, "write", failing)
    with pytest.raises(OSError, match="No space left"):
        run.save()
    assert (tmp_path / "frozen").exists() and size_of(tmp_path) < 1000
