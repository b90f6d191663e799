"""`OverAllExamples` on a mesh, which pads its batches."""

import numpy as np
import pytest

import orbitlite
from orbitlite.dtensor import Sharding, create_mesh
from orbitlite.metrics import OverAllExamples

pytestmark = pytest.mark.xdist_group("dtensor")


@pytest.mark.costly
def test_neither_padding_rows_nor_masked_tokens_reach_the_function(keras):
    ids = np.arange(21, dtype="int32").reshape(7, 3) % 5
    layers = [keras.layers.Embedding(5, 2, mask_zero=True), keras.layers.Dense(6, name="head")]
    model = keras.Sequential(layers)
    expected = model(ids).numpy()[ids > 0]
    metric = OverAllExamples(lambda y, p: {"y": np.concatenate(y), "p": np.concatenate(p)})
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True), metrics=[metric])
    sharding = Sharding(create_mesh({"batch": 2, "model": 2}), {"head/kernel": (None, "model")})
    logs = orbitlite.evaluate(model, ids, ids, 3, 0, return_dict=True, strategy=sharding)
    np.testing.assert_array_equal(logs["y"], ids[ids > 0])
    np.testing.assert_allclose(logs["p"], expected, atol=1e-6)
    losses = keras.losses.sparse_categorical_crossentropy(ids[ids > 0], expected, from_logits=True)
    assert logs["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
