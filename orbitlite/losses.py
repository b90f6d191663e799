"""Losses that a Trainer, an Evaluator and `fit` compute in less memory than Keras does."""

from orbitlite._engine.objective.crossentropy import ChunkedCrossentropy

__all__ = ["ChunkedCrossentropy"]
