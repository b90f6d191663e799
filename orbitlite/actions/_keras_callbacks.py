"""Runs Keras callbacks under the Controller."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from orbitlite._base.types import CompiledModel, Optimizer, Strategy
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.runner import Hooks
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._placement.workers import workers_of
from orbitlite.actions._calling import StopTraining
from orbitlite.runner import Output
from orbitlite.utils import get_value


class KerasCallbacks:
    """Actions that run the callbacks of either Keras. Train inside `with` this object.

    With an evaluator, put `after_loop` in `train_actions` and `after_evaluation` in `eval_actions`:
    each loop is then a batch, and each evaluation ends an epoch. Without one, put the object itself
    in `train_actions`, and each loop is an epoch.

    Args:
        callbacks: Stock callbacks, or your own.
        model: Their `model`. It need not be compiled.
        optimizer: Their `model.optimizer`; by default, the one that it was compiled with.
        strategy: By default, the one that the model was made in.

    Attributes:
        epoch: The epoch under way, from 0.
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
        self._model = model
        self._optimizer = optimizer
        self._hooks = Hooks(model, callbacks, workers_of(strategy or model.distribute_strategy))
        self._hooks.note_rates([optimizer])
        self._stack = contextlib.ExitStack()
        self.epoch = 0
        self._first_update: int | None = None  # Of this epoch, once it has begun.
        self._batch = 0
        self._train_logs: Output = {}
        self._epoch_logs: Output = {}
        self._has_stopped = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(keras_callbacks.showing(self._model, self._optimizer))
            stack.enter_context(self._hooks.running(verbose=0, epochs=None, steps=None))
            if self._first_update is None:
                self._begin_epoch()
            elif not self._has_stopped:
                self._hooks.begin_again(self.epoch, [self._optimizer])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            self._hooks.set_state(self._hooks.get_state())  # For the next `with`.
            if kind is None:
                self._hooks.call("on_train_end", self._epoch_logs)

    def __call__(self, output: Output) -> None:
        """A train action: the loop was an epoch."""
        self._end_batch(output)
        self._end_epoch(self._train_logs)

    def after_loop(self, output: Output) -> None:
        """A train action: the loop was a batch, as under `steps_per_execution`."""
        self._end_batch(output)
        self._stop_if_asked()

    def after_evaluation(self, output: Output) -> None:
        """An eval action: ends the epoch, with the latest loop's output and this one's `val_*`."""
        logs = self._logs_of(output)
        self._hooks.call("on_test_begin")
        self._hooks.call("on_test_end", logs)
        self._end_epoch(self._train_logs | {f"val_{name}": value for name, value in logs.items()})

    def get_state(self) -> dict[str, Any]:
        """Returns the epoch and the callbacks' state."""
        return {
            "position": [self.epoch, self._first_update, self._batch, self._has_stopped],
            "logs": [self._train_logs, self._epoch_logs],
            "callbacks": self._hooks.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from what `get_state` returned."""
        self.epoch, self._first_update, self._batch, self._has_stopped = state["position"]
        self._train_logs, self._epoch_logs = state["logs"]
        self._hooks.set_state(state["callbacks"])

    def _begin_epoch(self) -> None:
        self._first_update, self._batch = self._updates(), 0
        self._hooks.call("on_epoch_begin", self.epoch)

    def _end_batch(self, output: Output) -> None:
        self._train_logs = self._logs_of(output)
        self._hooks.call("on_train_batch_begin", self._batch)
        self._batch = self._updates() - (self._first_update or 0)
        self._hooks.call("on_train_batch_end", self._batch - 1, dict(self._train_logs))

    def _end_epoch(self, logs: Output) -> None:
        self._epoch_logs = dict(logs)
        self._hooks.call("on_epoch_end", self.epoch, dict(logs))
        self._stop_if_asked()
        self.epoch += 1
        self._begin_epoch()

    def _stop_if_asked(self) -> None:
        self._has_stopped = self._hooks.wants_to_stop()
        if self._has_stopped:
            raise StopTraining(f"a Keras callback set `stop_training` in epoch {self.epoch + 1}")

    def _logs_of(self, output: Output) -> Output:
        if not self._hooks.is_running:
            raise RuntimeError(
                "The callbacks have not begun. Call the Controller inside `with keras_callbacks:`, "
                "which calls `on_train_begin` and `on_train_end`."
            )
        return as_logs(output)

    def _updates(self) -> int:
        return int(get_value(self._optimizer.iterations))
