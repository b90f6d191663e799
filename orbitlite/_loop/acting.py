"""Runs the actions after a loop or an evaluation, and resumes them after one has raised."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import tensorflow as tf

from orbitlite._loop.checkpointing import Checkpointing
from orbitlite._loop.progress import OwedActions, Progress
from orbitlite._placement.workers import Workers
from orbitlite.actions._calling import (
    Action,
    FramesLoops,
    StopTraining,
    reason_to_stop,
    run_actions,
)
from orbitlite.actions.conditional_action import parts_of
from orbitlite.runner import Output
from orbitlite.utils import get_value


class Acting:
    """Calls each action once for each output, even if an error and a restart come between two.

    Args:
        progress: Where the actions that are still owed are noted, for the checkpoint.
        step: Returns the global step.
        workers: Those that agree on a stop.
        checkpointing: Tells what a failed action may have changed.
    """

    def __init__(
        self,
        progress: Progress,
        step: Callable[[], int],
        workers: Workers,
        checkpointing: Checkpointing,
    ) -> None:
        self._checkpointing = checkpointing
        self._progress = progress
        self._step = step
        self._workers = workers

    @contextlib.contextmanager
    def run(
        self, after: Literal["train", "eval"], actions: Sequence[Action], output: Output
    ) -> Iterator[tuple[Output, str | None]]:
        """Yields the output as the actions left it, in NumPy, and any worker's reason to stop.

        Record the output inside the block, so that an error there repeats no action either.
        """
        done, stop, before = 0, None, None
        if self._progress.owed_actions and (owed := self.owed(after)):
            done, output, self._progress.owed_actions = owed["done"], owed["output"], None
            stop = None if owed["stop_reason"] is None else StopTraining(owed["stop_reason"])
        try:
            for action in actions[done:]:
                if not isinstance(action, FramesLoops):
                    before = self._checkpointing.read_canary()
                request = run_actions([action], output)
                done, stop = done + 1, stop or request
            yield tf.nest.map_structure(get_value, output), reason_to_stop(stop, self._workers)
        except Exception as error:
            self._progress.harmless_error = None  # An evaluation inside the action may have set it.
            if done == len(actions) or self._can_repeat(actions[done], before):
                self._progress.owed_actions = OwedActions(
                    after=after,
                    step=self._step(),
                    done=done,
                    output=tf.nest.map_structure(get_value, output),
                    stop_reason=stop.reason if stop else None,
                )
                self._progress.harmless_error = error
            raise

    def owed(self, after: Literal["train", "eval"]) -> OwedActions | None:
        """Returns what an error has left undone after that kind of loop, at the current step."""
        owed = self._progress.owed_actions
        return owed if owed and (owed["after"], owed["step"]) == (after, self._step()) else None

    def _can_repeat(self, action: Action, before: object) -> bool:
        """Whether a checkpoint would hold nothing that the action's failed call has changed."""
        checkpointing, parts = self._checkpointing, parts_of([action])
        if any(isinstance(p, FramesLoops) or checkpointing.holds_state_of(p) for p in parts):
            return False
        return checkpointing.read_canary() == before
