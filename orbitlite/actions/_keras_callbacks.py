"""Runs Keras callbacks under the Controller."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from orbitlite._base.types import CompiledModel, Optimizer, Strategy
from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.runner import CallbackRunner, as_list
from orbitlite._compat import optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.patches import override_attributes, patched
from orbitlite._placement.workers import workers_of
from orbitlite.actions._calling import StopTraining
from orbitlite.runner import Output
from orbitlite.utils import get_value


class KerasCallbacks:
    """Runs Keras callbacks as a Controller's actions. Train inside a `with` block on this object.

    `model.stop_training` stops the Controller, a new learning rate applies from the next loop, and
    `on_train_batch_begin` runs only after the loop's steps. Make the Controller before the `with`.

    Args:
        callbacks: Built-in or custom callbacks, of Keras 3 or tf_keras.
        model: The callbacks' `model`. It need not be compiled.
        optimizer: The callbacks' `model.optimizer`; by default, the compiled one.
        strategy: The distribution strategy; by default, the one that the model was made in.
    """

    def __init__(
        self,
        callbacks: object,
        model: CompiledModel,
        optimizer: Optimizer | None = None,
        *,
        strategy: Strategy | None = None,
    ) -> None:
        if not is_keras(model, "models.Model"):
            raise ValueError(f"`model` is {model!r}. Keras callbacks need a Keras model.")
        optimizer = optimizer or getattr(model, "optimizer", None)
        if optimizer is None or not optimizers.is_optimizer(optimizer):
            raise ValueError(f"`optimizer` is {optimizer!r}. Pass the one that trains the model.")
        for one in as_list(callbacks):
            if getattr(one, "steers_fit", False) or is_keras(one, "callbacks.BackupAndRestore"):
                raise ValueError(
                    f"`callbacks` holds {one!r}, which cannot run: it works in `fit` alone. Give "
                    "the Controller an `orbitlite.CheckpointManager`."
                )
        self._optimizer = optimizer
        workers = workers_of(strategy or model.distribute_strategy)
        self._hooks = CallbackRunner(model, callbacks, workers)
        self._hooks.record_rates([optimizer])
        self._stack = contextlib.ExitStack()
        self._at = EpochState()
        self._first_update: int | None = None  # Of the current epoch, once one has begun.
        self._epoch_logs: Output = {}

    @property
    def epoch(self) -> int:
        """The epoch number that the callbacks receive, counted from 0."""
        return self._at.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._at.epoch = epoch

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            patch = patched if hasattr(self._hooks.model, "optimizer") else override_attributes
            stack.enter_context(patch(self._hooks.model, optimizer=self._optimizer))
            stack.enter_context(self._hooks.running(verbose=0, epochs=None, steps=None))
            if self._first_update is None:
                self._begin_epoch()
            elif not self._at.has_stopped:
                self._at.resume_epoch(self._hooks, [self._optimizer])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            self._hooks.set_state(self._hooks.get_state())  # For the next `with`.
            if kind is None:
                self._hooks.call("on_train_end", self._epoch_logs)

    def __call__(self, output: Output) -> None:
        """A train action that treats each loop as an epoch: calls the batch and epoch hooks."""
        self._end_batch(output)
        self._end_epoch(self._at.logs)

    def after_loop(self, output: Output) -> None:
        """A train action that treats each loop as one batch: calls only the batch hooks."""
        self._end_batch(output)
        self._stop_if_asked()

    def after_evaluation(self, output: Output) -> None:
        """An eval action that ends the epoch, adding `output` to the training logs as `val_*`."""
        logs = self._logs_of(output)
        self._hooks.call("on_test_begin")
        self._hooks.call("on_test_end", logs)
        self._end_epoch(self._at.logs | {f"val_{name}": value for name, value in logs.items()})

    def on_new_data(self) -> None:
        """Starts early stopping afresh. The Controller calls it if a finished run gets new data."""
        if not self._hooks.is_running:
            return
        for callback in self._hooks.callback_list.callbacks:
            if is_keras(callback, "callbacks.EarlyStopping"):
                callback.best = None  # Keras 3 would keep it.
                callback.on_train_begin()
        if self._at.has_stopped:
            self._at.has_stopped = self._hooks.model.stop_training = False
            self._at.next_epoch()
            self._begin_epoch()

    def get_state(self) -> dict[str, Any]:
        """Returns the epoch, batch, latest logs and each callback's state, for a checkpoint."""
        at = self._at
        return {
            "position": [at.epoch, self._first_update, at.batch, at.has_stopped],
            "logs": [at.logs, self._epoch_logs],
            "callbacks": self._hooks.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        epoch, self._first_update, batch, has_stopped = state["position"]
        logs, self._epoch_logs = state["logs"]
        self._at = EpochState(epoch, batch, has_stopped, logs)
        self._hooks.set_state(state["callbacks"])

    def _begin_epoch(self) -> None:
        self._first_update = self._updates()
        self._at.begin_epoch(self._hooks)

    def _end_batch(self, output: Output) -> None:
        at = self._at
        at.logs = self._logs_of(output)
        at.begin_batches(self._hooks, steps=0)  # The loop has run already.
        at.batch = self._updates() - (self._first_update or 0)
        at.end_batches(self._hooks)

    def _end_epoch(self, logs: Output) -> None:
        self._epoch_logs, self._at.ending = dict(logs), None  # These logs replace a failed call's.
        self._at.end_epoch(self._hooks, logs)
        self._stop_if_asked()
        self._at.next_epoch()
        self._begin_epoch()

    def _stop_if_asked(self) -> None:
        if reason := self._at.check_stop(self._hooks):
            raise StopTraining(reason)

    def _logs_of(self, output: Output) -> Output:
        if not self._hooks.is_running:
            raise RuntimeError(
                "The callbacks have not begun. Call the Controller inside `with keras_callbacks:`, "
                "which calls `on_train_begin` and `on_train_end`."
            )
        return as_logs(output)

    def _updates(self) -> int:
        return int(get_value(self._optimizer.iterations))
