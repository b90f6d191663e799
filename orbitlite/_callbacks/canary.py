"""Tells whether user code that has raised had changed the weights or the learning rate before.

Such code cannot be called again after a restart. An evaluator may have swapped averaged weights
in, say, or a callback may have halved the rate.
"""

from collections.abc import Iterable

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat.variables import bytes_of, stored_variable
from orbitlite._variables import lazy

_SAMPLED_WEIGHTS = 8
_MAX_WEIGHT_BYTES = 256 << 10


class Canary:
    """Watches the learning rates among those variables, and a sample of the small weights.

    It is read before each call, so to read all weights would cost too much.
    """

    def __init__(self, variables: Iterable[Variable]) -> None:
        held = [v for v in map(stored_variable, variables) if not lazy.is_empty(v)]
        rates = [v for v in held if "learning_rate" in v.name and v.shape.rank == 0]
        weights = [v for v in held if v.trainable and bytes_of(v) <= _MAX_WEIGHT_BYTES]
        stride = len(weights) // _SAMPLED_WEIGHTS + 1
        self._watched = [*rates, *weights[::-stride]]  # The last layer is the likeliest to train.

    def read(self) -> object:
        """Returns something that stays equal as long as they keep their values."""
        try:
            return [_local_part(variable).numpy().tobytes() for variable in self._watched]
        except tf.errors.OpError:  # A device or a parameter server has failed.
            return object()


def _local_part(variable: tf.Variable) -> tf.Variable | tf.Tensor:
    if isinstance(variable, tf.experimental.dtensor.DVariable):
        return tf.experimental.dtensor.unpack(variable.read_value())[0]
    return getattr(variable, "values", [variable])[0]
