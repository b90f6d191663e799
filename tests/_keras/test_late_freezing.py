"""A layer that is frozen or unfrozen after `compile` trains as in `model.fit` of the same Keras."""

import signal

import keras as keras_3
import numpy as np
import pytest

import orbitlite
from tests._keras import models
from tests._keras.models import CLASSES, X

QUIET = {"batch_size": 37, "verbose": 0, "shuffle": False}
pytestmark = pytest.mark.filterwarnings("ignore:A layer's `trainable` state has changed")


def flip(model):
    for layer in model.layers:
        layer.trainable = not layer.trainable


def half_frozen(keras, **settings):
    model = models.classifier(keras)
    model.layers[0].trainable = False
    model.compile(keras.optimizers.Adam(0.02), model.loss, **settings)
    return model


def flipping(keras, model, hook, epoch=0, then=lambda: None):
    def act(number=0, logs=None):
        if hook == "on_train_begin" or number == epoch:
            flip(model)
            then()

    return keras.callbacks.LambdaCallback(**{hook: act})


def before_the_first_fit(keras, model, fit):
    flip(model)
    fit(model, X, CLASSES, **QUIET)


def between_two_fits(keras, model, fit):
    fit(model, X, CLASSES, **QUIET)
    before_the_first_fit(keras, model, fit)


def after_a_second_compile(keras, model, fit):
    fit(model, X, CLASSES, **QUIET)
    model.compile("sgd", model.loss)
    before_the_first_fit(keras, model, fit)


def in_a_hook_before_the_first_step(keras, model, fit):
    fit(model, X, CLASSES, callbacks=[flipping(keras, model, "on_epoch_begin")], **QUIET)


def in_a_later_hook_that_evaluates(keras, model, fit):
    hook = flipping(keras, model, "on_epoch_begin", 1, lambda: model.evaluate(X, CLASSES))
    fit(model, X, CLASSES, epochs=2, callbacks=[hook], **QUIET)


def assert_as_in_keras(keras, script):
    model, expected = half_frozen(keras), half_frozen(keras)
    script(keras, expected, keras.Model.fit)
    script(keras, model, orbitlite.fit)
    models.assert_same_weights(model, expected)
    return model


def test_freezing_before_the_first_fit_counts_only_in_keras_3(keras):
    model = assert_as_in_keras(keras, before_the_first_fit)
    moved = map(np.array_equal, model.get_weights(), half_frozen(keras).get_weights())
    assert [not is_same for is_same in moved][::2] == [keras is keras_3, keras is not keras_3]
    assert [layer.trainable for layer in model.layers] == [True, False]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(between_two_fits, marks=pytest.mark.thorough),
        pytest.param(after_a_second_compile, marks=pytest.mark.thorough),
        in_a_hook_before_the_first_step,
        pytest.param(in_a_later_hook_that_evaluates, marks=pytest.mark.thorough),
    ],
)
def test_freezing_at_other_times_counts_as_in_model_fit(keras, script, caplog):
    assert_as_in_keras(keras, script)
    is_told = "call `compile` again" in caplog.text
    assert is_told == (keras is keras_3 and script is between_two_fits)


def test_a_model_that_is_frozen_whole_trains_as_it_was_compiled(keras):
    model, expected = half_frozen(keras, run_eagerly=True), half_frozen(keras, run_eagerly=True)
    model.trainable = False
    orbitlite.fit(model, X, CLASSES, **QUIET)
    expected.fit(X, CLASSES, **QUIET)
    models.assert_same_weights(model, expected)
    assert not model.trainable_weights


@pytest.mark.thorough
@pytest.mark.parametrize("hook, epoch", [("on_train_begin", 0), ("on_epoch_begin", 2)])
def test_freezing_in_a_callback_has_the_same_effect_after_a_restart(hook, epoch, tmp_path):
    def run(signal_in=None, **settings):
        def end(number, logs):
            if number == signal_in:
                signal.raise_signal(signal.SIGTERM)

        model, ending = half_frozen(keras_3), keras_3.callbacks.LambdaCallback(on_epoch_end=end)
        callbacks = [flipping(keras_3, model, hook, epoch), ending]
        orbitlite.fit(model, X, CLASSES, epochs=3, callbacks=callbacks, **QUIET, **settings)
        return model

    with pytest.raises(orbitlite.Preempted):
        run(signal_in=1, model_dir=tmp_path)
    models.assert_same_weights(run(model_dir=tmp_path), run(), 0)
