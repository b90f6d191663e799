"""A Keras callback that adds the speed of training to each epoch's logs."""

import math
import time
from collections.abc import Callable

from orbitlite._base.checks import check_count
from orbitlite._base.types import CompiledModel
from orbitlite._callbacks.base import StepCallback
from orbitlite._compat import compiled
from orbitlite.runner import Output


class Throughput(StepCallback):
    """A callback that adds `steps_per_second` and `examples_per_second` to each epoch's logs.

    Validation is not timed. Nor are the first `steps_per_execution` steps of `fit`, which include
    tracing, so a first epoch with no other steps logs NaN.

    Args:
        batch_size: The examples in a step. By default Keras's `loss` metric counts them, so if a
            custom `train_step` does not update it, `examples_per_second` is NaN without this.
        clock: Returns the time in seconds.
    """

    def __init__(
        self, batch_size: int | None = None, *, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        check_count("batch_size", batch_size, or_none="the count of the loss's tracker")
        self._batch_size, self._clock = batch_size, clock
        self._started: float | None = None

    def set_model(self, model: CompiledModel) -> None:
        super().set_model(model)
        self.move(to_end=False)  # So that every logger sees the rates.

    def on_train_begin(self, logs: Output | None = None) -> None:
        self._has_traced = False

    def on_epoch_begin(self, epoch: int, logs: Output | None = None) -> None:
        self._start(examples=0.0)

    def after_steps(self, steps: int, batch: int, logs: Output) -> None:
        self._steps += steps
        if not self._has_traced:
            self._has_traced = True
            self._start(self._examples())

    def on_test_begin(self, logs: Output | None = None) -> None:
        self._stop()

    def on_epoch_end(self, epoch: int, logs: Output | None = None) -> None:
        self._stop()
        if logs is not None:
            logs.update(self._rates)

    def _start(self, examples: float) -> None:
        self._steps, self._first_example, self._started = 0, examples, self._clock()

    def _stop(self) -> None:
        started, self._started = self._started, None
        if started is None:
            return
        examples = self._examples() - self._first_example  # Reading it waits for the device.
        seconds = self._clock() - started if self._steps else math.nan
        if self._batch_size is not None:
            examples = self._steps * self._batch_size
        self._rates = {
            "steps_per_second": self._steps / seconds,
            "examples_per_second": (examples or math.nan) / seconds,
        }

    def _examples(self) -> float:
        return float(compiled.loss_tracker(self.model).count.numpy())
