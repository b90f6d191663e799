"""A new kind of source needs one class and one entry in `KINDS`, and then works everywhere."""

import dataclasses

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import strategies as st

import orbitlite
from orbitlite._input import kinds
from orbitlite._input.source import SeekableSource
from orbitlite.data import ArraySource
from tests._keras import models
from tests._keras.models import CLASSES, X

ROWS, BATCH = 24, 8
ARRAYS = X[:ROWS].astype("float32"), CLASSES[:ROWS]


@dataclasses.dataclass
class Rotating:
    """What a user would pass: arrays whose each pass starts one row later than the last."""

    arrays: tuple


class RotatingSource(SeekableSource):
    identity = "rotating arrays"
    length = ROWS // BATCH

    @classmethod
    def accepts(cls, data, options):
        return isinstance(data, Rotating)

    def batches_from(self, start, shard):
        rows = tf.data.Dataset.from_tensor_slices(rotated(start["pass"], self.data.arrays))
        return rows.batch(BATCH).skip(start["batches"])


def rotated(passes, arrays=ARRAYS):
    return tuple(np.roll(array, -passes, axis=0) for array in arrays)


def two_passes():
    rows = tuple(map(np.concatenate, zip(rotated(0), rotated(1), strict=True)))
    return tf.data.Dataset.from_tensor_slices(rows).batch(BATCH)


@pytest.fixture(autouse=True, scope="module")
def listed():
    kinds.KINDS.insert(0, RotatingSource)
    yield
    kinds.KINDS.remove(RotatingSource)


def test_a_new_kind_of_source_trains_resumes_and_evaluates(tmp_path):
    def trainer_of(data):
        model = models.classifier(tf_keras, metrics=None)
        loss, options = tf_keras.losses.get(model.loss), orbitlite.TrainerOptions(plan="graph")
        return orbitlite.Trainer(model, tf_keras.optimizers.SGD(), loss, data, options=options)

    (expected := trainer_of(two_passes())).train(6)
    for loops in ([-1, 1], [2]):  # The second run resumes within the second pass.
        trainer = trainer_of(Rotating(ARRAYS))
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            manager.restore_or_initialize()
            for steps in loops:
                trainer.train(steps)
            manager.save()
    models.assert_same_weights(trainer.model, expected.model, 0)
    loss = tf_keras.losses.get(trainer.model.loss)
    ours, theirs = (
        orbitlite.Evaluator(trainer.model, loss, data).evaluate()
        for data in (Rotating(ARRAYS), ArraySource(ARRAYS, BATCH))
    )
    assert ours == theirs


def test_a_new_kind_of_source_fits_with_class_weights_and_predicts():
    model, expected = (models.classifier(tf_keras, metrics=None) for _ in range(2))
    settings = {"class_weight": {0: 1.0, 1: 2.0, 2: 0.5}, "verbose": 0}
    orbitlite.fit(model, Rotating(ARRAYS), epochs=2, **settings)
    orbitlite.fit(expected, two_passes(), **settings)
    models.assert_same_weights(model, expected, 0)
    np.testing.assert_allclose(
        orbitlite.predict(model, Rotating(ARRAYS)), model(ARRAYS[0]), atol=1e-6
    )


class Collector(orbitlite.StandardTrainer):
    def __init__(self, data):
        super().__init__(data, orbitlite.StandardTrainerOptions(False, False))
        self.seen = []

    def train_step(self, iterator):
        self.seen.append(next(tf.nest.flatten(iterator)[0])[0].numpy().tolist())


def test_setting_train_dataset_again_restarts_an_array_source():
    trainer = Collector(data := ArraySource(ARRAYS, BATCH))
    for _ in range(2):
        trainer.train(1)
        trainer.train_dataset = [data]
    assert trainer.seen == [ARRAYS[0][:BATCH].tolist()] * 2


@hypothesis.settings(max_examples=6, deadline=None, derandomize=True)
@hypothesis.given(st.lists(st.integers(1, 4), max_size=3), st.booleans())
@hypothesis.example([3], False)
@hypothesis.example([4], True)
def test_a_standard_trainer_resumes_a_seekable_source_after_any_loops(loops, is_new_kind):
    def collector():
        trainer = Collector(
            Rotating(ARRAYS) if is_new_kind else ArraySource(ARRAYS, BATCH, shuffle=True)
        )
        return trainer, trainer.checkpointed_input()

    (unbroken, position), (resumed, restored) = collector(), collector()
    for steps in loops:
        unbroken.train(steps)
    restored.set_state(position.get_state())
    unbroken.seen.clear()
    for trainer in (unbroken, resumed):
        trainer.train(4), trainer.train(2)
    assert len(resumed.seen) >= 2 and resumed.seen == unbroken.seen
