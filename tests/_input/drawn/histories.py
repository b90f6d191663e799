"""Draws a program and what happens to its run, and checks that each example is used once a pass.

`python -m tests._input.drawn.histories 300` is the long run. A second number is its first seed.
"""

import contextlib
import dataclasses
import os
import pathlib
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback

import numpy as np

from benchmarks import forked
from tests._input.drawn import inputs, training

_WAIT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Program:
    door: str
    keras: str
    source: str
    num_files: int
    seed: int | None
    buffer: int  # Of the shuffle, or 0 for none.
    augment: str | None
    repeat: str | None
    parallel: bool
    caches: bool
    holds_out: bool
    is_function: bool


@dataclasses.dataclass(frozen=True)
class Life:
    """One start of the program, which is killed after `steps` steps unless that is None."""

    folder: pathlib.Path = dataclasses.field(repr=False)
    batch_size: int
    workers: int = 1
    day: int = 0
    steps: int | None = None
    restart_input: bool = False

    @property
    def files(self):
        return self.folder.parent / "files" / f"day{self.day}"

    @property
    def go_on(self):
        return self.folder.parent / "go_on"

    def wait_to_go_on(self):
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self.go_on.exists():
            assert time.monotonic() < deadline, "Neither killed nor told to go on."
            time.sleep(0.01)


def draw_program(rng):
    door = rng.choice(["trainer", "trainer", "fit", "fit", "standard_trainer", "resume_callback"])
    sources = {
        "standard_trainer": [*inputs.DATASETS],
        "resume_callback": [*inputs.DATASETS, "arrays", "arrays", "sequence", "sequence"],
    }
    source = rng.choice(
        sources.get(door, [*inputs.DATASETS, *inputs.PYTHON, *[*inputs.SEEKABLE] * 2])
    )
    is_dataset = source in inputs.DATASETS
    can_repeat = source not in inputs.PYTHON and (source != "arrays" or door == "trainer")
    repeat = rng.choice(["examples", "batches", *[None] * 2 * (door != "standard_trainer")])
    is_function = is_dataset and door in ("trainer", "fit") and rng.random() < 0.2
    holds_out = source == "slices" and door in ("fit", "resume_callback") and rng.random() < 0.6
    return Program(
        door=door,
        keras=rng.choice(["keras", "tf_keras"]),
        source=source,
        num_files=rng.choice([1, 2, 5]),
        seed=rng.choice([None, None, None, 3]),
        buffer=rng.choice([0, 4, inputs.SIZE, inputs.SIZE]),
        augment=rng.choice([None, "op", "branch", "layer", "numpy"]),
        # Workers' shares differ in size, so their passes would drift apart.
        repeat=repeat if can_repeat and not is_function else None,
        parallel=rng.random() < 0.5,
        caches=rng.random() < 0.15,
        holds_out=holds_out and not is_function,
        is_function=is_function,
    )


def draw_change(rng, program, life):
    """Returns the fields of `life` that differ at the next start."""
    kinds = ["batch_size", "batch_size", "day"] + ["workers"] * 2 * _runs_on_workers(program)
    choices = {"batch_size": {2, 3, 5, 8}, "workers": {1, 2, 3}, "day": {min(life.day + 1, 1)}}
    kind = rng.choice(kinds)
    return {kind: rng.choice(sorted(choices[kind] - {getattr(life, kind)}) or [life.day])}


def _runs_on_workers(program):
    # Keras 3's own `fit` and optimizers do not run on several workers.
    return program.door in ("trainer", "fit") or (
        program.door == "standard_trainer" and program.keras == "tf_keras"
    )


def _may_lose_its_place(program, life, change):
    """Whether the manual lets this change stop a resume in the middle of a pass."""
    is_distributed = program.door == "standard_trainer"  # By TensorFlow, which shards it too.
    if "workers" in change:
        return program.is_function or is_distributed
    is_sharded = is_distributed and life.workers > 1
    # Python that draws for each batch gives other values, which cannot be told from other data.
    is_redrawn = program.source in inputs.PYTHON and program.augment is not None
    return "batch_size" in change and (program.source == "sequence" or is_sharded or is_redrawn)


def run(program, life, copy=None):
    """Returns how a life ended. With `copy`, the folder is copied there in place of the kill."""
    life.go_on.unlink(missing_ok=True)
    with forked.job(training.live, program, life, num_workers=life.workers) as workers:
        outcomes = [worker.receive() for worker in workers]
        if copy and outcomes[0][0] == "at the kill":
            with _frozen(workers):
                shutil.copytree(life.folder, copy)
            life.go_on.touch()
            outcomes = [worker.receive() for worker in workers]
    for kind, detail in outcomes:
        assert kind != "failed", detail
        assert kind == outcomes[0][0], f"The workers ended differently: {outcomes}"
    return outcomes[0]


@contextlib.contextmanager
def _frozen(workers):
    for worker in workers:
        os.kill(worker.process.pid, signal.SIGSTOP)
    time.sleep(0.05)  # For a write that is under way.
    yield
    for worker in workers:
        os.kill(worker.process.pid, signal.SIGCONT)


