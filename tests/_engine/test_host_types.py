"""What reaches the host is of a type that NumPy itself has."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf

import orbitlite

X = np.arange(12, dtype="float32").reshape(6, 2)


def test_predictions_in_bfloat16_survive_np_save(keras, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, dtype="mixed_bfloat16")])
    np.save(tmp_path / "outputs.npy", orbitlite.predict(model, X, batch_size=4))
    loaded = np.load(tmp_path / "outputs.npy")
    assert loaded.dtype == np.float32
    np.testing.assert_allclose(loaded, tf.cast(model(X), tf.float32), rtol=0.02, atol=0.1)


def test_only_the_types_that_numpy_lacks_are_widened_in_any_nest():
    class Casts(tf.Module):
        def __call__(self, x):
            narrow = tf.cast(x, tf.bfloat16)
            return {
                "ragged": tf.RaggedTensor.from_tensor(narrow),
                "varying": narrow[:, : tf.shape(x)[0] // 2],
                "others": [tf.cast(x, t) for t in (tf.bfloat16, tf.float16, tf.float64, tf.int8)],
            }

    outputs = orbitlite.predict(Casts(), X, batch_size=4)
    assert outputs["ragged"].dtype == outputs["varying"].dtype == tf.float32
    assert outputs["ragged"].to_list() == X.tolist()
    assert [x.dtype.name for x in outputs["others"]] == ["float32", "float16", "float64", "int8"]


def test_a_metric_in_bfloat16_is_reported_in_float32():
    model = keras_3.Sequential([keras_3.Input((2,)), keras_3.layers.Identity()])
    metric = keras_3.metrics.MeanAbsoluteError(name="error", dtype="bfloat16")
    data, loss = orbitlite.data.ArraySource((X, X + 1), 6), keras_3.losses.MeanSquaredError()
    error = orbitlite.Evaluator(model, loss, data, metrics=[metric]).evaluate()["error"]
    assert error.dtype == np.float32 and error == pytest.approx(1)
