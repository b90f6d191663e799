"""Large arrays give the batches that small ones do, with one copy in memory and none from disk."""

import gc
import sys
import tracemalloc
import weakref

import h5py
import keras as keras_3
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import orbitlite
from benchmarks import array_memory
from orbitlite._compat import tensors
from orbitlite._input import iterators
from orbitlite._input.arrays import array_batches, lazy_arrays
from orbitlite._keras import inputs
from orbitlite._keras.weighting import with_weights
from orbitlite._placement.placement import placement_of
from orbitlite.data import ArraySource
from tests._keras import models
from tests._keras.models import CLASSES, WEIGHTS, X


@pytest.fixture
def held_as(tmp_path):
    """Returns a function that puts an array into a kind of container."""

    def hold(kind, array):
        name = f"{id(array)}"
        if kind == "h5py":
            return file.create_dataset(name, data=array)
        if kind == "table":
            return pd.DataFrame(array) if array.ndim > 1 else pd.Series(array)
        if kind == "sparse":
            return scipy.sparse.csr_matrix(array) if array.ndim > 1 else array
        if kind == "array":
            return np.asfortranarray(array)
        np.save(tmp_path / name, np.concatenate([array[:1], array]))
        return np.asarray(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))[1:]

    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        yield hold


def everything_is_large(monkeypatch, chunk_bytes=100):
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(array_batches, "_MAX_BYTES_COPIED", 0)


def sources(model, data, class_weight):
    """Returns the training and the validation source that `fit` makes for `validation_split`."""
    how = inputs.Batching(batch_size=8, class_weight=class_weight, shuffle=True, seed=3)
    parts = inputs.split(model, data, 0.25)
    return [inputs.input_of(model, part, how, placement_of(None)).source for part in parts]


def described(sources):
    def plain(leaf):
        leaf = tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf
        return leaf.numpy().tolist() if tf.is_tensor(leaf) else leaf

    return [
        (source.spec, tf.nest.map_structure(plain, [source.data.digest, *source.dataset]))
        for source in sources
    ]


@pytest.mark.parametrize("kind", ["array", "table", "sparse", "map", "h5py"])
def test_large_arrays_give_the_batches_of_small_ones(monkeypatch, held_as, kind):
    model = models.classifier(keras_3)
    data = tuple(held_as(kind, array) for array in (X * (X > 0), CLASSES, WEIGHTS))
    expected = described(sources(model, data, {0: 3.0}))
    everything_is_large(monkeypatch)
    large = sources(model, data, {0: 3.0})
    assert large[0].data.batches.reads_disk == (kind in ("map", "h5py"))
    assert described(large) == expected


def test_whether_labels_are_one_hot_is_decided_for_all_of_them_at_once(monkeypatch, held_as):
    labels = np.eye(3, dtype="int64")[CLASSES]
    labels[20] = [2, 2, 1]  # So each row has three class numbers.
    everything_is_large(monkeypatch)
    batch = with_weights(models.classifier(keras_3), X, held_as("map", labels), None, {2: 5})
    np.testing.assert_equal(batch[2][:3], np.ones((3, 3)))
    np.testing.assert_equal(batch[2][np.array([20])], [[5, 5, 1]])


def test_wide_labels_are_weighed_a_few_rows_at_a_time(monkeypatch, held_as):
    labels, model = held_as("map", np.eye(500)), models.classifier(keras_3)
    model.loss = "categorical_crossentropy"
    everything_is_large(monkeypatch, 200_000)
    lengths, read = [], lazy_arrays.read
    monkeypatch.setattr(
        lazy_arrays, "read", lambda *args: lengths.append(len(rows := read(*args))) or rows
    )
    weights = with_weights(model, None, labels, None, {7: 2.0})[2]
    assert np.flatnonzero(np.asarray(weights) == 2).tolist() == [7] and max(lengths) == 50


