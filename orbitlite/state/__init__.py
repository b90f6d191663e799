"""Stateless scopes and attribute tracking, for variables of any kind."""

from orbitlite.state.containers import TrackedDict, TrackedList, TrackedSet
from orbitlite.state.tracker import (
    DoNotTrackScope,
    DotNotTrackScope,
    Tracker,
    is_tracking_enabled,
    no_automatic_dependency_tracking,
)

__all__ = [
    "DoNotTrackScope",
    "DotNotTrackScope",
    "TrackedDict",
    "TrackedList",
    "TrackedSet",
    "Tracker",
    "is_tracking_enabled",
    "no_automatic_dependency_tracking",
]
