"""Counts that would crash the process, or overflow in a graph, are refused at once."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._base import checks


@pytest.mark.parametrize("steps", [10**9, 1e9, 2**16 + 1, float("inf")])
def test_huge_accumulation_steps_are_refused(steps):
    with pytest.raises(ValueError, match="`accumulation_steps` is .* at most 65,536"):
        orbitlite.TrainerOptions(accumulation_steps=steps)


def test_a_limit_on_failures_may_stand_for_never():
    options = orbitlite.TrainerOptions(max_skips_in_a_row=sys.maxsize, max_rollbacks=sys.maxsize)
    assert options.max_rollbacks == sys.maxsize
    with pytest.raises(ValueError, match="`max_skips_in_a_row` is .* at most"):
        orbitlite.TrainerOptions(max_skips_in_a_row=sys.maxsize + 1)


@pytest.mark.parametrize("check", [checks.check_count, checks.check_eval_steps])
@pytest.mark.parametrize("count", [2**31, np.int64(2**31), 1e30, 10**400])
def test_a_count_past_int32_is_refused(check, count):
    check("steps", 2**31 - 1)
    with pytest.raises(ValueError, match="`steps` is .* at most 2,147,483,647"):
        check("steps", count)


def test_the_length_of_an_evaluation_may_be_a_tensor():
    for steps in (-1, 5):
        checks.check_eval_steps("steps", tf.constant(steps))
    with pytest.raises(ValueError, match="Use 1 or more, or -1"):
        checks.check_eval_steps("steps", tf.constant(0))


def test_predict_refuses_a_huge_batch_size():
    with pytest.raises(ValueError, match="`batch_size` is 1000000000000. Use at most"):
        orbitlite.predict(tf.Module(), np.zeros(3), batch_size=10**12)
