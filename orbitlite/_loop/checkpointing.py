"""Saves, restores and rolls back a Controller's checkpoints, by orbitlite's or TF's manager."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.host_state import by_class, is_stateful
from orbitlite._base.types import Strategy
from orbitlite._callbacks.user_state import UserState, states_of_actions
from orbitlite._compat import tf_checkpoints
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.user_step import UserStep
from orbitlite._input.resuming import ResumableInput, Verdict
from orbitlite._input.user_step.own_iterators import HeldIterators
from orbitlite._loop.recording import Recorder
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite._placement.destinations import Destination
from orbitlite._update.guard import NonFiniteError
from orbitlite.actions._calling import DataAware
from orbitlite.actions.save_checkpoint_if_preempted import SaveCheckpointIfPreempted
from orbitlite.checkpoint import CheckpointManager, Preempted
from orbitlite.checkpoint._errors import NonFiniteWeights
from orbitlite.checkpoint._saveable import is_trainer
from orbitlite.reporting._reporter import flatten
from orbitlite.runner import Output
from orbitlite.standard_runner import StandardTrainer

Manager: TypeAlias = CheckpointManager | tf.train.CheckpointManager
# Why a save cannot wait: the user asked for it, or it is the run's last.
SaveReason: TypeAlias = Literal["asked", "finished", "stopped"]


@dataclasses.dataclass
class TfManager:
    """Adapts `tf.train.CheckpointManager` to orbitlite's interface. Workers may share a folder."""

    manager: tf.train.CheckpointManager
    strategy: Strategy
    options: tf.train.CheckpointOptions

    def __post_init__(self) -> None:
        self.is_saving = self.options.enable_async  # Only `sync` can tell that a save has ended.
        self.destination = Destination(os.path.join(self.manager.directory, "checkpoint"))

    def restore_or_initialize(self) -> str | None:
        self.sync()
        with self.strategy.scope():  # Restoring can create variables, such as optimizer slots.
            return self.manager.restore_or_initialize()

    def restore(self, path: str) -> str:
        self.sync()
        with self.strategy.scope():
            self.manager.checkpoint.restore(os.fspath(path))
        return path

    def follow(
        self, timeout: float | None, timeout_fn: Callable[[], bool] | None, last_step: int | None
    ) -> Iterator[str]:
        folder = self.manager.directory
        for path in tf.train.checkpoints_iterator(folder, timeout=timeout, timeout_fn=timeout_fn):
            yield self.restore(path)
            number = path.rpartition("-")[2]
            if last_step is not None and number.isdecimal() and int(number) >= last_step:
                return

    def save(self, step: int, check_interval: bool, *, again: bool = False) -> str | None:
        """Saves checkpoint `step` if due; returns its path or None. `again` forces a rewrite."""
        manager = self.manager
        if again:
            tf_checkpoints.forget_last_save(manager)
        elif not manager.checkpoint_interval:
            return None  # Programs use such a manager to restore from another run's folder.
        if self.destination.is_mine:
            return manager.save(
                checkpoint_number=step, check_interval=check_interval, options=self.options
            )
        # Two workers that write one path crash. Yet reading a sync-on-read variable is a
        # collective, so a worker that saved alone would wait for ever.
        if not tf_checkpoints.pretend_to_save(manager, step, check_interval):
            return None
        with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
            manager.checkpoint.write(os.path.join(scratch, "ckpt"), self.options)
            self.sync()
        return manager.latest_checkpoint

    def sync(self) -> None:
        if self.options.enable_async:
            self.manager.sync()


