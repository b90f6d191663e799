"""Two replicas and two worker processes: orbitlite against Orbit on the same strategy."""

import sys
from collections.abc import Sequence

from benchmarks.contenders import LOOP_STEPS
from benchmarks.race import race
from benchmarks.tables import Target, print_table, report
from benchmarks.workloads import WORKLOADS

_PLACES = {"two replicas": {"replicas": 2}, "two workers": {"workers": 2}}


def run(workloads: Sequence[str] = tuple(WORKLOADS)) -> bool:
    """Prints a table for each placement, and returns whether all targets were met."""
    targets = []
    for place, settings in _PLACES.items():
        rows = []
        for workload in workloads:
            with race(
                ("Orbit", "orbitlite"), workload, rounds=5, min_secs=10, **settings
            ) as runners:
                orbit, ours = runners.values()
            times = [f"{r.median / LOOP_STEPS * 1e6:,.0f} ({r.spread:.0%})" for r in (orbit, ours)]
            rows.append((workload, *times, ours.plan))
            least = 2.5 if (place, workload) == ("two replicas", "wide") else 1.0
            targets.append(Target(f"{place}: {workload}", orbit.median / ours.median, least))
        print_table(f"µs a step (spread) on {place}", ("", "Orbit", "orbitlite", "Tuner"), rows)
    return report(targets)


if __name__ == "__main__":
    sys.exit(not run(sys.argv[1:] or tuple(WORKLOADS)))
