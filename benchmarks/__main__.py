"""Runs the benchmarks that are named, or all. Exits with 1 if a target was missed."""

import argparse
import re
import subprocess
import sys

NAMES = ("speed", "scaling", "toolbox", "checkpoints", "sharding", "monitoring")
# Each of some hundred processes writes these whatever its log level, which would bury the tables.
_START_UP_NOTE = re.compile(r"WARNING: All log messages before|I0000 ")


def _passes(name: str) -> bool:
    """Runs a benchmark in its own process, since each sets up TensorFlow's devices in its way."""
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        sys.stderr.writelines(line for line in process.stderr if not _START_UP_NOTE.match(line))
    return process.returncode == 0


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := sorted(set(names) - set(NAMES)):
    parser.error(f"There is no benchmark {unknown[0]!r}. Use any of {', '.join(NAMES)}.")

failed = [name for name in names if not _passes(name)]
print(f"\nMissed a target, or failed: {', '.join(failed)}." if failed else "\nAll targets met.")
sys.exit(bool(failed))
