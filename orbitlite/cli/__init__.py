"""The `orbitlite` command, and the functions from which to build your own training binary."""

from orbitlite.cli._binary import define_flags, main, run_experiment
from orbitlite.cli._registry import register_experiment

__all__ = ["define_flags", "main", "register_experiment", "run_experiment"]
