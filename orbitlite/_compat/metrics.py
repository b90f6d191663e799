"""Reads the function inside a metric, and which metrics a compiled model reports."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras


def wrapped_function(metric: Any) -> Any:
    """Returns the function of a `MeanMetricWrapper`, or None for any other metric."""
    return metric._fn if is_keras(metric, "metrics.MeanMetricWrapper") else None


def function_slot(metric: Any) -> tuple[Any, str, Mapping[str, Any]] | None:
    """Returns `(owner, attribute, kwargs)` of the function that `metric` averages, or None."""
    if (flavour := flavour_of(metric)) is None or not is_keras(metric, "metrics.Metric"):
        return None
    update = type(metric).update_state
    if update is flavour.module.metrics.MeanMetricWrapper.update_state:
        return metric, "_fn", metric._fn_kwargs
    if update.__module__ == "keras_hub.src.metrics.perplexity":
        return metric._crossentropy, "fn", metric._crossentropy._fn_kwargs
    return None


def by_result_name(model: Any) -> dict[str, Any]:
    """Returns a compiled model's metrics by the names that they have, or will have, in its logs."""
    return _as_given(model) | {metric.name: metric for metric in compiled.all_metrics(model)}


def _as_given(model: Any) -> dict[str, Any]:
    """Maps `name` and `{output}_{name}` to each metric given to `compile`, if not built yet."""
    is_keras_3 = flavour_of(model) is Flavour.KERAS_3
    container = model._compile_metrics if is_keras_3 else model.compiled_metrics
    if container is None or container.built:
        return {}
    found: dict[str, Any] = {}
    for given in (container._user_metrics, container._user_weighted_metrics):
        outputs = [*(getattr(model, "output_names", None) or ())]
        outputs += given if isinstance(given, Mapping) else ()
        for metric in tf.nest.flatten(given):
            if name := getattr(metric, "name", None):
                found |= dict.fromkeys([name, *(f"{output}_{name}" for output in outputs)], metric)
    return found
