"""A Keras callback that runs a Controller's kind of action inside `fit`."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from absl import logging

from orbitlite._base.host_state import Stateful, by_class, is_stateful
from orbitlite._base.trigger import Trigger
from orbitlite._callbacks.base import StepCallback
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.states import parts_of_run
from orbitlite._callbacks.user_state import states_of_actions
from orbitlite._compat import metrics as keras_metrics
from orbitlite._placement.destinations import assign_writers
from orbitlite._placement.workers import workers_of
from orbitlite.actions._calling import Action, first_stop_reason, run_actions
from orbitlite.actions.conditional_action import bind_metrics, unwrap_actions
from orbitlite.runner import Output


class RunActions(StepCallback):
    """A callback that runs actions after each validation, or every N steps.

    Args:
        actions: One action, or several to call in order. Raising `StopTraining` ends `fit`.
        every_steps: The actions get the training logs when the step count reaches or passes a
            multiple of this. By default they get each validation's results, named `loss` and not
            `val_loss`.
    """

    def __init__(self, actions: Action | Iterable[Action], *, every_steps: int | None = None):
        self._actions = list(actions) if isinstance(actions, Iterable) else [actions]
        if not self._actions or not all(map(callable, self._actions)):
            raise ValueError(f"`actions` is {actions!r}. Pass functions of one argument, the logs.")
        self._trigger = Trigger(every_steps, None, time.monotonic, step=0)
        self._parts = list(unwrap_actions(self._actions))
        self._stateful: dict[str, Stateful] = by_class(filter(is_stateful, self._parts))
        self._has_run = False
        self.needs_each_batch = self._has_interval = every_steps is not None
        self.step = 0  # The training steps that this callback has seen.

    def on_train_begin(self, logs: Output | None = None) -> None:
        assign_writers(workers_of(self.model.distribute_strategy), self._parts)
        bind_metrics(self._actions, self)
        self._stateful |= states_of_actions(self._parts, lambda: parts_of_run(self.model))

    def metric_objects(self) -> dict[str, object]:
        """Returns the model's metrics, by the names of their results."""
        return keras_metrics.by_result_name(self.model)

    def after_steps(self, steps: int, batch: int, logs: Output) -> None:
        self.step += steps
        if self._trigger.has_passed(self.step):
            self._trigger.restart(self.step)
            self._run(logs)

    def on_test_end(self, logs: Output | None = None) -> None:
        if not self._has_interval:
            self._run(logs or {})

    def on_train_end(self, logs: Output | None = None) -> None:
        if logs and not (self._has_run or self._has_interval):
            logging.warning("RunActions never ran. Set `every_steps`, or pass validation data.")

    def get_state(self) -> dict[str, Any]:
        """Returns the step count and each stateful action's state, for a checkpoint."""
        actions = {key: action.get_state() for key, action in self._stateful.items()}
        return {"step": self.step, "actions": actions}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned."""
        self.step = state["step"]
        self._trigger.restart(self.step)
        for key in self._stateful.keys() & state["actions"].keys():
            self._stateful[key].set_state(state["actions"][key])

    def _run(self, logs: Output) -> None:
        self._has_run = True
        stop = run_actions(self._actions, as_logs(logs))
        workers = workers_of(self.model.distribute_strategy)
        if reason := first_stop_reason(stop.reason if stop else None, workers):
            logging.info("Training stops at step %d: %s.", self.step, reason)
            self.model.stop_training = True
