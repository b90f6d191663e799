"""The Controller's loop state, which is checkpointed so that a resume keeps its schedule."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Literal, NotRequired, Protocol, TypedDict, runtime_checkable

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite.actions._calling import LoopAware
from orbitlite.runner import Output

_MAX_IDLE_LOOPS = 100
_SAVED = ("stop_reason", "next_evaluation", "evaluated_step", "rollbacks")
_SAVED_AFTER_ERRORS = ("loop_end", "owed_actions")


@runtime_checkable
class Schedule(LoopAware, Protocol):
    """A training action that decides when to evaluate and when to end, as `fit`'s epochs do.

    A schedule handles the end of the data, so it is also called after a loop that found no batch.
    """

    is_over: bool  # Whether training has ended.
    is_evaluation_due: bool  # Whether an evaluation must come before any more training.
    can_save: bool  # Whether this is a good point for a periodic checkpoint.
    forbids_saves: bool  # Whether no checkpoint from now on could be resumed, even a final one.

    def __call__(self, output: Output, /) -> None: ...

    def use_guard(self, save_on_error: SaveOnError) -> None:
        """Receives the `SaveOnError` whose `guard` must wrap each call of a user's callback."""

    def interrupt(self) -> bool:
        """Notes that training or an evaluation raised. Returns whether a resume can retry it."""


class PendingActions(TypedDict):
    """A record of the actions that an error kept from running. A resumed run calls them first."""

    after: Literal["train", "eval"]
    step: int
    done: int  # How many actions have run.
    output: Output  # As the finished actions left it.
    stop_reason: str | None  # If a finished action asked to stop.
    steps_per_second: NotRequired[float]


@dataclasses.dataclass(eq=False)
class Progress:
    """The Controller's loop state. A run is one call of `train` or of `train_and_evaluate`."""

    global_step: tf.Variable
    schedule: Schedule | None = None  # It replaces `eval_interval` and handles the end of the data.
    stop_reason: str | None = None
    next_evaluation: int | None = None  # The step of the planned one; -1 for the end of the data.
    evaluated_step: int | None = None
    rollbacks: int = 0
    loop_end: int | None = None  # The planned last step of a loop that an error interrupted.
    owed_actions: PendingActions | None = None
    is_running: bool = False
    last_step: int | None = None  # Of the run; None for the end of the data.
    data_ended: bool = False
    saved_at: float | None = None  # The `time.time()` of the restored checkpoint.
    _idle_loops: int = 0

    @property
    def step(self) -> int:
        return int(self.global_step.numpy())

    @property
    def can_save(self) -> bool:
        return self.schedule is None or self.schedule.can_save

    @property
    def is_done_training(self) -> bool:
        """Whether the running call has taken its last step, though an evaluation may be left."""
        is_over = self.schedule.is_over if self.schedule else self.data_ended
        is_reached = self.last_step is not None and self.step >= self.last_step
        return self.is_running and (is_over or is_reached or self.stop_reason is not None)

    def get_state(self) -> dict[str, Json]:
        # A run to the end of the data that was saved there must not start on another pass.
        is_done = self.data_ended and self.last_step is None
        saved = {name: getattr(self, name) for name in _SAVED}
        saved |= {name: value for name in _SAVED_AFTER_ERRORS if (value := getattr(self, name))}
        return {**saved, "data_ended": is_done, "saved_at": time.time()}

    def set_state(self, state: Mapping[str, Json]) -> None:
        for name in (*_SAVED, "data_ended", "saved_at"):
            setattr(self, name, state[name])
        for name in _SAVED_AFTER_ERRORS:
            setattr(self, name, state.get(name))

    @contextlib.contextmanager
    def running(self, last_step: int | None) -> Iterator[None]:
        """Context manager that sets `is_running`. On exit it forgets that the data has ended."""
        self.is_running, self.last_step, self._idle_loops = True, last_step, 0
        self.data_ended &= last_step is None
        try:
            yield
        except BaseException:
            # A program that catches the error and trains again has chosen to skip the rest.
            self.loop_end = self.owed_actions = None
            raise
        finally:
            self.is_running = self.data_ended = False

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Context manager that marks the planned evaluation as done, unless the block raises."""
        before = self.next_evaluation, self.evaluated_step
        self.next_evaluation, self.evaluated_step = None, self.step
        try:
            yield
        except Exception:
            self.next_evaluation, self.evaluated_step = before
            raise

    def should_train(self, until: int | None) -> bool:
        """Whether to run another training loop towards step `until` (None: the end of the data)."""
        schedule = self.schedule
        halts = schedule.is_over or schedule.is_evaluation_due if schedule else self.data_ended
        return not halts and self.stop_reason is None and (until is None or self.step < until)

    def plan_evaluation(self, interval: int | None) -> int:
        """Sets and returns the next evaluation's step (-1: end of data). It is never postponed."""
        limits = [self.last_step, self.next_evaluation, self.step + interval if interval else None]
        self.next_evaluation = min((n for n in limits if n is not None and n != -1), default=-1)
        return self.next_evaluation

    def is_evaluation_due(self) -> bool:
        """Whether training has reached the step of a planned evaluation that has not run yet."""
        if self.next_evaluation is None or self.stop_reason is not None:
            return False
        if self.schedule:
            return self.schedule.is_evaluation_due
        if self.data_ended:  # It may turn out to have ended exactly at the previous evaluation.
            return self.step != self.evaluated_step
        return 0 <= self.next_evaluation <= self.step

    def interrupt(self, loop_end: int | None = None) -> bool:
        """Records that user code raised, and returns whether a resumed run can retry the call.

        `loop_end` is the step at which a failed training loop was to end; None for an evaluation.
        """
        self.loop_end = loop_end
        return self.schedule is None or self.schedule.interrupt()

    def pending_actions(self, after: Literal["train", "eval"]) -> PendingActions | None:
        """Returns this step's `"train"` or `"eval"` actions that an error left unrun, or None."""
        pending = self.owed_actions
        is_due = pending and pending["after"] == after and pending["step"] == self.step
        return pending if is_due else None

    def record_loop(self, taken: int, asked: int, data_ended: bool) -> None:
        """Records a loop of `taken` steps out of `asked`. Raises after many loops with no step."""
        self.data_ended = data_ended and not self.schedule
        self.loop_end = self.owed_actions = None
        self._idle_loops = 0 if taken > 0 else self._idle_loops + 1
        if self._idle_loops >= _MAX_IDLE_LOOPS:
            raise RuntimeError(
                f"`global_step` did not advance in {self._idle_loops} training loops in a row. "
                "Make the trainer add 1, in each step, to the Controller's variable."
            )
        if taken != asked and not data_ended:
            message = "A training loop of %d steps moved `global_step` by %d."
            logging.log_every_n_seconds(logging.WARNING, message, 60, asked, taken)
