"""Resumes an interrupted `model.fit`."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.trigger import Trigger
from orbitlite._base.types import CompiledModel
from orbitlite._callbacks.base import StepCallback
from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.states import CallbackStates
from orbitlite._compat import compiled
from orbitlite._compat.callbacks import calling_list, ignore, starting_at
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._input.iterators import discard
from orbitlite._keras import own_code
from orbitlite._placement.workers import workers_of
from orbitlite.checkpoint import CheckpointManager, Preempted
from orbitlite.runner import Output

# For each folder, the cleanup of its latest run. Keras tells no callback when `fit` raises.
_CLEANUPS: dict[str, Callable[[], object]] = {}


class Resume(StepCallback):
    """Saves the run after each epoch and on SIGTERM, and resumes it when `fit` is called again.

    The model must be built. A checkpoint holds the model, its optimizers, the epoch and step, the
    running metrics and the other callbacks' state, but not the order of the data.
    SIGTERM or Ctrl-C raises `orbitlite.Preempted` after the save.

    Args:
        directory: The run's folder.
        every_steps: Also saves when the count of steps reaches or passes a multiple of this.
        max_to_keep: How many checkpoints to keep; None keeps all.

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
    ) -> None:
        self.directory = files.checked("directory", directory)
        self._max_to_keep = max_to_keep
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
        try:
            self._start(calling.callbacks, stack)
        except BaseException:
            self._end()
            raise

    def _start(self, callbacks: Iterable[object], stack: contextlib.ExitStack) -> None:
        model = self.model
        self._position = position = EpochState()
        strategy, optimizers = model.distribute_strategy, compiled.optimizers_of(model)
        saved = {"model": model, "optimizers": optimizers}
        self._manager = manager = CheckpointManager(
            self.directory, saved, max_to_keep=self._max_to_keep, strategy=strategy
        )
        stack.callback(manager.close)
        self._saved_metrics: list[np.ndarray] | None = None
        self._catching_up = stack.enter_context(contextlib.ExitStack())
        self._states = CallbackStates(callbacks, model, workers_of(strategy), self.directory)
        self._states.record_attributes()
        manager.track("fit", position)
        manager.track("callbacks", self._states)
        if path := manager.restore_or_initialize():
            logging.info("Resuming from %s, in epoch %d.", path, position.epoch + 1)
            epoch = self.params["epochs"] if position.has_stopped else position.epoch
            stack.enter_context(starting_at(model, epoch))
        self._undo_epoch_begin = self._states.snapshot(optimizers) if position.batch else None
        self._trigger.restart(position.step)
        stack.enter_context(manager.handling_signals())

    def on_epoch_begin(self, epoch: int, logs: Output | None = None) -> None:
        position, self._in_epoch = self._position, True
        position.epoch = epoch
        undo, self._undo_epoch_begin = self._undo_epoch_begin, None
        if undo is not None:
            undo()
            self._catching_up.callback(undo)  # Building the metrics runs the model.
            skipping = {"on_train_batch_begin": ignore, "on_train_batch_end": self._after_skip}
            self._catching_up.enter_context(patched(self.model, train_function=self._skip_step))
            self._catching_up.enter_context(patched(calling_list(self), **skipping))

    def after_steps(self, steps: int, batch: int, logs: Output) -> None:
        position = self._position
        position.step, position.batch, position.logs = position.step + steps, batch + 1, logs
        if self._saved_metrics is not None:
            self._add_saved_metrics(has_stepped=True)
        self._states.record_scores()
        is_preempted = self._manager.is_preempted()
        if is_preempted or self._trigger.has_passed(position.step):
            self._record_metrics()
            self._save(and_exit=is_preempted)

    def on_test_begin(self, logs: Output | None = None) -> None:
        if self._in_epoch and self._saved_metrics is None:
            self._record_metrics()  # Validation resets them.

    def on_test_batch_end(self, batch: int, logs: Output | None = None) -> None:
        if self._in_epoch and self._manager.is_preempted():
            self._save(and_exit=True)

    def on_epoch_end(self, epoch: int, logs: Output | None = None) -> None:
        self._catching_up.close()  # The epoch may be shorter than it was.
        self._saved_metrics = None
        self._states.record_scores()
        position, self._in_epoch = self._position, False
        position.next_epoch()
        position.logs, position.metrics = {}, None
        self._save(and_exit=self._manager.is_preempted())

    def on_train_end(self, logs: Output | None = None) -> None:
        self._end()

    # In the part of an epoch that was trained before a restart, `fit` calls the next two instead of
    # training and of calling the batch hooks.

    def _skip_step(self, iterator: tf.data.Iterator) -> Output:
        model, position = self.model, self._position
        is_stock = own_code.reason_for_own_step(model, "train_step") is None
        if is_stock and len(_metric_variables(model)) < len(position.metrics or ()):
            # Compiled metrics get their variables from their first batch.
            model.make_test_function()
            model.test_function(iterator)
        elif isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
            discard(iterator, compiled.steps_per_execution(model))
        return dict(position.logs)

    def _after_skip(self, batch: int, logs: Output | None = None) -> None:
        if batch + 1 < self._position.batch:
            return
        self._catching_up.close()
        self.model.reset_metrics()
        self._saved_metrics = self._position.metrics or []
        if len(_metric_variables(self.model)) >= len(self._saved_metrics):
            self._add_saved_metrics(has_stepped=False)

    def _add_saved_metrics(self, *, has_stepped: bool) -> None:
        """Restores the metrics' saved totals. With `has_stepped`, adds them to the first step's."""
        variables, values = _metric_variables(self.model), self._saved_metrics or []
        self._saved_metrics = None
        if [tuple(v.shape) for v in variables] != [value.shape for value in values]:
            logging.warning("The metrics are not those saved, so this epoch's logs cover its rest.")
            return
        for variable, value in zip(variables, values, strict=True):
            variable.assign(variable.numpy() + value if has_stepped else value)

    def _record_metrics(self) -> None:
        self._position.metrics = [np.asarray(v.numpy()) for v in _metric_variables(self.model)]

    def _save(self, *, and_exit: bool) -> None:
        position = self._position
        position.logs = as_logs(position.logs)
        position.has_stopped = bool(self.model.stop_training)
        path = self._manager.save(position.step)
        self._trigger.restart(position.step)
        if and_exit:
            self._in_epoch = False
            self._end()
            raise Preempted(path)


def _metric_variables(model: CompiledModel) -> list[tf.Variable]:
    return [backing_variable(v) for metric in model.metrics for v in variables_of(metric)]
