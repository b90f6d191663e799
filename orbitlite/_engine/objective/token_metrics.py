"""Splits a metric in two: its value for each token, and the running sums of those values."""

# ruff: noqa: SLF001

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import flavour_of, is_keras
from orbitlite._compat.patches import patched


def function_of(metric: Any) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None:
    """Returns what a metric or a function computes from labels and logits, if it can be had."""
    if not is_keras(metric, "metrics.Metric"):
        return metric
    if (place := _place_of(metric)) is None:
        return None
    function = functools.partial(getattr(*place), **place[0]._fn_kwargs)
    return lambda labels, logits: function(tf.cast(labels, metric.dtype), logits)


@contextlib.contextmanager
def answering(metric: Any, values: tf.Tensor) -> Iterator[Any]:
    """Gives the metric or function, which then finds `values` in place of computing them."""

    @tf.autograph.experimental.do_not_convert
    def answer(*_: Any, **__: Any) -> tf.Tensor:
        return values

    if (place := _place_of(metric)) is None:
        yield answer
        return
    with patched(place[0], **{place[1]: answer}):
        yield metric


def _place_of(metric: Any) -> tuple[Any, str] | None:
    """Returns the object and the attribute that hold the metric's function."""
    if (flavour := flavour_of(metric)) is None or not is_keras(metric, "metrics.Metric"):
        return None
    update = type(metric).update_state
    if update is flavour.module.metrics.MeanMetricWrapper.update_state:
        return metric, "_fn"
    if update.__module__ == "keras_hub.src.metrics.perplexity":
        return metric._crossentropy, "fn"
    return None
