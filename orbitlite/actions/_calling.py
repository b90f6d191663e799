"""Calls actions, and hears their requests to stop."""

from collections.abc import Callable, Iterable
from typing import Protocol, runtime_checkable

from orbitlite._base import timing
from orbitlite._placement.workers import Workers
from orbitlite.runner import Output

# Runs on the host, on every worker, with the output of a training loop or of an evaluation.
Action = Callable[[Output], object]


class StopTraining(Exception):
    """Raise this in an action to end training. The other actions still run, and the run is saved.

    Attributes:
        reason: Why, for people to read.
    """

    def __init__(self, reason: str = "an action asked to stop") -> None:
        super().__init__(reason)
        self.reason = str(reason)


@runtime_checkable
class FramesLoops(Protocol):
    """A training action that also acts before each loop. Both methods run on the host."""

    def before_loop(self, step: int, num_steps: int) -> int:
        """Returns how many of the planned steps the loop that starts at `step` may take."""

    def after_run(self) -> None:
        """Hears that training has ended, in whatever way."""


@runtime_checkable
class ReadsMetrics(Protocol):
    """An action that needs to know what kind of metric is behind a result."""

    def use_metrics_of(self, runner: object) -> None:
        """Hears whose outputs it will get. It raises ValueError if it cannot judge them."""


def show_metrics(actions: Iterable[object], runner: object) -> None:
    """Tells those actions that ask which trainer or evaluator makes their outputs."""
    for action in actions:
        if isinstance(action, ReadsMetrics):
            action.use_metrics_of(runner)


def run_actions(actions: Iterable[Action], output: Output) -> StopTraining | None:
    """Calls every action, and returns the first request to stop that any of them raised."""
    first = None
    for action in actions:
        try:
            with timing.phase("actions"):
                action(output)
        except StopTraining as stop:
            first = first or stop
    return first


def reason_to_stop(stop: StopTraining | None, workers: Workers) -> str | None:
    """Returns the reason of the first worker that was asked to stop. This is a collective."""
    reasons = workers.exchange(stop and stop.reason)
    return next((reason for reason in reasons if reason is not None), None)
