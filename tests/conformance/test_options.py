"""Each option, alone and with all others, keeps one device's numbers on each placement and plan."""

import functools
import importlib

import numpy as np
import pytest

from benchmarks import forked
from tests import thinning
from tests._engine.small_models import ROUNDING
from tests.conformance import options

PLANS = {
    "one_device": ("eager", "graph", "xla_step", "xla_loop"),
    "two_replicas": ("eager", "graph", "xla_step"),
    "two_workers": ("eager", "graph", "xla_step"),
    "mesh": ("graph",),
}
NEEDS_A_GRAPH = ("recompute", "memory_limit", "all")
ALL_CASES = [
    (placement, flavour, plan, option)
    for placement, plans in PLANS.items()
    for flavour in thinning.FLAVOURS
    for plan in plans
    for option in options.OPTIONS
    if not (plan == "eager" and option in NEEDS_A_GRAPH)
]
CASES = thinning.pairwise(ALL_CASES)
JOBS = {"two_workers": (options.on_two_workers, 2), "mesh": (options.on_a_mesh, 1)}


@functools.cache
def on_one_device(keras, has_groups):
    """Of the options, only groups may change the numbers."""
    groups = options.OPTIONS["groups"] if has_groups else {}
    return options.train(keras, None, "graph", groups)[0]


@functools.cache
def from_other_processes(placement):
    """Runs all cases of a placement in one job. Returns each worker's results, by case."""
    function, num_workers = JOBS[placement]
    cases = [case[1:] for case in CASES if case[0] == placement]
    with forked.job(function, cases, num_workers=num_workers) as workers:
        return {case: [worker.receive() for worker in workers] for case in cases}


def as_parameter(case):
    marks = [pytest.mark.xdist_group(case[0]), pytest.mark.timeout(1200)]
    return pytest.param(*case, marks=marks if case[0] in JOBS else [])


@pytest.mark.parametrize(("placement", "flavour", "plan", "option"), [*map(as_parameter, CASES)])
def test_an_option_keeps_one_devices_numbers(placement, flavour, plan, option, strategy_of):
    keras, settings = importlib.import_module(flavour), options.OPTIONS[option]
    if placement in JOBS:
        results = from_other_processes(placement)[flavour, plan, option]
    else:
        strategy = strategy_of(1 if placement == "one_device" else 2)
        results = [options.train(keras, strategy, plan, settings)]
    expected = on_one_device(keras, "groups" in settings)
    for numbers, memory in results:
        np.testing.assert_allclose(numbers, expected, **ROUNDING)
        assert ("2 micro-batches" in memory) == ("memory_limit" in settings)


def test_groups_change_the_reference_numbers(keras):
    assert np.abs(on_one_device(keras, True) - on_one_device(keras, False)).max() > 0.01


def test_the_sample_has_every_pair_of_placement_keras_plan_and_option():
    sampled, possible = (set().union(*map(thinning.pairs_in, each)) for each in (CASES, ALL_CASES))
    assert sampled == possible
