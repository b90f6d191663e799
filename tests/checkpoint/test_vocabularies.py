"""A vocabulary that has changed stops a resume, wherever the program keeps it."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.checkpoint import _vocabularies

WORDS, SWAPPED = ["a", "a", "a", "b", "b", "c"], ["b", "b", "b", "a", "a", "c"]


def adapted(layer, values):
    layer.adapt(np.array(values) if isinstance(values[0], float | int) else tf.constant(values))
    return layer


def numbers(words):
    return [ord(word) * (i + 1) % 7 for i, word in enumerate(words)]


def table(words):
    keys = [*dict.fromkeys(words)]
    return tf.lookup.KeyValueTensorInitializer(keys, tf.range(len(keys), dtype=tf.int64))


def feature_space(keras, words):
    space = keras.utils.FeatureSpace({"word": "string_categorical"})
    space.adapt(tf.data.Dataset.from_tensor_slices({"word": words}).batch(6))
    if keras.__name__ == "keras":
        return space
    return keras.Model(space.get_inputs(), space.get_encoded_features())  # No model can hold one.


HOLDERS = {
    "StringLookup": lambda k, words: adapted(k.layers.StringLookup(), words),
    "IntegerLookup": lambda k, words: k.layers.IntegerLookup(vocabulary=[*map(ord, words[::3])]),
    "TextVectorization": lambda k, words: k.layers.TextVectorization(vocabulary=words[::3]),
    "Discretization": lambda k, words: k.layers.Discretization(sorted(numbers(words))[::2]),
    "word_preprocessor": feature_space,
    "table `part`": lambda k, words: tf.lookup.StaticHashTable(table(words), -1),
    "lookup table `part`": lambda k, words: [tf.lookup.StaticVocabularyTable(table(words), 1)],
}


def manager_of(folder, part, weight=0.0):
    model = tf.Module()
    model.part, model.weight = part, tf.Variable(weight)
    return orbitlite.CheckpointManager(folder, {"model": model}), model


@pytest.mark.parametrize("name", HOLDERS)
def test_a_changed_vocabulary_stops_a_resume_and_an_equal_one_does_not(keras, tmp_path, name):
    with manager_of(tmp_path, HOLDERS[name](keras, WORDS), 1.0)[0] as manager:
        manager.save()
    manager, model = manager_of(tmp_path, HOLDERS[name](keras, SWAPPED))
    with manager, pytest.raises(orbitlite.CheckpointError, match=f"vocabulary.*{name}.*warm_start"):
        manager.restore_or_initialize()
    assert model.weight == 0
    manager, model = manager_of(tmp_path, HOLDERS[name](keras, WORDS))
    with manager:
        manager.restore_or_initialize()
    assert model.weight == 1


@pytest.mark.parametrize("kind", ["Normalization", "idf"])
def test_statistics_that_were_adapted_again_are_restored_or_stop_the_resume(keras, tmp_path, kind):
    def layer(scale):
        if kind == "Normalization":
            return adapted(keras.layers.Normalization(axis=None), [1.0, 3.0 * scale])
        settings = {"vocabulary": ["a", "b"], "idf_weights": [1.0, scale], "output_mode": "tf_idf"}
        return keras.layers.StringLookup(**settings)

    x, first, second = tf.constant([2.5] if kind == "Normalization" else ["b"]), layer(1), layer(2)
    with manager_of(tmp_path, first)[0] as manager:
        manager.save()
    with manager_of(tmp_path, second)[0] as manager:
        try:
            manager.restore_or_initialize()
        except _vocabularies.VocabularyChanged:
            assert kind == "idf"
        else:
            np.testing.assert_array_equal(second(x), first(x))


@pytest.mark.parametrize("names", [[None] * 12, [f"feature_{i}" for i in range(12)]])
def test_layers_that_swap_their_vocabularies_stop_a_resume(keras, names):
    def vocabularies(order):
        words = keras.Input((), dtype="string")
        layers = [
            keras.layers.StringLookup(vocabulary=[str(i)], name=name)
            for i, name in zip(order, names, strict=True)
        ]
        return _vocabularies.Vocabularies([keras.Model(words, [each(words) for each in layers])])

    saved = vocabularies(range(12)).records()
    vocabularies(range(12)).check("run", saved)
    with pytest.raises(orbitlite.CheckpointError, match="StringLookup .* has other entries"):
        vocabularies([1, 0, *range(2, 12)]).check("run", saved)


def test_a_pipeline_may_look_up_in_any_order_but_not_swap_tables_or_change_bins(keras):
    def vocabularies(order="ab", words="ab", edge=0.1):
        layers = {
            name: keras.layers.StringLookup(vocabulary=[word], name=name)
            for name, word in zip("ab", words, strict=True)
        }
        unnamed = {name: keras.layers.StringLookup(vocabulary=[name * 2]) for name in order}
        bins = keras.layers.Discretization([edge])
        data = tf.data.Dataset.from_tensors(("a", [1.0])).map(
            lambda word, x: ({n: (layers[n](word), unnamed[n](word)) for n in order}, bins(x))
        )
        return _vocabularies.Vocabularies([], lambda: [data])

    saved = vocabularies().records()
    vocabularies(order="ba").check("run", saved)
    for change in ({"words": "ba"}, {"edge": 0.2}):
        with pytest.raises(orbitlite.CheckpointError, match="in the input pipeline has other"):
            vocabularies(**change).check("run", saved)


@pytest.mark.thorough
def test_layers_that_adapt_to_shuffled_data_at_each_start_resume_exactly(keras, tmp_path):
    x = np.random.default_rng(0).normal(size=(512, 1)).astype("float32")
    ids = (np.arange(512) % 8)[:, None]  # All are equally frequent.

    def run(folder, order, epochs, rows=slice(None)):
        def shuffled(values):
            return tf.data.Dataset.from_tensor_slices(values).shuffle(512, seed=order).batch(16)

        bins = keras.layers.Discretization(num_bins=16, epsilon=0.1)
        lookup = keras.layers.IntegerLookup()
        bins.adapt(shuffled(x)), lookup.adapt(shuffled(ids))
        run.bins = bins.bin_boundaries
        inputs = keras.Input((1,)), keras.Input((1,), dtype="int64")
        table = keras.layers.Embedding(16, 1, embeddings_initializer="zeros")
        model = keras.Model(inputs, table(bins(inputs[0])) + table(lookup(inputs[1])))
        model.compile("sgd", "mse")
        options = orbitlite.TrainerOptions(plan="graph", seed=0)
        settings = {"epochs": epochs, "model_dir": tmp_path / folder, "options": options}
        orbitlite.fit(model, (x[rows], ids[rows]), x[rows, None], **settings, verbose=0)
        return table.get_weights()[0].tolist()

    run("broken", 1, 1)
    first = run.bins
    assert run("broken", 2, 2) != run("other", 2, 2) and run.bins != first
    assert run("broken", 2, 2) == run("unbroken", 1, 2)
    assert run("broken", 3, 1, slice(256)) == run("unbroken", 1, 1, slice(256))


def test_a_vocabulary_is_hashed_again_only_when_it_is_replaced(keras, tmp_path, monkeypatch):
    hashed, size_and_hash = [], _vocabularies._size_and_hash
    monkeypatch.setattr(
        _vocabularies, "_size_and_hash", lambda v: hashed.append(v) or size_and_hash(v)
    )
    with manager_of(tmp_path, lookup := keras.layers.StringLookup(vocabulary=["a"]))[0] as manager:
        manager.save(), manager.save()
        assert len(hashed) == 1
        lookup.set_vocabulary(["b"])
        manager.save()
    assert len(hashed) == 2


def test_a_pipelines_static_tables_are_found_in_nested_functions_but_no_mutable_one():
    static = tf.lookup.StaticHashTable(table(WORDS), -1)
    cache = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    look_up = tf.function(lambda word: cache.lookup(word) + static.lookup(word))
    rows = tf.data.Dataset.from_tensor_slices(WORDS)
    nested = rows.interleave(lambda word: tf.data.Dataset.from_tensors(word).map(look_up))
    assert [each.size for each in _vocabularies.Vocabularies([], lambda: [nested]).records()] == [3]


@pytest.mark.costly
def test_a_lookup_in_the_pipeline_stops_the_next_day_even_with_restart_input(keras, tmp_path):
    def day(words, examples):
        lookup = keras.layers.StringLookup(vocabulary=[*dict.fromkeys(words)], name="city")
        data = tf.data.Dataset.from_tensor_slices(examples).map(lambda w: (lookup(w), [1.0]))
        model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(4, 1)])
        model.compile("sgd", "mse", run_eagerly=True)
        orbitlite.fit(model, data.batch(2), model_dir=tmp_path, restart_input=True, verbose=0)

    day(WORDS, ["a", "b"])
    for examples in (["a", "b"], ["c", "b", "a"]):
        with pytest.raises(orbitlite.CheckpointError, match=r"vocabulary.*in the input pipeline"):
            day(SWAPPED, examples)
