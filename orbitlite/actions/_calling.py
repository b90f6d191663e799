"""What an action is, and how a list of actions is called."""

from collections.abc import Callable, Iterable
from typing import Protocol, runtime_checkable

from orbitlite._base import timing
from orbitlite._placement.workers import Workers
from orbitlite.runner import Output

# Runs on the host, on every worker, with the output of a training loop or of an evaluation.
Action = Callable[[Output], object]


class StopTraining(Exception):
    """Raise this in an action to end training. The other actions still run, and the run is saved.

    `reason` is for people to read, and becomes the Controller's `stop_reason` on all workers.
    """

    def __init__(self, reason: str = "an action asked to stop") -> None:
        super().__init__(reason)
        self.reason = str(reason)


@runtime_checkable
class LoopAware(Protocol):
    """A training action that also acts before each loop. Both methods run on the host."""

    def before_loop(self, step: int, num_steps: int) -> int:
        """Returns how many of the planned steps the loop that starts at `step` may take."""

    def after_run(self) -> None:
        """Called when training ends, also after an error."""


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


def first_stop_reason(own_reason: str | None, workers: Workers) -> str | None:
    """Returns the reason of the first worker that was asked to stop. This is a collective."""
    reasons = workers.exchange(own_reason)
    return next((reason for reason in reasons if reason is not None), None)