class Checkpointing:
    """Saves, restores and reports the Controller's checkpoints. All workers make the same calls."""

    def __init__(self, trainer: Any, actions: Sequence[object], recorder: Recorder) -> None:
        self.save_reason: SaveReason | None = None  # Of the save in progress.
        self.save_on_error = SaveOnError()
        self._trainer, self._actions, self._recorder = trainer, actions, recorder
        self._progress, self._workers = recorder.progress, recorder.workers
        if self._progress.schedule:
            self._progress.schedule.use_guard(self.save_on_error)

    def use(self, manager: Manager | None, strategy: Strategy, options: Any) -> None:
        """Saves with `manager` from now on. The `CheckpointOptions` are for TensorFlow's kind."""
        self.manager, actions = manager, self._actions
        self.destination: Destination | None = None  # For `assign_writers`.
        self.store: Any = manager  # Or the `TfManager` around it.
        self.exact: CheckpointManager | None = None  # The manager, if it saves the loop's state.
        self._saved_step: int | None = None  # Set while the newest checkpoint is up to date.
        self._is_foreign = False  # Whether the weights came from another folder's checkpoint.
        self._action_states: dict[str, UserState] = {}  # Of actions without `get_state`.
        self._unreported: tuple[int, str] | None = None  # A save that may not be on disk yet.
        self._input: ResumableInput | None = None  # The trainer's, if the manager saves it.
        self._user_step: UserStep | None = None  # Unless the run is an orbitlite Trainer's.
        self._held: HeldIterators | None = None  # Of a trainer that has no `train_dataset`.
        self._warning = None
        if isinstance(manager, CheckpointManager):
            if manager.read_only:
                self._warning = "has `read_only=True`."
            elif self._trainer is not None:  # In a job that evaluates, actions keep their state.
                self.exact = manager
                manager.track("controller", self._progress)
                for key, action in by_class(filter(is_stateful, actions)).items():
                    manager.track(f"actions/{key}", action)
                self._action_states = states_of_actions(actions, manager.saved_variables)
                for key, state in self._action_states.items():
                    manager.track(key, state)
                if isinstance(self._trainer, StandardTrainer):
                    manager.track("train_dataset", self._trainer.checkpointed_input())
                if not (manager.saves_trainer or is_trainer(self._trainer)):
                    self._track_user_step(manager, strategy)
                data = getattr(self._trainer, "checkpointed_input", lambda: None)()
                self._input = data if isinstance(data, ResumableInput) else None
        elif manager is not None:
            self.store = TfManager(manager, strategy, options)
            self.destination = self.store.destination
            if not manager.checkpoint_interval:
                self._warning = (
                    "has no interval. Give it `checkpoint_interval` and `step_counter`, or call "
                    "`save_checkpoint()`."
                )
        # One of several workers never saves after an error: the others may wait for it in a step.
        alone = self.exact if self._workers.count == 1 else None
        self.save_on_error.watch(alone.saved_variables if alone else None)
        self._survives_signals = False
        for saver in (a for a in actions if isinstance(a, SaveCheckpointIfPreempted)):
            if isinstance(saver.checkpoint_manager, CheckpointManager):
                if saver.checkpoint_manager is not manager:
                    raise ValueError(
                        "`SaveCheckpointIfPreempted` has an `orbitlite.CheckpointManager` that is "
                        "not the Controller's. Pass the same one as `checkpoint_manager`."
                    )
                saver.is_left_to_controller = True
                self._survives_signals |= saver.keep_running_after_save

    def _track_user_step(self, manager: CheckpointManager, strategy: Strategy) -> None:
        """Saves what an Orbit trainer keeps beside the manager's `state`."""
        trainer = self._trainer
        self._user_step = UserStep.of(trainer, manager, strategy, self._progress.global_step)
        manager.track("step", self._user_step)
        data = trainer.train_dataset if isinstance(trainer, StandardTrainer) else None
        if all(each is None for each in tf.nest.flatten(data)):
            self._held = HeldIterators(trainer)
            manager.track("iterators", self._held)

    def holds_state_of(self, action: object) -> bool:
        own = (state for state in self._action_states.values() if state.owner is action)
        return is_stateful(action) or any(state.get_state() for state in own)

    def review_input(self, last_step: int | None) -> bool:
        """Compares the data with a restored run's. Returns False if the run has moved on from it.

        Raises:
            CheckpointError: If training to `last_step` would repeat or skip examples.
        """
        progress = self._progress
        verdict = self._input.review(progress.step, last_step) if self._input else Verdict.SAME
        if verdict in (Verdict.NEW, Verdict.RESTARTED):
            progress.data_ended = False
            self.mark_unsaved()
        if verdict is Verdict.NEW:
            progress.stop_reason = None
            for action in {id(a): a for a in self._actions if isinstance(a, DataAware)}.values():
                action.on_new_data()
        return verdict is not Verdict.EARLIER

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to call the trainer, so that all its state can be saved."""
        if self._held:
            self._held.before_steps()
        return self._user_step.running() if self._user_step else contextlib.nullcontext()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to call the evaluator, so that it leaves training exact."""
        return self._user_step.evaluating() if self._user_step else contextlib.nullcontext()

    def finish_input(self) -> None:
        """Records that training has ended on the present data, for any later save."""
        if self._input:
            self._input.finish()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Context manager around training. Defers SIGTERM and Ctrl-C until `save_if_preempted`."""
        if self._warning:
            logging.warning("Training will save nothing: `checkpoint_manager` %s", self._warning)
            self._warning = None
        signals = self.exact.handling_signals() if self.exact else contextlib.nullcontext()
        with signals, self.save_on_error.running():
            may_roll_back = self.rollback_errors()
            self._first_step = self._progress.step
            if self._recorder.is_ahead:
                self._recorder.rewind()
            if may_roll_back:
                self.save(check_interval=False)  # Something to go back to.
            yield

    def restore(self, path: str | None) -> str | None:
        """Loads checkpoint `path`, by default the newest. Returns its path; None if none exists."""
        path = self.store.restore_or_initialize() if path is None else self.store.restore(path)
        self._recorder.is_ahead = self.exact is not None
        self.mark_unsaved()
        if path is None:
            return None
        self._recorder.report("restored", path)
        if self.exact:
            if path == self.exact.latest_checkpoint:
                self._saved_step = self._progress.step
            self._is_foreign = path not in self.exact.checkpoints
            if self._progress.stop_reason is not None:
                self._recorder.report("stopped", self._progress.stop_reason)
        return path

    def mark_unsaved(self) -> None:
        """Records that the run has changed since the last checkpoint was saved or restored."""
        self._saved_step, self._is_foreign = None, False

    def record_evaluation(self, output: Output) -> bool:
        """Gives eval metrics to the manager. Returns whether `keep_best` wants this step saved."""
        self._saved_step = None
        if self.exact is None or self._is_foreign:
            return False
        return self.exact.record_metrics(self._progress.step, flatten(output))

    def save(self, check_interval: bool) -> bool:
        """Saves a checkpoint if the save interval has passed, and returns whether it saved.

        With `check_interval=False`, saves unless the newest checkpoint is up to date.
        """
        store, step, is_asked = self.store, self._progress.step, self.save_reason == "asked"
        final, path = None if is_asked else self.save_reason, None
        with timing.phase("saving"):
            self._sync_if_written()
            if isinstance(store, TfManager):
                path = store.save(step, check_interval, again=is_asked)
            elif store is not None and (is_asked or self.exact):
                is_unsaved = step != self._saved_step or final not in (None, store.final)
                if store.is_due() if check_interval else is_asked or is_unsaved:
                    if self._progress.is_done_training:  # The job may not live to its final save.
                        self.finish_input()
                    path = store.save(step, check_interval=False, final=final)
                    self._saved_step = step
        if path:
            self._report_saved()  # Both managers finish one save before they start the next.
            self._unreported = step, path
            self._sync_if_written()
        return bool(path)

    def sync(self) -> None:
        """Blocks until checkpoint writes have finished on every worker, then reports the save."""
        with timing.phase("saving"):
            unreported, self._unreported = self._unreported, None  # For good, if it has failed.
            if self.store is not None:
                self.store.sync()
            self._workers.exchange(None)
        self._unreported = unreported
        self._report_saved()

    def save_after_error(self, error: Exception, save: Callable[[], None]) -> None:
        """Calls `save` if a checkpoint would resume the run exactly where `error` stopped it."""
        if self.exact is None or not self.save_on_error.allows_save(error):
            return
        try:
            if self._progress.step != self._first_step:
                save()
        except Exception as failure:
            error.add_note(f"The run could not be saved after this error: {failure}")
            return
        if self.exact.is_preempted() and not self._survives_signals:
            # The signal may well be the cause of the error.
            logging.error("After a signal, %s: %s", type(error).__name__, error)
            self._recorder.report("preempted")
            raise Preempted(self.exact.latest_checkpoint) from error

    def save_if_preempted(self, save: Callable[[], None]) -> None:
        """After SIGTERM or Ctrl-C on any worker, calls `save` and by default raises `Preempted`."""
        if self.exact and self.exact.is_preempted():
            save()
            if not self._survives_signals:
                self._recorder.report("preempted")
                raise Preempted(self.exact.latest_checkpoint)

    def rollback_errors(self) -> tuple[type[FloatingPointError], ...]:
        """Returns the errors that `roll_back` handles; none unless `non_finite="rollback"`."""
        options = getattr(self._trainer, "options", None)  # A wrapper may forward it.
        if not isinstance(options, TrainerOptions) or options.non_finite != "rollback":
            return ()
        if self.exact is None:
            raise ValueError(
                '`non_finite` is "rollback", but the Controller has no checkpoints to go back to. '
                "Pass `checkpoint_manager=orbitlite.CheckpointManager(directory, trainer)`."
            )
        return NonFiniteError, NonFiniteWeights

    def roll_back(self, error: FloatingPointError) -> None:
        """After NaN or infinity, restores the newest checkpoint and skips input past the bad step.

        The good batches before that step are skipped too: replaying them would diverge again.
        """
        bad_step = error.last_step if isinstance(error, NonFiniteError) else None
        bad_step = bad_step or self._progress.step
        count, limit = self._progress.rollbacks + 1, self._trainer.options.max_rollbacks
        if count > limit:
            raise NonFiniteError(
                bad_step,
                f"Training was not finite at step {bad_step}, after `max_rollbacks` = {limit} "
                "rollbacks. Lower the learning rate, or look for bad values in the data.",
            ) from error
        with contextlib.suppress(NonFiniteWeights):
            self.sync()
        if self.restore(None) is None:
            raise error
        step = self._progress.step
        self._trainer.checkpointed_input().skip(bad_step - step)
        self._progress.rollbacks = count
        logging.warning(
            "Training was not finite at step %d. Rollback %d of %d: going on from step %d, without "
            "the batches of the %d steps between.",
            *(bad_step, count, limit, step, bad_step - step),
        )
        self._recorder.rewind()
        self.mark_unsaved()
        self.save(check_interval=False)  # Or the next rollback or restart would meet them again.

    def _sync_if_written(self) -> None:
        """Tells reporters of the latest save, or raises its error, if no worker still writes it."""
        store = self.store
        if store and self._unreported and not any(self._workers.exchange(store.is_saving)):
            self.sync()

    def _report_saved(self) -> None:
        if self._unreported:
            (step, path), self._unreported = self._unreported, None
            self._recorder.report("saved", path, step=step)
