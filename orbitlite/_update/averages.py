"""Exponential moving averages of the weights, and a context manager that swaps them in."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat.variables import backing_variable
from orbitlite._update import precision
from orbitlite._update.exchange import Exchange
from orbitlite._update.gradients import is_replaced


class Averages:
    """An exponential moving average of each variable. Iterating gives `(variable, average)`.

    The average of a 16-bit variable is float32.

    Args:
        variables: The weights to average.
        decay: The fraction of an average that each step keeps.
        exchange: Lays the averages out on the replicas, as it does an optimizer's slots.
    """

    def __init__(self, variables: Sequence[Variable], decay: float, exchange: Exchange) -> None:
        self._decay = decay
        self._exchange = exchange
        self._pairs: list[tuple[tf.Variable, tf.Variable]] = []
        self._replaced: set[int] = set()  # Such as float8's scales, whose latest value is right.
        self.extend(variables)

    def extend(self, variables: Sequence[Variable]) -> None:
        known = {id(variable) for variable, _ in self._pairs}
        self._replaced |= {id(backing_variable(v)) for v in variables if is_replaced(v)}
        for variable in map(backing_variable, variables):
            if id(variable) not in known:
                average = precision.wide_copy(variable, "average", self._exchange.placement)
                self._pairs.append((variable, average))
                self._exchange.place_slot(average)

    def __iter__(self) -> Iterator[tuple[tf.Variable, tf.Variable]]:
        return iter(self._pairs)

    def update(self, applied: tf.Tensor) -> None:
        """Moves the averages towards the weights, in the graph, if an update was `applied`."""
        rate = tf.where(applied, 1 - self._decay, 0.0)
        for variable, average in self._pairs:
            part = self._exchange.extent_of([average]).cut(variable.read_value())
            target = precision.widened(part)
            if id(variable) in self._replaced:
                average.assign(target)
            else:
                average.assign_add((target - average) * tf.cast(rate, average.dtype))


@contextlib.contextmanager
def substituted(weights: Iterable[tuple[Variable, tf.Tensor]]) -> Iterator[None]:
    """Context manager that assigns each `(variable, value)` pair, and restores the old values."""
    with contextlib.ExitStack() as stack:
        for held, value in weights:
            variable = backing_variable(held)
            stack.callback(variable.assign, variable.read_value())
            value = tf.convert_to_tensor(value, dtype_hint=variable.dtype)
            variable.assign(tf.cast(value, variable.dtype))
        yield
