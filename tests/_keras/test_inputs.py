"""The data that Keras takes, and the batches that it makes of it."""

import collections
import itertools
import os

import keras as keras_3
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._keras.inputs import as_arrays
from orbitlite._keras.weighting import with_weights
from tests._keras import models
from tests._keras.models import CLASSES, X
from tests._keras.test_like_keras import both


def watching(keras):
    """Returns a model, and the first number of each batch that it trains and is tested on."""

    class Watch(keras.Model):
        def train_step(self, data):
            seen["train"].append(int(np.ravel(data[0])[0]))
            return {}

        def test_step(self, data):
            seen["test"].append(int(np.ravel(data[0])[0]))
            return {}

    model, seen = Watch(), {"train": [], "test": []}
    model.built = True
    model.compile("sgd", run_eagerly=True)
    return model, seen


def numbered(keras, count, item=lambda index: index, **settings):
    members = {"__len__": lambda _: count, "__getitem__": lambda _, i: (np.array([item(i)]),)}
    return type("Numbered", (keras.utils.Sequence,), members)(**settings)


def test_tables_and_sparse_matrices_are_converted():
    model = models.classifier(keras_3)
    frame = pd.DataFrame({"flag": [True, False], "count": pd.array([1, None]), "size": [0.5, 2]})
    np.testing.assert_equal(as_arrays(model, frame), [[1, 1, 0.5], [0, np.nan, 2]])
    assert as_arrays(model, frame).dtype == np.float32
    assert as_arrays(model, pd.Series(["a", "b"])).tolist() == [["a"], ["b"]]
    assert as_arrays(model, [[1, 2], [3, 4]]).shape == (2, 2)
    pair = collections.namedtuple("Pair", "a b")(X, X)
    assert as_arrays(model, pair).b.dtype == np.float32
    twice = scipy.sparse.coo_matrix(([1.0, 2.0, 3.0], ([1, 0, 1], [0, 1, 0])))
    assert tf.sparse.to_dense(as_arrays(model, twice)).numpy().tolist() == [[0, 2], [4, 0]]


@pytest.mark.parametrize(
    ("loss", "labels", "table", "expected"),
    [
        ("binary_crossentropy", [[1, 1, 0], [0, 1, 1], [0, 0, 0]], {0: 2, 1: 3}, [2, 3, 2]),
        ("binary_crossentropy", [0.9, 0.2], {"0": 2, "1": 3}, [3, 2]),
        ("sparse_categorical_crossentropy", [[-1], [1], [5]], {0: 2, 1: 3}, [1, 3, 1]),
        ("sparse_categorical_crossentropy", [-2, -1, 0], {-1: 0, 0: 2}, [1, 0, 2]),
        ("sparse_categorical_crossentropy", [[0, 1], [1, 1]], {0: 2, 1: 3}, [[2, 3], [3, 3]]),
        ("sparse_categorical_crossentropy", [[0.0, 2.0]], {0: 2, 2: 3}, [[2, 3]]),
    ],
)
def test_class_weights_go_by_the_class_that_keras_sees(loss, labels, table, expected):
    model = keras_3.Sequential([keras_3.layers.Identity()])
    model.compile("sgd", loss)
    data = tf.data.Dataset.from_tensors(labels).map(
        lambda y: with_weights(model, y, y, None, table), name="weigh"
    )
    in_memory = with_weights(model, None, np.array(labels), None, table)
    for batch in (data.get_single_element(), in_memory):
        np.testing.assert_equal(np.asarray(batch[2]), expected)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.costly
