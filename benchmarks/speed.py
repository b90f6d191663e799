"""One device: orbitlite against Orbit and against both `fit`s, in speed and memory."""

import pathlib
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from benchmarks import chart
from benchmarks.contenders import LOOP_STEPS, OURS, PEERS
from benchmarks.race import Runner, race
from benchmarks.tables import Target, print_table, report
from benchmarks.workloads import WORKLOADS

_CHART = pathlib.Path("runs/speed.svg")
_EARLY_LOOP = 4  # Memory is compared between this loop and one ten times as late.


def run(workloads: Sequence[str] = tuple(WORKLOADS)) -> bool:
    """Prints a table for each workload, and returns whether all targets were met."""
    peak, results = _matmul_peak(), {}
    print(f"Matrix-multiply peak: {peak / 1e9:.0f} GFLOP/s")
    for workload in workloads:
        with race([*PEERS, *OURS], workload) as runners:
            while len(runners["orbitlite"].peak_mib) <= 10 * _EARLY_LOOP:
                runners["orbitlite"].turn()
        results[workload] = runners
        print_table(
            f"{workload}. {runners['orbitlite'].plan}",
            ("", "µs a step", "Spread", "First step, s", "Peak MiB", "Share of peak"),
            [_row(name, r, WORKLOADS[workload].flops / peak) for name, r in runners.items()],
        )
    _draw(results)
    return report(list(_targets(results)))


def _draw(results: Mapping[str, Mapping[str, Runner]]) -> None:
    shown = {"Keras 3 fit": "keras fit", "Orbit": "Orbit", "orbitlite": "orbitlite"}
    groups = {
        workload: {
            label: runners["Orbit"].median / runners[name].median for label, name in shown.items()
        }
        for workload, runners in results.items()
    }
    _CHART.parent.mkdir(exist_ok=True)
    _CHART.write_text(chart.bars("Steps a second against Orbit, all with their defaults", groups))
    print(f"\nThe chart is in {_CHART}.")


def _row(name: str, runner: Runner, ideal_secs: float) -> tuple[str, ...]:
    step_secs = runner.median / LOOP_STEPS
    return (
        name,
        f"{step_secs * 1e6:,.0f}",
        f"{runner.spread:.0%}",
        f"{max(runner.first_loop_secs - runner.median, 0):.1f}",
        f"{runner.peak_mib[-1]:,.0f}",
        f"{ideal_secs / step_secs:.0%}",
    )


def _targets(results: Mapping[str, Mapping[str, Runner]]) -> Iterator[Target]:
    def speedups(ours: str, *peers: str, average=statistics.median) -> dict[str, float]:
        return {
            workload: min(average(runners[peer].loop_secs) for peer in peers)
            / average(runners[ours].loop_secs)
            for workload, runners in results.items()
        }

    def each(name: str, ratios: Mapping[str, float], least: float, **others: float):
        return (Target(f"{name}: {w}", r, others.get(w, least)) for w, r in ratios.items())

    def overall(name: str, ratios: Mapping[str, float], least: float) -> Target:
        return Target(f"{name}: geometric mean", statistics.geometric_mean(ratios.values()), least)

    plain = speedups("orbitlite", "Orbit")
    # A median would not see the one loop in ten that saves.
    saving = speedups("orbitlite, checkpoints", "Orbit", average=statistics.mean)
    for name, ratios in (("Against Orbit", plain), ("Against Orbit, with checkpoints", saving)):
        yield overall(name, ratios, 2.0)
        yield from each(name, ratios, 1.0)
    yield from each("Against the best peer", speedups("orbitlite", *PEERS), 0.95, small=1.6)
    yield from each("An Orbit program", speedups("orbitlite, Orbit program", "Orbit"), 0.95)
    fits = speedups("orbitlite.fit", "keras fit")
    yield overall("orbitlite.fit against model.fit", fits, 2.0)
    yield from each("orbitlite.fit against model.fit", fits, 1.0, small=5.0)
    for workload, runners in results.items():
        ours, orbit = runners["orbitlite"].peak_mib, runners["Orbit"].peak_mib
        yield Target(f"Peak memory against Orbit: {workload}", ours[-1] / orbit[-1], at_most=1.25)
        growth = ours[10 * _EARLY_LOOP] / ours[_EARLY_LOOP]
        yield Target(f"Peak memory over ten times the steps: {workload}", growth, at_most=1.05)


def _matmul_peak(size: int = 2048) -> float:
    """Returns the best rate of a large matrix product, in FLOP/s."""
    matrix, times = tf.random.normal([size, size]), []
    for _ in range(20):
        start = time.perf_counter()
        tf.matmul(matrix, matrix)[0, 0].numpy()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


if __name__ == "__main__":
    sys.exit(not run(sys.argv[1:] or tuple(WORKLOADS)))
