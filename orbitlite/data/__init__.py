"""Input that knows its position."""

from orbitlite.data.array_source import ArraySource

__all__ = ["ArraySource"]
