"""Freezing and unfreezing between loops, against optimizers that had every slot from the start."""

import hypothesis
import hypothesis.strategies as st
import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._compat import optimizers
from orbitlite._update import _private
from orbitlite.data import ArraySource
from tests._keras import models

X, Y = models.X[:8].astype("float32"), models.VALUES[:8].astype("float32")


def network(keras, frozen):
    first = keras.layers.Dense(3, "tanh", trainable=not frozen)
    model = keras.Sequential([keras.Input((4,)), first, keras.layers.Dense(2)])
    rng = np.random.default_rng(0)
    for layer in model.layers:
        layer.set_weights([rng.normal(size=w.shape) for w in layer.get_weights()])
    return model


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.sampled
def test_unfreezing_keeps_the_other_slots_and_survives_a_restart(keras, replicas, tmp_path):
    expected, optimizer = network(keras, frozen=False), keras.optimizers.Adam(0.05)
    optimizer.build(expected.trainable_variables)
    first, last = expected.layers
    for trained in (last, last, expected, expected, first):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(expected(X) - Y))
        variables = trained.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    strategy = tf.distribute.get_strategy()
    if replicas == 2:
        strategy = orbitlite.distribute.get_strategy("mirrored", num_cpus=2)

    def new_trainer():
        with strategy.scope():
            model, optimizer = network(keras, frozen=True), keras.optimizers.Adam(0.05)
        options = orbitlite.TrainerOptions(
            plan="xla_loop" if replicas == 1 else "graph", ema_decay=0.5
        )
        data, loss = ArraySource((X, Y), 8, repeat=True), keras.losses.MeanSquaredError()
        return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)

    trainer = new_trainer()
    trainer.train(2)
    trainer.set_trainable(trainer.model.layers[0], True)
    trainer.train(1)
    with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
        manager.save()
    if replicas == 1:
        trainer = new_trainer()
        orbitlite.CheckpointManager(tmp_path, trainer, read_only=True).restore_or_initialize()
    trainer.train(1)
    trainer.set_trainable([trainer.model.layers[1]], False)
    trainer.train(1)
    for ours, theirs in zip(trainer.model.layers, expected.layers, strict=True):
        models.assert_same_weights(ours, theirs)
    assert len(list(trainer.averages)) == 4

    with pytest.raises(ValueError, match="Use layers of the Trainer's models"):
        trainer.set_trainable(first, True)
    with pytest.raises(ValueError, match="`trainable` is 1"):
        trainer.set_trainable(trainer.model, 1)


def trainer_of(keras, model, kind=orbitlite.Trainer):
    data, loss = ArraySource((X, Y), 8, repeat=True), keras.losses.MeanSquaredError()
    options = orbitlite.TrainerOptions(plan="graph", ema_decay=0.5)
    return kind(model, keras.optimizers.Adam(0.05), loss, data, options=options)


def moved(trainer):
    """Takes a step, and returns whether it has changed each weight."""
    weights = [w for layer in trainer.model.layers for w in (layer.kernel, layer.bias)]
    before = [w.numpy() for w in weights]
    trainer.train(1)
    return [bool((w.numpy() != old).any()) for w, old in zip(weights, before, strict=True)]


def restarted(trainer, new, folder):
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        manager.save()
    orbitlite.CheckpointManager(folder, new, read_only=True).restore_or_initialize()
    return new


@pytest.mark.costly
@hypothesis.settings(max_examples=5)
@hypothesis.example([(1, True), (2, False)], 1)
@hypothesis.example([(0, False), (1, True)], 1)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=3), st.integers(0, 2)
)
def test_a_flag_set_between_loops_takes_effect_and_survives_a_restart(
    keras, tmp_path_factory, flags, restart_at
):
    def run(restart_at):
        trainer = trainer_of(keras, network(keras, frozen=True))
        trainer.train(1)
        for turn, (place, flag) in enumerate(flags):
            [trainer.model, *trainer.model.layers][place].trainable = flag
            trained = {id(w) for w in trainer.model.trainable_weights}
            expected = [id(w) in trained for x in trainer.model.layers for w in (x.kernel, x.bias)]
            if turn == restart_at:  # As when an action freezes, and the save follows at once.
                new = trainer_of(keras, network(keras, frozen=True))
                trainer = restarted(trainer, new, tmp_path_factory.mktemp("run"))
            if trained:
                assert moved(trainer) == expected
        return {key: v.numpy().tobytes() for key, v in trainer.checkpointed_variables().items()}

    assert run(restart_at % len(flags)) == run(None)