def check_counts(program, result, day, passes):
    """Checks that the day's examples were used alike: `passes` times, unless that is None."""
    weights, held_out = result
    uses = weights[0][:, 0][inputs.ids_of(day)]
    is_held_out = np.isin(inputs.ids_of(day), held_out)
    assert is_held_out.sum() == (inputs.HELD_OUT if program.holds_out else 0)
    assert not uses[is_held_out].any(), f"Trained on held-out examples: {uses}"
    uses = uses[~is_held_out]
    assert uses.any(), "The data was not trained on."
    # TensorFlow gives each worker some of the files, and each then has passes of its own length.
    may_drift = program.door == "standard_trainer" and program.source in inputs.READ_FROM_FILES
    for share in inputs.in_files(uses, program.num_files) if may_drift else [uses]:
        assert np.ptp(share) <= bool(program.repeat), f"Some examples were used more often: {uses}"
    assert program.repeat or passes in (None, uses[0]), f"Not {passes} passes: {uses}"


def check(seed, folder, log):
    """Raises AssertionError unless the history of that seed uses each example once a pass."""
    rng = random.Random(seed)
    log(program := draw_program(rng))
    inputs.write_files(folder / "files", program.num_files)
    passes = training.EPOCHS if program.door in ("fit", "resume_callback") else 1
    workers = rng.choice([1] * 5 + [2] * _runs_on_workers(program))
    life = Life(folder / "run", rng.choice([1, 3, 4]), workers)

    def start(life, may_be_killed=False, copy=None):
        # A save waits for the one before, so the third step comes after a complete checkpoint.
        steps = rng.randint(3, 7 if passes == 1 else 13) if may_be_killed else None
        log(life := dataclasses.replace(life, steps=steps))
        kind, detail = run(program, life, copy)
        log(f"{kind}: {detail}" if kind == "stopped" else kind)
        return kind, detail

    # The first life goes on unbroken, and the others begin with what a kill would have left of it.
    kind, unbroken = start(life, may_be_killed=True, copy=folder / "killed")
    assert kind == "finished", unbroken
    check_counts(program, unbroken, 0, passes)
    if (folder / "killed").exists():
        life = dataclasses.replace(life, folder=folder / "killed")
    kind = "at the kill" if life.folder.name == "killed" else "finished"
    result, is_unchanged, kills_left = unbroken, True, rng.choice([0, 0, 1, 2])
    while kind != "finished":
        change = draw_change(rng, program, life) if rng.random() < 0.55 else {}
        changed = dataclasses.replace(life, **change)
        kind, result = start(changed, may_be_killed=kills_left > 0)
        kills_left -= 1
        if changed.day != life.day:
            assert kind == "stopped", "Other data did not stop an unfinished run."
        if kind != "stopped":
            life, is_unchanged = changed, is_unchanged and changed == life
            continue
        message, steps = result
        assert changed.day != life.day or _may_lose_its_place(program, life, change), message
        assert "restart_input" in message and steps == 0, result
        if changed.day != life.day:
            life, is_unchanged, passes = changed, False, None
            kind, result = start(dataclasses.replace(life, restart_input=True))
            assert kind == "finished", result
    check_counts(program, result, life.day, passes)
    if is_unchanged:
        np.testing.assert_equal(result[0], unbroken[0], "Other bits than the unbroken run's.")
    if rng.random() < 0.25:
        _check_next_day(program, life, start, result, rng)


def _check_next_day(program, life, start, before, rng):
    life = dataclasses.replace(life, day=life.day + 1)
    kind, result = start(life, may_be_killed=rng.random() < 0.4)
    if kind == "at the kill":
        kind, result = start(life)
    if (
        kind == "stopped"
        and program.source == "from_generator"
        and program.door == "standard_trainer"
    ):
        assert "restart_input" in result[0]  # In mid-pass, new data looks like another order.
        kind, result = start(dataclasses.replace(life, restart_input=True))
    assert kind == "finished", result
    is_fit = program.door in ("fit", "resume_callback")
    check_counts(program, result, life.day, training.EPOCHS if is_fit else 1)
    earlier = slice(life.day * inputs.SIZE)
    np.testing.assert_equal(result[0][0][earlier], before[0][0][earlier])


def main(count, first_seed=0):
    """Checks that many histories, and returns how many failed."""
    forked.PRELOAD += ["datasets", "orbitlite.callbacks", "orbitlite.fitting", training.__name__]
    failed = 0
    for seed in range(first_seed, first_seed + count):
        events = []
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(seed, pathlib.Path(folder), events.append)
            except Exception:
                failed += 1
                print(f"Seed {seed}:", *events, traceback.format_exc(-1), sep="\n", flush=True)
        if seed % 10 == 9:
            print(f"Checked up to seed {seed}.", flush=True)
    print(f"{count - failed} histories used every example once a pass, and {failed} did not.")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
