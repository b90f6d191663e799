import numpy as np
import pytest
import tensorflow as tf

from orbitlite._update import gradients

# Some are joined under XLA, and some are too large for that, or of another type.
GRADIENTS = [
    np.random.default_rng(0).normal(size=shape).astype(dtype)
    for shape, dtype in [((3, 2), "f"), ((), "f"), ((0,), "f"), ((200, 100), "f"), ((4,), "d")]
]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_guard_and_the_norm_see_every_gradient(jit_compile):
    @tf.function(jit_compile=jit_compile, autograph=False)
    def judge(values):
        norm = gradients.norm([None, *values])
        return tf.math.is_finite(norm), norm

    is_finite, norm = judge([tf.constant(g) for g in GRADIENTS])
    assert is_finite
    np.testing.assert_allclose(norm, np.sqrt(sum(np.sum(g**2) for g in GRADIENTS)), rtol=1e-5)
    for index in (0, 1, 3, 4):
        for bad in (np.nan, -np.inf):
            spoilt = [np.array(g) for g in GRADIENTS]
            spoilt[index].flat[-1] = bad
            assert not judge([tf.constant(g) for g in spoilt])[0]
