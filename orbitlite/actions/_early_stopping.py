"""Ends a run that has stopped improving."""

import math
import numbers

from orbitlite._base import direction
from orbitlite._base.checks import MAX_INT64, check_choice, check_count
from orbitlite._base.types import Json
from orbitlite.actions._calling import StopTraining
from orbitlite.actions.new_best_metric import MetricFn, goal_of, has_goal, read_metric
from orbitlite.runner import Output


class EarlyStopping:
    """An action that stops training when a metric has not improved for a while.

    Args:
        metric: A key of the output, or a function of the output.
        higher_is_better: By default it follows from the kind of metric or from its name, and is a
            `ValueError` before any training if neither tells.
        patience: Training stops at this many outputs in a row without improvement. Both 0 and 1
            stop at the first.
        min_delta: An improvement beats the best value by more than this. NaN and infinities never
            improve.

    Attributes:
        best_value: The value of the latest improvement; None before the first.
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
        self.metric = metric
        self.higher_is_better = higher_is_better
        self.patience = patience
        self.min_delta = min_delta
        self.best_value: float | None = None
        self._misses = 0
        if higher_is_better is None and callable(metric):  # No evaluator will tell more of it.
            self.higher_is_better = direction.higher_is_better(getattr(metric, "__name__", ""))

    def use_metrics_of(self, runner: object) -> None:
        """Settles `higher_is_better` by the metrics of a trainer or an evaluator."""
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

    def get_state(self) -> dict[str, Json]:
        """Returns what a resumed run needs, as JSON values."""
        goal = goal_of(self.metric, self._is_higher_better())
        return {"best_value": self.best_value, "misses": self._misses, "goal": goal}

    def set_state(self, state: dict[str, Json]) -> None:
        """Restores what `get_state` returned."""
        if has_goal(state, goal_of(self.metric, self._is_higher_better())):
            self.best_value, self._misses = state["best_value"], state["misses"]

    def _is_higher_better(self, runner: object = None) -> bool:
        if self.higher_is_better is None:
            self.higher_is_better = direction.higher_is_better(str(self.metric), runner)
        return self.higher_is_better
