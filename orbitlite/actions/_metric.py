"""Picks one number out of an output."""

from collections.abc import Callable

import tensorflow as tf

from orbitlite.runner import Output
from orbitlite.utils import get_value

MetricFn = Callable[[Output], float | tf.Tensor]


def read_metric(metric: str | MetricFn, output: Output) -> float:
    """Returns the value that a key names, or that a function computes."""
    if callable(metric):
        return float(get_value(metric(output)))
    if metric not in output:
        raise KeyError(
            f"`metric` is {metric!r}, but the output has {list(output)}. "
            "Use one of those, or a function of the output."
        )
    return float(get_value(output[metric]))
