"""Moved to `_variables/split.py`."""

from orbitlite._variables.split import Share, share_of

__all__ = ["Share", "share_of"]