def test_batches_may_change_their_length_at_any_time(keras, accumulation_steps):
    def batches():
        for length in [3] * 17 + [5, 3, 4]:
            tokens = np.arange(2 * length).reshape(2, length) % 4
            yield tokens, tokens[:, ::-1]

    def trained(data):
        model = keras.Sequential([keras.Input((None,)), keras.layers.Embedding(4, 4)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        models.seeded(model).compile("sgd", loss)
        options = orbitlite.TrainerOptions(accumulation_steps=accumulation_steps)
        orbitlite.fit(model, data, verbose=0, options=options)
        return model

    spec = (tf.TensorSpec([None, None], tf.int64),) * 2
    model = trained(batches())
    models.assert_same_weights(model, trained(orbitlite.data.Batches(batches, element_spec=spec)))
    assert int(model.optimizer.iterations.numpy()) == 20 // accumulation_steps
    outputs = orbitlite.predict(model, batches())
    assert outputs.row_lengths().numpy().tolist() == [3] * 34 + [5, 5, 3, 3, 4, 4]
    np.testing.assert_allclose(outputs[35], model.get_weights()[0][[1, 2, 3, 0, 1]])


def test_nothing_that_was_read_ahead_is_lost_between_epochs(keras):
    def counting():
        return ((np.array([index]),) for index in itertools.count())

    model, seen = watching(keras)
    settings = {"epochs": 3, "steps_per_epoch": 2, "shuffle": False, "verbose": 0}
    orbitlite.fit(
        model, numbered(keras, 6), validation_data=counting(), validation_steps=3, **settings
    )
    # tf_keras starts a Sequence anew in each epoch.
    assert seen["train"] == ([0, 1] * 3 if keras is tf_keras else [*range(6)])
    assert seen["test"] == [*range(9)]


def test_steps_per_epoch_sets_the_default_batch_size_of_arrays(keras):
    model, seen = watching(keras)
    orbitlite.fit(
        model, np.arange(100), np.arange(100), steps_per_epoch=3.5, shuffle=False, verbose=0
    )
    assert seen["train"] == [0, 25, 50, 75]


def test_a_generator_that_runs_dry_ends_the_run_with_a_warning(caplog):
    model, seen = watching(keras_3)
    data = ((np.array([index]),) for index in range(5))
    history = orbitlite.fit(model, data, epochs=4, steps_per_epoch=3, verbose=0)
    assert (history.epoch, seen["train"]) == ([0, 1], [*range(5)])
    assert "gave no batch in epoch 2" in caplog.text


def test_worker_processes_load_a_sequence_in_its_order(keras):
    def item(index):
        return index + 10 * (os.getpid() != parent)

    parent, (model, seen) = os.getpid(), watching(keras)
    loading = {"workers": 2, "use_multiprocessing": True, "max_queue_size": 3}
    given, passed = ({}, loading) if keras is tf_keras else (loading, {})
    orbitlite.fit(model, numbered(keras, 6, item, **given), shuffle=False, verbose=0, **passed)
    assert seen["train"] == [*range(10, 16)]


@pytest.mark.costly
@pytest.mark.parametrize("is_function", [False, True])
def test_a_distributed_dataset_trains_as_its_batches_do_on_one_device(keras, is_function):
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    rows = tf.data.Dataset.from_tensor_slices((X[:32].astype("float32"), CLASSES[:32]))
    if is_function:
        data = strategy.distribute_datasets_from_function(lambda _: rows.batch(4))
    else:
        data = strategy.experimental_distribute_dataset(rows.batch(8))

    def build():
        with strategy.scope():
            return models.classifier(keras, metrics=None)

    def reference():
        return models.classifier(keras, metrics=None)

    settings = {"epochs": 1, "ours": {"x": data, "validation_data": data}, "reference": reference}
    both(build, x=rows.batch(8), validation_data=rows.batch(8), **settings)


def test_a_dataset_creator_gets_the_input_context_under_any_name():
    def batches(context):
        return tf.data.Dataset.range(context.num_replicas_in_sync, 4).batch(1).map(lambda i: (i,))

    model, seen = watching(tf_keras)
    creator = tf_keras.utils.experimental.DatasetCreator(batches)
    orbitlite.fit(model, creator, steps_per_epoch=3, verbose=0)
    assert seen["train"] == [1, 2, 3]


def test_an_image_flow_restarts_each_epoch_although_it_has_next():
    images = np.arange(6.0).reshape(6, 1, 1, 1)
    flows = tf_keras.preprocessing.image.ImageDataGenerator().flow
    model, seen = watching(tf_keras)
    data, held_out = (flows(images, images, 2, shuffle=False) for _ in range(2))
    orbitlite.fit(model, data, epochs=2, validation_data=held_out, shuffle=False, verbose=0)
    assert seen == {"train": [0, 2, 4] * 2, "test": [0, 2, 4] * 2}


def test_a_validation_generator_resumes_and_may_run_dry(tmp_path, caplog):
    def run(epochs, **settings):
        held_out = ((X[i : i + 5], CLASSES[i : i + 5]) for i in range(6))
        settings |= {"validation_data": held_out, "validation_steps": 2, "verbose": 0}
        model = models.classifier(keras_3, metrics=None, run_eagerly=True)
        return orbitlite.fit(model, X, CLASSES, 40, epochs, **settings).history

    run(1, model_dir=tmp_path)
    history = run(4, model_dir=tmp_path)
    assert history == run(4) and [*map(len, history.values())] == [4, 3]
    assert "validation data has run out" in caplog.text
