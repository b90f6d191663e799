"""Saves, restores and rolls back for the Controller, whichever manager it has."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol, TypeAlias, cast

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.host_state import by_class, is_stateful
from orbitlite._base.types import Strategy
from orbitlite._callbacks.user_state import UserState, states_of_actions
from orbitlite._engine.options import TrainerOptions
from orbitlite._input.feed import Feed
from orbitlite._loop.progress import Progress
from orbitlite._loop.recording import Records
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite._loop.tf_manager import TfManager
from orbitlite._placement.destinations import Destination
from orbitlite._placement.workers import Workers
from orbitlite._update.guard import NonFiniteError
from orbitlite.actions.save_checkpoint_if_preempted import SaveCheckpointIfPreempted
from orbitlite.checkpoint import CheckpointManager, Preempted
from orbitlite.checkpoint._errors import NonFiniteWeights
from orbitlite.reporting._values import flatten
from orbitlite.runner import AbstractTrainer, Output
from orbitlite.standard_runner import StandardTrainer

Manager: TypeAlias = CheckpointManager | tf.train.CheckpointManager
# Why a save cannot wait: the user asked for it, or it is the run's last.
SaveReason: TypeAlias = Literal["asked", "finished", "stopped"]


class _RollsBack(Protocol):
    """What `non_finite="rollback"` needs of a trainer."""

    options: TrainerOptions

    def checkpointed_input(self) -> Feed: ...


class Checkpointing:
    """Drives a checkpoint manager, and reports its saves. All workers make the same calls.

    Attributes:
        manager: The user's manager, of either kind, or None.
        destination: The files of TensorFlow's manager, for `assign_writers`.
        save_reason: Why the save in progress ignores the interval, if it does.
        save_on_error: Decides whether `save_after_error` saves.
    """

    def __init__(
        self,
        trainer: AbstractTrainer | None,
        actions: Sequence[object],
        progress: Progress,
        records: Records,
        workers: Workers,
    ) -> None:
        self._trainer = trainer
        self._actions = actions
        self._progress = progress
        self._records = records
        self._workers = workers
        self._records_are_ahead = False
        self.save_reason: SaveReason | None = None

    def use(
        self, manager: Manager | None, strategy: Strategy, options: tf.train.CheckpointOptions
    ) -> None:
        """Switches to `manager`. `strategy` and `options` are for a manager of TensorFlow."""
        self.manager = manager
        self.destination: Destination | None = None
        self._store: CheckpointManager | TfManager | None = manager
        self._exact: CheckpointManager | None = None  # The manager, if it saves the loop's state.
        self._saved_step: int | None = None  # Set while the newest checkpoint is up to date.
        self._is_foreign = False  # Whether the weights came from another folder's checkpoint.
        self._action_states: dict[str, UserState] = {}  # Of actions without `get_state`.
        self._unreported: tuple[int, str] | None = None  # A save that may not be on disk yet.
        self._warning = None
        if isinstance(manager, CheckpointManager):
            if manager.read_only:
                self._warning = "has `read_only=True`."
            elif self._trainer is not None:  # In a job that evaluates, actions keep their state.
                self._exact = manager
                manager.track("controller", self._progress)
                for key, action in by_class(filter(is_stateful, self._actions)).items():
                    manager.track(f"actions/{key}", action)
                self._action_states = states_of_actions(self._actions, manager.saved_variables)
                for key, state in self._action_states.items():
                    manager.track(key, state)
                if isinstance(self._trainer, StandardTrainer):
                    manager.track("train_dataset", self._trainer.checkpointed_input())
        elif manager is not None:
            self._store = TfManager(manager, strategy, options)
            self.destination = self._store.destination
            if not manager.checkpoint_interval:
                self._warning = (
                    "has no interval. Give it `checkpoint_interval` and `step_counter`, or call "
                    "`save_checkpoint()`."
                )
        # One of several workers never saves after an error: the others may wait for it in a step.
        alone = self._exact if self._workers.count == 1 else None
        self.save_on_error = SaveOnError(alone.saved_variables if alone else None)
        if self._progress.schedule:
            self._progress.schedule.use_guard(self.save_on_error)
        savers = [a for a in self._actions if isinstance(a, SaveCheckpointIfPreempted)]
        self._survives_signals = _take_over_preemption(savers, manager)

    @property
    def resumes_exactly(self) -> bool:
        """Whether checkpoints hold the whole run, the state of the Controller and actions too."""
        return self._exact is not None

    def holds_state_of(self, action: object) -> bool:
        """Whether a checkpoint would hold any state of `action`."""
        own = (state for state in self._action_states.values() if state.owner is action)
        return is_stateful(action) or any(state.get_state() for state in own)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of a run, in which signals wait for `save_if_preempted`."""
        if self._warning:
            logging.warning("Training will save nothing: `checkpoint_manager` %s", self._warning)
            self._warning = None
        signals = self._exact.handling_signals() if self._exact else contextlib.nullcontext()
        with signals, self.save_on_error.running():
            may_roll_back = self.rollback_errors()
            self._first_step = self._records.step()
            if self._records_are_ahead:
                self._rewind_records()
            if may_roll_back:
                self.save(check_interval=False)  # Something to go back to.
            yield

    def restore(self, path: str | None) -> str | None:
        """Loads `path`, or else the newest checkpoint, and returns the path of what it loaded."""
        if self._store is None:
            return None
        path = self._store.restore_or_initialize() if path is None else self._store.restore(path)
        self._records_are_ahead = self.resumes_exactly
        self.mark_unsaved()
        if path is None:
            return None
        self._records.report("restored", path)
        if self._exact:
            if path == self._exact.latest_checkpoint:
                self._saved_step = self._records.step()
            self._is_foreign = path not in self._exact.checkpoints
            if self._progress.stop_reason is not None:
                self._records.report("stopped", self._progress.stop_reason)
        return path

    def follow(
        self, timeout: float | None, timeout_fn: Callable[[], bool] | None, last_step: int | None
    ) -> Iterator[str]:
        """Loads each newest checkpoint that another job writes, and yields its path."""
        for path in self._store.follow(timeout, timeout_fn, last_step) if self._store else ():
            self._records.report("restored", path)
            yield path

    def mark_unsaved(self) -> None:
        """Records that training has changed the state since the last save or restore."""
        self._saved_step, self._is_foreign = None, False

    def record_evaluation(self, output: Output) -> bool:
        """Records an evaluation. Returns whether `keep_best` now needs this step saved."""
        self._saved_step = None
        if self._exact is None or self._is_foreign:
            return False
        return self._exact.record_metrics(self._records.step(), flatten(output))

    def save(self, check_interval: bool) -> bool:
        """Saves if due, or without `check_interval` if not saved yet. Returns whether it saved."""
        store, step, is_asked = self._store, self._records.step(), self.save_reason == "asked"
        final, path = None if is_asked else self.save_reason, None
        with timing.phase("saving"):
            self._sync_if_written()
            if isinstance(store, TfManager):
                path = store.save(step, check_interval, again=is_asked)
            elif store is not None and (is_asked or self._exact):
                is_unsaved = step != self._saved_step or final not in (None, store.final)
                if store.is_due() if check_interval else is_asked or is_unsaved:
                    path = store.save(step, check_interval=False, final=final)
                    self._saved_step = step
        if path:
            self._report_saved()  # Both managers finish one save before they start the next.
            self._unreported = step, path
            self._sync_if_written()
        return bool(path)

    def sync(self) -> None:
        """Returns when every worker can read what was saved."""
        with timing.phase("saving"):
            unreported, self._unreported = self._unreported, None  # For good, if it has failed.
            if self._store is not None:
                self._store.sync()
            self._workers.exchange(None)
        self._unreported = unreported
        self._report_saved()

    def save_after_error(self, error: Exception, save: Callable[[], None]) -> None:
        """Calls `save` if the run can resume exactly from where `error` has stopped it.

        Raises:
            Preempted: If a signal has come too, which may well be the cause of the error.
        """
        exact = self._exact
        if exact is None or not self.save_on_error.allows_save(error):
            return
        try:
            if self._records.step() != self._first_step:
                save()
        except Exception as failure:
            error.add_note(f"The run could not be saved after this error: {failure}")
            return
        if exact.is_preempted() and not self._survives_signals:
            logging.error("After a signal, %s: %s", type(error).__name__, error)
            self._records.report("preempted")
            raise Preempted(exact.latest_checkpoint) from error

    def save_if_preempted(self, save: Callable[[], None]) -> None:
        """If any worker has had a signal, calls `save` and raises `Preempted`."""
        if self._exact and self._exact.is_preempted():
            save()
            if not self._survives_signals:
                self._records.report("preempted")
                raise Preempted(self._exact.latest_checkpoint)

    def rollback_errors(self) -> tuple[type[FloatingPointError], ...]:
        """Returns the errors to catch for `roll_back`: none, unless the trainer wants rollbacks."""
        options = getattr(self._trainer, "options", None)  # A wrapper may forward it.
        if not isinstance(options, TrainerOptions) or options.non_finite != "rollback":
            return ()
        if not self.resumes_exactly:
            raise ValueError(
                '`non_finite` is "rollback", but the Controller has no checkpoints to go back to. '
                "Pass `checkpoint_manager=orbitlite.CheckpointManager(directory, trainer)`."
            )
        return NonFiniteError, NonFiniteWeights

    def roll_back(self, error: FloatingPointError) -> None:
        """Restores the newest checkpoint, and skips the batches up to the last bad one.

        It skips the good batches between too: from the same weights they would diverge again.
        """
        trainer = cast(_RollsBack, self._trainer)
        bad_step = error.last_step if isinstance(error, NonFiniteError) else None
        bad_step = bad_step or self._records.step()
        count, limit = self._progress.rollbacks + 1, trainer.options.max_rollbacks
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
        step = self._records.step()
        trainer.checkpointed_input().skip(bad_step - step)
        self._progress.rollbacks = count
        logging.warning(
            "Training was not finite at step %d. Rollback %d of %d: going on from step %d, without "
            "the batches of the %d steps between.",
            *(bad_step, count, limit, step, bad_step - step),
        )
        self._rewind_records()
        self.mark_unsaved()
        self.save(check_interval=False)  # Or the next rollback or restart would meet them again.

    def _sync_if_written(self) -> None:
        """Reports the latest save, or raises why it failed, once no worker is writing it."""
        store = self._store
        if store and self._unreported and not any(self._workers.exchange(store.is_saving)):
            self.sync()

    def _report_saved(self) -> None:
        if self._unreported:
            (step, path), self._unreported = self._unreported, None
            self._records.report("saved", path, step=step)

    def _rewind_records(self) -> None:
        self._records_are_ahead = False
        self._records.rewind(self._progress)


def _take_over_preemption(savers: list[SaveCheckpointIfPreempted], manager: Manager | None) -> bool:
    """Makes the Controller answer signals for the actions that have orbitlite's manager.

    Returns:
        Whether any of the actions has `keep_running_after_save`.
    """
    savers = [s for s in savers if isinstance(s.checkpoint_manager, CheckpointManager)]
    for saver in savers:
        if saver.checkpoint_manager is not manager:
            raise ValueError(
                "`SaveCheckpointIfPreempted` has an `orbitlite.CheckpointManager` that is not the "
                "Controller's. Pass the same one as `checkpoint_manager`."
            )
        saver.is_left_to_controller = True
    return any(saver.keep_running_after_save for saver in savers)
