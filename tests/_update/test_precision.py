"""Weights of 16 bits get the updates and averages of float32 arithmetic."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite._update import precision


def trainer_of(keras, rule, dtype="bfloat16", strategy=None, is_built=False, **options):
    """Each weight of a table and of a kernel starts at 1, and its gradient is never 0."""
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        table = keras.layers.Embedding(4, 4, embeddings_initializer="ones", dtype=dtype)
        dense = keras.layers.Dense(4, use_bias=False, kernel_initializer="ones", dtype=dtype)
        model = keras.Sequential([keras.Input((2,), dtype="int32"), table, dense])
        optimizer = rule(keras.optimizers)
        if is_built:
            optimizer.build(model.trainable_variables)
    ids = np.arange(4, dtype=np.int32).reshape(2, 2)
    data = tf.data.Dataset.from_tensors((ids, np.zeros((2, 2, 4), np.float32))).repeat()
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
    loss = keras.losses.MeanAbsoluteError()
    return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)


def values(variables):
    return np.concatenate([np.asarray(v.numpy(), np.float32).ravel() for v in variables])


def adam(optimizers):
    return optimizers.Adam(0.125)


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("keras", "dtype", "replicas", "options"),
    [
        (keras_3, "bfloat16", 2, {"shard_optimizer": True, "lazy_rows": True}),
        (tf_keras, "bfloat16", 1, {"is_built": True}),
        thorough(keras_3, "bfloat16", 1, {"is_built": True, "plan": "xla_loop"}),
        thorough(keras_3, "float16", 1, {"accumulation_steps": 2, "plan": "eager"}),
        thorough(tf_keras, "float16", 2, {"shard_optimizer": True, "plan": "xla_step"}),
    ],
)
def test_adam_moves_16_bit_weights_as_float32_ones(keras, strategy_of, dtype, replicas, options):
    narrow, wide = (
        trainer_of(keras, adam, each, strategy_of(replicas), ema_decay=0.5, **options)
        for each in (dtype, "float32")
    )
    narrow.train(1)
    np.testing.assert_array_equal(values(narrow.model.weights), 0.875)
    narrow.train(2), wide.train(3)
    states = ([*one.model.weights, *variables_of(one.optimizer)] for one in (narrow, wide))
    np.testing.assert_allclose(*map(values, states), rtol=0.02)


def test_an_average_of_bfloat16_weights_follows_small_changes(tmp_path):
    trainer = trainer_of(keras_3, lambda optimizers: optimizers.SGD(0.0), ema_decay=0.999)
    trainer.train(1)
    for weight in trainer.model.weights:
        weight.assign(weight * 2)
    trainer.train(1000)
    np.testing.assert_allclose(values(a for _, a in trainer.averages), 2 - 0.999**1000, rtol=1e-4)
    with trainer.averaged_weights():
        np.testing.assert_array_equal(values(trainer.model.weights), 1.6328125)
    orbitlite.checkpoint.export_weights(
        trainer, path := str(tmp_path / "mean.weights.h5"), averages=True
    )
    orbitlite.warm_start(trainer, path)
    np.testing.assert_array_equal(values(a for _, a in trainer.averages), 1.6328125)


@pytest.mark.costly
def test_a_checkpoint_with_16_bit_slots_and_averages_resumes(keras, tmp_path, monkeypatch):
    def state_of(trainer):
        return [*variables_of(trainer.optimizer), *(average for _, average in trainer.averages)]

    with monkeypatch.context() as patch:  # As releases did that had no float32 state.
        patch.setattr(precision, "_SPACING", {})
        old = trainer_of(keras, lambda o: o.Adam(0.125, beta_2=0.9), ema_decay=0.5)
        with orbitlite.CheckpointManager(tmp_path, old) as manager:
            old.train(2)
            manager.save()
    new = trainer_of(keras, lambda o: o.Adam(0.125, beta_2=0.9), ema_decay=0.5)
    with orbitlite.CheckpointManager(tmp_path, new) as manager:
        manager.restore_or_initialize()
    assert [sum(map(precision.is_narrow, state_of(one))) for one in (old, new)] == [6, 0]
    np.testing.assert_array_equal(values(state_of(new)), values(state_of(old)))


@pytest.mark.thorough
def test_a_saved_keras_model_trains_on_with_float32_slots(keras, tmp_path):
    trainer = trainer_of(keras, adam, "float16")  # tf_keras cannot load bfloat16.
    trainer.model.compile(trainer.optimizer, "mae")
    trainer.train(1)
    trainer.model.save(path := str(tmp_path / "model.keras"))
    model = keras.models.load_model(path)
    orbitlite.fit(model, np.arange(4).reshape(2, 2), np.zeros((2, 2, 4)), verbose=0)
    np.testing.assert_allclose(values(model.weights), 0.75, atol=0.01)
    assert tf.float16 not in {stored_variable(v).dtype for v in variables_of(model.optimizer)}


@pytest.mark.parametrize(
    ("rule", "dtype", "message"),
    [
        (lambda o: o.Nadam(), "bfloat16", "`beta_2` of this Nadam is 0.999.*`mixed_bfloat16`"),
        (lambda o: o.Adamax(), "float16", "`epsilon` of this Adamax is 1e-07"),
        (lambda o: o.SGD(use_ema=True), "bfloat16", "`use_ema` .* Use the option `ema_decay`"),
    ],
)
def test_a_setting_that_keras_would_round_away_is_refused(keras, rule, dtype, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(keras, rule, dtype).train(1)


@pytest.mark.thorough
def test_the_update_of_keras_runs_on_bfloat16_with_settings_that_fit(keras):
    trainer = trainer_of(keras, lambda optimizers: optimizers.Adamax(0.125, beta_2=0.9))
    trainer.train(1)
    np.testing.assert_allclose(values(trainer.model.weights), 0.875, atol=0.01)
