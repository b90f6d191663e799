"""Moved to `_engine/overrides.py`."""

from orbitlite._engine.overrides import call_around

__all__ = ["call_around"]
