"""Where the outer loop stands. A checkpoint holds this too, so a resumed run goes on in step."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Literal, Protocol, TypedDict, runtime_checkable

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json
from orbitlite.actions._calling import FramesLoops
from orbitlite.runner import Output

_MAX_IDLE_LOOPS = 100
_SAVED = ("stop_reason", "next_evaluation", "evaluated_step", "rollbacks")
_SAVED_AFTER_ERRORS = ("loop_end", "owed_actions")


@runtime_checkable
class Schedule(FramesLoops, Protocol):
    """A training action that says when to evaluate and when to end, as the epochs of `fit` do.

    The end of the data is its business, so it also hears of a loop that found no batch left.
    """

    def __call__(self, output: Output, /) -> None: ...

    @property
    def is_over(self) -> bool:
        """Whether training has ended."""

    @property
    def owes_evaluation(self) -> bool:
        """Whether an evaluation comes next. Nothing is trained before it."""

    @property
    def may_save(self) -> bool:
        """Whether a run could resume from here."""

    @property
    def is_broken_off(self) -> bool:
        """Whether an error has stopped it at a point from which a run can resume."""

    def break_off(self) -> None:
        """Hears that an error has ended a loop between two steps, or an evaluation."""


class OwedActions(TypedDict):
    """The actions that an error has kept from running. A resumed run begins with them."""

    after: Literal["train", "eval"]
    step: int
    done: int  # How many have run.
    output: Output  # As those left it.
    stop_reason: str | None  # If one of those asked to stop.


@dataclasses.dataclass
class Progress:
    """The Controller's state. A run is a call of `train`, or one of `train_and_evaluate`.

    Attributes:
        schedule: If there is one, it takes the place of intervals and of the end of the data.
        stop_reason: Why an action stopped training.
        next_evaluation: The step at which `train_and_evaluate` is to pause, or -1 for the end of
            the data; None once it has.
        evaluated_step: The step at which it last did.
        rollbacks: How many there have been.
        loop_end: The step at which a loop that an error broke off was to end.
        owed_actions: What is left to do, if an action has raised.
        harmless_error: The latest error, if the run can be saved and resumed exactly after it.
        is_running: Whether a run is under way.
        last_step: Where that run ends; None for the end of the data.
        data_ended: Whether the data has ended in that run.
        saved_at: The `time.time()` of the checkpoint that was last restored.
    """

    schedule: Schedule | None = None
    stop_reason: str | None = None
    next_evaluation: int | None = None
    evaluated_step: int | None = None
    rollbacks: int = 0
    loop_end: int | None = None
    owed_actions: OwedActions | None = None
    harmless_error: Exception | None = None
    is_running: bool = False
    last_step: int | None = None
    data_ended: bool = False
    saved_at: float | None = None
    _idle_loops: int = 0

    def get_state(self) -> dict[str, Json]:
        """Returns what a resumed run needs."""
        # A run to the end of the data that was saved there must not start on another pass.
        is_done = self.data_ended and self.last_step is None
        saved = {name: getattr(self, name) for name in _SAVED}
        saved |= {name: value for name in _SAVED_AFTER_ERRORS if (value := getattr(self, name))}
        return {**saved, "data_ended": is_done, "saved_at": time.time()}

    def set_state(self, state: Mapping[str, Json]) -> None:
        """Goes on from what `get_state` returned."""
        for name in (*_SAVED, "data_ended", "saved_at"):
            setattr(self, name, state[name])
        for name in _SAVED_AFTER_ERRORS:
            setattr(self, name, state.get(name))

    @contextlib.contextmanager
    def running(self, last_step: int | None) -> Iterator[None]:
        """The context of a run. The next one takes a new pass over the data."""
        self.is_running, self.last_step, self._idle_loops = True, last_step, 0
        self.data_ended &= last_step is None
        try:
            yield
        except BaseException:
            # A program that catches the error and trains again has chosen to pass over the rest.
            self.loop_end = self.owed_actions = None
            raise
        finally:
            self.is_running, self.data_ended, self.harmless_error = False, False, None

    @contextlib.contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """The context of the evaluation that was owed. If that raises, it is owed still."""
        before = self.next_evaluation, self.evaluated_step
        self.next_evaluation, self.evaluated_step = None, step
        try:
            yield
        except Exception:
            self.next_evaluation, self.evaluated_step = before
            raise

    def goes_on(self, step: int, until: int | None) -> bool:
        """Whether there is more to train before that step."""
        schedule = self.schedule
        halts = schedule.is_over or schedule.owes_evaluation if schedule else self.data_ended
        return not halts and self.stop_reason is None and (until is None or step < until)

    def plan_evaluation(self, step: int, interval: int | None) -> int:
        """Returns where to pause next: as was planned before a restart, if that is no later."""
        limits = [self.last_step, self.next_evaluation, step + interval if interval else None]
        self.next_evaluation = min((n for n in limits if n is not None and n != -1), default=-1)
        return self.next_evaluation

    def owes_evaluation(self, step: int) -> bool:
        """Whether training has reached the planned pause, and the evaluation is yet to come."""
        if self.next_evaluation is None or self.stop_reason is not None:
            return False
        if self.schedule:
            return self.schedule.owes_evaluation
        if self.data_ended:  # It may turn out to have ended exactly at the previous evaluation.
            return step != self.evaluated_step
        return 0 <= self.next_evaluation <= step

    def break_off(self, error: Exception, loop_end: int | None = None) -> None:
        """Hears that an error has ended an evaluation, or a loop short of `loop_end`."""
        self.harmless_error, self.loop_end = error, loop_end
        if self.schedule:
            self.schedule.break_off()

    def may_save_after(self, error: Exception) -> bool:
        """Whether a run that is saved now would resume exactly from where that error stopped it."""
        if self.schedule and self.schedule.is_broken_off:
            return True
        return error is self.harmless_error and (not self.schedule or self.schedule.may_save)

    def note_loop(self, taken: int, asked: int, data_ended: bool) -> None:
        """Hears of a loop, and raises if the trainer has long failed to advance the step."""
        self.data_ended = data_ended and not self.schedule
        self.loop_end = self.owed_actions = None
        self._idle_loops = 0 if taken > 0 else self._idle_loops + 1
        if self._idle_loops >= _MAX_IDLE_LOOPS:
            raise RuntimeError(
                f"`global_step` did not advance in {self._idle_loops} training loops in a row. "
                "Make the trainer add 1, in each step, to the variable that the Controller was "
                "given."
            )
        if taken != asked and not data_ended:
            message = "A training loop of %d steps moved `global_step` by %d."
            logging.log_every_n_seconds(logging.WARNING, message, 60, asked, taken)

    def shortfall(self, step: int) -> tf.errors.OutOfRangeError | None:
        """Returns the error to raise if the data ended before the run's last step."""
        if not self.data_ended or self.stop_reason is not None or step >= (self.last_step or 0):
            return None
        message = (
            f"The training data ended at step {step}, before step {self.last_step}. "
            "Repeat the dataset, or ask for -1 steps to train until it ends."
        )
        return tf.errors.OutOfRangeError(None, None, message)
