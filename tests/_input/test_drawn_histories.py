"""A sample of the drawn histories. `python -m tests._input.drawn.histories 300` is the long run."""

import os

import numpy as np
import pytest

from tests._input.drawn import histories, inputs

# 17 and 33 are Orbit programs on two workers. One's data draws its seeds and file order in Python,
# and the other's is augmented and sharded by file. 84 gives an endless generator a second day.
SEEDS = range(90) if os.environ.get("ORBITLITE_TEST_ALL") else (9, 17, 33, 84)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_history_uses_every_example_once_a_pass(seed, tmp_path):
    histories.check(seed, tmp_path, print)


def test_the_count_of_uses_detects_an_example_that_was_used_twice():
    program = histories.Program("trainer", "keras", "arrays", 1, None, 0, *[None] * 6)
    uses = np.ones((inputs.SIZE, 1))
    histories.check_counts(program, ([uses], []), day=0, passes=1)
    uses[5] = 2
    with pytest.raises(AssertionError, match="more often"):
        histories.check_counts(program, ([uses], []), day=0, passes=1)
