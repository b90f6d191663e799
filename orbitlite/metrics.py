"""Metrics that an Evaluator, `evaluate` and `fit` compute, and that Keras cannot."""

from orbitlite._engine.over_all_examples.metric import OverAllExamples

__all__ = ["OverAllExamples"]
