"""The loops over the training and validation data that `Resume` puts behind `model.fit`."""

import weakref
from collections.abc import Iterator
from typing import ClassVar

from absl import logging

from orbitlite._base.types import CompiledModel, Json, Nest
from orbitlite._callbacks.epoch_state import EpochState
from orbitlite._compat import compiled
from orbitlite._compat.callbacks import ignore
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import patched
from orbitlite._input import iterators
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import Verdict
from orbitlite._keras.inputs import Input
from orbitlite._placement.placement import Placement
from orbitlite.callbacks import _private
from orbitlite.callbacks._function import KerasFunction
from orbitlite.callbacks._private import AtDataEnd, OutOfData
from orbitlite.runner import Output


class _Loop:
    """Gives each epoch as many steps as Keras would give it, on the batches of a `Feed`.

    Args:
        at: Its `batch` is the next batch's number. With `owes_validation`, no batch is left.
        steps: The epoch's length. None is one pass over the data.
    """

    kind: ClassVar[str]

    def __init__(
        self,
        model: CompiledModel,
        data: Input,
        placement: Placement,
        at: EpochState,
        steps: int | None,
        at_data_end: AtDataEnd = AtDataEnd.END_EPOCH,
    ) -> None:
        self.input, self.feed, self.at = data, Feed(data.source, placement), at
        self.function = KerasFunction(model, self.kind, self.feed, placement)
        self._model, self._steps, self._at_data_end = model, steps, at_data_end
        self._hooked_epoch = at.epoch  # The next that the data's own hooks are to see begin.
        self._batches = range(0)  # Of the call that Keras is about to make.

    def executions(self) -> Iterator[range]:
        while not self.at.owes_validation:
            self._batches = range(self.at.batch, self.at.batch + self._next_length())
            yield self._batches

    def before_call(self) -> None:
        """If Keras is about to make a call for this loop, has that take the loop's steps."""
        if self._batches:
            _private.replace_next_call(self._model, self.kind, self._run)

    def _next_length(self) -> int:
        steps = compiled.steps_per_execution(self._model)
        if steps == 1 or flavour_of(self._model) is Flavour.KERAS_3:  # It never shortens a call.
            return steps
        left = self._steps - self.at.batch if self._steps else self._steps_left_in_pass()
        return min(steps, left or steps)

    def _steps_left_in_pass(self) -> int | None:
        return self.feed.steps_left() if self.feed.is_global else None  # Workers must agree.

    def _run(self) -> Nest:
        at, feed, batches, done = self.at, self.feed, self._batches, 0
        self._batches = range(0)
        while done < len(batches) and not at.owes_validation:
            done += self.function.run(len(batches) - done)
            at.owes_validation = self._steps is not None and at.batch + done >= self._steps
            if self._should_read_end():
                feed.run(iterators.discard, 1)  # That also completes a cache.
            if feed.is_exhausted and not at.owes_validation:
                self._run_out(at.batch + done)
        if at.owes_validation:
            self._after_last_batch()
        if not done:
            raise OutOfData
        at.batch = batches.stop
        return self.function.logs

    def _after_last_batch(self) -> None:
        """Is called as soon as the epoch has had all its steps, before any checkpoint of them."""

    def _should_read_end(self) -> bool:
        """Whether the last batch of the pass has been taken, and the pass is to end there."""
        if self.feed.is_exhausted or self._steps_left_in_pass() != 0:
            return False
        # Then tf_keras finds the end in the next epoch, unless each epoch is just one pass.
        reads_on = self._at_data_end is AtDataEnd.END_TRAINING and self.at.owes_validation
        return not reads_on or self.feed.source.length == self._steps

    def _run_out(self, steps: int) -> None:
        """Handles the end of the data, `steps` steps into the epoch."""
        if self._steps and self._at_data_end is AtDataEnd.NEXT_PASS:
            return
        self.at.owes_validation = True
        if self._steps or not steps:
            ends_training = self._at_data_end is AtDataEnd.END_TRAINING
            self._model.stop_training = self._model.stop_training or ends_training
            logging.warning(
                "The data of `%s_step` ran out after %d steps of this epoch, so %s ends here.",
                *(self.kind, steps, "training" if ends_training else "the epoch"),
            )


