"""Captures a trace of some training steps, for TensorBoard's profiler."""

import os
from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.checks import check_step_range
from orbitlite.runner import Output


class Profile:
    """A training action that runs TensorFlow's profiler from global step `start` to `stop`.

    The Controller splits its loops at both steps, so the range is exact. Later loops end where they
    would have anyway. A run that ends inside the range writes a partial trace. Each worker profiles
    itself. In `model.fit`, use TensorBoard's `profile_batch` instead.

    Args:
        logdir: Where the trace goes, in `plugins/profile`. Use a folder that TensorBoard reads.
        steps: `(start, stop)`. Start after the first loop, which compiles.
        options: What to trace; by default, the host's and the devices' ops.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        steps: Sequence[int],
        *,
        options: tf.profiler.experimental.ProfilerOptions | None = None,
    ) -> None:
        check_step_range("steps", steps)
        self._logdir = files.checked("logdir", logdir)
        self._start, self._stop = steps
        self._options = options
        self._traced_from: int | None = None
        self._loop_end: int | None = None
        self._uncut_end = 0

    def before_loop(self, step: int, num_steps: int) -> int:
        """Starts or stops the profiler. Returns `num_steps`, cut to end where it next does so."""
        if not self._start <= step < self._stop:
            self.after_run()
        elif self._traced_from is None:
            tf.profiler.experimental.start(self._logdir, self._options)
            self._traced_from = step
        # A loop that was cut is finished by the next, so that later ones end where they would have.
        if not step < self._uncut_end <= step + num_steps:
            self._uncut_end = step + num_steps
        self._loop_end = min(n for n in (self._start, self._stop, self._uncut_end) if n > step)
        return self._loop_end - step

    def __call__(self, output: Output) -> None:
        if self._loop_end is None:
            raise ValueError(
                "`Profile` was called outside a training loop. Put it in the Controller's "
                "`train_actions`, or give `orbitlite.fit` its `profile_steps`."
            )
        if self._loop_end >= self._stop:
            self.after_run()

    def after_run(self) -> None:
        """Stops the profiler, if it is running, and writes the trace."""
        first, self._traced_from = self._traced_from, None
        if first is not None:
            tf.profiler.experimental.stop()
            logging.info("Wrote a profile from step %d on to %s.", first, self._logdir)
