"""Checkpoints that resume a run exactly, and the import and export of a model's weights."""

from orbitlite._base.errors import CheckpointError
from orbitlite.checkpoint._manager import CheckpointManager
from orbitlite.checkpoint._pack import pack
from orbitlite.checkpoint._signals import Preempted
from orbitlite.checkpoint._weights.export import export_weights
from orbitlite.checkpoint._weights.warm_start import warm_start

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "Preempted",
    "export_weights",
    "pack",
    "warm_start",
]
