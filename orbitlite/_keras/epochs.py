"""Keras's epochs as the schedule of a Controller: when to call hooks, validate and stop."""

import contextlib
import dataclasses
import math
from collections.abc import Container
from numbers import Real

import numpy as np
from absl import logging

from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._callbacks.logs import as_logs
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled
from orbitlite._engine.trainer import Trainer
from orbitlite._input.resuming import Verdict
from orbitlite._keras import trainable
from orbitlite._keras.callbacks import FitCallbacks
from orbitlite._keras.inputs import Input
from orbitlite._keras.trainers import CompiledBody
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite.actions._calling import StopTraining
from orbitlite.runner import Output


class Recompiled(Exception):
    """A callback has compiled the model again, so the next step needs another Trainer."""


@dataclasses.dataclass(eq=False)
class Epochs:
    """The `Schedule` and training action of `fit`. `after_validation` is its evaluation action."""

    input: Input
    hooks: FitCallbacks
    numbers: range  # Of the epochs to run.
    validated: Container[int]  # The epochs that end with a validation, counted from 1.
    steps_per_epoch: int | None  # None for one pass over the data.
    steps_per_loop: int | None  # None for as many as the callbacks allow.
    _announced: int | None = None  # The latest epoch that the callbacks have seen begin.
    _steps_taken: int = 0  # In this call.
    _has_no_data: bool = False

    def __post_init__(self) -> None:
        self.at = EpochState(self.numbers.start)
        self._input_epoch = self.numbers.start  # The next epoch for the input's own hooks.

    def use_trainer(self, trainer: Trainer, body: CompiledBody) -> None:
        self._trainer, self._body, self._flags = trainer, body, trainable.flags_of(body.model)
        self._longest_loop = self.steps_per_loop or self.hooks.max_steps_per_loop("train")
        self._pass_length = self._count_steps()
        if self.at.has_begun:
            self._expect_steps()

    def resume_from_backup(self) -> None:
        if not self.hooks.has_backup:
            return
        at, trainer = self.at, self._trainer
        epoch, batch = keras_callbacks.backed_up_position(self.hooks.model, at.epoch, self.length)
        if (epoch, batch) != (at.epoch, 0):
            at.epoch, at.batch, self._input_epoch = epoch, batch, epoch
            trainer.global_step.assign(compiled.count_updates(self.hooks.model))
            trainer.checkpointed_input().skip(batch)

    def resume_end_of_epoch(self) -> None:
        """After a restore, resumes an epoch that an error stopped after its last training step."""
        at = self.at
        if at.has_begun or not (at.owes_validation or at.ending):
            return
        self._begin_epoch()
        self.input.notify("on_epoch_end", at.epoch)
        if not at.owes_validation:
            with contextlib.suppress(StopTraining):  # `is_over` says so.
                self._end_epoch()

    def interrupt(self) -> bool:
        """Counts the steps of a loop that an error has ended, so that the run can be saved."""
        at, trainer = self.at, self._trainer
        if at.open_batches and (taken := int(trainer.global_step.numpy()) - self._first_step):
            at.batch, at.logs = at.batch + taken, at.logs | as_logs(self._body.logs())
        return not self.hooks.model.stop_training  # In mid-epoch, no checkpoint holds that flag.

    def use_guard(self, save_on_error: SaveOnError) -> None:
        self.hooks.save_on_error = save_on_error

    @property
    def is_over(self) -> bool:
        return self.at.has_stopped or self.at.epoch >= self.numbers.stop or self._has_no_data

    @property
    def is_evaluation_due(self) -> bool:
        return self.at.owes_validation

    @property
    def can_save(self) -> bool:
        return not (self.at.owes_validation or self.at.open_batches)

    @property
    def forbids_saves(self) -> bool:
        return self.hooks.is_recompiled  # A restart has to go through the callback that compiled.

    @property
    def length(self) -> int | None:  # The steps of an epoch, if they are known.
        return self.steps_per_epoch or self._pass_length or self.at.last_length

    def next_loop_length(self, step: int) -> int:
        """Returns the length of the next loop, cut at the end of the epoch if that is known."""
        left = (self.at.open_batches.stop or self.length or 0) - self.at.batch
        return min(self._longest_loop, left) if left > 0 else self._longest_loop

    def before_loop(self, step: int, num_steps: int) -> int:
        at, model = self.at, self.hooks.model
        if not at.has_begun:
            self._begin_epoch()
            if self.hooks.wants_to_stop():  # Keras looks only after the next execution.
                num_steps = compiled.steps_per_execution(model)
        steps = min(num_steps, self.next_loop_length(step))
        if not at.open_batches:
            at.begin_batches(self.hooks, steps)
        if not trainable.is_settled(model):
            trainable.count_changes_by_callbacks(model, self._flags)
        if self.hooks.is_recompiled:
            raise Recompiled
        trainable.settle(model)
        is_first_pass = not (at.passes or at.batch or at.last_length)
        self._first_step, self._is_new_pass = step, is_first_pass or self._trainer.data_exhausted
        # Asking for one step more than is left shows that the data has ended.
        return steps + (self.steps_per_epoch is None and at.batch + steps == self._pass_length)

    def __call__(self, output: Output) -> None:
        at, data_ended = self.at, self._trainer.data_exhausted
        taken = int(self._trainer.global_step.numpy()) - self._first_step
        at.batch, at.passes = at.batch + taken, at.passes + data_ended
        logs, is_empty_pass = _take_logs(output), self._is_new_pass and not taken
        at.logs, at.has_run_out = logs if taken else at.logs, is_empty_pass
        self._steps_taken += taken
        keras_callbacks.set_step_count(self.hooks.model, "train", self._steps_taken)
        if is_empty_pass:
            self._stop_without_data()
        elif self.steps_per_epoch and at.batch < at.open_batches.stop:
            return  # The next loop takes the remaining batches from a new pass.
        if at.batch > at.open_batches.start:
            at.end_batches(self.hooks)
        at.open_batches = range(0)

        is_last = at.batch >= self.steps_per_epoch if self.steps_per_epoch else data_ended
        if at.batch and (is_last or is_empty_pass or self.hooks.wants_to_stop()):
            self._finish_batches(reads_again=taken > 0)

    def after_validation(self, output: Output) -> None:
        self.at.logs |= {f"val_{name}": value for name, value in _take_logs(output).items()}
        self._end_epoch()

    def after_run(self) -> None:
        """Does nothing. `fit` calls `on_train_end` itself, since a failed run must not get it."""

    def _begin_epoch(self) -> None:
        at = self.at
        at.has_begun = True
        # After a restart, the input's hooks for the earlier epochs bring it to where it was.
        for epoch in range(self._input_epoch, at.epoch):
            self.input.notify("on_epoch_begin", epoch)
            self.input.notify("on_epoch_end", epoch)
        self.input.notify("on_epoch_begin", at.epoch)
        self._input_epoch, self._pass_length = at.epoch + 1, self._count_steps()
        if not (at.batch or at.open_batches):
            self._body.metrics.reset()
            at.begin_epoch(self.hooks)
        elif at.epoch != self._announced:
            captured = self._trainer.checkpointed_captures().variables
            at.resume_epoch(self.hooks, self._body.optimizers(), captured)
        self._announced = at.epoch
        if not (at.owes_validation or at.ending):
            self._count_steps_done()
        self._expect_steps()

    def _count_steps_done(self) -> None:
        """Counts a resumed epoch's steps anew, as their size or the data's position may differ."""
        at, feed = self.at, self._trainer.checkpointed_input()
        done, length, at.length = at.batch, at.length, self.steps_per_epoch
        if self.steps_per_epoch:
            done = done * self.steps_per_epoch // (length or self.steps_per_epoch)
        elif not feed.is_exhausted:
            is_resumed = feed.restored is not None and feed.resume() is Verdict.SAME
            # An epoch of no steps would not end with the data, which may have no batch left.
            least = min(done, 1) if is_resumed and self._pass_length is None else 0
            done = max(least, *feed.workers.exchange(feed.steps_used()))
        if done != at.batch:
            at.batch, at.open_batches = done, range(0)

    def _expect_steps(self) -> None:
        if self.length:
            epochs_left = self.numbers.stop - self.at.epoch
            self._trainer.expect_steps(epochs_left * self.length - self.at.batch)

    def _stop_without_data(self) -> None:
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
        if reads_again and not (has_failed or self.hooks.is_recompiled):
            at.logs |= as_logs(self._body.logs())  # The last batch hook may have changed metrics.
        if self.input.restarts and not trainer.data_exhausted:
            trainer.checkpointed_input().is_exhausted, at.passes = True, at.passes + 1
        self.input.notify("on_epoch_end", at.epoch)
        at.owes_validation = at.epoch + 1 in self.validated
        if not at.owes_validation:
            self._end_epoch()

    def _end_epoch(self) -> None:
        at, trainer = self.at, self._trainer
        with trainer.averaged_weights() if trainer.averages else contextlib.nullcontext():
            at.end_epoch(self.hooks, at.logs)
        at.last_length, stop_reason = at.batch, at.check_stop(self.hooks)
        at.next_epoch()
        if stop_reason:
            raise StopTraining(stop_reason)

    def _count_steps(self) -> int | None:
        batches = self.input.count_batches()
        window = self._trainer.options.accumulation_steps
        return None if batches is None or math.isinf(batches) else math.ceil(batches / window)


def _take_logs(output: Output) -> Output:
    """Returns `output` as Keras logs. Removes non-numbers from `output`, for the summaries."""
    logs = as_logs(output)
    output.clear()
    output.update({name: n for name, n in logs.items() if isinstance(n, Real)})
    return logs
