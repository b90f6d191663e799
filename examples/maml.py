"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017) on sine waves.

It learns weights from which one gradient step on ten points fits a new wave. The outer gradient
goes through that inner step, which `stateless_call` allows without touching the model.

    python examples/maml.py
"""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from orbitlite.state import stateless_call

INNER_RATE = 0.01


class Task(NamedTuple):
    """Points of one wave: some to adapt on, and others to judge the result."""

    support_x: Any
    support_y: Any
    query_x: Any
    query_y: Any


def draw_task(random: np.random.Generator, dtype: str = "float32") -> Task:
    """Returns a wave of random amplitude and phase."""
    x = random.uniform(-5, 5, (2, 10, 1)).astype(dtype)
    y = (random.uniform(0.1, 5) * np.sin(x + random.uniform(0, np.pi))).astype(dtype)
    return Task(x[0], y[0], x[1], y[1])


def error(model: Any, weights: list[tf.Tensor], x: Any, y: Any) -> tf.Tensor:
    """Returns the mean squared error that the model would have with these weights."""
    mapping = zip(model.trainable_variables, weights, strict=True)
    return tf.reduce_mean(tf.square(stateless_call(model, mapping, x).outputs - y))


def adapted_error(model: Any, task: Task) -> tf.Tensor:
    """Returns the error on the query points after one gradient step on the support points."""
    weights = [tf.convert_to_tensor(variable) for variable in model.trainable_variables]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = error(model, weights, task.support_x, task.support_y)
    gradients = tape.gradient(loss, weights)
    adapted = [w - INNER_RATE * g for w, g in zip(weights, gradients, strict=True)]
    return error(model, adapted, task.query_x, task.query_y)


def meta_gradients(model: Any, task: Task) -> list[tf.Tensor]:
    """Returns the gradient of `adapted_error`, second derivatives included."""
    with tf.GradientTape() as tape:
        loss = adapted_error(model, task)
    return tape.gradient(loss, model.trainable_variables)


def main(steps: int = 5000) -> tuple[float, float]:
    """Trains, and returns the adapted error on unseen waves before and after."""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    hidden = [keras.layers.Dense(40, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(1e-3)
    unseen = [draw_task(random) for _ in range(100)]

    @tf.function
    def train(task: Task) -> None:
        optimizer.apply(meta_gradients(model, task), model.trainable_variables)

    @tf.function
    def evaluate(task: Task) -> tf.Tensor:
        return adapted_error(model, task)

    before = float(np.mean([evaluate(task) for task in unseen]))
    for _ in range(steps):
        train(draw_task(random))
    after = float(np.mean([evaluate(task) for task in unseen]))
    print(f"Error on unseen waves after one step: {before:.2f} at first, {after:.2f} when trained")
    return before, after


if __name__ == "__main__":
    main()
