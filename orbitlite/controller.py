"""The outer loop: when to train, evaluate, save, act and stop."""

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._flavours.variables import backing_variable, is_variable
from orbitlite.actions._running import Action, StopTraining, run_actions
from orbitlite.actions.conditional_action import parts_of
from orbitlite.checkpoint._tf_manager import TfManagerAdapter
from orbitlite.distribute.destinations import assign_writers
from orbitlite.distribute.workers import from_each_worker
from orbitlite.reporting import _summaries
from orbitlite.reporting._step_timer import StepTimer
from orbitlite.reporting.log_lines import LogLines
from orbitlite.reporting.reporter import Reporter
from orbitlite.runner import AbstractEvaluator, AbstractTrainer, ExpectsSteps, Output
from orbitlite.standard_runner import StandardTrainer
from orbitlite.utils import SummaryManagerInterface, get_value
from orbitlite.utils._end_of_data import END_OF_DATA

__all__ = ["Action", "Controller", "StepTimer", "StopTraining"]

_MAX_IDLE_LOOPS = 100


@dataclasses.dataclass
class _Run:
    """One call of `train`, or one of `train_and_evaluate` with all the calls that it makes."""

    last_step: int | None  # None: until the data ends.
    data_ended: bool = False
    idle_loops: int = 0


