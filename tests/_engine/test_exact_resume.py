"""Telling a variable that each process draws anew from one that the user has edited."""

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._engine.exact_resume import saved_values_hold, unsavable_state

DRAWS = {
    "normal": lambda rng: rng.normal(size=[300, 40]).astype("float32"),
    "small": lambda rng: rng.normal(size=8).astype("float32"),
    "phases": lambda rng: rng.uniform(0, 6.28, 128),
    "permutation": lambda rng: rng.permutation(100),
    "mask": lambda rng: rng.uniform(size=1000) < 0.9,
}
COUNTS = np.random.default_rng(0).poisson(1000, [2, 500])
ZIPF = COUNTS / np.arange(1, 501)
EDITS = {
    "typed": (np.float32([0.3, -1.7]), np.float32([0.6, -2.1])),
    "few_classes": (1 / ZIPF[0, :5], 1 / ZIPF[1, :5]),
    "balanced_classes": 1 / COUNTS,
    "skewed_classes": 1 / ZIPF,
    "one_hot": np.eye(500)[:2],
    "first_weights": (np.ones(500), ZIPF[0]),
    "words": (["a", "b"], ["c", "d"]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_value_is_restored(name):
    rng = np.random.default_rng(0)
    assert saved_values_hold({name: [tf.constant(DRAWS[name](rng)) for _ in range(2)]})


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_applies(name):
    assert not saved_values_hold({name: [*map(tf.constant, EDITS[name])]})


def test_a_sampler_that_learns_is_state():
    assert "log-uniform sampler" in unsavable_state(["LearnedUnigramCandidateSampler"], "x")[0]
    assert not unsavable_state(["AllCandidateSampler", "RandomIndexShuffle"], "x")
