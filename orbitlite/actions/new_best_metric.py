"""Actions that track the best value of a metric, and keep it across restarts."""

import json
import math
import numbers
import os
import sys
import uuid
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from orbitlite._base import direction, files
from orbitlite._base.checks import MAX_INT64, check_choice, check_count
from orbitlite._base.types import Json
from orbitlite._placement.destinations import Destination
from orbitlite.actions._calling import StopTraining
from orbitlite.runner import Output
from orbitlite.utils import get_value

__all__ = ["JSONPersistedValue", "MetricFn", "NewBestMetric"]

MetricFn = Callable[[Output], float | tf.Tensor]


class NewBestMetric:
    """A condition that holds when a metric is strictly better than ever before. NaN never is.

    For a `ConditionalAction`. Calling the object runs `commit`, which also records a new best.

    Args:
        metric: A key of the output, or a function of the output.
        higher_is_better: False for a loss. As in Orbit, it is not inferred from the metric.
        filename: A file that keeps the best value across restarts. It is read now, if it exists.
        write_metric: False to read the file but never write it.
    """

    def __init__(
        self,
        metric: str | MetricFn,
        higher_is_better: bool = True,
        filename: str | None = None,
        write_metric: bool = True,
    ) -> None:
        self.metric = metric
        self.higher_is_better = higher_is_better
        self._worst = -sys.float_info.max if higher_is_better else sys.float_info.max
        self._best_value = JSONPersistedValue(self._worst, filename, write_metric)
        self._file = os.path.basename(filename) if filename and write_metric else None
        self.destination = self._best_value.destination

    def __call__(self, output: Output) -> bool:
        return self.commit(output)

    @property
    def best_value(self) -> float:
        """The best value that `commit` has recorded; before any, the worst finite float."""
        return self._best_value.read()

    def metric_value(self, output: Output) -> float:
        """Returns the metric's value in `output`."""
        return read_metric(self.metric, output)

    def test(self, output: Output) -> bool:
        """Returns whether the metric in `output` beats `best_value`, and records nothing."""
        return self._beats_best(self.metric_value(output))

    def commit(self, output: Output) -> bool:
        """Returns whether the metric in `output` beats `best_value`, and records it if so."""
        if is_best := self.test(output):
            self._best_value.write(self.metric_value(output))
        return is_best

    def get_state(self) -> dict[str, Json]:
        """Returns the best value, its metric and direction, and the file name, for a checkpoint."""
        goal = goal_of(self.metric, self.higher_is_better)
        return {"best_value": self.best_value, "goal": goal, "file": self._file}

    def set_state(self, state: dict[str, Json]) -> None:
        """Restores the best value from `get_state`, unless `filename` holds a better one."""
        if has_goal(state, goal_of(self.metric, self.higher_is_better)):
            # A better one came after the checkpoint, and a worse model must not replace its export.
            if self._beats_best(state["best_value"]):
                self._best_value.write(state["best_value"])
        elif self._file and self._file == state.get("file"):  # It holds the other metric.
            self._best_value.write(self._worst)

    def _beats_best(self, value: float) -> bool:
        return value > self.best_value if self.higher_is_better else value < self.best_value