class Controller:
    """Runs a trainer's and an evaluator's inner loops, and all that happens between them.

    With several workers, each must make the Controller and call the same methods in turn.

    Attributes:
        stop_reason: Why an action stopped training, or None. While set, nothing trains.
    """

    def __init__(
        self,
        *,
        global_step: tf.Variable,
        trainer: AbstractTrainer | None = None,
        evaluator: AbstractEvaluator | None = None,
        strategy: tf.distribute.Strategy | None = None,
        train_actions: Iterable[Action] | None = None,
        eval_actions: Iterable[Action] | None = None,
        steps_per_loop: int | Callable[[int], int] | None = None,
        checkpoint_manager: tf.train.CheckpointManager | None = None,
        enable_async_checkpointing: bool = False,
        summary_interval: int | None = None,
        summary_dir: str | None = None,
        eval_summary_dir: str | None = None,
        summary_manager: SummaryManagerInterface | None = None,
        eval_summary_manager: SummaryManagerInterface | None = None,
        reporters: Iterable[Reporter] | None = None,
    ) -> None:
        """Checks the settings, then restores the newest checkpoint if there is one.

        Args:
            global_step: The integer variable that the trainer advances.
            trainer: The inner training loop.
            evaluator: The inner evaluation loop.
            strategy: By default, the one in scope.
            train_actions: Called in order with the output of each training loop.
            eval_actions: Called in order with the output of each evaluation.
            steps_per_loop: The length of a training loop, or a function of the step that gives it.
            checkpoint_manager: Restores now, and saves at its `checkpoint_interval`.
            enable_async_checkpointing: Whether saves run in the background.
            summary_interval: Records `tf.summary` calls inside the trainer at multiples of this
                step; by default, never. A loop's output is always recorded.
            summary_dir: The folder for training summaries.
            eval_summary_dir: The folder for evaluation summaries; by default, that for training.
            summary_manager: Takes the place of `summary_dir`.
            eval_summary_manager: Takes the place of `eval_summary_dir`.
            reporters: Hear what the run does. By default, `LogLines` prints it.

        Raises:
            ValueError: If a setting is missing, or of the wrong kind.
        """
        if trainer is None and evaluator is None:
            raise ValueError("`trainer` and `evaluator` are both None. Pass at least one.")
        if not is_variable(global_step):
            raise ValueError(
                f"`global_step` is {global_step!r}. Pass a variable, such as "
                "`optimizer.iterations` or `orbitlite.utils.create_global_step()`."
            )
        if trainer is not None:
            _check_intervals(steps_per_loop, summary_interval)

        self.global_step = backing_variable(global_step)
        self.trainer = trainer
        self.evaluator = evaluator
        self.strategy = strategy or tf.distribute.get_strategy()
        self.train_actions = tuple(train_actions or ())
        self.eval_actions = tuple(eval_actions or ())
        self._saves_in_background = enable_async_checkpointing
        self.checkpoint_manager = checkpoint_manager
        self.summary_interval = summary_interval
        self.step_timer: StepTimer | None = None
        self.stop_reason: str | None = None
        self._steps_per_loop: Any = steps_per_loop
        self._reporters = (LogLines(),) if reporters is None else tuple(reporters)
        self._run: _Run | None = None

        train_folder = _summaries.SummaryFolder(summary_dir)
        eval_folder = _summaries.SummaryFolder(eval_summary_dir or summary_dir)
        actions = parts_of(self.train_actions + self.eval_actions)
        writers = [self._checkpoints, train_folder, eval_folder, *self._reporters, *actions]
        assign_writers(self.strategy, writers)

        self.summary_manager = summary_manager or train_folder.open(self.global_step)
        if trainer is not None and eval_summary_dir in (None, summary_dir):
            eval_summary_manager = eval_summary_manager or self.summary_manager
        self.eval_summary_manager = eval_summary_manager or eval_folder.open(self.global_step)
        tf.summary.experimental.set_step(self.global_step)

        if checkpoint_manager is not None:
            self.restore_checkpoint()

    @property
    def checkpoint_manager(self) -> tf.train.CheckpointManager | None:
        """What saves and restores the run."""
        return self._checkpoints and self._checkpoints.manager

    @checkpoint_manager.setter
    def checkpoint_manager(self, manager: tf.train.CheckpointManager | None) -> None:
        self._checkpoints = manager and TfManagerAdapter(manager, self._saves_in_background)

    @property
    def steps_per_loop(self) -> int:
        """The length of a training loop that starts at the current step."""
        if not callable(self._steps_per_loop):
            return self._steps_per_loop
        return self._steps_per_loop(self._step())

    def train(self, steps: int, checkpoint_at_completion: bool = True) -> None:
        """Trains until the global step is `steps`, or an action stops it.

        Args:
            steps: The step to reach, or -1 to train until the data ends.
            checkpoint_at_completion: Whether to save the last step, whatever the interval.

        Raises:
            tf.errors.OutOfRangeError: If the data ends before `steps`. The run is saved first.
            RuntimeError: If the trainer does not advance the global step.
        """
        self._require("trainer", "train")
        last_step = _last_step("steps", steps)
        with self._running(last_step) as run:
            step = self._step()
            if self._goes_on(run, last_step):
                self._announce(run)
            while self._goes_on(run, last_step):
                num_steps = int(self.steps_per_loop)
                _check_positive(f"`steps_per_loop` at step {step}", num_steps)
                self._train_loop(
                    run, num_steps if last_step is None else min(num_steps, last_step - step)
                )
                self._save_if_due(check_interval=True)
                step = self._step()

            fell_short = run.data_ended and run.last_step is not None and step < run.last_step
            if checkpoint_at_completion or fell_short or self.stop_reason is not None:
                self._save_if_due(check_interval=False)
            self._wait_for_saves()
        if fell_short and self.stop_reason is None:
            message = (
                f"The training data ended at step {step}, before step {run.last_step}. "
                "Repeat the dataset, or ask for -1 steps to train until it ends."
            )
            raise tf.errors.OutOfRangeError(None, None, message)

    def evaluate(self, steps: int = -1) -> Output | None:
        """Evaluates for `steps` steps, or with -1 on all the data.

        Returns:
            The evaluator's output in NumPy, with `steps_per_second` unless `steps` is -1.
        """
        evaluator = self._require("evaluator", "evaluate")
        _check_eval_steps("steps", steps)
        start = time.perf_counter()
        with _summaries.recording(self.eval_summary_manager, self.global_step):
            output = evaluator.evaluate(tf.convert_to_tensor(steps, tf.int32))
        seconds = time.perf_counter() - start

        output, stop_reason = self._act(self.eval_actions, output)
        self._report("evaluated", output, seconds)
        if steps != -1:
            output = {**output, "steps_per_second": steps / seconds}
        _summaries.write(self.eval_summary_manager, output)
        # A job that only evaluates must not write into the folder of the one that trains.
        if self._stop(stop_reason) and self.step_timer is not None:
            self._save_if_due(check_interval=False)
            self._wait_for_saves()
        return output

    def train_and_evaluate(
        self, train_steps: int, eval_steps: int = -1, eval_interval: int | None = None
    ) -> Output | None:
        """Trains as `train` does, and evaluates at intervals and at the end.

        Args:
            train_steps: The step to reach, or -1 to train until the data ends.
            eval_steps: The length of each evaluation, or -1 for all of the data.
            eval_interval: The number of steps between evaluations. It cuts a loop short if it must.

        Returns:
            The last evaluation's output; None if there was nothing to train, or if an action
            stopped training before the first evaluation.
        """
        self._require("trainer", "train_and_evaluate")
        self._require("evaluator", "train_and_evaluate")
        _check_eval_steps("eval_steps", eval_steps)
        if eval_interval:
            _check_positive("`eval_interval`", eval_interval)
        last_step = _last_step("train_steps", train_steps)
        output, evaluated_step = None, None
        with self._running(last_step) as run:
            while self._goes_on(run, last_step):
                pause = self._step() + eval_interval if eval_interval else train_steps
                pause = pause if last_step is None else min(pause, last_step)
                self.train(steps=pause, checkpoint_at_completion=False)
                # The data may turn out to have ended exactly at the previous evaluation.
                is_repeat = run.data_ended and self._step() == evaluated_step
                if self.stop_reason is None and not is_repeat:
                    output, evaluated_step = self.evaluate(steps=eval_steps), self._step()
            self._save_if_due(check_interval=False)
            self._wait_for_saves()
        return output

    def evaluate_continuously(
        self,
        steps: int = -1,
        timeout: float | None = None,
        timeout_fn: Callable[[], bool] | None = None,
    ) -> Output | None:
        """Evaluates the newest checkpoint in the manager's folder, each time there is a new one.

        Args:
            steps: The length of each evaluation, or -1 for all of the data.
            timeout: The longest wait for a new checkpoint, in seconds; None for no limit.
            timeout_fn: Called after each such wait. It returns True to end, or False to wait again.

        Returns:
            The last evaluation's output; None if no checkpoint came.
        """
        self._require("evaluator", "evaluate_continuously")
        directory = self._require("checkpoint_manager", "evaluate_continuously").directory
        _check_eval_steps("steps", steps)
        output, earlier_reason = None, self.stop_reason
        paths = tf.train.checkpoints_iterator(directory, timeout=timeout, timeout_fn=timeout_fn)
        for path in paths:
            self.restore_checkpoint(path)
            output = self.evaluate(steps)
            if self.stop_reason != earlier_reason:
                break
        return output

    def restore_checkpoint(self, checkpoint_path: str | None = None) -> str | None:
        """Loads a checkpoint, by default the newest, and returns its path.

        If there is none, it runs the manager's `init_fn`, if any, and returns None.
        """
        checkpoints = self._require_checkpoints("restore_checkpoint")
        with self.strategy.scope():  # Restoring can create variables, such as optimizer slots.
            path = checkpoints.restore(checkpoint_path)
        if path is not None:
            self._report("restored", path)
        return path

    def save_checkpoint(self) -> None:
        """Saves now, whatever the manager's interval, and also if it has none."""
        self._report("saved", self._require_checkpoints("save_checkpoint").save(self._step()))
        self._wait_for_saves()

    @contextlib.contextmanager
    def _running(self, last_step: int | None) -> Iterator[_Run]:
        """Starts a run, or joins that of `train_and_evaluate`."""
        outer = self._run
        self._run = outer or _Run(last_step)
        try:
            yield self._run
        finally:
            self._run = outer

    def _goes_on(self, run: _Run, last_step: int | None) -> bool:
        if run.data_ended or self.stop_reason is not None:
            return False
        return last_step is None or self._step() < last_step

    def _announce(self, run: _Run) -> None:
        """Tells all concerned that training starts, and restarts the clock."""
        if self._checkpoints is not None:
            self._checkpoints.warn_if_restore_only()
        if isinstance(self.trainer, ExpectsSteps):
            left = None if run.last_step is None else run.last_step - self._step()
            self.trainer.expect_steps(left)
        self._report("training", run.last_step)
        self.step_timer = StepTimer(self.global_step)

    def _train_loop(self, run: _Run, num_steps: int) -> None:
        """Runs one inner loop, then its actions, summaries and reports."""
        trainer: Any = self.trainer
        timer: Any = self.step_timer
        first_step = self._step()
        with _summaries.recording_every(
            self.summary_interval, self.summary_manager, self.global_step
        ):
            try:
                output = trainer.train(tf.convert_to_tensor(num_steps, tf.int32))
                run.data_ended = getattr(trainer, "data_exhausted", False)
            except END_OF_DATA:
                run.data_ended = True
                if not isinstance(trainer, StandardTrainer):
                    return  # The error took the output with it.
                output = trainer.train_loop_end()

        # Judged before the actions run, since one that recovers from a bad loss rewinds the step.
        taken = self._step() - first_step
        if not run.data_ended:
            _check_progress(run, taken, num_steps)
        elif taken == 0:
            return

        output, stop_reason = self._act(self.train_actions, output)
        rate = timer.steps_per_second()
        _summaries.write(self.summary_manager, {**output, "steps_per_second": rate})
        self._report("trained", output, rate)
        self._stop(stop_reason)

    def _act(self, actions: Iterable[Action], output: Output | None) -> tuple[Output, str | None]:
        """Returns the output as the actions left it, in NumPy, and any worker's reason to stop."""
        output = output or {}
        stop = run_actions(actions, output)
        reasons = from_each_worker(self.strategy, stop and stop.reason)
        reason = next((reason for reason in reasons if reason is not None), None)
        return tf.nest.map_structure(get_value, output), reason

    def _stop(self, reason: str | None) -> bool:
        """Records a reason to stop, and returns whether it is what stops the run."""
        if reason is None or self.stop_reason is not None:
            return False
        self.stop_reason = reason
        self._report("stopped", reason)
        return True

    def _save_if_due(self, *, check_interval: bool) -> None:
        if self._checkpoints is None:
            return
        if path := self._checkpoints.save_if_due(self._step(), check_interval=check_interval):
            self._report("saved", path)

    def _wait_for_saves(self) -> None:
        """Returns when every worker can read what was saved."""
        if self._checkpoints is not None:
            self._checkpoints.sync()
        from_each_worker(self.strategy, None)

    def _report(self, event: str, *details: Any) -> None:
        step = self._step()
        for reporter in self._reporters:
            getattr(reporter, event)(step, *details)

    def _step(self) -> int:
        return int(self.global_step.numpy())

    def _require(self, setting: str, method: str) -> Any:
        if getattr(self, setting) is None:
            raise ValueError(f"`{method}` needs `{setting}`. Pass one to the Controller.")
        return getattr(self, setting)

    def _require_checkpoints(self, method: str) -> Any:
        self._require("checkpoint_manager", method)
        return self._checkpoints


