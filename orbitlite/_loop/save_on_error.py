"""Decides whether a checkpoint may be saved after user code has raised an error.

Each call of user code runs inside `SaveOnError.guard`. If the call raises, the run is saved only if
the call left the weights and learning rates alone, and the caller has recorded how to retry it. An
evaluator that had swapped averaged weights in, or a callback that had halved the learning rate,
cannot be called again after a restart.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import components_of, stored_variable
from orbitlite._variables import lazy
from orbitlite._variables.queries import bytes_of

# The sample is read before each call of user code, so reading all weights would cost too much.
_SAMPLED_WEIGHTS = 8
_MAX_WEIGHT_BYTES = 256 << 10


class SaveOnError:
    """Allows a checkpoint after an error if a sample of the run's variables is unchanged."""

    _is_active = False
    _variables: Callable[[], Iterable[Variable]] | None = None
    _resumable_error: Exception | None = None

    def watch(self, variables: Callable[[], Iterable[Variable]] | None) -> None:
        """Sets the function that lists the run's variables. None forbids saves after errors."""
        self._variables = variables
        self._sampled: list[tf.Variable] | None = None

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager outside which no variable is sampled and no save is allowed."""
        return override_attributes(self, _is_active=True, _resumable_error=None)

    @contextlib.contextmanager
    def guard(
        self, prepare_retry: Callable[[Exception], bool], *, checks_weights: bool = True
    ) -> Iterator[None]:
        """Context manager that records whether a checkpoint may be saved if the block raises.

        `prepare_retry` records what a resumed run needs to retry the block, and returns whether a
        retry is possible. With `checks_weights`, a changed weight or learning rate forbids a save.
        If guards are nested, the outermost one decides.
        """
        before = self._read_sample() if checks_weights else None
        try:
            yield
        except Exception as error:
            is_intact = not checks_weights or self._read_sample() == before
            self._resumable_error = error if is_intact and prepare_retry(error) else None
            raise

    def allows_save(self, error: Exception) -> bool:
        """Whether a checkpoint saved now would resume exactly where `error` stopped the run."""
        return self._is_active and bool(self._variables) and error is self._resumable_error

    def _read_sample(self) -> object:
        """Returns the bytes of the learning rates and of a few small weights, to detect changes."""
        if not (self._is_active and self._variables):
            return None
        if self._sampled is None:
            held = [v for v in map(stored_variable, self._variables()) if not lazy.is_empty(v)]
            rates = [v for v in held if "learning_rate" in v.name and v.shape.rank == 0]
            weights = [v for v in held if v.trainable and bytes_of(v) <= _MAX_WEIGHT_BYTES]
            stride = len(weights) // _SAMPLED_WEIGHTS + 1
            self._sampled = [*rates, *weights[::-stride]]  # The last layer is likeliest to train.
        try:
            return [_local_value(variable).numpy().tobytes() for variable in self._sampled]
        except tf.errors.OpError:  # A device or a parameter server has failed.
            return object()


def _local_value(variable: tf.Variable) -> tf.Variable | tf.Tensor:
    if isinstance(variable, tf.experimental.dtensor.DVariable):
        return tf.experimental.dtensor.unpack(variable.read_value())[0]
    return components_of(variable)[0]
