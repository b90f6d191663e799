"""One rule for a task's preprocessor, through every door. `tests/hub` has keras-hub's own tasks."""

import random
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._input.arrays.source import InMemorySource
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite.data import ArraySource, Batches
from tests._keras import models
from tests._keras import test_preprocessing as text

_random = np.random.default_rng(0)
PIXELS = _random.integers(0, 256, (6, 4)).astype("float32")
LABELS = _random.integers(0, 3, 6)


class ImageTask(keras.Model):
    """Scales its pixels in its own `fit`, as keras-hub's image classifiers do."""

    def __init__(self):
        pixels = keras.Input((4,))
        super().__init__(pixels, keras.layers.Dense(3)(pixels))
        vars(self)["preprocessor"] = keras.layers.Rescaling(1 / 255)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compile(keras.optimizers.SGD(0.5), loss)
        models.seeded(self)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return keras.utils.pack_x_y_sample_weight(self.preprocessor(x), y, sample_weight)

    def fit(self, x, y, **settings):
        return super().fit(*self.preprocess_samples(x, y), **settings)


class OwnTrainer(orbitlite.Trainer):
    pass


class OwnEvaluator(orbitlite.Evaluator):
    def compute_loss(self, batch, training):
        return super().compute_loss(batch, training)


def raw():
    return tf.data.Dataset.from_tensors((PIXELS, LABELS))


DATA = {
    "arrays": lambda task: ArraySource((PIXELS, LABELS), 6),
    "dataset": lambda task: raw(),
    "list": lambda task: [(PIXELS, LABELS)],
    "batches": lambda task: Batches([PIXELS], lambda pixels: (pixels, LABELS)),
    "function": lambda task: lambda input_context: raw(),
    "generator_function": lambda task: lambda: iter([(PIXELS, LABELS)]),
    "mapped": lambda task: raw().map(task.preprocess_samples).prefetch(1),
    "mapped_by_hand": lambda task: raw().map(lambda x, y: (task.preprocessor(x), y)),
}


@pytest.fixture(scope="module")
def expected():
    task = ImageTask()
    return task, task.fit(PIXELS, LABELS, epochs=2, verbose=0).history["loss"]


@pytest.mark.parametrize("kind", DATA)
def test_images_are_preprocessed_once_for_any_kind_of_data(kind, expected):
    task, (theirs, losses) = ImageTask(), expected
    evaluator = orbitlite.Evaluator(task, task.loss, DATA[kind](task))
    trainer = orbitlite.Trainer(task, task.optimizer, task.loss, DATA[kind](task))
    for loss in losses:
        assert evaluator.evaluate()["loss"] == pytest.approx(loss, rel=1e-5)
        while not trainer.train(1):  # The loop that finds the end of a pass takes no step.
            pass
    models.assert_same_weights(task, theirs)


def test_predict_does_not_scale_a_mapped_dataset_twice():
    task = ImageTask()
    for kind in ("dataset", "mapped"):
        outputs = orbitlite.predict(task, DATA[kind](task))
        np.testing.assert_allclose(outputs, task(PIXELS / 255), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "arrays"),
    [(ImageTask, (PIXELS, LABELS)), (lambda: text.Task(text.in_python), (np.array(text.WORDS),))],
)
def test_subclasses_of_trainer_and_evaluator_apply_the_preprocessor(make, arrays):
    theirs, task = make(), make()
    (loss,) = theirs.fit(*arrays, verbose=0).history["loss"]
    data = ArraySource(arrays, 32)
    assert OwnEvaluator(task, task.loss, data).evaluate()["loss"] == pytest.approx(loss, rel=1e-5)
    OwnTrainer(task, task.optimizer, task.loss, data).train(1)
    models.assert_same_weights(task, theirs)


def test_a_step_that_would_preprocess_again_is_refused():
    class Twice:
        def compute_loss(self, batch, training):
            return super().compute_loss(self.model.preprocess_samples(*batch), training)

    task, message = ImageTask(), "calls the model's `preprocessor`.* Drop that call"
    with pytest.raises(ValueError, match=message):
        type("T", (Twice, orbitlite.Trainer), {})(task, task.optimizer, task.loss, raw()).train(1)
    with pytest.raises(ValueError, match=message):
        type("E", (Twice, orbitlite.Evaluator), {})(task, task.loss, raw()).evaluate()


class NoisyTask(ImageTask):
    """Adds noise from each kind of generator to its pixels, in a graph or in Python."""

    def __init__(self, in_python):
        super().__init__()
        vars(self).update(noise=keras.layers.GaussianNoise(0.5), in_python=in_python)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        x = np.array(x, "float32") * random.random() if self.in_python else x
        return self.noise(self.preprocessor(x), training=True) + tf.random.normal([4]), y


NOISY = {
    "arrays": lambda: ArraySource((PIXELS, LABELS), 2),
    "endless": lambda: ArraySource((PIXELS, LABELS), 4, shuffle=True, repeat=True),
    "dataset": lambda: raw().unbatch().batch(2),
    "captured": lambda: (lambda rows: raw().flat_map(lambda *_: rows).batch(2))(
        raw().unbatch().shuffle(6)
    ),
    "list": lambda: [(PIXELS[start::3], LABELS[start::3]) for start in range(3)],
}


@pytest.mark.parametrize(
    ("kind", "in_python"),
    [
        ("arrays", True),
        ("dataset", False),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [("endless", False), ("captured", False), ("list", True)]
        ),
    ],
)
def test_a_random_preprocessor_resumes_exactly(kind, in_python, tmp_path, unseeded):
    def train(folder, steps):
        task = NoisyTask(in_python)
        trainer = orbitlite.Trainer(task, task.optimizer, task.loss, NOISY[kind]())
        with orbitlite.CheckpointManager(tmp_path / folder, trainer) as manager:
            manager.restore_or_initialize()
            while trainer.global_step < steps:
                trainer.train(1)
            manager.save()
        return task

    train("stopped", 1)
    shutil.copytree(tmp_path / "stopped", tmp_path / "unbroken")
    train("stopped", 5)
    models.assert_same_weights(train("stopped", 8), train("unbroken", 8), tolerance=0)


def test_a_random_preprocessor_draws_anew_for_each_batch_and_epoch():
    source = InMemorySource(ArraySource((PIXELS * 0, LABELS), 4), ReadOptions())
    source.add_preprocessor(NoisyTask(in_python=False))
    noise = []
    for _ in range(2):
        noise += [float(x[0, 0]) for x, _ in source.open(None, tf.distribute.InputContext())]
        source.next_pass(PassProgress(batches=2, has_ended=True))
    assert len(set(noise)) == 4
