"""Strategies, clusters and agreement between workers."""

from orbitlite.distribute.workers import is_chief

__all__ = ["is_chief"]
