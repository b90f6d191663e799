"""Strategies, clusters and agreement between workers."""

from orbitlite._placement.workers import is_chief
from orbitlite.distribute._strategies import get_strategy

__all__ = ["get_strategy", "is_chief"]
