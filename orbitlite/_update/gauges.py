"""What the devices note for the logs. None of it is saved, and training depends on none of it."""

import numpy as np
import tensorflow as tf

from orbitlite._placement.placement import Placement
from orbitlite._update.groups import Rules
from orbitlite._update.loss_scale import LossScale


class Odometer:
    """Counts the steps and the examples of one loop.

    Attributes:
        counts: Those two, and 1 while steps are only being timed.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        with placement.scope():
            self.counts = tf.Variable([0, 0, 0], dtype=tf.int64, trainable=False, name="odometer")

    def start(self, is_trial: bool = False) -> None:
        """Begins a loop. The steps of a trial apply no update."""
        for copy in self._placement.copies(self.counts):
            copy.assign(np.array([0, 0, is_trial], np.int64), read_value=False)

    def examples(self) -> int:
        """Returns the number of examples in the loop, over all replicas."""
        return int(self.counts.numpy()[1])

    def advance(self, rows: tf.Tensor) -> None:
        """Counts a step on that many examples. Traced."""
        rows = tf.cast(rows, tf.int64)
        self.counts.assign_add([tf.minimum(rows, 1), rows, tf.zeros_like(rows)])

    def is_trial(self) -> tf.Tensor:
        """Whether this step is only being timed. Traced."""
        return tf.unstack(self.counts.read_value())[2] > 0


class Gauges:
    """The learning rates, gradient norm and loss scale of one optimizer's latest update."""

    def __init__(self, rules: Rules, scale: LossScale | None) -> None:
        self._rules = rules
        self._scale = scale
        self._names = (*rules.rate_names, "gradient_norm", *(["loss_scale"] if scale else []))
        self._readings = tf.Variable([0.0] * len(self._names), trainable=False, name="gauges")
        self._overflows = tf.Variable(0, dtype=tf.int64, trainable=False) if scale else None

    @property
    def variables(self) -> list[tf.Variable]:
        """Where the readings wait for the host."""
        return [self._readings] + ([] if self._overflows is None else [self._overflows])

    def take(self, gradient_norm: tf.Tensor, had_data: tf.Tensor) -> None:
        """Takes the readings of the update that is about to be applied. Traced."""
        values = [*self._rules.rates(), gradient_norm]
        values += [self._scale.value()] if self._scale else []
        # One by one, since DTensor crashes on a scalar condition beside vectors.
        values = [tf.cast(value, tf.float32) for value in values]
        pairs = zip(values, tf.unstack(self._readings.read_value()), strict=True)
        self._readings.assign([tf.where(had_data, new, old) for new, old in pairs])

    def count_overflow(self, overflowed: tf.Tensor) -> None:
        """Notes whether an update was dropped because the loss scale was too large. Traced."""
        if self._overflows is not None:
            self._overflows.assign_add(tf.cast(overflowed, tf.int64))

    def read(self) -> dict[str, float]:
        """Returns the latest readings."""
        values = dict(zip(self._names, self._readings.numpy().tolist(), strict=True))
        if self._overflows is not None:
            values["loss_scale_overflows"] = int(self._overflows.numpy())
        return values