class EarlyStopping:
    """An action that stops training when a metric has not improved in `patience` outputs.

    Args:
        metric: A key of the output, or a function of the output.
        higher_is_better: By default, inferred from the metric's class or name. If neither tells,
            a `ValueError` is raised before any training.
        patience: Training stops at this many outputs in a row without improvement. Both 0 and 1
            stop at the first.
        min_delta: An improvement beats `best_value` by more than this. NaN and infinities never
            improve.
    """

    def __init__(
        self,
        metric: str | MetricFn,
        higher_is_better: bool | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        check_choice("higher_is_better", higher_is_better, (None, True, False))
        check_count("patience", patience, 0, most=MAX_INT64)
        if not isinstance(min_delta, float | numbers.Real) or not 0 <= float(min_delta) < math.inf:
            raise ValueError(f"`min_delta` is {min_delta!r}. Use a number of 0 or more.")
        self.metric, self.higher_is_better = metric, higher_is_better
        self.patience, self.min_delta = patience, min_delta
        self.best_value: float | None = None
        self._misses = 0
        if self.higher_is_better is None and callable(self.metric):  # No evaluator will tell more.
            self.higher_is_better = direction.higher_is_better(getattr(self.metric, "__name__", ""))

    def use_metrics_of(self, runner: object) -> None:
        """Infers `higher_is_better`, if unset, from the metrics of a trainer or an evaluator."""
        self._is_higher_better(runner)

    def __call__(self, output: Output) -> None:
        value, sign = read_metric(self.metric, output), 1 if self._is_higher_better() else -1
        gain = math.inf if self.best_value is None else sign * (value - self.best_value)
        if math.isfinite(value) and gain > self.min_delta:
            self.best_value, self._misses = value, 0
            return
        self._misses += 1
        if self._misses >= self.patience:
            name = self.metric if isinstance(self.metric, str) else "the metric"
            best = "none was finite" if self.best_value is None else f"best: {self.best_value:.6g}"
            raise StopTraining(f"{name} did not improve in {self._misses} checks ({best})")

    def on_new_data(self) -> None:
        """Forgets the best value. The Controller calls it if a finished run gets other data."""
        self.best_value, self._misses = None, 0

    def get_state(self) -> dict[str, Json]:
        """Returns the best value and the count of outputs without improvement, for a checkpoint."""
        goal = goal_of(self.metric, self._is_higher_better())
        return {"best_value": self.best_value, "misses": self._misses, "goal": goal}

    def set_state(self, state: dict[str, Json]) -> None:
        """Restores what `get_state` returned, unless the metric or its direction has changed."""
        if has_goal(state, goal_of(self.metric, self._is_higher_better())):
            self.best_value, self._misses = state["best_value"], state["misses"]

    def _is_higher_better(self, runner: object = None) -> bool:
        if self.higher_is_better is None:
            self.higher_is_better = direction.higher_is_better(str(self.metric), runner)
        return self.higher_is_better


def goal_of(metric: str | MetricFn, higher_is_better: bool) -> str:
    """Describes a metric and its direction, such as "the lowest loss"."""
    name = metric if isinstance(metric, str) else "result of a function"
    return f"the {'highest' if higher_is_better else 'lowest'} {name}"


def has_goal(state: dict[str, Json], goal: str) -> bool:
    """Whether an action's `state` was saved for `goal`, such as "the lowest loss". Warns if not."""
    if (saved := state.get("goal", goal)) != goal:
        logging.warning("An action wanted %s and now wants %s, so it starts afresh.", saved, goal)
    return saved == goal


class JSONPersistedValue:
    """A JSON value stored in a file. The file is read once, and replaced whole on each write.

    Args:
        initial_value: The value if there is no file yet, or only an empty one.
        filename: The file; None to keep the value in memory alone. Of workers that name the same
            file, only the first writes.
        write_value: False to read the file but never write it.
    """

    def __init__(self, initial_value: Json, filename: str | None, write_value: bool = True) -> None:
        filename = filename and files.checked("filename", filename)
        self.destination = Destination(filename) if filename and write_value else None
        text = files.read(filename) if filename and tf.io.gfile.exists(filename) else b""
        if not text:
            self.write(initial_value)
            return
        try:
            self._value = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{filename} is not JSON ({error}). Repair or remove it.") from error

    def read(self) -> Json:
        """Returns the current value from memory, without reading the file again."""
        return self._value

    def write(self, value: Json) -> None:
        """Sets the value, and replaces the file if this worker is the one that writes it."""
        if self.destination is not None and self.destination.is_mine:
            path = self.destination.prefix
            tf.io.gfile.makedirs(os.path.dirname(path) or ".")
            files.replace(path, json.dumps(value), staged=f"{path}.{uuid.uuid4().hex}.partial")
        self._value = value


def read_metric(metric: str | MetricFn, output: Output) -> float:
    if callable(metric):
        return float(get_value(metric(output)))
    if metric not in output:
        raise KeyError(
            f"`metric` is {metric!r}, but the output has {list(output)}. "
            "Use one of those, or a function of the output."
        )
    return float(get_value(output[metric]))
