"""Runs the benchmark that is named, or the quick set, and prints its tables."""

import argparse
import re
import subprocess
import sys

NAMES = (
    "real",
    "embeddings",
    "kernels",
    "speed",
    "scaling",
    "ports",
    "array_memory",
    "augmentation",
    "records",
)
NAMES += ("toolbox", "checkpoints", "saving", "sharding", "monitoring", "footprint", "sweep")
QUICK_SET = ("real", "encoder", "ranking_adagrad", "ranking_adam", "lstm")
# Each process writes these whatever its log level, which would bury the tables.
_START_UP_NOTE = re.compile(r"WARNING: All log messages before|I0000 ")


def _run(name: str, *arguments: str) -> int:
    """Runs a benchmark in its own process, since each sets up TensorFlow's devices in its way."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        sys.stderr.writelines(line for line in process.stderr if not _START_UP_NOTE.match(line))
    return process.returncode


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("name", nargs="?", choices=(*NAMES, "all"))
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for that benchmark")
given = parser.parse_args()
if given.name == "all":
    if given.arguments:
        parser.error("`all` takes no arguments. Name one benchmark to give it some.")
    sys.exit(any([_run(name) for name in NAMES]))  # noqa: C419 - Each runs, even after a crash.
sys.exit(_run(given.name, *given.arguments) if given.name else _run(*QUICK_SET))
