"""What the scenarios must give: by NumPy, or by one device on large batches."""

import functools

import numpy as np
import tensorflow as tf

from tests.conformance import scenarios
from tests.conformance.scenarios import ACTIVITY_L1, FEATURES, L2, LEARNING_RATE, TARGETS

ROUNDING = {"rtol": 2e-5, "atol": 2e-6}


@functools.cache
def masks_of_one_device(keras):
    return scenarios.dropped(keras, tf.distribute.get_strategy(), "graph")["masks"]


def check(scenario, keras, results):
    """Raises unless `results` are what that scenario must give."""
    if scenario is scenarios.dropped:
        # No two examples, whatever their step and replica, drew the same 64 coins.
        assert len(np.unique(results["masks"], axis=0)) == 8
        assert 0.4 < np.mean(results["masks"]) < 0.6
        if not tf.config.list_logical_devices("TPU"):  # Which derives other keys from a seed.
            np.testing.assert_array_equal(results["masks"], masks_of_one_device(keras))
        np.testing.assert_allclose(results["mean"], [1 / 16] * 4 + [1 / 8] * 4, **ROUNDING)
        return
    values, tolerance = {
        scenarios.uneven_batches: lambda: (uneven_batches(keras), ROUNDING),
        scenarios.accumulated: lambda: (large_batches(keras), ROUNDING),
        scenarios.overflowing: lambda: (
            {"weights": mlp_after([0, 2]), "steps": [3, 2], "scale": 128},
            {"atol": 1e-3},
        ),
        scenarios.in_bfloat16: lambda: ({"weights": mlp_after([0, 1, 2])}, {"atol": 5e-3}),
    }[scenario]()
    assert values.keys() == results.keys()
    for name, value in values.items():
        np.testing.assert_allclose(results[name], value, err_msg=name, **tolerance)


@functools.cache
def large_batches(keras):
    strategy = tf.distribute.get_strategy()
    return scenarios.accumulated(keras, strategy, "graph", sizes=(12, 12, 5), window=1)


def uneven_batches(keras):
    table, kernel, bias = scenarios.initial_weights([(6, 3), (3, 2), (2,)])
    data = (scenarios.TOKENS, TARGETS[:17], scenarios.WEIGHTS[:, None])

    def forward(tokens, targets, weights):
        hidden = table[tokens].mean(axis=1)
        outputs = hidden @ kernel + bias
        loss = np.mean(weights * (outputs - targets) ** 2) + L2 * np.sum(kernel**2)
        loss += ACTIVITY_L1 * np.abs(outputs).sum() / len(tokens)
        return hidden, outputs, loss, np.sum(weights * np.abs(outputs - targets)) / 2

    losses = errors = 0
    for start in (0, 8, 16):
        tokens, targets, weights = (array[start : start + 8] for array in data)
        hidden, outputs, loss, error = forward(tokens, targets, weights)
        losses, errors = losses + loss * len(tokens), errors + error
        upstream = (weights * (outputs - targets) + ACTIVITY_L1 * np.sign(outputs)) / len(tokens)
        np.subtract.at(table, tokens, LEARNING_RATE * (upstream @ kernel.T)[:, None] / 2)
        kernel -= LEARNING_RATE * (hidden.T @ upstream + 2 * L2 * kernel)
        bias -= LEARNING_RATE * upstream.sum(axis=0)
    _, outputs, loss, error = forward(*data)
    return {
        "weights": np.concatenate([table, kernel, bias], axis=None),
        "steps": 3,
        "train": [losses / 17, errors / scenarios.WEIGHTS.sum()],
        "eval": [loss, error / scenarios.WEIGHTS.sum()],
        "predictions": outputs,
    }


def mlp_after(batches):
    """Returns the weights of `scenarios.mlp` after SGD on those batches of 8."""
    weights = w1, b1, w2, b2 = scenarios.initial_weights([(3, 4), (4,), (4, 2), (2,)])
    for index in batches:
        x, y = (array[8 * index : 8 * index + 8] for array in (FEATURES, TARGETS))
        hidden = np.tanh(x @ w1 + b1)
        outer = (hidden @ w2 + b2 - y) / 8
        inner = outer @ w2.T * (1 - hidden**2)
        gradients = (x.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= LEARNING_RATE * gradient
    return np.concatenate(weights, axis=None)
