"""The tuners' arithmetic: what trials cost, what they could save, and which plan wins."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

# The steps that run as a graph before any trial, to measure the run's pace.
FIRST_STEPS = 16
# The trials alone are over 5% of a shorter run.
MIN_STEPS = 200
# The share of the rest of a run that trials may take.
BUDGET = 0.05

_TRIAL_STEPS = 12
_COMPILER_START_SECS = 0.5
# XLA takes memory that it never gives back, so a tie goes to the graph.
_WORTH_A_CHANGE = 0.97

clock = time.perf_counter  # All timings of plans use this.


class Pace(NamedTuple):
    """The seconds of the `graph` plan's first step, which includes tracing, and of a later step."""

    first_secs: float
    step_secs: float

    def trial_secs(self, shapes: int = 1) -> float:
        """Estimates the seconds to time one XLA plan and compile it for `shapes` batch shapes."""
        compiling = 2 * self.first_secs + _COMPILER_START_SECS
        return compiling * shapes + _TRIAL_STEPS * self.step_secs

    def affords_from(self, secs: float) -> int:
        """Returns the fewest steps of a run such that `secs` is at most `BUDGET` (5%) of it."""
        return math.ceil(secs / (BUDGET * self.step_secs))


def step_estimates(
    trials: Mapping[str, float], pace: Pace, wait_secs: float, compiled_share: float
) -> dict[str, float]:
    """Estimates a real step's seconds by plan: trials omit the update and the wait for input.

    Args:
        trials: The seconds of a trial step, by plan. `graph` is among them.
        wait_secs: How long the input takes for a step. `xla_loop` cannot overlap that time.
        compiled_share: The update's time under XLA, as a fraction of its time without.
    """
    update = max(pace.step_secs - max(trials["graph"], wait_secs), 0)

    def estimate(plan: str) -> float:
        secs = trials[plan] + update * (1 if plan == "graph" else compiled_share)
        return secs + wait_secs if plan == "xla_loop" else max(secs, wait_secs)

    return {plan: estimate(plan) for plan in trials}


def fastest(estimates: Mapping[str, float]) -> str:
    """Returns the plan with the fewest estimated seconds, or `graph` if it is within 3%."""
    best = min(estimates, key=estimates.__getitem__)
    return best if estimates[best] < _WORTH_A_CHANGE * estimates["graph"] else "graph"
