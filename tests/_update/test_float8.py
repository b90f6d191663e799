"""float8 layers pass their next scales as gradients. Those end as in Keras on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests.conformance.scenarios import FEATURES, TARGETS, copies_of, seeded

# The last batch of 12 has one example, which leaves replicas and batches of a window without any.
DATA = tf.data.Dataset.from_tensor_slices((FEATURES[:25], TARGETS[:25]))


class Lowest(keras.layers.Layer):
    """Has a negative value written, below the zeros of an empty shard."""

    def build(self, _):
        self.mark = self.add_weight(shape=(), initializer="ones", overwrite_with_gradient=True)

    def call(self, x):
        @tf.custom_gradient
        def marked(x, _):
            return x, lambda upstream: (upstream, tf.reduce_max(x) - 9)

        return marked(x, tf.convert_to_tensor(self.mark))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def compiled(kind=keras.Sequential, loss_scale=None, **settings):
    # Keras rounds the gradient of a float8 layer's bias to bfloat16, for each shard by itself.
    layers = [keras.layers.Dense(units, "tanh", use_bias=False) for units in (4, 2)]
    model = seeded(kind([keras.Input((3,)), Lowest(), *layers]))
    for layer in layers:
        layer.quantize("float8")
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5, **settings)
    if loss_scale:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=loss_scale)
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def assert_same(strategy, ours, theirs):
    for own, wanted in zip(ours.weights, theirs.weights, strict=True):
        for copy in copies_of(strategy, own):
            np.testing.assert_allclose(copy, wanted, rtol=1e-4, atol=1e-7, err_msg=own.path)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("replicas", "window", "loss_scale", "options"),
    [
        (2, 2, 64.0, {"clip_norm": 0.2, "ema_decay": 0.5}),
        thorough(1, 1, 64.0, {"clip_norm": 0.2}),
        thorough(1, 3, None, {"plan": "xla_loop"}),
        thorough(2, 1, None, {"plan": "xla_step", "shard_optimizer": True}),
        thorough(4, 1, None, {"recompute": "auto", "memory_limit": "64GiB"}),
    ],
)
def test_float8_training_equals_keras_on_one_device(
    strategy_of, replicas, window, loss_scale, options
):
    theirs = compiled(loss_scale=loss_scale, global_clipnorm=options.get("clip_norm"))
    theirs.fit(DATA.batch(12), verbose=0, shuffle=False)
    strategy = strategy_of(replicas)
    with strategy.scope():
        ours = compiled(loss_scale=loss_scale)
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options}, accumulation_steps=window)
    data, loss = DATA.batch(12 // window), keras.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(
        ours, ours.optimizer, loss, data, strategy=strategy, options=options
    )
    trainer.train(-1)
    assert_same(strategy, ours, theirs)
    if options.ema_decay:
        with trainer.averaged_weights():
            np.testing.assert_allclose(*(m.layers[1].inputs_scale for m in (ours, theirs)))


@pytest.mark.thorough
def test_float8_in_a_models_own_train_step_equals_keras_on_equal_shards(strategy_of):
    theirs, data = compiled(global_clipnorm=0.2), DATA.batch(8, drop_remainder=True)
    theirs.fit(data, verbose=0, shuffle=False)
    with strategy_of(2).scope():
        ours = compiled(OwnStep)
    orbitlite.fit(ours, data, verbose=0, options=orbitlite.TrainerOptions(clip_norm=0.2))
    assert_same(strategy_of(2), ours, theirs)


@pytest.mark.thorough
def test_an_infinite_input_leaves_the_float8_amax_history_finite():
    model = compiled()
    data = tf.data.Dataset.from_tensors((np.float32([[-np.inf, 0, 0]]), TARGETS[:1]))
    trainer = orbitlite.Trainer(model, model.optimizer, keras.losses.Huber(), data)
    with pytest.raises(FloatingPointError):
        trainer.train(1)
    assert not model.layers[1].inputs_amax_history.numpy().any()
