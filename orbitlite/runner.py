"""What the Controller asks of an inner loop."""

import abc
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

__all__ = ["AbstractEvaluator", "AbstractTrainer", "Output"]

# Named tensors, variables, numbers or arrays. A value may be another Output.
Output = dict[str, Any]


class AbstractTrainer(tf.Module, metaclass=abc.ABCMeta):
    """An inner training loop. It may also follow `ExpectsSteps` and `ReportsEndOfData`."""

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor) -> Output | None:
        """Trains, and advances the global step once for each step taken.

        To say that the data has ended, let `tf.errors.OutOfRangeError` or `StopIteration` out.

        Args:
            num_steps: How many steps to take, as an int32 scalar.

        Returns:
            Values for actions, logs and summaries, or None. The summaries of a nested dict go
            to a subfolder.
        """


class AbstractEvaluator(tf.Module, metaclass=abc.ABCMeta):
    """An inner evaluation loop."""

    @abc.abstractmethod
    def evaluate(self, num_steps: tf.Tensor) -> Output | None:
        """Evaluates.

        Args:
            num_steps: How many steps to take, as an int32 scalar; -1 for all of the data.

        Returns:
            Values for actions, logs and summaries, or None. The summaries of a nested dict go
            to a subfolder.
        """


@runtime_checkable
class ExpectsSteps(Protocol):
    """A trainer that wants to know how long the run is."""

    def expect_steps(self, steps: int | None) -> None:
        """Hears, on the host, how many steps the whole run has left; None if the data decides."""


class HasDiagnostics(Protocol):
    """A trainer whose runs also report their rates and where the time went."""

    def diagnostics(self) -> Mapping[str, float]:
        """Returns, on the host, numbers about the latest loop for the logs and summaries.

        `examples_per_step` and `flops_per_step` are reported as rates.
        """


class ReportsEndOfData(Protocol):
    """A trainer that returns normally when its data ends.

    Attributes:
        data_exhausted: Whether the data ended during the latest call of `train`. The next call
            then starts a new pass.
    """

    data_exhausted: bool
