"""Resumes an interrupted `model.fit`."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from absl import logging

from orbitlite._base import files
from orbitlite._base.checks import check_choice
from orbitlite._base.trigger import Trigger
from orbitlite._base.types import CompiledModel
from orbitlite._callbacks.base import StepCallback
from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.states import CallbackStates
from orbitlite._compat import compiled
from orbitlite._compat.callbacks import calling_list, starting_at
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.user_step import UserStep
from orbitlite._keras import stages
from orbitlite._placement.workers import workers_of
from orbitlite.callbacks import _metrics, _private
from orbitlite.callbacks._fit_input import fit_input
from orbitlite.checkpoint import CheckpointManager, Preempted
from orbitlite.runner import Output

# For each folder, the cleanup of its latest run. Keras tells no callback when `fit` raises.
_CLEANUPS: dict[str, Callable[[], object]] = {}


class Resume(StepCallback):
    """Saves the run after each epoch and on SIGTERM, and resumes it when `fit` is called again.

    The model must be built. A resumed run uses the examples and draws the random numbers that an
    unbroken one would, whether or not the program sets seeds. For that, the callback reads the
    data in Keras's place. A checkpoint also holds the model, its optimizers, the running metrics
    and the other callbacks' state. SIGTERM or Ctrl-C raises `orbitlite.Preempted` after the save.

    After a finished run, other data begins a new stage: it gets all its epochs, from the last
    weights and optimizer state.

    Args:
        directory: The run's folder.
        every_steps: Also saves when the count of steps reaches or passes a multiple of this.
        max_to_keep: How many checkpoints to keep; None keeps all.
        restart_input: Whether data that cannot continue an unfinished run starts at its beginning,
            in the epoch that the run was in. By default `fit` then raises a `CheckpointError`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, resume = np.ones((4, 1)), orbitlite.callbacks.Resume("run")
        >>> for epochs in (1, 2):
        ...     _ = model.fit(x, x, epochs=epochs, callbacks=[resume], verbose=0)
        >>> int(model.optimizer.iterations)  # The second call trained only the second epoch.
        2
    """

    steers_fit = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        max_to_keep: int | None = 3,
        restart_input: bool = False,
    ) -> None:
        self.directory = files.checked("directory", directory)
        check_choice("restart_input", restart_input, (True, False))
        self._max_to_keep, self._restart_input = max_to_keep, restart_input
        self._trigger = Trigger(every_steps, None, time.monotonic, step=0)
        self._in_epoch = False

    def set_model(self, model: CompiledModel) -> None:
        super().set_model(model)
        self.move(to_end=True)  # To restore after the others have reset, and save after they act.

    def on_train_begin(self, logs: Output | None = None) -> None:
        model, calling = self.model, calling_list(self)
        if not model.built:
            raise ValueError(
                f"The model {model.name!r} is not built, so Resume has nothing to restore into. "
                "Give it an `Input`, or call it on one batch before `fit`."
            )
        _CLEANUPS.pop(self.directory, lambda: None)()
        stack = contextlib.ExitStack()
        # If `fit` raises, this frees the folder and the signals when its callbacks are dropped.
        self._end = _CLEANUPS[self.directory] = weakref.finalize(calling, stack.close)
        with self._ending_on_error():
            self._start(calling, stack)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._in_epoch = False
            self._end()
            raise

    def _start(self, calling: Any, stack: contextlib.ExitStack) -> None:
        model, fit = self.model, _private.RunningFit(self.model)
        _private.call_hooks_in_turn(calling)
        strategy, optimizers = model.distribute_strategy, compiled.optimizers_of(model)
        workers, epochs = workers_of(strategy), fit.arguments.epochs
        stage = stages.begin(model, self.directory, epochs)
        seed = workers.exchange(stages.default_seed(stage))[0]
        self._position = position = EpochState(epochs.start)
        self._input = data = fit_input(fit, position, seed + stage.first_step)
        stack.callback(delattr, self, "_input")  # It holds the data, and threads that read it.
        self._stage = stage = data.choose_stage(stage, restart_input=self._restart_input)
        position.step, self._last_epoch = stage.first_step, epochs.stop - 1
        stages.reset_best_scores(stage, calling.callbacks)

        def load_previous() -> None:
            stages.load_previous(stage, saved, model, step=step)

        saved = {"model": model, "optimizers": optimizers}
        self._manager = manager = CheckpointManager(
            stage.folder,
            saved,
            max_to_keep=self._max_to_keep,
            restart_input=self._restart_input,
            config={"seed": seed, **stage.config},
            init_fn=load_previous if stage.follows else None,
            strategy=strategy,
        )
        stack.callback(manager.close)
        self._states = CallbackStates(calling.callbacks, model, workers, stage.folder)
        self._states.record_attributes()
        manager.track("fit", position)
        manager.track("split", stage.split)
        manager.track("callbacks", self._states)
        manager.track("step", step := UserStep.of(model, manager, strategy))
        data.attach(manager, step)
        if path := manager.restore_or_initialize():
            logging.info("Resuming from %s, in epoch %d.", path, position.epoch + 1)
            epoch = epochs.stop if position.has_stopped else position.epoch
            stack.enter_context(starting_at(model, epoch))
        has_begun = position.batch or position.owes_validation
        self._undo_epoch_begin = self._states.snapshot(optimizers) if has_begun else None
        if path and epoch < epochs.stop:
            data.resume(calling, restart_input=self._restart_input)
        self._saved_metrics: list[np.ndarray] | None = None  # Until the metrics can take them.
        self._during_epoch = stack.enter_context(contextlib.ExitStack())
        self._until_validation = stack.enter_context(contextlib.ExitStack())
        self._trigger.restart(position.step)
        stack.enter_context(manager.handling_signals())

    def on_epoch_begin(self, epoch: int, logs: Output | None = None) -> None:
        position, self._in_epoch = self._position, True
        position.epoch = epoch
        undo, self._undo_epoch_begin = self._undo_epoch_begin, None
        if undo is not None:
            undo()
        with self._ending_on_error():
            self._during_epoch.enter_context(self._input.begin_epoch())
        if position.metrics is not None:
            self._resume_metrics(position.metrics)

    def on_train_batch_begin(self, batch: int, logs: Output | None = None) -> None:
        super().on_train_batch_begin(batch)
        self._input.before_call("train")

    def after_steps(self, steps: int, batch: int, logs: Output) -> None:
        position = self._position
        position.step, position.batch, position.logs = position.step + steps, batch + 1, logs
        if (totals := self._saved_metrics) is not None:
            _metrics.restore(self.model, totals, has_stepped=True)
            self._saved_metrics = None
        self._states.record_scores()
        is_preempted = self._manager.is_preempted()
        if is_preempted or self._trigger.has_passed(position.step):
            position.metrics = _metrics.totals_of(self.model)
            self._save(and_exit=is_preempted)

    def on_test_begin(self, logs: Output | None = None) -> None:
        if self._in_epoch:
            self._until_validation.close()
            if self._saved_metrics is None:
                self._position.metrics = _metrics.totals_of(self.model)  # Validation resets them.
            self._undo_validation = self._input.begin_validation()

    def on_test_batch_begin(self, batch: int, logs: Output | None = None) -> None:
        if self._in_epoch:
            self._input.before_call("test")

    def on_test_batch_end(self, batch: int, logs: Output | None = None) -> None:
        if self._in_epoch and self._manager.is_preempted():
            self._undo_validation()  # A resumed run repeats it.
            self._save(and_exit=True)

    def on_epoch_end(self, epoch: int, logs: Output | None = None) -> None:
        self._until_validation.close()
        self._during_epoch.close()
        self._saved_metrics = None
        self._states.record_scores()
        position, self._in_epoch = self._position, False
        position.next_epoch()
        position.logs, position.metrics = {}, None
        final = "finished" if epoch == self._last_epoch else None
        final = "stopped" if self.model.stop_training else final
        self._save(and_exit=self._manager.is_preempted(), final=final)

    def on_train_end(self, logs: Output | None = None) -> None:
        stages.finish(self.model, self._stage, self._position.step)
        stages.prune(self._stage, self.model.distribute_strategy, self._max_to_keep)
        self._end()

    def _resume_metrics(self, totals: list[np.ndarray]) -> None:
        model, logs = self.model, self._position.logs
        if not _metrics.are_built_for(model, totals):
            self._input.build_metrics()
        if _metrics.are_built_for(model, totals):
            return _metrics.restore(model, totals, has_stepped=False)
        self._saved_metrics = totals
        if self._position.owes_validation:  # No step will build them, and Keras asks for results.
            patch = override_attributes(model, get_metrics_result=lambda: logs)
            self._until_validation.enter_context(patch)

    def _save(self, *, and_exit: bool, final: str | None = None) -> None:
        position = self._position
        position.logs = as_logs(position.logs)
        position.has_stopped = bool(self.model.stop_training)
        path = self._manager.save(position.step, final=final)
        self._trigger.restart(position.step)
        if and_exit:
            self._in_epoch = False
            self._end()
            raise Preempted(path)
