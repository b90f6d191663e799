"""What a stateless scope cannot do raises, and changes no variable."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from orbitlite.state import StatelessScope
from tests.checkpoint.test_format_2 import stack


def test_a_scope_refuses_predict_and_an_assignment_in_a_branch():
    model, variable = stack(keras, "a"), tf.Variable(1.0)
    with (
        StatelessScope([(weight, weight) for weight in model.weights]),
        pytest.raises(RuntimeError, match="was called inside a StatelessScope"),
    ):
        model.predict(np.ones((1, 4)), verbose=0)

    @tf.function(autograph=False)
    def branch(flag):
        with StatelessScope([(variable, 10.0)]):
            return tf.cond(flag, lambda: variable.assign_add(1.0) + 0, lambda: 0.0)

    with pytest.raises(RuntimeError, match="assigned to in a tf.cond"):
        branch(tf.constant(True))
    assert variable == 1