@pytest.mark.parametrize("shape", [(36,), (18, 2)])
def test_a_label_on_disk_without_a_class_weight_is_refused_at_once(monkeypatch, held_as, shape):
    everything_is_large(monkeypatch)
    labels = held_as("map", np.append(CLASSES[2:], 3).reshape(shape))
    with pytest.raises(ValueError, match="from 0 to 2.* include 3"):
        with_weights(models.classifier(keras_3), X, labels, None, [1.0, 2.0, 3.0])


@pytest.mark.parametrize("kind", ["array", "table", "map", "h5py"])
def test_numpy_holds_no_copy_and_tensorflow_one_at_most(monkeypatch, held_as, kind):
    everything_is_large(monkeypatch, 20_000)
    x, model = np.ones((4000, 128)), models.classifier(keras_3)
    data = held_as(kind, x), held_as(kind, np.arange(4000) % 3), None
    sources(model, data, {0: 3.0})  # The first call imports modules.
    tracemalloc.start()
    try:
        made = sources(model, data, {0: 3.0})
        assert all(source.data.digest for source in made)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    stored = [leaf for source in made for leaf in source.data.batches.arrays[:1]]
    in_memory = sum(np.asarray(leaf).nbytes for leaf in stored if tf.is_tensor(leaf))
    assert in_memory == (0 if kind in ("map", "h5py") else x.nbytes / 2)


@pytest.mark.costly
def test_fit_evaluate_and_predict_on_memory_maps_give_the_same_bits(
    keras, monkeypatch, held_as, tmp_path
):
    def run(x, y, lives):
        model = models.classifier(keras)
        settings = {"validation_split": 0.2, "class_weight": {1: 2.0}, "verbose": 0}
        for epochs in lives:
            orbitlite.fit(model, x, y, 8, epochs, model_dir=tmp_path / f"{lives}", **settings)
            model, last = models.classifier(keras), model
        return orbitlite.evaluate(last, x, y, verbose=0), orbitlite.predict(last, x, batch_size=8)

    expected = run(X, CLASSES, [2])
    everything_is_large(monkeypatch)
    np.testing.assert_equal(run(held_as("map", X), held_as("map", CLASSES), [1, 2]), expected)


def test_a_dataset_of_a_memory_map_outlives_its_source_and_can_be_saved(monkeypatch, held_as):
    everything_is_large(monkeypatch)
    words = np.array([f"é{number}" for number in range(30)])
    dataset = ArraySource(held_as("map", words), 20).dataset()
    gc.collect()
    first, second = iter(dataset), iter(dataset)
    next(first)
    iterators.restore(second, iterators.serialize(first))
    assert [word.decode() for word in next(second).numpy()] == words[20:].tolist()


def test_a_memory_map_is_closed_with_its_source(monkeypatch, held_as):
    everything_is_large(monkeypatch)
    x = held_as("map", X.astype("float32"))
    assert len(described(sources(models.classifier(keras_3), (x, CLASSES, None), None))) == 2
    file = weakref.ref(x.base)
    del x
    gc.collect()
    assert file() is None


def test_predict_holds_its_outputs_once():
    class Wide(tf.Module):
        def __call__(self, x):
            return tf.tile(x, [1, 4096])

    x = np.arange(1000, dtype="float32")[:, None]
    orbitlite.predict(Wide(), x[:1])
    tracemalloc.start()
    try:
        outputs = orbitlite.predict(Wide(), x, batch_size=10, plan="graph")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * outputs.nbytes and outputs.flags.writeable
    np.testing.assert_equal(outputs[:, -1:], x)


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_fit_holds_one_copy_of_arrays_in_memory():
    assert 0.9 < array_memory.copies("fit, float32", True, 300 * 10**6) < 1.4


def test_a_new_tensor_can_be_filled_in_place():
    tensor = tf.raw_ops.Empty(shape=[3], dtype=tf.float32)
    tensors.memory_of(tensor)[:] = [1, 2, 3]
    assert (tensor + 1).numpy().tolist() == [2, 3, 4]
