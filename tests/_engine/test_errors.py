"""Bad input is refused promptly, by name, with a remedy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite.data import ArraySource
from tests.conformance.scenarios import FEATURES, TARGETS, mlp

DATA = ArraySource((FEATURES, TARGETS), 8)


def trainer(cls=orbitlite.Trainer, **changes):
    settings = {"loss": keras.losses.MeanSquaredError(), "train_data": DATA}
    return cls(**{"model": mlp(keras), "optimizer": keras.optimizers.SGD(), **settings, **changes})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("plan", "fast"),
        ("accumulation_steps", 0),
        ("accumulation_steps", True),
        ("clip_norm", -1.0),
        ("ema_decay", 1),
        ("non_finite", "ignore"),
        ("seed", 1.5),
    ],
)
def test_a_bad_trainer_option_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is {value!r}. Use "):
        orbitlite.TrainerOptions(**{name: value})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model", abs, "`model` is .* Use a Keras model"),
        ("optimizer", "adam", "`optimizer` is 'adam'. Use an optimizer object"),
        ("loss", "mse", "`loss` is 'mse'. Use a loss object"),
        ("metrics", ["accuracy"], "`metrics` holds 'accuracy'"),
        ("metrics", [abs, abs], "Two results would be called 'abs'"),
        ("train_data", (FEATURES, TARGETS), "type tuple.*ArraySource"),
        ("train_data", lambda: [], "returned a list"),
        ("options", {"plan": "graph"}, "`options` is .* Use `orbitlite.TrainerOptions"),
        ("strategy", "mirrored", "`strategy` is 'mirrored'.*get_strategy"),
    ],
)
def test_a_bad_trainer_argument_is_named(name, value, message):
    with pytest.raises(ValueError, match=message):
        trainer(**{name: value})


def test_an_optimizer_of_the_other_keras_is_refused():
    with pytest.raises(ValueError, match="Sequential is from Keras 3.* SGD is from tf_keras"):
        trainer(optimizer=tf_keras.optimizers.SGD())
    with pytest.raises(ValueError, match="Sequential is from tf_keras.* SGD is from Keras 3"):
        trainer(model=mlp(tf_keras))


def test_a_model_from_outside_the_strategys_scope_is_refused(strategy_of):
    with pytest.raises(ValueError, match="Create `model` inside `with strategy.scope"):
        trainer(strategy=strategy_of(2))


def test_a_plan_that_the_strategy_cannot_run_is_refused(strategy_of):
    strategy, options = strategy_of(2), orbitlite.TrainerOptions(plan="xla_loop")
    with strategy.scope(), pytest.raises(ValueError, match="'xla_loop'.* 2 replicas. Use one of"):
        trainer(options=options)


def test_accumulation_with_a_custom_step_is_refused():
    class Own(orbitlite.Trainer):
        def step(self, batch):
            return {}

    with pytest.raises(ValueError, match="`accumulation_steps` is 2, but Own has its own `step`"):
        trainer(Own, options=orbitlite.TrainerOptions(accumulation_steps=2))


def test_training_a_frozen_model_raises():
    model = mlp(keras)
    model.trainable = False
    with pytest.raises(ValueError, match="frozen"):
        trainer(model=model).train(1)


def test_a_step_that_cannot_be_traced_points_to_the_eager_plan():
    def loss(y_true, y_pred):
        return (y_true - y_pred) ** 2 * y_true.numpy().max()

    with pytest.raises(AttributeError, match='plan="eager"'):
        trainer(loss=loss).train(1)
    eager = trainer(loss=loss, options=orbitlite.TrainerOptions(plan="eager"))
    assert np.isfinite(eager.train(1)["loss"])


def test_evaluating_no_batch_raises():
    evaluator = orbitlite.Evaluator(mlp(keras), keras.losses.Huber(), DATA.dataset().take(0))
    with pytest.raises(ValueError, match="nothing to evaluate"):
        evaluator.evaluate(-1)


def test_predict_refuses_endless_input():
    with pytest.raises(ValueError, match="repeats for ever"):
        orbitlite.predict(mlp(keras), tf.data.Dataset.from_tensors(FEATURES).repeat())
