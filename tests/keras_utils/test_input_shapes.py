import numpy as np
import pytest
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from tf_keras.src.engine import training_utils

from orbitlite.keras_utils import get_input_shape_and_dtype, get_static_batch_size

pytestmark = pytest.mark.filterwarnings("ignore:Do not pass an `input_shape`")
declarations = {
    "batch": st.sampled_from([None, 1, 8]),
    "shape": st.lists(st.sampled_from([None, 2, 3]), min_size=1, max_size=2).map(tuple),
    "dtype": st.sampled_from(["float32", "int32"]),
    "depth": st.integers(0, 2),
}


def nested(keras, batch, shape, dtype, depth):
    x = keras.Input(shape, batch_size=batch, dtype=dtype)
    model = keras.Model(x, keras.layers.Identity()(x))
    for _ in range(depth):
        model = keras.Sequential([model, keras.layers.Identity()])
    return model


@given(**declarations)
def test_the_input_shape_is_found_through_nested_models(keras, batch, shape, dtype, depth):
    model = nested(keras, batch, shape, dtype, depth)
    assert get_input_shape_and_dtype(model) == ((batch, *shape), dtype)
    assert get_static_batch_size(model) == batch


@given(**declarations, on_a_layer=st.booleans())
def test_input_shapes_agree_with_tf_keras(batch, shape, dtype, depth, on_a_layer):
    model = nested(tf_keras, batch, shape, dtype, depth)
    if on_a_layer:
        model = tf_keras.layers.Identity(batch_input_shape=(batch, *shape), dtype=dtype)
        model = tf_keras.Sequential([model]) if depth else model
    assert get_input_shape_and_dtype(model) == training_utils.get_input_shape_and_dtype(model)
    assert get_static_batch_size(model) == training_utils.get_static_batch_size(model)


def test_a_declared_input_wins_over_the_first_layer(keras):
    layer = keras.layers.Dense(1, input_shape=(3,))
    assert get_input_shape_and_dtype(layer) == ((None, 3), "float32")
    model = keras.Sequential([keras.Input((3,), batch_size=4, dtype="float16"), layer])
    assert get_input_shape_and_dtype(model) == ((4, 3), "float16")


def test_a_batch_that_was_merely_seen_declares_nothing(keras):
    class Subclassed(keras.Model):
        pass

    model = keras.Sequential([keras.layers.Dense(1)])
    assert get_input_shape_and_dtype(model) == (None, None)
    model(np.ones((5, 3), "float32"))
    for unknown in (model, model.layers[0], Subclassed()):
        assert get_input_shape_and_dtype(unknown) == (None, None)
        assert get_static_batch_size(unknown) is None


def test_an_empty_model_is_refused(keras):
    with pytest.raises(ValueError, match="'hollow' is empty"):
        get_input_shape_and_dtype(keras.Sequential(name="hollow"))
