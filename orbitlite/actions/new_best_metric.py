"""Remembers the best value of a metric, across restarts if asked."""

import json
import os
import sys
import uuid
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.types import Json
from orbitlite._placement.destinations import Destination
from orbitlite.runner import Output
from orbitlite.utils import get_value

__all__ = ["JSONPersistedValue", "MetricFn", "NewBestMetric"]

MetricFn = Callable[[Output], float | tf.Tensor]


class NewBestMetric:
    """A condition that holds when a metric is strictly better than ever before. NaN never is.

    Calling it tests and records at once. To record a value only after its export succeeded, use
    `ConditionalAction(best.test, [export, best.commit])`.

    Args:
        metric: A key of the output, or a function of the output.
        higher_is_better: False for a loss. As in Orbit, it is not inferred from the metric.
        filename: A file that keeps the best value across restarts. It is read now, if it exists.
        write_metric: False to read the file but never write it.

    Examples:
        >>> best = orbitlite.actions.NewBestMetric("loss", higher_is_better=False)
        >>> [best({"loss": loss}) for loss in (0.5, 0.7, 0.25)], best.best_value
        ([True, False, True], 0.25)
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
        """The best value committed; before any, the worst finite number."""
        return self._best_value.read()

    def metric_value(self, output: Output) -> float:
        """Returns the metric's value in `output`."""
        return read_metric(self.metric, output)

    def test(self, output: Output) -> bool:
        """Returns whether `output` is a new best, and records nothing."""
        return self._beats_best(self.metric_value(output))

    def commit(self, output: Output) -> bool:
        """Returns whether `output` is a new best, and records it if so."""
        if is_best := self.test(output):
            self._best_value.write(self.metric_value(output))
        return is_best

    def get_state(self) -> dict[str, Json]:
        """Returns what a resumed run needs, as JSON values."""
        goal = goal_of(self.metric, self.higher_is_better)
        return {"best_value": self.best_value, "goal": goal, "file": self._file}

    def set_state(self, state: dict[str, Json]) -> None:
        """Restores what `get_state` returned, unless the file holds a better value."""
        if has_goal(state, goal_of(self.metric, self.higher_is_better)):
            # A better one came after the checkpoint, and a worse model must not replace its export.
            if self._beats_best(state["best_value"]):
                self._best_value.write(state["best_value"])
        elif self._file and self._file == state.get("file"):  # It holds the other metric.
            self._best_value.write(self._worst)

    def _beats_best(self, value: float) -> bool:
        return value > self.best_value if self.higher_is_better else value < self.best_value


def goal_of(metric: str | MetricFn, higher_is_better: bool) -> str:
    """Describes a metric and its direction, such as "the lowest loss"."""
    name = metric if isinstance(metric, str) else "result of a function"
    return f"the {'highest' if higher_is_better else 'lowest'} {name}"


def has_goal(state: dict[str, Json], goal: str) -> bool:
    """Whether a saved best value was saved for `goal`. Warns if not."""
    if (saved := state.get("goal", goal)) != goal:
        logging.warning("An action wanted %s and now wants %s, so it starts afresh.", saved, goal)
    return saved == goal


class JSONPersistedValue:
    """A JSON value that a file keeps. The file is read once, and replaced whole on each write.

    Args:
        initial_value: The value if there is no file yet, or only an empty one.
        filename: The file; None to keep the value in memory alone. Of workers that name the same
            file, only the first writes.
        write_value: False to read the file but never write it.

    Raises:
        ValueError: If the file holds something other than JSON.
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
        """Returns the value."""
        return self._value

    def write(self, value: Json) -> None:
        """Sets the value, and stores it."""
        if self.destination is not None and self.destination.is_mine:
            path = self.destination.prefix
            tf.io.gfile.makedirs(os.path.dirname(path) or ".")
            files.replace(path, json.dumps(value), staged=f"{path}.{uuid.uuid4().hex}.partial")
        self._value = value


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
