"""Models that preprocess in their own `fit`. `tests/hub` has keras-hub's, and this a stand-in."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests._keras import models

WORDS = ["a" * (1 + n % 5) + "é" * (n % 3) for n in range(21)]
SETTINGS = {"epochs": 2, "verbose": 0, "shuffle": False}


def in_graph(words):
    sizes = [tf.strings.length(words, unit) for unit in ("BYTE", "UTF8_CHAR")]
    return {"sizes": tf.cast(tf.stack(sizes, 1), tf.float32)}, sizes[0] % 3


def in_python(words):
    sizes = np.array([[len(word.encode()), len(word)] for word in words[:]])
    return {"sizes": sizes.astype("float32")}, sizes[:, 0] % 3


class Task(keras.Model):
    """Makes its inputs and its labels from words, and compiles itself."""

    def __init__(self, preprocessor):
        sizes = keras.Input((2,), name="sizes")
        super().__init__({"sizes": sizes}, keras.layers.Dense(3)(keras.layers.Dense(4)(sizes)))
        self.preprocessor = preprocessor
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(keras.optimizers.SGD(0.05), loss)
        models.seeded(self)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor(x)

    def fit(self, words, **settings):
        return super().fit(*self.preprocess_samples(words), **settings)


@pytest.mark.parametrize("preprocessor", [in_graph, in_python])
def test_fit_on_raw_text_with_a_layer_frozen_after_compile_matches_keras(preprocessor):
    theirs, task = Task(preprocessor), Task(preprocessor)
    theirs.layers[1].trainable = task.layers[1].trainable = False
    weights = {0: 2.0, 1: 1.0, 2: 0.5}
    settings = {**SETTINGS, "batch_size": 4, "validation_split": 0.3, "class_weight": weights}
    expected = theirs.fit(WORDS, **settings)
    models.assert_same_history(orbitlite.fit(task, WORDS, **settings), expected)
    models.assert_same_weights(task, theirs)


def test_batches_are_preprocessed_unless_they_have_the_inputs_already():
    words = tf.data.Dataset.from_tensor_slices(WORDS).batch(8)
    lists = orbitlite.data.Batches([WORDS[start : start + 8] for start in (0, 8, 16)])
    ready = Task(in_graph)
    orbitlite.fit(ready, words.map(in_graph), **SETTINGS)
    for task, data in (Task(in_graph), words), (Task(in_python), lists):
        orbitlite.fit(task, data, **SETTINGS)
        models.assert_same_weights(task, ready)
    with pytest.raises(ValueError, match="`preprocessor` fails on the data.*tensorflow-text"):
        orbitlite.fit(Task(in_python), words, **SETTINGS)


def test_predict_preprocesses_arrays_and_python_batches():
    task = Task(in_python)
    expected = task(in_python(WORDS)[0])
    for words in WORDS, iter([WORDS[:8], WORDS[8:]]):
        np.testing.assert_allclose(orbitlite.predict(task, words), expected, atol=1e-5)


@pytest.mark.parametrize(
    "data",
    [
        lambda: orbitlite.data.ArraySource(np.array(WORDS), 21),
        lambda: orbitlite.data.Batches([WORDS]),
        lambda: orbitlite.data.Batches([in_python(WORDS)]),
    ],
)
def test_a_trainer_and_an_evaluator_preprocess_text(data):
    theirs, task = Task(in_python), Task(in_python)
    (loss,) = theirs.fit(WORDS, batch_size=21, verbose=0).history["loss"]
    assert orbitlite.Evaluator(task, task.loss, data()).evaluate(-1)["loss"] == pytest.approx(loss)
    orbitlite.Trainer(task, task.optimizer, task.loss, data()).train(1)
    models.assert_same_weights(task, theirs)
