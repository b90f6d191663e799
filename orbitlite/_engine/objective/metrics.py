"""Keras metrics, metric functions and running means, over all replicas."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import TypeGuard

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Metric, Nest
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import backing_variable, stored_variable, variables_of
from orbitlite._engine.objective.losses import Masks, combined_weights, metric_weights, unreduced
from orbitlite._engine.over_all_examples.metric import OverAllExamples
from orbitlite._engine.tracing import call_user_code
from orbitlite._placement.placement import Placement
from orbitlite.utils.common import get_value


class Means:
    """Running means by name. Each replica adds to its own sums, which are combined when read."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._sums: dict[str, tf.Variable] = {}

    def declare(self, name: str) -> tf.Variable:
        if name not in self._sums:
            with tf.init_scope(), self._placement.scope():
                self._sums[name] = tf.Variable(
                    lambda: tf.zeros([2]),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.SUM,
                )
        return self._sums[name]

    def add(self, name: str, total: tf.Tensor, count: tf.Tensor) -> None:
        self.declare(name).assign_add([tf.cast(total, tf.float32), tf.cast(count, tf.float32)])

    def variables(self) -> list[tf.Variable]:
        return list(self._sums.values())

    def sums(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._sums.items()}

    def results(self) -> dict[str, np.float32]:
        """Returns each mean, or NaN where the count is 0."""
        sums, nan = self.sums().items(), np.float32("nan")
        return {name: total / count if count else nan for name, (total, count) in sums}

    def reset(self) -> None:
        for variable in self._sums.values():
            for copy in self._placement.copies(variable):
                copy.assign(np.zeros(2, np.float32))


class Metrics:
    """Updates, reads and resets the `metrics` of a Trainer or an Evaluator, under unique names."""

    def __init__(self, metrics: Nest, placement: Placement, *, may_copy: bool = True) -> None:
        self._means = Means(placement)
        names = _names(metrics)
        self.names = tf.nest.pack_sequence_as(metrics, names)  # Nested as the metrics were given.
        named = zip(names, tf.nest.flatten(metrics), strict=True)
        self.by_name = {name: _placed(one, placement, may_copy) for name, one in named if name}
        for name, metric in self.by_name.items():
            if not (is_metric(metric) or isinstance(metric, OverAllExamples)):
                self._means.declare(name)

    def variables(self) -> list[tf.Variable]:
        """Returns every variable that updating the metrics may write."""
        return state_of(filter(is_metric, self.by_name.values())) + self._means.variables()

    def update(
        self, name: str, y_true: Nest, weights: Nest, masks: Masks, metric: Nest, y_pred: Nest
    ) -> None:
        """Updates `metric`, a Keras metric or a function, with one model output on one replica."""
        if is_metric(metric):
            weights = metric_weights(weights, masks)
            update = functools.partial(metric.update_state, y_true, y_pred, sample_weight=weights)
            call_user_code(update)
            return
        values = tf.cast(unreduced(metric, y_true, y_pred), tf.float32)
        if values.shape.rank == 0:  # The mean of the batch, which stands for each example.
            values = tf.fill(tf.shape(y_pred)[:1], values)
        fitting = [m for m in masks if m is not None and m.shape.rank <= values.shape.rank]
        weights = combined_weights(values, 1.0 if weights is None else weights, fitting)
        weights *= tf.ones_like(values)
        self._means.add(name, tf.reduce_sum(values * weights), tf.reduce_sum(weights))

    def results(self) -> dict[str, Nest]:
        objects = {name: metric for name, metric in self.by_name.items() if is_metric(metric)}
        return {**results_of(objects), **self._means.results()}

    def reset(self) -> None:
        self._means.reset()
        for metric in filter(is_metric, self.by_name.values()):
            metric.reset_state()


def is_metric(value: object) -> TypeGuard[Metric]:
    return is_keras(value, "metrics.Metric")


def state_of(metrics: Iterable[Metric]) -> list[tf.Variable]:
    """Returns each `tf.Variable` of Keras `metrics` once."""
    found = (stored_variable(variable) for metric in metrics for variable in variables_of(metric))
    return list({id(variable): variable for variable in found}.values())


def results_of(metrics: Mapping[str, Metric]) -> dict[str, Nest]:
    results = {name: metric.result() for name, metric in metrics.items()}
    return tf.nest.map_structure(lambda value: get_value(widened(value)), results)


def widened(value: Nest) -> Nest:
    """Returns a tensor of bfloat16 or float8 in float32, and anything else as it is.

    NumPy has no such types of its own: `np.save` writes them as raw bytes, and JSON refuses them.
    """
    dtype = tf.as_dtype(value.dtype) if tf.is_tensor(value) else tf.float32
    if not dtype.is_floating or dtype in (tf.float16, tf.float32, tf.float64):
        return value
    with tf.device("CPU:0"):  # All of a prediction's batches are held, so not on a GPU.
        return tf.cast(value, tf.float32)


def _names(metrics: Nest) -> list[str | None]:
    """Returns a unique name for each metric, prefixing its output's name where two would clash."""
    is_dict, names = isinstance(metrics, Mapping), []
    uses = collections.Counter(map(_name, tf.nest.flatten(metrics)))
    for output in sorted(metrics) if is_dict else range(len(metrics)):  # The order of `tf.nest`.
        is_grouped = is_dict or tf.nest.is_nested(metrics[output])
        prefix = output if isinstance(output, str) else f"output_{output + 1}"
        for name in map(_name, tf.nest.flatten(metrics[output])):
            names.append(f"{prefix}_{name}" if name and uses[name] > 1 and is_grouped else name)
    for name, count in collections.Counter(["loss", *filter(None, names)]).items():
        if count > 1:
            raise ValueError(f"Two results would be called {name!r}. Give the metric another name.")
    return names


def _name(metric: object) -> str | None:
    if metric is None:
        return None
    if not callable(metric):
        raise ValueError(
            f"`metrics` holds {metric!r}. Use a metric object, such as "
            "`keras.metrics.SparseCategoricalAccuracy()`, or a function of `(y_true, y_pred)`."
        )
    return getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)


def _placed(metric: Nest, placement: Placement, may_copy: bool) -> Nest:
    """Returns the metric, or a copy of it if it was made outside the strategy's scope."""
    if not is_metric(metric):
        return metric
    placement.adopt([metric])
    if all(placement.holds(backing_variable(variable)) for variable in variables_of(metric)):
        return metric
    if not may_copy:
        raise ValueError(
            f"The metric {metric.name!r} was made outside the strategy, so `step` cannot update "
            "it. Create it inside `with strategy.scope():`."
        )
    with placement.scope():
        return metric.from_config(metric.get_config())
