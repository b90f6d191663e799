"""Times the wait for input inside a graph loop, where no clock of the host can see it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._graph import graphs
from orbitlite._input.feed import Pulled
from orbitlite._placement.replicas import outside_strategy

T = TypeVar("T")


class InputWait:
    """Times nothing, as for an evaluation. Subclasses time how long steps wait for their input."""

    def read(self, pull: Callable[[], Pulled], after: Sequence[tf.Operation] = ()) -> Pulled:
        """Calls `pull`, and counts the time by which that outlasts the ops `after`. Traced."""
        return pull()

    def counting(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to run the loop."""
        return contextlib.nullcontext()


class EagerWait(InputWait):
    """For a loop that Python runs."""

    def read(self, pull: Callable[[], Pulled], after: Sequence[tf.Operation] = ()) -> Pulled:
        with timing.phase("input"):
            return pull()


class GraphWait(InputWait):
    """Subtracts the time of day from a total when a wait begins, and adds it when the wait ends.

    So the total is negative for as long as the graph waits, which a watchdog can see.
    """

    def __init__(self) -> None:
        self._total = outside_strategy(_new_total)
        self._counted = 0.0

    def read(self, pull: Callable[[], Pulled], after: Sequence[tf.Operation] = ()) -> Pulled:
        begin = self._stamp(tf.raw_ops.AssignSubVariableOp, after)
        with tf.control_dependencies([] if after else [begin]):  # During a step, it reads ahead.
            pulled = pull()
        batches = tf.nest.flatten(pulled, expand_composites=True)
        self._stamp(tf.raw_ops.AssignAddVariableOp, [begin, *batches])
        return pulled

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        timing.set_starvation_probe(lambda: self._total.numpy() < 0)
        try:
            yield
        except BaseException:
            self._total.assign(self._counted)  # The error may have come in the middle of a wait.
            raise
        finally:
            timing.set_starvation_probe(None)
        before, self._counted = self._counted, float(self._total.numpy())
        timing.count_as_input(self._counted - before)

    def _stamp(self, assign: Callable[..., tf.Operation], after: Sequence[object]) -> tf.Operation:
        # By its handle, the total does not become one of the graph's `variables`.
        with tf.device("CPU:0"), tf.control_dependencies(after):
            return assign(resource=self._total.handle, value=tf.timestamp())


def in_graph() -> InputWait:
    """Returns a `GraphWait`, if TensorFlow lets a graph read the clock."""
    try:
        tf.timestamp()
    except tf.errors.FailedPreconditionError:
        message = "With op determinism on, a graph's wait for input is timed as part of the step."
        logging.log_first_n(logging.INFO, message, 1)
        return InputWait()
    return GraphWait()


def with_writes(step: Callable[[], T]) -> tuple[T, list[tf.Operation]]:
    """Calls `step`, and returns its result and the ops that have run when it is over."""
    if tf.executing_eagerly():
        return step(), []
    graph = tf.compat.v1.get_default_graph()
    first, result = len(graph.get_operations()), step()
    # Waiting for all of the step's ops would run those that nothing needs.
    return result, [*filter(graphs.may_write, graph.get_operations()[first:])]


def _new_total() -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(0.0, dtype=tf.float64, trainable=False, name="input_wait")
