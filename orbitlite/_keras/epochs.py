"""Keras's epochs, as the schedule of a Controller: they tell the callbacks, and say what is due."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from absl import logging

from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled, trainable
from orbitlite._engine.trainer import Trainer
from orbitlite._hooks.actions import StopTraining
from orbitlite._hooks.values import as_logs
from orbitlite._keras.hooks import FitHooks
from orbitlite._keras.inputs import Input
from orbitlite._keras.trainers import CompiledBody
from orbitlite.runner import Output

_SAVED = ("epoch", "batch", "passes", "last_length", "has_stopped", "logs")


class Recompiled(Exception):
    """A callback has compiled the model again, so the next step needs another Trainer."""


@dataclasses.dataclass
class Position:
    """Where the epochs stand. A checkpoint holds all but `has_begun`."""

    epoch: int
    batch: int = 0  # The steps taken in that epoch.
    passes: int = 0  # How often the data has ended.
    last_length: int | None = None
    has_stopped: bool = False
    logs: Output = dataclasses.field(default_factory=dict)
    has_begun: bool = False  # Whether the callbacks have heard of the epoch.
    open_batches: range = range(0)  # Those whose beginning they have heard of, but not their end.
    owes_validation: bool = False
    ending: dict[str, Any] | None = None  # In `on_epoch_end`: its `logs`, and the callbacks `done`.

    def get_state(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in _SAVED}
        batches = self.open_batches and [self.open_batches.start, self.open_batches.stop]
        after_errors = {
            "open_batches": batches,
            "owes_validation": self.owes_validation,
            "ending": self.ending and {**self.ending, "logs": as_logs(self.ending["logs"])},
        }
        return state | {name: value for name, value in after_errors.items() if value}

    def set_state(self, state: Mapping[str, Any]) -> None:
        open_batches = range(*state.get("open_batches", [0]))
        vars(self).update(vars(Position(**{**state, "open_batches": open_batches})))


class Epochs:
    """A training action and a `Schedule`. Its `after_validation` is the evaluation's action.

    Args:
        train_input: The data.
        hooks: The callbacks.
        epochs: The epochs to run.
        validated: Those that end with a validation, counted from 1.
        steps_per_epoch: Their length, or None for one pass over the data.
        steps_per_loop: The most steps between two calls of the batch hooks, or None for
            as many as the callbacks allow.
    """

    def __init__(
        self,
        train_input: Input,
        hooks: FitHooks,
        *,
        epochs: range,
        validated: Container[int],
        steps_per_epoch: int | None,
        steps_per_loop: int | None,
    ) -> None:
        self._input = train_input
        self._hooks = hooks
        self._epochs = epochs
        self._validated = validated
        self._steps_per_epoch = steps_per_epoch
        self._given_steps_per_loop = steps_per_loop
        self._python_epoch = epochs.start
        self._announced: int | None = None  # The latest epoch that the callbacks have seen begin.
        self._steps_taken = 0  # In this call.
        self._has_run_dry = self.is_broken_off = False
        self.count = epochs.stop
        self.at = Position(epochs.start)

    def follow(self, trainer: Trainer, body: CompiledBody) -> None:
        """Hears who trains the model from now on."""
        self._trainer, self._body, self._flags = trainer, body, trainable.flags_of(body.model)
        self._steps_per_loop = self._given_steps_per_loop or self._hooks.steps_between("train")
        self._pass_length = self._count_steps()
        if self.at.has_begun:
            self._tell_the_tuner()

    def heed_backup(self) -> None:
        """Goes to where a BackupAndRestore, which has just begun, has put the model."""
        if not self._hooks.has_backup:
            return
        at, trainer = self.at, self._trainer
        epoch, batch = keras_callbacks.backed_up_place(self._body.model, at.epoch, self.length)
        if (epoch, batch) != (at.epoch, 0):
            at.epoch, at.batch, self._python_epoch = epoch, batch, epoch
            trainer.global_step.assign(compiled.count_updates(self._body.model))
            trainer.checkpointed_input().skip(batch)

    def resume_end_of_epoch(self) -> None:
        """Goes back to the end of an epoch, if an error had stopped the restored run there."""
        at = self.at
        if at.has_begun or not (at.owes_validation or at.ending):
            return
        self._begin_epoch()
        self._input.notify("on_epoch_end")
        if not at.owes_validation:
            with contextlib.suppress(StopTraining):  # `is_over` says so.
                self._end_epoch()

    def break_off(self) -> None:
        """Counts the steps of a loop that an error has ended, so that the run can be saved."""
        at, trainer = self.at, self._trainer
        if at.open_batches and (taken := int(trainer.global_step.numpy()) - self._first_step):
            at.batch, at.logs = at.batch + taken, at.logs | as_logs(self._body.logs())
        self.is_broken_off = not self._body.model.stop_training  # No checkpoint holds that flag.

    @property
    def is_over(self) -> bool:
        at = self.at
        return at.has_stopped or at.epoch >= self._epochs.stop or self._has_run_dry

    @property
    def owes_evaluation(self) -> bool:
        return self.at.owes_validation

    @property
    def may_save(self) -> bool:
        return not (self.at.owes_validation or self.at.open_batches)

    @property
    def length(self) -> int | None:
        """The number of steps in an epoch, as far as that is known."""
        return self._steps_per_epoch or self._pass_length or self.at.last_length

    def steps_per_loop(self, step: int) -> int:
        """Returns the length of the next loop, which ends with the epoch if that can be told."""
        left = (self.at.open_batches.stop or self.length or 0) - self.at.batch
        return min(self._steps_per_loop, left) if left > 0 else self._steps_per_loop

    def before_loop(self, step: int, num_steps: int) -> int:
        at = self.at
        if not at.has_begun:
            self._begin_epoch()
            if self._hooks.wants_to_stop():  # Keras looks only after the next execution.
                num_steps = compiled.steps_per_execution(self._body.model)
        steps = min(num_steps, self.steps_per_loop(step))
        if not at.open_batches:
            at.open_batches = range(at.batch, at.batch + steps)
            self._hooks.call("on_train_batch_begin", at.batch)
        model = self._body.model
        if not trainable.is_settled(model):
            trainable.count_changes_by_callbacks(model, self._flags)
        if self._hooks.is_recompiled:
            raise Recompiled
        trainable.settle(model)
        if self._input.python:
            self._input.python.assumed_pass = at.passes
        is_first_pass = not (at.passes or at.batch or at.last_length)
        self._first_step, self._is_new_pass = step, is_first_pass or self._trainer.data_exhausted
        # Asking for one step more than is left shows that the data has ended.
        return steps + (self._steps_per_epoch is None and at.batch + steps == self._pass_length)

    def __call__(self, output: Output) -> None:
        at, data_ended = self.at, self._trainer.data_exhausted
        taken = int(self._trainer.global_step.numpy()) - self._first_step
        at.batch, at.passes = at.batch + taken, at.passes + data_ended
        logs, is_dry = _sift(output), self._is_new_pass and not taken
        at.logs = logs if taken else at.logs
        self._steps_taken += taken
        keras_callbacks.note_steps(self._body.model, "train", self._steps_taken)
        if is_dry:
            self._run_dry()
        elif self._steps_per_epoch and at.batch < at.open_batches.stop:
            return  # The next loop takes the rest of them from a new pass.
        if at.batch > at.open_batches.start:
            self._hooks.call("on_train_batch_end", at.batch - 1, dict(at.logs))
        at.open_batches = range(0)

        is_last = at.batch >= self._steps_per_epoch if self._steps_per_epoch else data_ended
        if at.batch and (is_last or is_dry or self._hooks.wants_to_stop()):
            self._end_batches(reads_again=taken > 0)

    def after_validation(self, output: Output) -> None:
        """Ends the epoch, with the validation's results in its logs."""
        self.at.logs |= {f"val_{name}": value for name, value in _sift(output).items()}
        self._end_epoch()

    def after_run(self) -> None:
        """`on_train_end` is left to `fit`, since a run that fails does not get it."""

    def _begin_epoch(self) -> None:
        at = self.at
        at.has_begun = True
        if self._input.python:
            # After a restart, its hooks for the earlier epochs bring the source to where it was.
            for _ in range(self._python_epoch, at.epoch):
                self._input.notify("on_epoch_begin")
                self._input.notify("on_epoch_end")
            self._input.notify("on_epoch_begin")
            self._python_epoch, self._pass_length = at.epoch + 1, self._count_steps()
        self._tell_the_tuner()
        if not (at.batch or at.open_batches):
            self._body.metrics.reset()
            self._hooks.call("on_epoch_begin", at.epoch)
        elif at.epoch != self._announced:
            captured = self._trainer.checkpointed_captures().variables
            batch = at.open_batches.start if at.open_batches else None
            self._hooks.begin_again(at.epoch, self._body.optimizers(), captured, batch)
        self._announced = at.epoch

    def _tell_the_tuner(self) -> None:
        if self.length:
            epochs_left = self._epochs.stop - self.at.epoch
            self._trainer.expect_steps(epochs_left * self.length - self.at.batch)

    def _run_dry(self) -> None:
        """A new pass has given no batch, so none ever will."""
        message = (
            f"The training data gave no batch in epoch {self.at.epoch + 1}. A generator must last "
            "for all epochs, unless you pass `orbitlite.data.Batches(generator_function)`, and "
            "`drop_remainder=True` can leave a small dataset empty."
        )
        if not (self.at.batch or self.at.last_length):
            raise ValueError(message)
        logging.warning("%s Training ends here.", message)
        self._has_run_dry = True

    def _end_batches(self, reads_again: bool) -> None:
        at, trainer = self.at, self._trainer
        has_failed = np.isnan(at.logs.get("loss", 0)).any()  # The metric leaves such a batch out.
        if reads_again and not (has_failed or self._hooks.is_recompiled):
            at.logs |= as_logs(self._body.logs())  # The last batch hook may have changed them.
        if self._input.restarts and not trainer.data_exhausted:
            trainer.checkpointed_input().is_exhausted, at.passes = True, at.passes + 1
        self._input.notify("on_epoch_end")
        at.owes_validation = at.epoch + 1 in self._validated
        if not at.owes_validation:
            self._end_epoch()

    def _end_epoch(self) -> None:
        at, trainer = self.at, self._trainer
        if at.ending is None:
            logs = keras_callbacks.logs_for_epoch_end(self._hooks.callback_list, at.logs)
            at.ending = {"logs": logs, "done": []}
        with trainer.averaged_weights() if trainer.averages else contextlib.nullcontext():
            try:
                self._hooks.end_epoch(at.epoch, **at.ending)
            except Exception:
                if not self._hooks.is_half_done:
                    self.break_off()
                raise
        at.ending = None
        at.epoch, at.batch, at.last_length = at.epoch + 1, 0, at.batch
        at.has_begun = at.owes_validation = False
        at.has_stopped = self._hooks.wants_to_stop()
        if at.has_stopped:
            raise StopTraining(f"a Keras callback set `stop_training` in epoch {at.epoch}")

    def _count_steps(self) -> int | None:
        batches = self._input.count_batches()
        if batches is None or math.isinf(batches):
            return None
        return math.ceil(batches / self._trainer.options.accumulation_steps)


def _sift(output: Output) -> Output:
    """Returns an output as logs, and leaves in it only the numbers, which a summary can hold."""
    logs = as_logs(output)
    output.clear()
    output.update({name: n for name, n in logs.items() if isinstance(n, numbers.Real)})
    return logs
