"""Checks that drawn programs give one device's numbers however their step is split, or stop."""

import argparse
import collections
import sys

from tests.conformance.drawn import draws


def main():
    """Prints each failure and a summary, and returns how many failed."""
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.drawn", description=__doc__)
    parser.add_argument("count", type=int, help="the number of seeds")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    given, verdicts = parser.parse_args(), []
    for verdict in draws.verdicts_of(range(given.first, given.first + given.count), at_once=2):
        verdicts.append(verdict)
        if verdict.fault:
            print(draws.describe(verdict.seed), f"  {verdict.fault}", sep="\n", flush=True)
        if len(verdicts) % 50 == 0:
            print(f"Checked {len(verdicts)} draws.", flush=True)
    kinds = collections.Counter(verdict.kind for verdict in verdicts)
    split = sum(verdict.has_microbatches for verdict in verdicts)
    by_hand = sum(verdict.was_checked_by_hand for verdict in verdicts)
    print(f"{kinds['equal']} equal, {kinds['stopped']} stopped, {kinds['failed']} failed.")
    print(f"A memory limit chose micro-batches in {split}, and a loop by hand checked {by_hand}.")
    return kinds["failed"]


if __name__ == "__main__":
    sys.exit(bool(main()))
