"""Input data that records how far it has been read, so that a run can resume from there."""

from orbitlite.data._array_source import ArraySource
from orbitlite.data._batches import Batches
from orbitlite.data._record_files import RecordFiles

__all__ = ["ArraySource", "Batches", "RecordFiles"]