def _check_progress(run: _Run, taken: int, asked: int) -> None:
    run.idle_loops = 0 if taken > 0 else run.idle_loops + 1
    if run.idle_loops >= _MAX_IDLE_LOOPS:
        raise RuntimeError(
            f"`global_step` did not advance in {run.idle_loops} training loops in a row. Make "
            "the trainer add 1, in each step, to the variable that the Controller was given."
        )
    if taken != asked:
        message = "A training loop of %d steps moved `global_step` by %d."
        logging.log_every_n_seconds(logging.WARNING, message, 60, asked, taken)


def _check_intervals(steps_per_loop: Any, summary_interval: Any) -> None:
    if not callable(steps_per_loop):
        _check_positive("`steps_per_loop`", steps_per_loop)
    if summary_interval is None:
        return
    _check_positive("`summary_interval`", summary_interval)
    if not callable(steps_per_loop) and summary_interval % steps_per_loop:
        raise ValueError(
            f"`summary_interval` is {summary_interval}. "
            f"Use a multiple of `steps_per_loop`, which is {steps_per_loop}."
        )


def _check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} is {value!r}. Use a whole number of 1 or more.")


def _check_eval_steps(name: str, steps: int) -> None:
    if steps != -1 and steps < 1:
        raise ValueError(f"`{name}` is {steps!r}. Use 1 or more, or -1 for all of the data.")


def _last_step(name: str, steps: int) -> int | None:
    if steps < -1:
        raise ValueError(f"`{name}` is {steps!r}. Use the step to reach, or -1 for all the data.")
    return None if steps == -1 else int(steps)