def test_a_keras_3_variable_can_be_frozen_by_itself(tmp_path):
    trainer = trainer_of(keras_3, network(keras_3, frozen=False))
    trainer.train(1)
    trainer.model.layers[0].kernel.trainable = False
    assert moved(trainer) == [False, True, True, True]
    trainer = restarted(trainer, trainer_of(keras_3, network(keras_3, frozen=False)), tmp_path)
    assert moved(trainer) == [False, True, True, True]


def test_a_model_that_is_frozen_whole_stops_the_next_loop(keras):
    trainer = trainer_of(keras, network(keras, frozen=False))
    trainer.train(1)
    trainer.model.trainable = False
    with pytest.raises(ValueError, match="Check that the model is not frozen"):
        trainer.train(1)
    assert trainer.is_between_steps  # No step has run, so the run can still be saved.
    trainer.model.trainable = True
    assert all(moved(trainer))


def test_flags_that_a_step_sets_itself_cause_no_new_trace(keras):
    traces = []

    class Alternating(orbitlite.Trainer):
        def step(self, batch):
            traces.append(None)
            for layer in self.model.layers:
                for other in self.model.layers:
                    other.trainable = other is layer
                losses = lambda: tf.square(self.model(batch[0]) - batch[1])  # noqa: E731
                self.minimize(losses, self.optimizer, layer.trainable_variables)
            return {}

    trainer = trainer_of(keras, network(keras, frozen=False), Alternating)
    trainer.train(1)
    count = len(traces)
    assert all(moved(trainer))
    assert len(traces) == count and "trainable" not in trainer.get_state()


def test_alternating_phases_do_not_make_checkpoints_grow(keras):
    trainer = trainer_of(keras, network(keras, frozen=False))
    trainer.build()
    for turn in range(20):
        for place, layer in enumerate(trainer.model.layers):
            layer.trainable = place == turn % 2
        recorded = trainer.get_state()["trainable"]
    assert len(recorded) <= 8


def test_lora_between_loops_stops_the_trainer_and_reaches_the_evaluator():
    model = network(keras_3, frozen=False)
    trainer, loss = trainer_of(keras_3, model), keras_3.losses.MeanSquaredError()
    evaluator = orbitlite.Evaluator(model, loss, ArraySource((X, Y), 8))
    trainer.train(1)
    evaluator.evaluate()
    model.layers[0].enable_lora(2)
    with pytest.raises(ValueError, match="new weights .* `enable_lora`.* make a new Trainer"):
        trainer.train(1)
    trainer_of(keras_3, model).train(5)
    np.testing.assert_allclose(evaluator.evaluate()["loss"], loss(Y, model(X)), rtol=1e-5)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Nadam", "Adafactor", "RMSprop", "Ftrl", "Lion"])
def test_an_optimizer_that_grew_updates_as_one_that_was_built_whole(keras, name):
    def run(grows):
        rng = np.random.default_rng(0)
        model = network(keras, frozen=False)
        variables, old = model.trainable_variables, model.layers[1].trainable_variables
        optimizer = getattr(keras.optimizers, name)(0.1, weight_decay=0.1)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        optimizers.build(optimizer, old if grows else variables)
        for trained in (old, variables):
            _private.extend(optimizer, trained)
            gradients = [tf.constant(rng.normal(size=v.shape), "float32") for v in trained]
            _private.apply_gradients(optimizer, gradients, trained)
        return model

    models.assert_same_weights(run(grows=True), run(grows=False), 0)
