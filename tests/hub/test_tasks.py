"""`orbitlite.fit` and the Trainer against the own `fit` of keras-hub's tasks: `make test-hub`."""

import pytest

pytest.importorskip("keras_hub")

import keras
import numpy as np
import tensorflow as tf

import orbitlite
from tests._keras.models import assert_same_history, assert_same_weights
from tests.hub.tasks import (
    DATA,
    IMAGES,
    LABELS,
    TEXTS,
    causal_lm,
    image_classifier,
    text_classifier,
)

SETTINGS = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def compiled(task):
    task.compile(keras.optimizers.AdamW(0.01, beta_2=0.99, epsilon=1e-3))
    return task


def with_lora(task, quantized=None):
    if quantized:
        task.backbone.quantize(quantized)
    task.backbone.enable_lora(2)
    return task


def weights_of(task):
    return [weight.numpy().astype("float32") for weight in task.weights]


def both(build, *data, tolerance=2e-5, plan="auto", **settings):
    """Trains a task each way, and compares them."""
    theirs, task = build(), build()
    first, settings = weights_of(task), {**SETTINGS, **settings}
    expected = theirs.fit(*data, **settings)
    history = orbitlite.fit(task, *data, **settings, options=orbitlite.TrainerOptions(plan=plan))
    assert_same_history(history, expected, tolerance)
    for ours, other in zip(weights_of(task), weights_of(theirs), strict=True):
        np.testing.assert_allclose(ours, other, rtol=tolerance, atol=tolerance)
    moved = (np.abs(a - b).max() for a, b in zip(weights_of(task), first, strict=True))
    assert max(moved) > 5 * tolerance


@pytest.mark.parametrize("make", DATA)
def test_fit_matches_keras_on_raw_inputs_and_validation_data(make):
    both(lambda: compiled(make()), *DATA[make], validation_data=DATA[make])


@pytest.mark.parametrize("make", DATA)
def test_predict_matches_keras(make):
    task, x = make(), DATA[make][0]
    np.testing.assert_allclose(orbitlite.predict(task, x), task.predict(x, verbose=0), atol=1e-5)


def test_fit_matches_keras_with_class_weights_and_a_split():
    weights = {0: 3.0, 1: 1.0, 2: 0.5}
    settings = {"class_weight": weights, "validation_split": 0.25}
    both(lambda: compiled(text_classifier()), np.array(TEXTS), LABELS, **settings)


def test_fit_matches_keras_on_a_dataset_of_raw_inputs():
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(8)
    both(lambda: compiled(image_classifier()), data, batch_size=None, validation_data=data)


def test_fit_matches_keras_on_a_grain_dataset_of_text():
    grain = pytest.importorskip("grain")
    data = grain.MapDataset.source([*zip(TEXTS, LABELS, strict=True)]).batch(8)

    def build():
        task = compiled(text_classifier())
        task.preprocessor(TEXTS)  # Or the threads of the task's own `fit` race to build it.
        return task

    both(build, data, batch_size=None, validation_data=data)


def test_fit_matches_keras_on_dict_inputs_with_padding_and_no_preprocessor():
    def build():
        task = compiled(causal_lm())
        task.preprocessor = None
        return task

    x, y, weights = causal_lm().preprocessor(TEXTS)
    assert not np.all(weights)
    both(build, x, y, sample_weight=weights)


def test_fit_takes_tokens_for_a_task_that_has_kept_its_preprocessor():
    raw, ready = compiled(causal_lm()), compiled(causal_lm())
    x, y, weights = raw.preprocessor(TEXTS)
    orbitlite.fit(raw, TEXTS, **SETTINGS)
    orbitlite.fit(ready, x, y, sample_weight=weights, **SETTINGS)
    assert_same_weights(ready, raw)


@pytest.mark.parametrize(
    ("quantized", "plan"), [(None, "auto"), ("int8", "xla_step"), ("int4", "auto")]
)
def test_fit_matches_keras_with_lora_that_is_enabled_after_compile(quantized, plan):
    both(lambda: with_lora(compiled(causal_lm()), quantized), TEXTS, plan=plan)


def test_fit_matches_keras_with_a_backbone_that_is_frozen_after_compile():
    def build():
        task = compiled(image_classifier())
        task.backbone.trainable = False
        return task

    both(build, IMAGES, LABELS)


def test_fit_matches_keras_in_float8():
    def build():
        task = causal_lm()
        task.backbone.quantize("float8")
        return compiled(task)

    both(build, TEXTS)


@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_fit_matches_keras_in_half_precision(dtype):
    both(lambda: compiled(causal_lm(dtype)), TEXTS, tolerance=2e-3, plan="graph")


