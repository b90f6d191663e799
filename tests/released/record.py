"""Pins the release that is imported: `python -m tests.released.record COMMIT`.

Run it with that commit's `orbitlite` on the path. Into a new folder beside this file, it writes
the release's run folders, the results of its unbroken runs, and what its manual shows: the code of
each page, and the names, flags and config keys. Only the newest release keeps those last two.
"""

import importlib
import json
import os
import pathlib
import sys
import tempfile

import numpy as np

import orbitlite
from benchmarks import forked
from orbitlite._base import seeds
from tests import manual, thinning
from tests.released import programs, surface

HERE = pathlib.Path(__file__).parent


def run(program, flavour, folder, part, seed):
    """Returns the program's results. Each runs in new processes, as a restarted job does."""
    workers = 2 if program in programs.ON_TWO_WORKERS else 1
    with forked.job(_run, program, flavour, folder, part, seed, num_workers=workers) as job:
        results, *_ = (worker.receive() for worker in job)
    return results


def _run(send, program, flavour, folder, part, seed):
    seeds.draw = lambda: 1000 + seed  # So a resumed run has to find the seed that was drawn.
    os.chdir(folder.parent)  # So that no file names the folders above.
    results = program(importlib.import_module(flavour), folder.name, part, seed)
    send({name: np.asarray(value).tolist() for name, value in results.items()})


def _write(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(commit):
    release, results = HERE / commit, {}
    release.mkdir()
    _write(release / "surface.json", surface.describe())
    (release / "manual").mkdir()
    for name, page in manual.pages(pathlib.Path(orbitlite.__file__).parents[1]).items():
        if code := manual.code_of(page):
            (release / "manual" / f"{name}.txt").write_text(code)
    for program in programs.ALL:
        for flavour in thinning.FLAVOURS:
            name = f"{program.__name__}-{flavour}"
            run(program, flavour, release / name, "first", seed=0)
            with tempfile.TemporaryDirectory() as scratch:
                results[name] = run(program, flavour, pathlib.Path(scratch, name), "whole", seed=0)
    _write(release / "results.json", results)
    # These name the host and the process that wrote them.
    for lock in release.glob("**/.lock"):
        lock.write_text("")
    for index, events in enumerate(sorted(release.glob("**/events.out.tfevents.*"))):
        events.rename(events.with_name(f"events.out.tfevents.{index}.v2"))


if __name__ == "__main__":
    main(*sys.argv[1:])
