"""A sample of the drawn programs. `python -m tests.conformance.drawn 300` is the long run."""

import os

import numpy as np
import pytest

from tests.conformance.drawn import draws, training
from tests.conformance.drawn.training import Outcome

# On one device, 4 clips its own gradient in micro-batches, and 451 needs a gradient cache with
# dropout. On two replicas, 17 fits with Dice, and 16 couples examples behind a closed gate. 101 has
# a running maximum and `OverAllExamples` on three, 78 runs on workers, and 22 on a mesh.
SEEDS = [4, 451, 17, 16, 101, 78, 22]
SEEDS += range(200, 230) if os.environ.get("ORBITLITE_TEST_ALL") else []


@pytest.mark.timeout(900)
def test_a_drawn_program_gives_one_devices_numbers_or_stops_and_names_the_cause():
    verdicts = [*draws.verdicts_of(SEEDS)]
    faults = [f"{draws.describe(each.seed)}\n{each.fault}" for each in verdicts if each.fault]
    assert not faults, "\n".join(faults)
    # A change to the draws gives these seeds other programs, which must cover as much.
    assert {draws.draw(seed)[1].placement for seed in SEEDS} == {*training.REPLICAS}
    assert {each.kind for each in verdicts} == {"equal", "stopped"}
    assert any(each.has_microbatches for each in verdicts)
    assert any(each.was_checked_by_hand for each in verdicts)


def test_other_numbers_and_a_stop_without_cause_are_faults():
    case, oracle = draws.draw(4), Outcome({"weights": np.ones(3)})
    assert draws.fault_of(*case, oracle, oracle) is None
    other = Outcome({"weights": np.array([1, 1.001, 1])})
    assert "weights 1.001 for 1" in draws.fault_of(*case, other, oracle)
    assert "without cause" in draws.fault_of(*case, Outcome(stop="Set `loss_scope`."), oracle)
    assert "by hand" in draws.fault_of(*case, oracle, Outcome(oracle.numbers, other.numbers))
