"""Input data that records how far it has been read, so that a run can resume from there."""

from orbitlite.data._array_source import ArraySource
from orbitlite.data._batches import Batches

__all__ = ["ArraySource", "Batches"]