class TrainingLoop(_Loop):
    """The epochs of training. Each continues in the data where the one before it ended."""

    kind = "train"
    _idle_call: tuple[weakref.ref[object], Output] | None = None
    _unrecorded = 0  # The batches to skip, for a checkpoint of a release that saved no position.

    def resume(self, callback_list: object) -> None:
        """Prepares to go on from the restored `at`. `callback_list` is that of the running `fit`.

        Raises:
            CheckpointError: If the data cannot continue there, and is not to be restarted.
        """
        at = self.at
        self._idle_call = weakref.ref(callback_list), dict(at.logs)
        if self.feed.restored is None:
            self._unrecorded = at.batch
        elif self.feed.review(at.step, None) is not Verdict.SAME:
            self._restart_epoch()
        if self._steps:  # With another batch size, a program changes that too.
            at.batch = at.batch * self._steps // (at.length or self._steps)
            at.owes_validation |= at.batch >= self._steps

    def begin_epoch(self) -> None:
        """Calls the data's own hooks, and then opens a resumed run's data. Raises as `resume`."""
        at, feed = self.at, self.feed
        # After a restart, the hooks for the earlier epochs bring the data to where it was.
        for epoch in range(self._hooked_epoch, at.epoch):
            self.input.notify("on_epoch_begin", epoch)
            self.input.notify("on_epoch_end", epoch)
        self.input.notify("on_epoch_begin", at.epoch)
        self._hooked_epoch, at.length = at.epoch + 1, self._steps
        if at.owes_validation:
            self.input.notify("on_epoch_end", at.epoch)
        elif self._unrecorded:
            feed.run(iterators.discard, self._unrecorded)
        elif feed.resume() is not Verdict.SAME:
            self._restart_epoch()
        elif at.batch and not self._steps:  # The batch size may have changed.
            at.batch = max(1, *feed.workers.exchange(feed.steps_used()))
        self._unrecorded = 0

    def executions(self) -> Iterator[range]:
        if self._idle_call:
            # Keras fails if its first epoch has no call that returns logs, and no step may be left.
            (callback_list, logs), self._idle_call = self._idle_call, None
            _private.replace_next_call(self._model, self.kind, lambda: logs)
            with patched(callback_list(), on_train_batch_begin=ignore, on_train_batch_end=ignore):
                yield range(1)
        yield from super().executions()

    def finish(self) -> None:
        if not self.at.owes_validation:  # A callback has stopped the training.
            self.at.owes_validation = True
            self._after_last_batch()

    def _after_last_batch(self) -> None:
        self.feed.is_exhausted |= self.input.restarts
        self.input.notify("on_epoch_end", self.at.epoch)

    def _restart_epoch(self) -> None:
        """Has the epoch take the data from its beginning. With `steps`, it only takes its rest."""
        if self.at.owes_validation or not self._steps:
            self.at.batch, self.at.metrics, self.at.owes_validation = 0, None, False


class ValidationLoop(_Loop):
    """The validation after an epoch. Each starts its data again, unless that is a generator."""

    kind = "test"
    _start: Json = None  # The state before a validation that has yet to end.

    def executions(self) -> Iterator[range]:
        self.at.next_epoch()
        self.feed.rewind()
        self._start = self.input.get_state()
        self.input.notify("on_epoch_begin")
        yield from super().executions()

    def finish(self) -> None:
        self._start = None
        self.input.notify("on_epoch_end")

    def get_state(self) -> Json:
        return self._start or self.input.get_state()

    def set_state(self, state: Json) -> None:
        self.input.set_state(state)
