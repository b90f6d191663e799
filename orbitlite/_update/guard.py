"""Handles updates that were skipped for a NaN or an infinity: lowers the loss scale, or raises."""

import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._compat import optimizers

_INITIAL_SCALE = 2.0**15
_GROWTH_STEPS = 2000


class NonFiniteError(FloatingPointError):
    """A loss or a gradient was NaN or infinite at `step`, which counts from 1.

    Attributes:
        last_step: The last step of the same inner loop that had a non-finite loss or gradient.
    """

    def __init__(self, step: int, message: str, last_step: int | None = None) -> None:
        super().__init__(message)
        self.step = step
        self.last_step = last_step or step


class Guard:
    """Counts the updates skipped for NaN or infinity, and raises after a loop if too many were.

    Attributes:
        counts: Skipped updates in all, skipped updates in a row, the step at which the limit was
            passed or 0, and the last step skipped. They share a variable, to be read in one go.
    """

    def __init__(self, max_skips_in_a_row: int) -> None:
        self._limit = max_skips_in_a_row
        self.counts = tf.Variable([0, 0, 0, 0], dtype=tf.int64, trainable=False, name="guard")

    def record(self, applied: tf.Tensor, skipped: tf.Tensor, step: tf.Tensor) -> None:
        """Records in the graph whether the update of `step` (from 1) was applied or skipped."""
        before = self.counts.read_value()
        in_all, in_a_row, failed_at, last = tf.unstack(before)
        last = tf.where(skipped, step, last)
        skipped = tf.cast(skipped, tf.int64)
        in_a_row = tf.where(applied, tf.zeros_like(in_a_row), in_a_row + skipped)
        failed_at = tf.where((failed_at == 0) & (in_a_row > self._limit), step, failed_at)
        # Added, not assigned, so that an asynchronous worker cannot undo what another recorded.
        self.counts.assign_add([in_all + skipped, in_a_row, failed_at, last] - before)

    def check(self) -> int:
        """Returns the total of skipped updates. Raises NonFiniteError if too many came in a row."""
        in_all, _, failed_at, last = self.counts.numpy()
        if not failed_at:
            return int(in_all)
        self.counts.assign([in_all, 0, 0, last])
        if self._limit:
            raise NonFiniteError(
                int(failed_at),
                f"At step {failed_at}, the loss or a gradient had been NaN or infinite for more "
                f"than `max_skips_in_a_row` = {self._limit} steps. None of those updates was "
                "applied. Lower the learning rate, or look for bad values in the data.",
            )
        raise NonFiniteError(
            int(failed_at),
            f"The loss or a gradient was NaN or infinite at step {failed_at}, whose update was not "
            "applied. Lower the learning rate, look for bad values in the data, or set "
            '`non_finite="skip"` to drop such steps.',
            int(last),
        )


class LossScale:
    """The loss scale for float16. If dynamic, it halves on overflow and doubles over time."""

    def __init__(self, state: optimizers.ScaleState) -> None:
        self._scale, self._good_steps, self._growth_steps = state
        self.overflows = tf.Variable(0, dtype=tf.int64, trainable=False)

    @classmethod
    def of(cls, optimizer: Optimizer, computes_in_float16: bool) -> "LossScale | None":
        """Returns a built optimizer's own loss scale, else a new one for float16, else None."""
        state = optimizers.scale_state(optimizer)
        if state is None and computes_in_float16:
            state = optimizers.ScaleState(
                tf.Variable(_INITIAL_SCALE, trainable=False, name="loss_scale"),
                tf.Variable(0, dtype=tf.int64, trainable=False, name="good_steps"),
                _GROWTH_STEPS,
            )
        return None if state is None else cls(state)

    @property
    def variables(self) -> list[tf.Variable]:
        return [] if self._good_steps is None else [self._scale, self._good_steps]

    def value(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._scale)

    def adjust(self, applied: tf.Tensor, failed: tf.Tensor) -> tf.Tensor:
        """Updates the scale. Returns whether the step overflowed: was non-finite at scale > 1."""
        if self._good_steps is None:
            return tf.constant(False)
        scale = self.value()
        good_steps = self._good_steps + tf.cast(applied, self._good_steps.dtype)
        grows = good_steps >= self._growth_steps
        grown = tf.where(grows & tf.math.is_finite(scale * 2), scale * 2, scale)
        self._scale.assign(tf.where(failed, tf.maximum(scale / 2, 1.0), grown))
        self._good_steps.assign(tf.where(failed | grows, tf.zeros_like(good_steps), good_steps))
        overflowed = failed & (scale > 1)
        self.overflows.assign_add(tf.cast(overflowed, tf.int64))
        return overflowed
