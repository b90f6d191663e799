"""Losses, metrics and layers that compare examples give one device's numbers on a mesh."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.coupling.check import CouplingError
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from orbitlite.dtensor import Sharding, create_mesh
from tests._engine.coupling import programs

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

ACCUMULATED, IN_MICRO_BATCHES = {"accumulation_steps": 3}, {"memory_limit": "1TiB"}


def on_two_devices():
    return Sharding(create_mesh({"batch": 2}), fsdp=True)


def assert_as_on_one_device(keras, loss, split, **program):
    expected = programs.outcome(keras, tf.distribute.get_strategy(), loss, **program)
    found = programs.outcome(keras, on_two_devices(), loss, **program, **split)
    programs.assert_equal(found, expected)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


def unsquashed_dice(labels, outputs):
    return 1 - 2 * tf.reduce_sum(labels * outputs) / (tf.reduce_sum(labels + outputs) + 1e-7)


def centring(keras):
    return [programs.layer_of(keras, lambda _, x: x - tf.reduce_mean(x, axis=0), "centre")]


@pytest.mark.parametrize(
    ("loss", "split"),
    [
        thorough(programs.in_batch_softmax, ACCUMULATED),
        thorough(programs.in_batch_softmax, {}),
        thorough(programs.dice, {}),
        thorough(programs.dice, ACCUMULATED),
        thorough(programs.summed, ACCUMULATED),
        thorough(programs.next_row, IN_MICRO_BATCHES),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "".join(value) or "whole",
)
def test_a_loss_gets_the_whole_batch(keras, loss, split, monkeypatch):
    monkeypatch.setattr(Budget, "_candidates", lambda *_: [MemoryPlan(3)])
    assert_as_on_one_device(keras, loss, split)


def test_accumulated_batches_of_unequal_shapes_are_joined_for_dice(keras):
    """Zeros after a sequence's end add nothing to Dice's sums."""
    x = np.abs(programs.X[:20]).reshape(5, 3, 4) / 3
    x[:2, 2:] = 0
    y = (x > 0.2).astype("float32")

    def weights(sharding, batches, **options):
        spec = (tf.TensorSpec([None, None, 4]),) * 2
        data = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
        model = keras.layers.Dense(4, use_bias=False, kernel_initializer="identity")
        given = keras.optimizers.SGD(1.0), unsquashed_dice, data
        options = orbitlite.TrainerOptions(plan="graph", **options)
        orbitlite.Trainer(model, *given, strategy=sharding, options=options).train(1)
        return model.get_weights()[0]

    parts = [(x[:2, :2], y[:2, :2]), (x[2:], y[2:])]
    found = weights(on_two_devices(), parts, accumulation_steps=2)
    expected = weights(None, [(x, y)])
    np.testing.assert_allclose(found, expected, **programs.ROUNDING)


@pytest.mark.thorough
@pytest.mark.parametrize("split", [{}, ACCUMULATED], ids=["whole", "accumulated"])
def test_metrics_that_do_not_add_up_get_the_whole_batch(keras, split):
    def metrics():
        return [programs.running_maximum(keras), programs.batch_f1]

    assert_as_on_one_device(keras, programs.squares, split, metrics=metrics)


@pytest.mark.thorough
def test_a_layer_that_centres_its_batch_sees_no_padding(keras):
    assert_as_on_one_device(keras, programs.squares, {}, layers=lambda: centring(keras))


def test_a_layer_that_centres_its_batch_stops_accumulation(keras):
    with pytest.raises(CouplingError, match="The layer 'centre'.*3 accumulated batches"):
        assert_as_on_one_device(
            keras, programs.squares, ACCUMULATED, layers=lambda: centring(keras)
        )


@pytest.mark.thorough
def test_all_gather_returns_the_batch(keras):
    def gathering(labels, outputs):
        return programs.in_batch_softmax(labels, orbitlite.distribute.all_gather(outputs))

    assert_as_on_one_device(keras, gathering, {})


@pytest.mark.thorough
def test_both_passes_of_the_gradient_cache_drop_the_same_units(keras):
    class Dropped(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight(name="scale", shape=(4,), initializer="ones")
            self.dropout = keras.layers.Dropout(0.5)

        def call(self, x, training=False):
            return self.dropout(x * self.scale, training=training)

    def loss(_, outputs):
        return tf.sqrt(tf.reduce_sum(outputs))

    model, x = Dropped(), np.abs(programs.X[:24].reshape(18, 4))[:12]
    data, options = orbitlite.data.ArraySource((x, x), 4), orbitlite.TrainerOptions(**ACCUMULATED)
    settings = {"strategy": on_two_devices(), "options": options}
    logs = orbitlite.Trainer(model, keras.optimizers.SGD(1.0), loss, data, **settings).train(1)
    # The loss has degree 1/2 in the weights, which are 1, so its gradient sums to half of it.
    np.testing.assert_allclose(np.sum(1 - model.scale.numpy()), logs["loss"] / 2, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("place", [on_two_devices, tf.distribute.get_strategy])
def test_a_gradient_that_is_clipped_by_its_norm_stops_accumulation(keras, place, is_chunked):
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda upstream: tf.clip_by_norm(upstream, 0.01)

    def layers():
        return [programs.layer_of(keras, lambda _, x: clipped(x))]

    whole = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = orbitlite.losses.ChunkedCrossentropy(chunk_size=2) if is_chunked else whole
    data = programs.X, programs.Y.argmax(axis=1)
    with pytest.raises(CouplingError, match="The custom gradient of"):
        programs.outcome(keras, place(), loss, layers=layers, data=data, **ACCUMULATED)
