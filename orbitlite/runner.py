"""The interfaces of the inner loops that a Controller runs."""

import abc
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

__all__ = ["AbstractEvaluator", "AbstractTrainer", "Output"]

# Named tensors, variables, numbers or arrays. A value may be another Output.
Output = dict[str, Any]


class AbstractTrainer(tf.Module, metaclass=abc.ABCMeta):
    """An inner training loop.

    A subclass may define `expect_steps(steps)`, to be told how many steps the run has left, and
    `diagnostics()`, to add numbers to the logs. If `train` returns normally when the data ends, it
    sets the attribute `data_exhausted`, and starts a new pass at the next call.

    A Controller with an `orbitlite.CheckpointManager` seeds the random ops in `train`, and saves
    the variables that it changes, even those that the manager's `state` does not list.

    Attributes:
        exact_resume: Whether a resumed run stops if its step has state that no checkpoint can
            hold, such as a mutable lookup table. With False it goes on, and differs.
    """

    exact_resume = True

    @abc.abstractmethod
    def train(self, num_steps: tf.Tensor) -> Output | None:
        """Takes `num_steps` steps, an int32 scalar, and advances the global step once for each.

        Returns values for actions, logs and summaries, or None. The summaries of a nested dict go
        to a subfolder. If the data ends, raise `tf.errors.OutOfRangeError` or `StopIteration`.
        """


class AbstractEvaluator(tf.Module, metaclass=abc.ABCMeta):
    """An inner evaluation loop."""

    @abc.abstractmethod
    def evaluate(self, num_steps: tf.Tensor) -> Output | None:
        """Takes `num_steps` steps, an int32 scalar, or with -1 evaluates all of the data.

        Returns a dict of values, possibly nested, for actions, logs and summaries, or None.
        """


@runtime_checkable
class ExpectsSteps(Protocol):
    """A trainer that wants to know how many steps remain, for example to budget its tuning."""

    def expect_steps(self, steps: int | None) -> None:
        """Takes the number of steps that the run has left, or None if the data decides."""


class HasDiagnostics(Protocol):
    """A trainer with `diagnostics()`, for which the Controller also logs throughput and timings."""

    def diagnostics(self) -> Mapping[str, float]:
        """Returns, on the host, numbers about the latest loop for the logs and summaries.

        `examples_per_step` and `flops_per_step` are reported as rates.
        """
