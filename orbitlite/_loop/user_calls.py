"""Calls the trainer, the evaluator and the actions, and records how to retry a failed call."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Literal

import tensorflow as tf

from orbitlite._base import timing
from orbitlite._loop.checkpointing import Checkpointing
from orbitlite._loop.progress import PendingActions, Progress
from orbitlite._placement.workers import Workers
from orbitlite.actions._calling import Action, LoopAware, first_stop_reason, run_actions
from orbitlite.actions.conditional_action import unwrap_actions
from orbitlite.runner import AbstractEvaluator, AbstractTrainer, Output
from orbitlite.standard_runner import StandardTrainer
from orbitlite.utils import get_value
from orbitlite.utils.loop_fns import END_OF_DATA

_Context = contextlib.AbstractContextManager[None]


@dataclasses.dataclass
class UserCalls:
    """Calls the trainer, evaluator and actions so that a run can be saved after their errors."""

    progress: Progress
    workers: Workers
    checkpointing: Checkpointing

    def train(
        self, trainer: AbstractTrainer, num_steps: int, summaries: _Context
    ) -> tuple[Output | None, bool]:
        """Runs `trainer.train` inside `with summaries`. Returns (output, whether data ended)."""
        loop_end = self.progress.step + int(num_steps)

        def prepare_retry(error: Exception) -> bool:
            # After NaN the steps are whole, but a resumed run would skip the bad batch.
            is_whole = getattr(trainer, "is_between_steps", False)
            is_whole &= not isinstance(error, FloatingPointError)
            is_unfinished = self.progress.step < loop_end
            return is_whole and is_unfinished and self.progress.interrupt(loop_end)

        guard = self.checkpointing.save_on_error.guard(prepare_retry, checks_weights=False)
        with guard, summaries, timing.phase("step"), self.checkpointing.stepping():
            try:
                output = trainer.train(tf.convert_to_tensor(num_steps, tf.int32))
                return output or {}, getattr(trainer, "data_exhausted", False)
            except END_OF_DATA:
                has_output = isinstance(trainer, StandardTrainer)
                return (trainer.train_loop_end() or {}) if has_output else None, True

    def evaluate(self, evaluator: AbstractEvaluator, steps: int, summaries: _Context) -> Output:
        guard = self.checkpointing.save_on_error.guard(lambda _: self.progress.interrupt())
        phase = timing.phase("evaluation", whole=True)
        with guard, summaries, phase, self.checkpointing.evaluating():
            return evaluator.evaluate(tf.convert_to_tensor(steps, tf.int32)) or {}

    @contextlib.contextmanager
    def acting(
        self,
        after: Literal["train", "eval"],
        actions: Sequence[Action],
        output: Output,
        steps_per_second: float = 0.0,
    ) -> Iterator[tuple[Output, str | None]]:
        """Context manager that calls `actions` on `output`, skipping any that ran before a resume.

        Yields the output as the actions left it, in NumPy, and any worker's reason to stop. Write
        the summaries inside the block, so that an error while writing repeats no action either.
        """
        progress, guard = self.progress, self.checkpointing.save_on_error.guard
        done, stop_reason = 0, None
        if pending := progress.pending_actions(after):
            done, output, stop_reason = pending["done"], pending["output"], pending["stop_reason"]
            progress.owed_actions = None

        def prepare_retry(action: Action | None, _: Exception) -> bool:
            # A failed call may have left the action's own state half changed.
            parts = unwrap_actions([] if action is None else [action])
            if any(isinstance(p, LoopAware) or self.checkpointing.holds_state_of(p) for p in parts):
                return False
            progress.owed_actions = PendingActions(
                after=after,
                step=progress.step,
                done=done,
                output=tf.nest.map_structure(get_value, output),
                stop_reason=stop_reason,
                steps_per_second=steps_per_second,
            )
            return progress.can_save

        for action in actions[done:]:
            # A schedule guards each of its own calls of user code.
            is_schedule = getattr(action, "__self__", action) is progress.schedule
            retry = functools.partial(prepare_retry, action)
            with contextlib.nullcontext() if is_schedule else guard(retry):
                stop = run_actions([action], output)
            done += 1
            if stop and stop_reason is None:
                stop_reason = stop.reason
        with guard(functools.partial(prepare_retry, None), checks_weights=False):
            values = tf.nest.map_structure(get_value, output)
            yield values, first_stop_reason(stop_reason, self.workers)
