"""Saving a run whole, and resuming it to the same bits."""

from orbitlite.checkpoint._errors import CheckpointError
from orbitlite.checkpoint._loading import warm_start
from orbitlite.checkpoint._manager import CheckpointManager
from orbitlite.checkpoint._signals import Preempted

__all__ = ["CheckpointError", "CheckpointManager", "Preempted", "warm_start"]
