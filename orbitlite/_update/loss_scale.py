"""Loss scaling, which keeps float16 gradients from underflowing."""

import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._compat import optimizers

_INITIAL_SCALE = 2.0**15
_GROWTH_STEPS = 2000


class LossScale:
    """A scale that halves when gradients overflow, and doubles after many steps that did not."""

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
        """The state of a dynamic scale."""
        return [] if self._good_steps is None else [self._scale, self._good_steps]

    def value(self) -> tf.Tensor:
        """Returns the scale."""
        return tf.convert_to_tensor(self._scale)

    def adjust(self, applied: tf.Tensor, failed: tf.Tensor) -> tf.Tensor:
        """Adjusts the scale after an update. Returns whether the scale explains a failure."""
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
