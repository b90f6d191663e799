"""Callbacks for your own `model.fit`, of tf_keras or of Keras 3."""

from orbitlite.callbacks._resume import Resume
from orbitlite.callbacks._run_actions import RunActions
from orbitlite.callbacks._throughput import Throughput

__all__ = ["Resume", "RunActions", "Throughput"]
