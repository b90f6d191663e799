"""Pickles of release 0.1.0 name this module. Programs import from `orbitlite.state`."""

from orbitlite.state._containers import (  # noqa: F401
    TrackedDefaultDict,
    TrackedDict,
    TrackedList,
    TrackedOrderedDict,
    TrackedSet,
)
