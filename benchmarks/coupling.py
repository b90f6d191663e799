"""What one device's numbers cost: for a loss that needs the whole batch, and for one that does not.

`contrastive` races the step of `examples/contrastive.py` under its memory limit against the plain
step. `sums` races steps that are a sum over examples against another version of the package.
"""

import argparse
import dataclasses
import functools
import importlib.util
import os
import pathlib
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

import orbitlite
from benchmarks.contenders import Contender, Entry, Job, engine
from benchmarks.race import race, require_success
from benchmarks.tables import print_table
from benchmarks.workloads import REAL, TOYS, Workload
from orbitlite._engine.coupling.check import CouplingCheck

_ROOT = pathlib.Path(__file__).parents[1]
# Each with the steps of a loop.
_SUMS = {"small": (TOYS["small"], 500), "attention": (TOYS["attention"], 50)}
_SUMS |= {"encoder": (REAL["encoder"], 2)}
_SPLITS = {"one device": (1, 1), "2 replicas": (2, 1), "accumulation of 2": (1, 2)}


def _example() -> Any:
    return importlib.import_module("examples.contrastive")  # It needs keras-hub.


class _Pairs(Workload):
    """The example's model, data and loss."""

    def dataset(self, model: Any) -> Any:
        pairs = _example().read_pairs()
        tokens = _example().tokenize(pairs[: len(pairs) - len(pairs) % self.batch_size])
        arrays = tokens, np.zeros(len(tokens))
        return orbitlite.data.ArraySource(arrays, self.batch_size, repeat=True)

    def new_loss(self) -> Any:
        return _example().in_batch_softmax


def _minilm(_: Any) -> Any:
    import keras_hub

    return _example().pair_encoder(keras_hub.models.BertBackbone.from_preset(_example().PRESET))


def _keeping_the_first_step(job: Job, folder: pathlib.Path, memory_limit: str | None) -> None:
    """Trains, and writes down the first step: its weights, Adam's moments and the check's time."""
    find, check_secs = CouplingCheck.find, [0.0]

    def timed_find(*args: Any) -> Any:
        start, answer = time.perf_counter(), find(*args)
        check_secs.append(time.perf_counter() - start)
        return answer

    def write(name: str, variables: Sequence[Any]) -> None:
        with (folder / name).open("wb") as file:
            for variable in variables:
                variable.numpy().tofile(file)

    def pause(*report: Any) -> None:
        if not (folder / "after").exists():
            write("after", job.model.trainable_variables)
            write("moments", [one for one in job.optimizer.variables if "momentum" in one.name])
            (folder / "check").write_text(str(sum(check_secs)))
        job.pause(*report)

    folder.mkdir()
    write("before", job.model.trainable_variables)
    with mock.patch.object(CouplingCheck, "find", timed_find):
        engine(dataclasses.replace(job, pause=pause), memory_limit=memory_limit, seed=0)


def contrastive(loops: int, batch_size: int, memory_limit: str) -> None:
    """Prints the time and the memory of both steps, and how far their first updates differ."""
    settings = {"optimizer": "AdamW", "learning_rate": _example().RATE, "libraries": ("keras_hub",)}
    workload = _Pairs(build=_minilm, batch_size=batch_size, **settings)
    limits = {"No limit": None, memory_limit: memory_limit}
    with tempfile.TemporaryDirectory() as root:
        entries = {}
        for name, limit in limits.items():
            folder = pathlib.Path(root, name)
            train = functools.partial(_keeping_the_first_step, folder=folder, memory_limit=limit)
            entries[name] = Entry(Contender(name, train, "orbitlite"), workload, loops, 1)
        require_success(results := race(entries, rounds=loops, deadline_secs=300 * loops))
        before, after, moments = (
            np.stack([np.fromfile(pathlib.Path(root, name, kind), np.float32) for name in limits])
            for kind in ("before", "after", "moments")
        )
        check_secs = float(pathlib.Path(root, memory_limit, "check").read_text())
    plain = results["No limit"]
    rows = [
        [
            name,
            f"{result.peak_mib[-1]:,.0f}",
            f"{result.step_secs:.2f} ({result.step_secs / plain.step_secs:.2f})",
            f"{result.first_step_secs:.1f}",
            f"{result.losses[0]:.5f}",
            f"{result.losses[-1]:.5f}",
        ]
        for name, result in results.items()
    ]
    header = ["", "Peak MiB", "Seconds a step", "To the first step", "First loss", "Last loss"]
    print_table(f"**MiniLM with in-batch negatives, {batch_size} pairs a step**", header, rows)
    steps = check_secs / plain.step_secs
    print(f"\nThe start-up check took {check_secs:.2f} s, or {steps:.2f} of a plain step.")
    # After one step, Adam's first moment is a tenth of the gradient.
    rows = [
        [
            name,
            f"{np.abs(wanted).max():.1e}",
            f"{np.abs(found - wanted).max():.1e}",
            f"{np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.1e}",
        ]
        for name, (wanted, found) in {"Gradient": 10 * moments, "Update": after - before}.items()
    ]
    header = ["", "Largest entry", "Largest difference", "Relative difference in norm"]
    print_table(
        "**The first step under the limit against the plain one, with dropout**", header, rows
    )


