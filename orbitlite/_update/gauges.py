"""Values that an update records for the logs. They are not saved, and do not affect training."""

import tensorflow as tf

from orbitlite._update.groups import RuleSet
from orbitlite._update.loss_scale import LossScale


class Gauges:
    """The learning rates, gradient norm and loss scale of one optimizer's latest update."""

    def __init__(self, rules: RuleSet, scale: LossScale | None) -> None:
        self._rules = rules
        self._scale = scale
        self._names = (*rules.rate_names, "gradient_norm", *(["loss_scale"] if scale else []))
        self._readings = tf.Variable([0.0] * len(self._names), trainable=False, name="gauges")
        self.variables = [self._readings, *([scale.overflows] if scale else [])]

    def record(self, gradient_norm: tf.Tensor, had_data: tf.Tensor) -> None:
        """Records the readings of the update that is about to be applied. Traced."""
        values = [*self._rules.rates(), gradient_norm]
        values += [self._scale.value()] if self._scale else []
        # One by one, since DTensor crashes on a scalar condition beside vectors.
        values = [tf.cast(value, tf.float32) for value in values]
        pairs = zip(values, tf.unstack(self._readings.read_value()), strict=True)
        self._readings.assign([tf.where(had_data, new, old) for new, old in pairs])

    def read(self) -> dict[str, float]:
        """Returns the latest readings."""
        values = dict(zip(self._names, self._readings.numpy().tolist(), strict=True))
        if self._scale:
            values["loss_scale_overflows"] = int(self._scale.overflows.numpy())
        return values
