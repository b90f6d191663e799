"""Goes once `_keras/` imports from `actions._calling`."""

from orbitlite.actions._calling import StopTraining

__all__ = ["StopTraining"]
