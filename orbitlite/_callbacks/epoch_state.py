"""A run's position in Keras's epochs, and the hooks that mark each change of it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from orbitlite._base.types import Optimizer, Variable
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.runner import CallbackRunner
from orbitlite.runner import Output


@dataclasses.dataclass
class EpochState:
    """A run's position in its Keras epochs: the epoch, the batch and the hooks still to be called.

    `orbitlite.fit` and `actions.KerasCallbacks` call hooks through it; `Resume` only stores it.
    """

    epoch: int = 0
    batch: int = 0  # The number of steps taken in the epoch.
    has_stopped: bool = False  # Whether a callback has set `stop_training`.
    logs: Output = dataclasses.field(default_factory=dict)
    has_begun: bool = False  # Not saved, since a resumed run calls `on_epoch_begin` again.
    open_batches: range = range(0)  # Between `on_train_batch_begin` and `on_train_batch_end`.
    owes_validation: bool = False
    ending: dict[str, Any] | None = None  # In `on_epoch_end`: its `logs`, and the callbacks `done`.
    passes: int = 0  # In `fit`: how often the training data has ended.
    has_run_out: bool = False  # In `fit`: whether the latest loop found no more data at all.
    length: int | None = None  # In `fit`: the `steps_per_epoch` that `batch` counts towards.
    last_length: int | None = None  # In `fit`: the steps of the previous epoch.
    step: int = 0  # Under `Resume`: the steps of all epochs.
    metrics: list[np.ndarray] | None = None  # Under `Resume`: the metrics' variables.

    def begin_epoch(self, callbacks: CallbackRunner) -> None:
        self.has_begun = True
        callbacks.call("on_epoch_begin", self.epoch)

    def resume_epoch(
        self,
        callbacks: CallbackRunner,
        optimizers: Iterable[Optimizer],
        variables: Iterable[Variable] = (),
    ) -> None:
        """Repeats `on_epoch_begin` to resume mid-epoch, then reverts callbacks and variables."""
        undo = callbacks.states.snapshot(optimizers, variables)
        self.begin_epoch(callbacks)
        if self.open_batches:
            callbacks.call("on_train_batch_begin", self.open_batches.start)
        undo()

    def begin_batches(self, callbacks: CallbackRunner, steps: int) -> None:
        self.open_batches, self.ending = range(self.batch, self.batch + steps), None
        callbacks.call("on_train_batch_begin", self.batch)

    def end_batches(self, callbacks: CallbackRunner) -> None:
        """Calls `on_train_batch_end`. The caller must first update `self.batch` and `self.logs`."""
        callbacks.call("on_train_batch_end", self.batch - 1, dict(self.logs))
        self.open_batches = range(0)

    def end_epoch(self, callbacks: CallbackRunner, logs: Output) -> None:
        """Calls `on_epoch_end`. A retry after an error starts at the callback that raised."""
        self.ending = self.ending or {"logs": callbacks.epoch_end_logs(logs), "done": []}
        callbacks.end_epoch(self.epoch, **self.ending)
        self.ending = None

    def check_stop(self, callbacks: CallbackRunner) -> str | None:
        """Returns the reason to stop, if a callback on any worker has set `stop_training`."""
        self.has_stopped = callbacks.wants_to_stop()
        reason = f"a Keras callback set `stop_training` in epoch {self.epoch + 1}"
        return reason if self.has_stopped else None

    def next_epoch(self) -> None:
        self.epoch, self.batch = self.epoch + 1, 0
        self.has_begun = self.owes_validation = False

    def get_state(self) -> dict[str, Any]:
        """Returns the fields to checkpoint. Optional fields are omitted while empty or zero."""
        batches, ending = self.open_batches, self.ending
        state = vars(self) | {
            "has_begun": False,
            "open_batches": batches and [batches.start, batches.stop],
            "ending": ending and {**ending, "logs": as_logs(ending["logs"])},
        }
        always = "epoch", "batch", "has_stopped", "logs"
        return {name: value for name, value in state.items() if value or name in always}

    def set_state(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(EpochState(**{name: v for name, v in state.items() if v})))
        self.open_batches = range(*state.get("open_batches", [0]))
