"""The Controller: the outer loop, which decides when to train, evaluate, save, act and stop."""

import time
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
import tensorflow as tf

from orbitlite._base import checks, files, timing
from orbitlite._base.checks import MAX_COUNT, MAX_INT64, check_count, require
from orbitlite._base.types import Strategy
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite._loop import recording
from orbitlite._loop.checkpointing import Checkpointing, Manager, SaveReason
from orbitlite._loop.monitor import Monitor, StepTimer, has_diagnostics
from orbitlite._loop.progress import Progress, Schedule
from orbitlite._loop.recording import Recorder, SummaryFolder
from orbitlite._loop.user_calls import UserCalls
from orbitlite._placement.destinations import assign_writers
from orbitlite._placement.workers import workers_of
from orbitlite.actions._calling import Action, LoopAware, StopTraining
from orbitlite.actions.conditional_action import bind_metrics, unwrap_actions
from orbitlite.checkpoint import CheckpointManager
from orbitlite.reporting import LogLines, Reporter, Totals
from orbitlite.runner import AbstractEvaluator, AbstractTrainer, ExpectsSteps, Output
from orbitlite.utils import SummaryManagerInterface

__all__ = ["Action", "Controller", "StepTimer", "StopTraining"]


class Controller:
    """Runs a trainer and an evaluator, with checkpoints, summaries and actions between loops.

    The constructor restores the newest checkpoint, or else runs the manager's `init_fn`.

    As in Orbit, `train_and_evaluate` calls `train` and `evaluate`, and a subclass may read
    `_steps_per_loop`, `_enable_async_checkpoint_saving` and `_checkpoint_options`.

    Args:
        global_step: The integer variable that the trainer advances.
        trainer: The inner training loop. It may define `expect_steps(steps)`, called before
            training with the steps left or None, and `data_exhausted`, True after a `train` call
            that ended with the data.
        evaluator: The inner evaluation loop.
        strategy: The distribution strategy; by default, the one in scope.
        train_actions: Called in order with the output of each training loop. What they add to the
            output is written and reported too.
        eval_actions: Called in order with the output of each evaluation.
        steps_per_loop: The length of a training loop, or a function of the step that gives it.
        checkpoint_manager: orbitlite's or TensorFlow's. Checkpoints are numbered by step.
        enable_async_checkpointing: Whether TensorFlow's manager saves in the background.
        summary_interval: Records `tf.summary` calls inside the trainer at multiples of this step;
            by default, never. A loop's output and the evaluator's calls are always recorded.
        summary_dir: The folder for training summaries. A nested dict goes to a subfolder.
        eval_summary_dir: The folder for evaluation summaries; by default, `summary_dir`.
        summary_manager: Writes the training summaries, in place of `summary_dir`.
        eval_summary_manager: Writes the evaluation summaries, in place of `eval_summary_dir`.
        reporters: Receive the run's events. By default `LogLines` prints them; `[]` is silent.
        watchdog_secs: If no loop or evaluation ends for this long, logs the run's phase and all
            stacks, once for each stall. Training continues. Allow for the first compilation.

    Examples:
        >>> step = orbitlite.utils.create_global_step()
        >>> class Counter(orbitlite.AbstractTrainer):
        ...     def train(self, num_steps):
        ...         step.assign_add(tf.cast(num_steps, tf.int64))
        >>> orbitlite.Controller(global_step=step, trainer=Counter(), steps_per_loop=5).train(5)
        train | step 0 | training to step 5
        train | step 5 | ... steps/s
    """

    def __init__(
        self,
        *,
        global_step: tf.Variable,
        trainer: AbstractTrainer | None = None,
        evaluator: AbstractEvaluator | None = None,
        strategy: Strategy | None = None,
        train_actions: Iterable[Action] | None = None,
        eval_actions: Iterable[Action] | None = None,
        steps_per_loop: int | Callable[[int], int] | None = None,
        checkpoint_manager: Manager | None = None,
        enable_async_checkpointing: bool = False,
        summary_interval: int | None = None,
        summary_dir: str | None = None,
        eval_summary_dir: str | None = None,
        summary_manager: SummaryManagerInterface | None = None,
        eval_summary_manager: SummaryManagerInterface | None = None,
        reporters: Iterable[Reporter] | None = None,
        watchdog_secs: float | None = None,
    ) -> None:
        if trainer is None and evaluator is None:
            raise ValueError("`trainer` and `evaluator` are both None. Pass at least one.")
        remedy = "Pass a variable, such as `optimizer.iterations` or `utils.create_global_step()`"
        require("global_step", global_step, is_variable(global_step), remedy)
        if trainer is not None:
            if not callable(steps_per_loop):
                check_count("steps_per_loop", steps_per_loop, most=MAX_INT64)
            checks.check_summary_interval(summary_interval, steps_per_loop)
        for name, folder in (("summary_dir", summary_dir), ("eval_summary_dir", eval_summary_dir)):
            if folder is not None:
                files.checked(name, folder)

        self.global_step = backing_variable(global_step)
        self.trainer = trainer
        self.evaluator = evaluator
        self.strategy = strategy or tf.distribute.get_strategy()
        self.train_actions = tuple(train_actions or ())
        self.eval_actions = tuple(eval_actions or ())
        bind_metrics(self.train_actions, trainer)
        bind_metrics(self.eval_actions, evaluator)
        self.summary_interval = summary_interval
        self.step_timer: StepTimer | None = None
        self._steps_per_loop = cast(int | Callable[[int], int], steps_per_loop)
        self._enable_async_checkpoint_saving = in_background = enable_async_checkpointing
        self._checkpoint_options = tf.train.CheckpointOptions(enable_async=in_background)
        self._monitor = Monitor(watchdog_secs)
        training = unwrap_actions(self.train_actions)
        self._loop_aware = [action for action in training if isinstance(action, LoopAware)]
        schedules = (action for action in self._loop_aware if isinstance(action, Schedule))
        self._progress = Progress(step := self.global_step, next(schedules, None))
        reporters = (LogLines(),) if reporters is None else tuple(reporters)
        folders = SummaryFolder(summary_dir), SummaryFolder(eval_summary_dir or summary_dir)
        workers, in_steps = workers_of(self.strategy), summary_interval is not None
        self._recorder = Recorder(self._progress, reporters, trainer, workers, *folders, in_steps)
        self._actions = list(unwrap_actions(self.train_actions + self.eval_actions))
        self._checkpointing = Checkpointing(trainer, self._actions, self._recorder)
        self._calls = UserCalls(self._progress, workers, self._checkpointing)
        self.checkpoint_manager = checkpoint_manager
        assign_writers(workers, [self._checkpointing, *folders, *reporters, *self._actions])

        self.summary_manager = summary_manager or self._recorder.train_folder.open(step)
        if trainer is not None and eval_summary_dir in (None, summary_dir):
            eval_summary_manager = eval_summary_manager or self.summary_manager
        self.eval_summary_manager = eval_summary_manager or self._recorder.eval_folder.open(step)
        tf.summary.experimental.set_step(step)

        if checkpoint_manager is not None:
            self.restore_checkpoint()

    @property
    def checkpoint_manager(self) -> Manager | None:
        """The checkpoint manager, orbitlite's or TensorFlow's, that saves and restores the run."""
        return self._checkpointing.manager

    @checkpoint_manager.setter
    def checkpoint_manager(self, manager: Manager | None) -> None:
        if isinstance(manager, CheckpointManager) and None not in (self.trainer, self.evaluator):
            manager.settle_direction(self.evaluator)
        self._checkpointing.use(manager, self.strategy, self._checkpoint_options)

    @property
    def stop_reason(self) -> str | None:
        """The reason in an action's `StopTraining`, or None. While it is set, no step runs."""
        return self._progress.stop_reason

    @stop_reason.setter
    def stop_reason(self, reason: str | None) -> None:
        self._progress.stop_reason = reason

    @property
    def steps_per_loop(self) -> int:
        """The number of steps in a training loop that starts at the current global step."""
        steps = self._steps_per_loop
        return steps(self._progress.step) if callable(steps) else steps

    @property
    def totals(self) -> Totals:
        """The steps and examples trained so far, and the wall time of each phase, such as input."""
        return self._monitor.totals

    def train(self, steps: int, checkpoint_at_completion: bool = True) -> None:
        """Trains until the global step is `steps`, or an action raises `StopTraining`.

        With `steps=-1`, trains until the data ends. `checkpoint_at_completion` saves a checkpoint
        of the last step, marked as the run's final one.

        Raises:
            tf.errors.OutOfRangeError: If the data ends before `steps`. The run is saved first.
            Preempted: After SIGTERM or Ctrl-C, with orbitlite's manager. The run is saved first.
            CheckpointError: Before any step of a restored run, if its data cannot continue from
                the saved position, or is new and would get no step. See `CheckpointManager`.
        """
        self._require("trainer", for_method="train")
        until = _last_step("steps", steps)
        self._run_with_rollbacks(until, lambda: self._train_until(until, checkpoint_at_completion))

    def evaluate(self, steps: int = -1) -> Output | None:
        """Evaluates for `steps` steps, or with -1 on all the data.

        Returns the evaluator's output in NumPy, with `steps_per_second` unless `steps` is -1.
        """
        self._require("evaluator", for_method="evaluate")
        checks.check_eval_steps("steps", steps)
        with self._recorder.running(self.checkpoint_manager), self._monitor.running():
            return self._evaluate(steps)

    def train_and_evaluate(
        self, train_steps: int, eval_steps: int = -1, eval_interval: int | None = None
    ) -> Output | None:
        """Trains as `train(train_steps)` does, and evaluates at intervals and at the end.

        Each evaluation is `evaluate(eval_steps)`. Evaluations are `eval_interval` steps apart, even
        if that cuts a training loop short. Returns the last evaluation's output; None if there was
        nothing to train, or if an action stopped training before the first evaluation.
        """
        self._require("trainer", for_method="train_and_evaluate")
        self._require("evaluator", for_method="train_and_evaluate")
        checks.check_eval_steps("eval_steps", eval_steps)
        at_the_end = "one evaluation, at the end"
        check_count("eval_interval", eval_interval or None, most=MAX_INT64, or_none=at_the_end)
        until, progress, output = _last_step("train_steps", train_steps), self._progress, None

        def alternate() -> None:
            nonlocal output
            while progress.should_train(until) or progress.is_evaluation_due():
                pause = progress.plan_evaluation(eval_interval)
                self.train(steps=pause, checkpoint_at_completion=False)
                if progress.is_evaluation_due():
                    with progress.evaluating():
                        output = self.evaluate(steps=eval_steps)
                    if progress.schedule and progress.should_train(until):
                        self._maybe_save_checkpoint()  # It had to wait for the end of the epoch.
                    self._checkpointing.save_if_preempted(self._save_and_wait)
            progress.next_evaluation = None
            self._save_final()

        self._run_with_rollbacks(until, alternate)
        return output

    def evaluate_continuously(
        self,
        steps: int = -1,
        timeout: float | None = None,
        timeout_fn: Callable[[], bool] | None = None,
        *,
        last_step: int | None = None,
    ) -> Output | None:
        """Evaluates the newest checkpoint in the manager's folder, each time there is a new one.

        Returns the last evaluation's output; None if no checkpoint came.

        Args:
            steps: The length of each evaluation, or -1 for all of the data.
            timeout: The longest wait for a new checkpoint, in seconds; None for no limit.
            timeout_fn: Called when `timeout` expires. Returns True to end, or False to wait again.
            last_step: Ends after a checkpoint of this step or a later one. By default, with
                orbitlite's manager, ends after the checkpoint that is marked as the run's final.
        """
        for attribute in ("evaluator", "checkpoint_manager"):
            self._require(attribute, for_method="evaluate_continuously")
        checks.check_eval_steps("steps", steps)
        output = None
        with self._recorder.running(self.checkpoint_manager):
            for path in self._checkpointing.store.follow(timeout, timeout_fn, last_step):
                self._recorder.report("restored", path)
                earlier_reason = self.stop_reason
                output = self.evaluate(steps)
                if self.stop_reason != earlier_reason:
                    break
        return output

    def restore_checkpoint(self, checkpoint_path: str | None = None) -> str | None:
        """Loads a checkpoint, by default the newest, and returns its path.

        If no checkpoint exists, runs the manager's `init_fn`, if any, and returns None.
        """
        self._require("checkpoint_manager", for_method="restore_checkpoint")
        return self._checkpointing.restore(checkpoint_path)

    def save_checkpoint(self) -> None:
        """Saves a checkpoint now and waits for it, whatever the manager's interval (or none)."""
        self._require("checkpoint_manager", for_method="save_checkpoint")
        self._save_and_wait("asked")

    # Subclasses written for Orbit call and override these four, so the loop goes through them.

    def _train_n_steps(self, num_steps: int) -> None:
        self.step_timer = timer = self.step_timer or StepTimer(self.global_step)
        first_step = self._progress.step
        self._checkpointing.mark_unsaved()
        interval, step = self.summary_interval, self.global_step
        is_recorded = (lambda: step % interval == 0) if interval else False
        summaries = recording.into(self.summary_manager, step, is_recorded)
        trainer = cast(AbstractTrainer, self.trainer)
        output, data_ended = self._calls.train(trainer, num_steps, summaries)
        self._monitor.record_progress()

        # Judged before the actions run, since one that recovers from a bad loss rewinds the step.
        taken = self._progress.step - first_step
        self._progress.record_loop(taken, num_steps, data_ended)
        if output is None:
            return
        if data_ended and not taken:  # Nothing to report, but for a schedule it may end an epoch.
            if schedule := self._progress.schedule:
                with self._calls.acting("train", [schedule], output) as (_, stop_reason):
                    self._stop(stop_reason)
            return

        rate = timer.steps_per_second(restart=False)  # A resumed run reports it if an action fails.
        with self._calls.acting("train", self.train_actions, output, rate) as (output, stop_reason):
            rate = timer.steps_per_second()
            diagnostics = self._monitor.measure(self.trainer, taken, rate)
            numbers = {**diagnostics, "steps_per_second": rate}
            recording.write(self.summary_manager, output, **numbers)
        if diagnostics:
            self._recorder.report("measured", diagnostics)
        self._recorder.report("trained", output, rate)
        self._stop(stop_reason)

    def _maybe_save_checkpoint(self, check_interval: bool = True) -> bool:
        """Saves an unsaved step, if due or not `check_interval`. Returns whether it saved."""
        if self._progress.schedule and self._progress.schedule.forbids_saves:
            return False
        return self._checkpointing.save(check_interval)

    def _sync_on_async_checkpointing(self) -> None:
        self._checkpointing.sync()

    def _require(self, attribute: str, for_method: str) -> None:
        if getattr(self, attribute, None) is None:
            raise ValueError(f"`{for_method}` needs `{attribute}`. Pass one to the Controller.")

    def _run_with_rollbacks(self, last_step: int | None, work: Callable[[], None]) -> None:
        """Calls `work`, again after each NaN rollback. Saves a checkpoint on a resumable error."""
        if self._progress.is_running:  # This is a `train` inside `train_and_evaluate`.
            return work()
        steps_before, checkpointing = self.totals.steps, self._checkpointing
        if not checkpointing.review_input(last_step):
            return
        with (
            self._recorder.running(self.checkpoint_manager),
            self._monitor.running(),
            self._progress.running(last_step),
            checkpointing.running(),
        ):
            try:
                self._finish_pending_actions()
                while True:
                    try:
                        work()
                        break
                    except checkpointing.rollback_errors() as error:
                        checkpointing.roll_back(error)
            except Exception as error:
                checkpointing.save_after_error(error, self._save_and_wait)
                raise
            finally:
                for action in self._loop_aware:
                    action.after_run()
            checkpointing.finish_input()
            self._sync_on_async_checkpointing()
            checkpointing.save_if_preempted(self._save_and_wait)
        if self.totals.steps > steps_before and has_diagnostics(self.trainer):
            self._recorder.report("finished", self.totals)

    def _finish_pending_actions(self) -> None:
        """After a restart, runs the train actions that the earlier job's error left unrun."""
        if not (pending := self._progress.pending_actions("train")):
            return
        self._checkpointing.mark_unsaved()
        rate = pending.get("steps_per_second", 0.0)
        with self._calls.acting("train", self.train_actions, {}, rate) as (output, stop_reason):
            recording.write(self.summary_manager, output, steps_per_second=rate)
        self._recorder.report("trained", output, rate)
        self._stop(stop_reason)

    def _train_until(self, until: int | None, saves_final: bool) -> None:
        progress, last_step = self._progress, self._progress.last_step
        if progress.should_train(until):
            if isinstance(self.trainer, ExpectsSteps):
                self.trainer.expect_steps(None if last_step is None else last_step - progress.step)
            self._recorder.report("training", last_step)
            self.step_timer = StepTimer(self.global_step)
        while progress.should_train(until):
            self._train_n_steps(self._plan_loop(until))
            if progress.can_save and (progress.should_train(until) or not saves_final):
                self._maybe_save_checkpoint()
                self._checkpointing.save_if_preempted(self._save_and_wait)

        has_stopped = self.stop_reason is not None
        is_cut_short = progress.data_ended and progress.step < (last_step or 0)
        if saves_final or is_cut_short or has_stopped:
            self._save_final()
        elif not self._checkpointing.exact:  # An evaluation's actions may read its files.
            self._sync_on_async_checkpointing()
        if is_cut_short and not has_stopped:
            message = (
                f"The training data ended at step {progress.step}, before step {last_step}. "
                "Repeat the dataset, or ask for -1 steps to train until it ends."
            )
            raise tf.errors.OutOfRangeError(None, None, message)

    def _plan_loop(self, until: int | None) -> int:
        step, steps = self._progress.step, int(self.steps_per_loop)
        if steps < 1:
            raise ValueError(f"`steps_per_loop` at step {step} is {steps}. Return 1 or more.")
        ends = (end - step for end in (until, self._progress.loop_end) if end and end > step)
        steps = min(steps, MAX_COUNT, *ends)
        for action in self._loop_aware:
            with timing.phase("actions"):
                steps = action.before_loop(step, steps)
        return steps

    def _evaluate(self, steps: int) -> Output | None:
        evaluator, start = cast(AbstractEvaluator, self.evaluator), time.perf_counter()
        summaries = recording.into(self.eval_summary_manager, self.global_step)
        output = self._calls.evaluate(evaluator, steps, summaries)
        seconds = time.perf_counter() - start
        self._monitor.record_progress()

        with self._calls.acting("eval", self.eval_actions, output) as (output, stop_reason):
            rate = {} if steps == -1 else {"steps_per_second": steps / seconds}
            recording.write(self.eval_summary_manager, {**output, **rate})
        self._recorder.report("evaluated", output, seconds)
        output = {**output, **rate}
        is_among_best = self._checkpointing.record_evaluation(output)
        # A job that only evaluates must not write into the folder of the one that trains.
        if self._stop(stop_reason) and (self.step_timer is not None or self._progress.is_running):
            self._save_final()
        elif is_among_best and self._progress.is_running:
            self._maybe_save_checkpoint(check_interval=False)
        return output

    def _stop(self, reason: str | None) -> bool:
        """Sets and reports `stop_reason` unless it is already set. Returns whether it changed."""
        if reason is None or self.stop_reason is not None:
            return False
        self.stop_reason = reason
        self._recorder.report("stopped", reason)
        return True

    def _save_final(self) -> None:
        self._save_and_wait("finished" if self.stop_reason is None else "stopped")

    def _save_and_wait(self, save_reason: SaveReason | None = None) -> None:
        """Saves a checkpoint, ignoring the save interval, and waits until it is written."""
        # Orbit's signature of `_maybe_save_checkpoint` has no room for the reason.
        with override_attributes(self._checkpointing, save_reason=save_reason):
            self._maybe_save_checkpoint(check_interval=False)
        self._sync_on_async_checkpointing()


def _last_step(name: str, steps: int) -> int | None:
    """Validates the target step, which may be a tensor or 1e5. Returns an int, or None for -1."""
    remedy = f"Use the step to reach, at most {MAX_INT64:,}, or -1 for all the data"
    require(name, steps, -1 <= np.asarray(steps).item() <= MAX_INT64, remedy)
    return None if steps == -1 else int(steps)
