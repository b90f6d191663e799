"""Runs the benchmarks that are named, or all. Exits with 1 if a target was missed."""

import argparse
import subprocess
import sys

NAMES = ("speed", "scaling", "toolbox", "checkpoints", "sharding", "monitoring")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
names = parser.parse_args().names or NAMES
if unknown := sorted(set(names) - set(NAMES)):
    parser.error(f"There is no benchmark {unknown[0]!r}. Use any of {', '.join(NAMES)}.")

# A process each, since they set up TensorFlow's devices in different ways.
failed = [name for name in names if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
print(f"\nMissed a target, or failed: {', '.join(failed)}." if failed else "\nAll targets met.")
sys.exit(bool(failed))