def test_fit_matches_keras_on_bfloat16_weights():
    def build():  # Keras would round the state of any other optimizer to bfloat16.
        (task := causal_lm("bfloat16")).compile(keras.optimizers.SGD(0.125))
        return task

    both(build, TEXTS, tolerance=4e-3, plan="graph")


def test_quantized_lora_on_two_replicas_matches_one_device():
    theirs = compiled(with_lora(causal_lm(), "int8"))
    with orbitlite.distribute.get_strategy("mirrored", num_cpus=2).scope():
        task = compiled(with_lora(causal_lm(), "int8"))
    assert_same_history(orbitlite.fit(task, TEXTS, **SETTINGS), theirs.fit(TEXTS, **SETTINGS))
    assert_same_weights(task, theirs)


def test_a_shuffled_run_with_dropout_resumes_to_the_same_bits(tmp_path):
    def train(epochs, model_dir=None):
        task = compiled(with_lora(text_classifier("mixed_bfloat16", dropout=0.2), "int8"))
        settings = {**SETTINGS, "epochs": epochs, "shuffle": True, "steps_per_epoch": 2}
        options = orbitlite.TrainerOptions(plan="graph")
        orbitlite.fit(task, TEXTS, LABELS, **settings, options=options, model_dir=model_dir)
        return task

    train(1, tmp_path)
    assert_same_weights(train(3, tmp_path), train(3), tolerance=0)


@pytest.mark.parametrize("is_raw", [True, False])
def test_the_trainer_gives_the_same_weights_on_text_and_on_tokens(is_raw):
    theirs, task = (compiled(with_lora(causal_lm(), "int8")) for _ in range(2))
    theirs.fit(TEXTS, **{**SETTINGS, "epochs": 1})
    data = orbitlite.data.ArraySource(
        np.array(TEXTS) if is_raw else task.preprocess_samples(TEXTS), 8
    )
    orbitlite.Trainer(task, task.optimizer, task.loss, data).train(3)
    assert_same_weights(task, theirs)


class OwnTrainer(orbitlite.Trainer):
    pass


class OwnEvaluator(orbitlite.Evaluator):
    pass


@pytest.mark.parametrize("make", [text_classifier, image_classifier])
def test_a_subclassed_trainer_and_evaluator_preprocess_as_the_task_does(make):
    theirs, task = compiled(make()), compiled(make())
    data = orbitlite.data.ArraySource((np.array(DATA[make][0]), LABELS), 8)
    expected = theirs.evaluate(*DATA[make], verbose=0)[0]
    loss = OwnEvaluator(task, task.loss, data).evaluate()["loss"]
    assert loss == pytest.approx(expected, rel=1e-4)
    theirs.fit(*DATA[make], **{**SETTINGS, "epochs": 1})
    OwnTrainer(task, task.optimizer, task.loss, data).train(3)
    assert_same_weights(task, theirs)


def test_images_that_the_program_has_preprocessed_are_not_scaled_again():
    task = compiled(image_classifier())
    expected = task.evaluate(IMAGES, LABELS, verbose=0)[0]
    raw = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(8)
    for data in raw, raw.map(task.preprocess_samples), raw.map(lambda *b: task.preprocessor(*b)):
        loss = orbitlite.Evaluator(task, task.loss, data).evaluate()["loss"]
        assert loss == pytest.approx(expected, rel=1e-4)


def test_predict_gives_float32_under_mixed_bfloat16():
    assert orbitlite.predict(text_classifier("mixed_bfloat16"), TEXTS).dtype == np.float32


@pytest.mark.parametrize("make", [causal_lm, text_classifier])
def test_a_tokenizer_with_its_tokens_in_another_order_stops_a_resume(make, tmp_path):
    with orbitlite.CheckpointManager(tmp_path, {"model": make()}) as manager:
        manager.save()
    tokenizer = (task := make()).preprocessor.tokenizer
    orbitlite.CheckpointManager(tmp_path, {"model": task}, read_only=True).restore_or_initialize()
    tokens = tokenizer.get_vocabulary()
    tokens = [{"b": "c", "c": "b"}.get(token, token) for token in tokens]
    if make is causal_lm:
        tokenizer.set_vocabulary_and_merges({t: i for i, t in enumerate(tokens)}, ["Ġ a"])
    else:
        tokenizer.set_vocabulary(tokens)
    manager = orbitlite.CheckpointManager(tmp_path, {"model": task}, read_only=True)
    with pytest.raises(orbitlite.CheckpointError, match=type(tokenizer).__name__):
        manager.restore_or_initialize()
