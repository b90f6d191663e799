"""Exact resume for a step that the user runs: an Orbit trainer's, or that of Keras's own `fit`."""

from orbitlite._engine.user_step.step import UserStep

__all__ = ["UserStep"]
