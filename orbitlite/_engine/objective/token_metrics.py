"""Splits a metric in two: its value for each token, and the running sums of those values."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orbitlite._compat import metrics
from orbitlite._compat.detect import is_keras
from orbitlite._compat.patches import patched


def function_of(metric: Any) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None:
    """Returns the per-token function of `metric`, or None if it is not a mean of one."""
    if not is_keras(metric, "metrics.Metric"):
        return metric
    if (slot := metrics.function_slot(metric)) is None:
        return None
    function, kwargs = getattr(slot.owner, slot.name), slot.kwargs
    return lambda labels, logits: function(tf.cast(labels, metric.dtype), logits, **kwargs)


@contextlib.contextmanager
def precomputed(metric: Any, values: tf.Tensor) -> Iterator[Any]:
    """Yields the metric or function, changed to use the per-token `values` as they are."""

    @tf.autograph.experimental.do_not_convert
    def answer(*_: Any, **__: Any) -> tf.Tensor:
        return values

    if (slot := metrics.function_slot(metric)) is None:
        yield answer
        return
    with patched(slot.owner, **{slot.name: answer}):
        yield metric
