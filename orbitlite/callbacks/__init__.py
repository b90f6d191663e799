"""Callbacks for your own `model.fit`, of tf_keras or of Keras 3."""

from orbitlite.callbacks._resume import Resume
from orbitlite.callbacks._steps import RunActions, Throughput

__all__ = ["Resume", "RunActions", "Throughput"]
