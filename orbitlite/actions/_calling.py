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
    """A training action that can also shorten each loop, and clean up when training ends."""

    def before_loop(self, step: int, num_steps: int) -> int:
        """Called before a loop of `num_steps` from `step`. Returns how many steps it may take."""

    def after_run(self) -> None:
        """Called when training ends, also after an error."""


@runtime_checkable
class DataAware(Protocol):
    """An action whose state is about one dataset, such as the patience of early stopping."""

    def on_new_data(self) -> None:
        """Called before a finished run that was restored goes on with other training data."""


def run_actions(actions: Iterable[Action], output: Output) -> StopTraining | None:
    """Calls every action on `output`, and returns the first `StopTraining` raised, or None."""
    first = None
    for action in actions:
        try:
            with timing.phase("actions"):
                action(output)
        except StopTraining as stop:
            first = first or stop
    return first


def first_stop_reason(own_reason: str | None, workers: Workers) -> str | None:
    """Gathers all workers' reasons to stop (a collective). Returns the first that is not None."""
    reasons = workers.exchange(own_reason)
    return next((reason for reason in reasons if reason is not None), None)