def _copy_package(version: str, folder: str) -> None:
    """Puts the package of a commit, or of another checkout, into `folder`."""
    if (package := pathlib.Path(version, "orbitlite")).is_dir():
        pathlib.Path(folder, "orbitlite").symlink_to(package.resolve())
        return
    archive = subprocess.check_output(["git", "archive", version, "orbitlite"], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def sums(loops: int, version: str, workloads: Sequence[str]) -> None:
    """Prints the time of a step, and to the first step, of this tree and of `version`."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _copy_package(version, folder)
        # Without PYTHONSAFEPATH, the working folder's package would come first.
        other = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join([folder, str(_ROOT)])}
        for name in workloads:
            workload, loop_steps = _SUMS[name]
            for split, (replicas, accumulation) in _SPLITS.items():
                train = functools.partial(engine, plan="graph", accumulation_steps=accumulation)
                contenders = [Contender("", train, "orbitlite", environment=e) for e in ({}, other)]
                entries = {
                    key: Entry(contender, workload, loops, loop_steps, replicas)
                    for key, contender in zip(("This tree", version), contenders, strict=True)
                }
                require_success(results := race(entries, rounds=loops))
                ours, theirs = results.values()
                steps = [f"{1e3 * result.step_secs:.3f}" for result in (ours, theirs)]
                starts = [f"{result.first_step_secs:.2f}" for result in (ours, theirs)]
                ratio = f"{ours.step_secs / theirs.step_secs:.2f}"
                rows.append([f"`{name}`, {split}", *steps, ratio, *starts])
    header = ["", "Step, ms", "The other's", "Ratio", "To the first step, s", "The other's"]
    print_table(f"**Sums over examples: this tree against {version}**", header, rows)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the case on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coupling", description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    pairs, summed = cases.add_parser("contrastive"), cases.add_parser("sums")
    for case in (pairs, summed):
        case.add_argument("--loops", type=int, default=8, help="loops in a run (default: 8)")
    pairs.add_argument("--batch-size", type=int, help="by default, the example's")
    pairs.add_argument("--memory-limit", help="by default, the example's")
    summed.add_argument("version", help="a commit, or the folder of another checkout")
    summed.add_argument("--workloads", nargs="+", choices=_SUMS, default=[*_SUMS])
    given = parser.parse_args(argv)
    if given.loops < 2:
        parser.error(f"--loops is {given.loops}. Use 2 or more.")
    if given.case == "sums":
        sums(given.loops, given.version, given.workloads)
    elif importlib.util.find_spec("keras_hub"):
        batch_size = given.batch_size or _example().BATCH_SIZE
        contrastive(given.loops, batch_size, given.memory_limit or _example().MEMORY_LIMIT)
    else:
        parser.error("`contrastive` needs keras-hub. Run `make bench-contrastive`.")


if __name__ == "__main__":
    # A contender's process unpickles this module's functions, so they must not be of `__main__`.
    importlib.import_module("benchmarks.coupling").main()
