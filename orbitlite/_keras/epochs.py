"""Keras's epochs as the schedule of a Controller: when to call hooks, validate and stop."""

import contextlib
import math
import numbers
from collections.abc import Container

import numpy as np
from absl import logging

from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._callbacks.logs import as_logs
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled
from orbitlite._engine.trainer import Trainer
from orbitlite._keras import trainable
from orbitlite._keras.hooks import FitHooks
from orbitlite._keras.inputs import Input
from orbitlite._keras.trainers import CompiledBody
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite.actions._calling import StopTraining
from orbitlite.runner import Output


class Recompiled(Exception):
    """A callback has compiled the model again, so the next step needs another Trainer."""


class Epochs:
    """The `Schedule` and training action of `fit`. `after_validation` is its evaluation action.

    Args:
        train_input: The training data.
        hooks: The callbacks.
        epochs: The epochs to run.
        validated: The epochs that end with a validation, counted from 1.
        steps_per_epoch: The length of an epoch, or None for one pass over the data.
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
        self._has_no_data = False
        self.count = epochs.stop
        self.at = EpochState(epochs.start)

    def use_trainer(self, trainer: Trainer, body: CompiledBody) -> None:
        """Switches to the Trainer that trains the model from now on."""
        self._trainer, self._body, self._flags = trainer, body, trainable.flags_of(body.model)
        self._steps_per_loop = self._given_steps_per_loop or self._hooks.max_steps_per_loop("train")
        self._pass_length = self._count_steps()
        if self.at.has_begun:
            self._expect_steps()

    def resume_from_backup(self) -> None:
        """Moves to the position that a BackupAndRestore has restored in `on_train_begin`."""
        if not self._hooks.has_backup:
            return
        at, trainer = self.at, self._trainer
        epoch, batch = keras_callbacks.backed_up_position(self._body.model, at.epoch, self.length)
        if (epoch, batch) != (at.epoch, 0):
            at.epoch, at.batch, self._python_epoch = epoch, batch, epoch
            trainer.global_step.assign(compiled.count_updates(self._body.model))
            trainer.checkpointed_input().skip(batch)

    def resume_end_of_epoch(self) -> None:
        """Continues at the end of an epoch, if an error had stopped the restored run there."""
        at = self.at
        if at.has_begun or not (at.owes_validation or at.ending):
            return
        self._begin_epoch()
        self._input.notify("on_epoch_end")
        if not at.owes_validation:
            with contextlib.suppress(StopTraining):  # `is_over` says so.
                self._end_epoch()

    def interrupt(self) -> bool:
        """Counts the steps of a loop that an error has ended, so that the run can be saved."""
        at, trainer = self.at, self._trainer
        if at.open_batches and (taken := int(trainer.global_step.numpy()) - self._first_step):
            at.batch, at.logs = at.batch + taken, at.logs | as_logs(self._body.logs())
        return self._hooks.can_resume()

    def use_guard(self, save_on_error: SaveOnError) -> None:
        self._hooks.save_on_error = save_on_error

    @property
    def is_over(self) -> bool:
        at = self.at
        return at.has_stopped or at.epoch >= self._epochs.stop or self._has_no_data

    @property
    def is_evaluation_due(self) -> bool:
        return self.at.owes_validation

    @property
    def can_save(self) -> bool:
        return not (self.at.owes_validation or self.at.open_batches)

    @property
    def forbids_saves(self) -> bool:
        return self._hooks.is_recompiled  # A restart has to go through the callback that compiled.

    @property
    def length(self) -> int | None:
        """The number of steps in an epoch, if it is known."""
        return self._steps_per_epoch or self._pass_length or self.at.last_length

    def steps_per_loop(self, step: int) -> int:
        """Returns the length of the next loop, cut at the end of the epoch if that is known."""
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
            at.begin_batches(self._hooks, steps)
        model = self._body.model
        if not trainable.is_settled(model):
            trainable.count_changes_by_callbacks(model, self._flags)
        if self._hooks.is_recompiled:
            raise Recompiled
        trainable.settle(model)
        is_first_pass = not (at.passes or at.batch or at.last_length)
        self._first_step, self._is_new_pass = step, is_first_pass or self._trainer.data_exhausted
        # Asking for one step more than is left shows that the data has ended.
        return steps + (self._steps_per_epoch is None and at.batch + steps == self._pass_length)

    def __call__(self, output: Output) -> None:
        at, data_ended = self.at, self._trainer.data_exhausted
        taken = int(self._trainer.global_step.numpy()) - self._first_step
        at.batch, at.passes = at.batch + taken, at.passes + data_ended
        logs, is_empty_pass = _take_logs(output), self._is_new_pass and not taken
        at.logs = logs if taken else at.logs
        self._steps_taken += taken
        keras_callbacks.set_step_count(self._body.model, "train", self._steps_taken)
        if is_empty_pass:
            self._stop_without_data()
        elif self._steps_per_epoch and at.batch < at.open_batches.stop:
            return  # The next loop takes the remaining batches from a new pass.
        if at.batch > at.open_batches.start:
            at.end_batches(self._hooks)
        at.open_batches = range(0)

        is_last = at.batch >= self._steps_per_epoch if self._steps_per_epoch else data_ended
        if at.batch and (is_last or is_empty_pass or self._hooks.wants_to_stop()):
            self._finish_batches(reads_again=taken > 0)

    def after_validation(self, output: Output) -> None:
        """Ends the epoch, with the validation's results in its logs."""
        self.at.logs |= {f"val_{name}": value for name, value in _take_logs(output).items()}
        self._end_epoch()

    def after_run(self) -> None:
        """`on_train_end` is left to `fit`, since a run that fails does not get it."""

    def _begin_epoch(self) -> None:
        at = self.at
        at.has_begun = True
        # After a restart, its hooks for the earlier epochs bring the source to where it was.
        for _ in range(self._python_epoch, at.epoch):
            self._input.notify("on_epoch_begin")
            self._input.notify("on_epoch_end")
        self._input.notify("on_epoch_begin")
        self._python_epoch, self._pass_length = at.epoch + 1, self._count_steps()
        self._expect_steps()
        if not (at.batch or at.open_batches):
            self._body.metrics.reset()
            at.begin_epoch(self._hooks)
        elif at.epoch != self._announced:
            captured = self._trainer.checkpointed_captures().variables
            at.resume_epoch(self._hooks, self._body.optimizers(), captured)
        self._announced = at.epoch

    def _expect_steps(self) -> None:
        if self.length:
            epochs_left = self._epochs.stop - self.at.epoch
            self._trainer.expect_steps(epochs_left * self.length - self.at.batch)

    def _stop_without_data(self) -> None:
        """Ends training, because a new pass over the data has given no batch."""
        message = (
            f"The training data gave no batch in epoch {self.at.epoch + 1}. A generator must last "
            "for all epochs, unless you pass `orbitlite.data.Batches(generator_function)`, and "
            "`drop_remainder=True` can leave a small dataset empty."
        )
        if not (self.at.batch or self.at.last_length):
            raise ValueError(message)
        logging.warning("%s Training ends here.", message)
        self._has_no_data = True

    def _finish_batches(self, reads_again: bool) -> None:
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
        with trainer.averaged_weights() if trainer.averages else contextlib.nullcontext():
            at.end_epoch(self._hooks, at.logs)
        at.last_length, stop_reason = at.batch, at.check_stop(self._hooks)
        at.next_epoch()
        if stop_reason:
            raise StopTraining(stop_reason)

    def _count_steps(self) -> int | None:
        batches = self._input.count_batches()
        if batches is None or math.isinf(batches):
            return None
        return math.ceil(batches / self._trainer.options.accumulation_steps)


def _take_logs(output: Output) -> Output:
    """Returns `output` as logs, and leaves only the numbers in `output`, for the summaries."""
    logs = as_logs(output)
    output.clear()
    output.update({name: n for name, n in logs.items() if isinstance(n, numbers.Real)})
    return logs
