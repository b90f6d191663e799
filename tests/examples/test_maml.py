import numpy as np
import pytest

from examples import maml


def test_the_meta_gradient_matches_finite_differences(keras):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(n, f, dtype="float64") for n, f in [(3, "tanh"), (1, None)]]
    model = keras.Sequential([keras.Input((1,), dtype="float64"), *layers])
    task = maml.draw_task(np.random.default_rng(0), "float64")
    start, step = model.get_weights(), 1e-6
    gradients = maml.meta_gradients(model, task)
    np.testing.assert_equal(model.get_weights(), start)

    def error_at(variable, value):
        variable.assign(value)
        return float(maml.adapted_error(model, task))

    for variable, value, gradient in zip(model.weights, start, gradients, strict=True):
        for index in np.ndindex(value.shape):
            nudge = np.zeros_like(value)
            nudge[index] = step
            rise = error_at(variable, value + nudge) - error_at(variable, value - nudge)
            assert float(gradient[index]) == pytest.approx(rise / (2 * step), rel=1e-5, abs=1e-8)
        variable.assign(value)


def test_meta_training_helps_on_unseen_waves():
    before, after = maml.main(steps=500)
    assert after < 0.8 * before
