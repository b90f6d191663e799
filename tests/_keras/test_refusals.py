"""What `fit` refuses beside a model's own step, and updates that are not finite."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests._keras import programs
from tests.accelerators import stand_ins
from tests.checkpoint.test_format_2 import X
from tests.checkpoint.test_manager import values


def with_own_step(loss="mse", kind=None):
    inputs = keras.Input((4,))
    model = (kind or programs.own_step(keras))(inputs, keras.layers.Dense(4)(inputs))
    model.compile("sgd", loss)
    return model


def test_fit_raises_at_an_update_that_is_not_finite_and_drops_it():
    before = values(model := with_own_step(kind=keras.Model))
    with pytest.raises(FloatingPointError, match="at step 1"):
        orbitlite.fit(model, X * np.nan, X, verbose=0)
    assert values(model) == before


def test_a_loss_in_chunks_is_refused_beside_a_models_own_step():
    model = with_own_step(orbitlite.losses.ChunkedCrossentropy())
    with pytest.raises(ValueError, match="overrides `train_step`. Refused: `ChunkedCrossentropy`"):
        orbitlite.fit(model, X, np.zeros(len(X), int), verbose=0)


def test_batches_that_a_tpu_would_pad_are_refused_beside_a_models_own_step():
    with stand_ins.tpu().scope():
        model = with_own_step()
    with pytest.raises(ValueError, match="padded to a multiple of 2.*`drop_remainder=True`"):
        orbitlite.fit(model, *[np.ones((3, 4))] * 2, batch_size=2, verbose=0)


@pytest.mark.parametrize("option", [{"clip_norm": 1.0}, {"accumulation_steps": 2}])
def test_an_optimizer_in_a_function_of_its_own_is_neither_clipped_nor_accumulated(option):
    class Nested(programs.own_step(keras)):
        def train_step(self, data):
            return tf.function(super().train_step)(data)

    before = values(model := with_own_step(kind=Nested))
    with pytest.raises(ValueError, match="calls an optimizer inside a `tf.function`"):
        orbitlite.fit(model, X, X, 1, verbose=0, options=orbitlite.TrainerOptions(**option))
    assert values(model) == before
