"""Pickles of release 0.1.0 name this module. Programs import from `orbitlite.state`."""

from orbitlite.state._tracker import Tracker  # noqa: F401
