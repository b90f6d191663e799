"""Device variables in which steps record counts and statistics for the host. They are not saved."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._compat.optimizers import learning_rate
from orbitlite._placement.placement import Placement
from orbitlite._update import rates
from orbitlite._update.groups import optimizer_of
from orbitlite._update.guard import LossScale
from orbitlite._update.options import ParameterGroup


class LoopCounter:
    """Counts the steps and the examples of one inner loop, and advances the run's global step.

    Attributes:
        counts: A vector of the step count, the example count, and the `is_trial` flag as 0 or 1.
    """

    def __init__(self, placement: Placement, global_step: tf.Variable) -> None:
        self._placement, self.global_step = placement, global_step
        with placement.scope():
            self.counts = tf.Variable([0, 0, 0], False, dtype=tf.int64, name="loop_counter")
        self.variables = [global_step, self.counts]

    def start(self, is_trial: bool = False) -> None:
        """Zeroes the step and example counts. With `is_trial`, steps will skip their updates."""
        for copy in self._placement.copies(self.counts):
            copy.assign(np.array([0, 0, is_trial], np.int64), read_value=False)

    def examples(self) -> int:
        return int(self.counts.numpy()[1])

    def advance(self, rows: tf.Tensor) -> None:
        """Adds a step of `rows` examples to the counts and the global step, unless `rows` is 0."""
        steps = tf.minimum(rows := tf.cast(rows, tf.int64), 1)
        self.global_step.assign_add(steps)
        self.counts.assign_add([steps, rows, tf.zeros_like(rows)])

    def is_trial(self) -> tf.Tensor:
        """Whether the plan tuner is only timing this step, which must then apply no update."""
        return tf.unstack(self.counts.read_value())[2] > 0


class Gauges:
    """The learning rates, gradient norm and loss scale of one optimizer's latest update."""

    def __init__(
        self, optimizer: Optimizer, groups: Sequence[ParameterGroup], scale: LossScale | None
    ) -> None:
        self._optimizer, self._groups, self._scale = optimizer, groups, scale
        names = ["learning_rate", *(f"learning_rate/{group.label}" for group in groups)]
        self._names = (*names, "gradient_norm", *(["loss_scale"] if scale else []))
        self._readings = tf.Variable([0.0] * len(self._names), trainable=False, name="gauges")
        self.variables = [self._readings, *([scale.overflows] if scale else [])]

    def rates(self) -> list[tf.Tensor]:
        """Returns the next update's learning rate, followed by each parameter group's."""
        found = [learning_rate(self._optimizer)]
        for group in self._groups:
            own = optimizer_of(group, self._optimizer)
            rate, factor = learning_rate(own), rates.factor_for(own, self._optimizer)
            rate = rate if factor is None else tf.cast(rate, factor.dtype) * factor
            found.append(rate * group.learning_rate_scale)
        return found

    def record(self, gradient_norm: tf.Tensor, had_data: tf.Tensor) -> None:
        """Stores the learning rates, gradient norm and loss scale, if the step `had_data`."""
        values = [*self.rates(), gradient_norm, *([self._scale.value()] if self._scale else [])]
        # One by one, since DTensor crashes on a scalar condition beside vectors.
        values = [tf.cast(value, tf.float32) for value in values]
        pairs = zip(values, tf.unstack(self._readings.read_value()), strict=True)
        self._readings.assign([tf.where(had_data, new, old) for new, old in pairs])

    def read(self) -> dict[str, float]:
        values = dict(zip(self._names, self._readings.numpy().tolist(), strict=True))
        if self._scale:
            values["loss_scale_overflows"] = int(self._scale.overflows.numpy())
        return values
