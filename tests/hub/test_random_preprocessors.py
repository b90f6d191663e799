"""keras-hub's random preprocessors draw the same after a resume: `make test-hub`."""

import pytest

pytest.importorskip("keras_hub")

import random
import shutil

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import orbitlite
from tests._keras.models import assert_same_weights
from tests.hub.tasks import IMAGES, LABELS, TEXTS, image_classifier, text_classifier


def masked_lm():
    classifier = text_classifier()
    tokenizer = classifier.preprocessor.tokenizer
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(
        tokenizer, 12, mask_selection_rate=0.5, mask_selection_length=4
    )
    return keras_hub.models.BertMaskedLM(classifier.backbone, preprocessor)


def augmented_classifier():
    task = image_classifier()
    convert, rotate = task.preprocessor, keras.layers.RandomRotation(0.3)
    vars(task)["preprocess_samples"] = lambda x, y, *_: convert(rotate(x, training=True), y)
    return task


CASES = {
    "text_arrays": (masked_lm, lambda: orbitlite.data.ArraySource(np.array(TEXTS), 8)),
    "text_lists": (masked_lm, lambda: orbitlite.data.Batches([TEXTS[:8], TEXTS[8:16], TEXTS[16:]])),
    "image_dataset": (
        augmented_classifier,
        lambda: tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(22).batch(8),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_random_preprocessor_resumes_to_the_same_bits(name, tmp_path):
    make, data = CASES[name]

    def train(folder, steps):
        task = make()
        task.compile(keras.optimizers.SGD(0.1))
        random.seed()  # As in a new process of a program that sets no seed.
        tf.random.set_seed(None)
        options = orbitlite.TrainerOptions(plan="graph")
        trainer = orbitlite.Trainer(task, task.optimizer, task.loss, data(), options=options)
        with orbitlite.CheckpointManager(tmp_path / folder, trainer) as manager:
            manager.restore_or_initialize()
            while trainer.global_step < steps:
                trainer.train(1)
            manager.save()
        return task

    train("stopped", 1)
    shutil.copytree(tmp_path / "stopped", tmp_path / "unbroken")
    train("stopped", 4)
    assert_same_weights(train("stopped", 7), train("unbroken", 7), tolerance=0)
