"""Reads the function inside a metric, and which metrics a compiled model reports."""

from collections.abc import Iterator, Mapping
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


def container_of(model: Any) -> Any:
    """Returns the object in which Keras keeps the metrics given to `compile`, or None."""
    is_keras_3 = flavour_of(model) is Flavour.KERAS_3
    return model._compile_metrics if is_keras_3 else model.compiled_metrics


def as_compiled(model: Any) -> tuple[Any, Any]:
    """Returns the `metrics` and the `weighted_metrics` as they were given to `compile`."""
    if (container := container_of(model)) is None:
        return None, None
    return container._user_metrics, container._user_weighted_metrics


def update_calls(container: Any, y: Any, y_pred: Any, weights: Any) -> Iterator[tuple[Any, ...]]:
    """Yields `(name in logs, metric, y, y_pred, sample_weight)` for a built container's metrics.

    The tensors are the caller's own, where tf_keras would change their ranks and dtypes.
    """
    if is_keras_3 := flavour_of(container) is Flavour.KERAS_3:
        y, outputs, weights = map(container._flatten_y, (y, y_pred, weights))
        plain, weighted = container._flat_metrics, container._flat_weighted_metrics
    else:
        given = (container._conform_to_outputs(y_pred, one) for one in (y, y_pred, weights))
        y, outputs, weights = map(tf.nest.flatten, given)
        plain, weighted = container._metrics, container._weighted_metrics
    weights = weights if len(weights) >= len(y) else weights[:1] * len(y)
    for groups, factors in ((plain, [None] * len(y)), (weighted, weights)):
        for group, *arguments in zip(groups, y, outputs, factors, strict=False):
            prefix = f"{group.output_name}_" if is_keras_3 and group and group.output_name else ""
            for metric in filter(None, group.metrics if is_keras_3 and group else group or ()):
                if arguments[0] is not None:
                    yield prefix + metric.name, metric, *arguments


def _as_given(model: Any) -> dict[str, Any]:
    """Maps `name` and `{output}_{name}` to each metric given to `compile`, if not built yet."""
    container = container_of(model)
    if container is None or container.built:
        return {}
    found: dict[str, Any] = {}
    for given in as_compiled(model):
        outputs = [*(getattr(model, "output_names", None) or ())]
        outputs += given if isinstance(given, Mapping) else ()
        for metric in tf.nest.flatten(given):
            if name := getattr(metric, "name", None):
                found |= dict.fromkeys([name, *(f"{output}_{name}" for output in outputs)], metric)
    return found
