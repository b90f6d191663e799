"""Optimizers that hold other optimizers, and leave building them to their first update."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._compat import optimizers

legacy, thorough = tf_keras.optimizers.legacy, pytest.mark.thorough
X, Y = np.arange(16) % 5, np.linspace(0, 1, 16, dtype=np.float32)[:, None]
GRAPH = orbitlite.TrainerOptions(plan="graph")


class Router(legacy.Optimizer):
    """Gives the table to one optimizer and the rest to another, and lists their variables."""

    def __init__(self, model):
        super().__init__("Router")
        weights = model.trainable_variables
        self.routes = [(legacy.Adagrad(0.1), weights[:1]), (legacy.Adam(0.1), weights[1:])]

    @property
    def iterations(self):
        return self.routes[0][0].iterations

    def variables(self):
        return [variable for optimizer, _ in self.routes for variable in optimizer.weights]

    def apply_gradients(self, pairs, **kwargs):
        gradients = {variable.ref(): gradient for gradient, variable in pairs}
        for optimizer, own in self.routes:
            optimizer.apply_gradients([(gradients[v.ref()], v) for v in own], **kwargs)


class Lookahead(legacy.Optimizer):
    """Pulls the weights towards slow copies, and lists only those."""

    def __init__(self, model):
        super().__init__("Lookahead")
        self.inner_optimizer = legacy.Adam(0.1)

    @property
    def iterations(self):
        return self.inner_optimizer.iterations

    def _create_hypers(self):
        self.inner_optimizer._create_hypers()

    def _create_slots(self, var_list):
        self.inner_optimizer._create_slots(var_list)
        for variable in var_list:
            self.add_slot(variable, "slow")

    def apply_gradients(self, pairs):
        variables = [variable for _, variable in pairs]
        with tf.init_scope():
            self._create_all_weights(variables)
        self.inner_optimizer.apply_gradients(pairs)
        for variable in variables:
            slow = self.get_slot(variable, "slow")
            variable.assign(slow.assign((slow + variable) / 2))


def _model():
    layers, ones = tf_keras.layers, tf_keras.initializers.Ones()
    inputs = tf_keras.Input([], dtype="int64")
    return tf_keras.Sequential(
        [inputs, layers.Embedding(5, 2, ones), layers.Dense(1, None, 1, ones)]
    )


def _own_loop(model, optimizer, strategy, folder, steps):
    with orbitlite.CheckpointManager(folder, {"model": model, "optimizer": optimizer}) as manager:
        manager.restore_or_initialize()
        while optimizer.iterations < steps:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(X) - Y))
            weights = model.trainable_variables
            optimizer.apply_gradients([*zip(tape.gradient(loss, weights), weights, strict=True)])
        manager.save()


def _trainer(model, optimizer, strategy, folder, steps):
    data = orbitlite.data.ArraySource((X, Y), 16, repeat=True)
    loss = tf_keras.losses.MeanSquaredError()
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=GRAPH)
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        manager.restore_or_initialize()
        trainer.train(steps - int(trainer.global_step.numpy()))
        manager.save()


def _fit(model, optimizer, strategy, folder, steps):
    with strategy.scope():
        model.compile(optimizer, "mse")
    orbitlite.fit(model, X, Y, 16, steps, 0, shuffle=False, model_dir=folder, options=GRAPH)


@pytest.mark.parametrize(
    ("door", "kind", "replicas"),
    [
        (_own_loop, Router, 1),
        (_own_loop, Lookahead, 1),
        (_trainer, Router, 1),
        pytest.param(_trainer, Router, 2, marks=thorough),
        pytest.param(_trainer, Lookahead, 2, marks=thorough),
        pytest.param(_fit, Router, 1, marks=thorough),
        pytest.param(_fit, Lookahead, 1, marks=thorough),
    ],
)
def test_held_optimizers_resume_with_their_slots(door, kind, replicas, strategy_of, tmp_path):
    def run(folder, steps):
        with (strategy := strategy_of(replicas)).scope():
            optimizer = kind(model := _model())
        door(model, optimizer, strategy, tmp_path / folder, steps)
        return model.get_weights()

    run("resumed", 2)
    np.testing.assert_equal(run("resumed", 4), run("whole", 4))


def test_a_checkpoint_without_held_optimizers_still_resumes(tmp_path, monkeypatch):
    def run(steps):
        optimizer = Lookahead(model := _model())
        _trainer(model, optimizer, None, tmp_path, steps)
        return int(optimizer.iterations)

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(optimizers, "held_by", lambda _: {})
        run(1)
    assert "held_0" not in json.dumps([file.read_text() for file in tmp_path.rglob("*.json")])
    assert run(2) == 2
