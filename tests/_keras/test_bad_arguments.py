"""What `orbitlite.fit` cannot honour is an error, before any step."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import TrainerOptions
from tests._keras import models, programs
from tests._keras.models import CLASSES, VALUES, WEIGHTS, X


class Batches(keras.utils.PyDataset):
    def __init__(self, count=2, **settings):
        super().__init__(**settings)
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return X, CLASSES


def dataset():
    return tf.data.Dataset.from_tensors((X, CLASSES))


def generator():
    yield X, CLASSES


def batched(x, **others):
    return {"x": x, "y": None, **others}


# Functions, so that collecting the tests makes no tensor.
CASES = {
    "`epochs` is -1": lambda: {"epochs": -1},
    "`epochs` is None": lambda: {"epochs": None},
    "`initial_epoch` is 0.5": lambda: {"initial_epoch": 0.5},
    "`batch_size` is 0": lambda: {"batch_size": 0},
    "`steps_per_epoch` is -2": lambda: {"steps_per_epoch": -2},
    "`steps_per_loop` is True": lambda: {"steps_per_loop": True},
    "`verbose` is 'loud'": lambda: {"verbose": "loud"},
    "`shuffle` is 'rows'": lambda: {"shuffle": "rows"},
    "`workers` is -1": lambda: {"workers": -1},
    "Use class numbers as its keys": lambda: {"class_weight": {"cat": 2.0}},
    "`options` is {'plan': 'graph'}": lambda: {"options": {"plan": "graph"}},
    "`strategy` is 'mirrored'": lambda: {"strategy": "mirrored"},
    "`checkpoint_every_steps` is given": lambda: {"checkpoint_every_steps": 5},
    "Pass `model_dir`": lambda: {"options": TrainerOptions(non_finite="rollback")},
    "`keep_best` is given, but there is no `validation_data`": lambda: {"keep_best": 1},
    "`best_metric` is given, but there is no `model_dir`": lambda: {
        "best_metric": "val_loss",
        "validation_split": 0.1,
    },
    "`x` is None": lambda: {"x": None},
    "the data has no `y`": lambda: {"y": None},
    "needs labels": lambda: {"y": None, "class_weight": {0: 2.0}},
    "36": lambda: {"y": CLASSES[:36]},
    "`y` is given": lambda: {"x": dataset()},
    "`sample_weight` is given": lambda: batched(Batches(), sample_weight=WEIGHTS),
    "`validation_split` is given, but the data": lambda: batched(dataset(), validation_split=0.1),
    "`steps_per_epoch` is None": lambda: batched(dataset().repeat()),
    "Pass the `tf.data.Dataset` itself": lambda: batched(dataset),
    "The data has no batch": lambda: batched(Batches(0)),
    "gave no batch in epoch 1": lambda: batched(dataset().take(0)),
    "generator, and `steps_per_epoch` is None": lambda: batched(generator(), epochs=2),
    "generator, and `validation_steps` is None": lambda: {
        "validation_data": generator(),
        "epochs": 2,
    },
    "`higher_is_better` is 'max'": lambda: {"higher_is_better": "max"},
    "`validation_split` is 1.0": lambda: {"validation_split": 1.0},
    "`validation_freq` is 0": lambda: {"validation_freq": 0, "validation_split": 0.1},
    "`validation_steps` is None": lambda: {"validation_data": dataset().repeat()},
    "`validation_data` has 4 parts": lambda: {"validation_data": (X, CLASSES, WEIGHTS, WEIGHTS)},
    "it is no callback": lambda: {"callbacks": [print]},
    "Take both from one Keras": lambda: {"callbacks": [tf_keras.callbacks.History()]},
    "a `model_dir`": lambda: {"callbacks": [orbitlite.callbacks.Resume("unused")]},
}


@pytest.fixture(scope="module")
def model():
    return models.classifier(keras)


@pytest.mark.parametrize("message", CASES)
def test_fit_refuses_a_bad_argument_by_name(model, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=re.escape(message)):
        orbitlite.fit(model, **{"x": X, "y": CLASSES, "verbose": 0, **CASES[message]()})
    np.testing.assert_equal(model.get_weights(), before)


UNUSED = {
    "own batches: `batch_size`": lambda: batched(dataset(), batch_size=8),
    "`shuffle` is not used": lambda: batched(dataset(), shuffle=True),
    "`validation_data`: `validation_split`": lambda: {
        "validation_split": 0.1,
        "validation_data": dataset(),
    },
    "`validation_steps`, `validation_freq`": lambda: {"validation_steps": 2, "validation_freq": 2},
}


@pytest.mark.parametrize("message", UNUSED)
def test_fit_warns_of_an_argument_that_keras_ignores(model, message, caplog):
    orbitlite.fit(model, **{"x": X, "y": CLASSES, "epochs": 0, "verbose": 0, **UNUSED[message]()})
    assert caplog.text.count(message) == 1


def test_fit_refuses_a_model_that_conflicts_with_its_arguments(keras):
    with pytest.raises(ValueError, match="after its `compile`"):
        orbitlite.fit(keras.Sequential([keras.layers.Dense(1)]), X, VALUES)
    eager = models.classifier(keras, run_eagerly=True)
    with pytest.raises(ValueError, match="`run_eagerly=True`"):
        orbitlite.fit(eager, X, CLASSES, options=TrainerOptions(plan="graph"))
    own = programs.own_function(keras)(eager.inputs, eager.outputs)
    own.compile("sgd", eager.loss)
    with pytest.raises(ValueError, match="overrides `make_train_function`. Refused: `options`"):
        orbitlite.fit(own, X, CLASSES, options=TrainerOptions(clip_norm=1.0))
