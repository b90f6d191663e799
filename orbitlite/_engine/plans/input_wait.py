"""Times how long steps wait for input, also inside a graph loop, where the host cannot see it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._graph import graphs
from orbitlite._input.feed import Pulled
from orbitlite._placement.replicas import outside_strategy


class InputTimer:
    """Measures how long steps wait for input: the time by which a read outlasts the prior step.

    A graph subtracts `tf.timestamp()` from a total when a wait begins, and adds it when the wait
    ends. So the total is negative for as long as the graph waits, which a watchdog can see.

    Args:
        times_graphs: Whether to time the reads of a graph too, or only those that run eagerly.
    """

    def __init__(self, times_graphs: bool) -> None:
        is_timed = times_graphs and _has_graph_clock()
        self._total: tf.Variable = outside_strategy(_new_total) if is_timed else None
        self._counted = 0.0

    def read(self, pull: Callable[[], Pulled]) -> Pulled:
        if self._total is None:
            with timing.phase("input") if tf.executing_eagerly() else contextlib.nullcontext():
                return pull()
        # A step is over when its writes are. Waiting for all of its ops would run unneeded ones.
        writes = [*filter(graphs.may_write, tf.compat.v1.get_default_graph().get_operations())]
        begin = self._stamp(tf.raw_ops.AssignSubVariableOp, writes)
        with tf.control_dependencies([] if writes else [begin]):  # During a step, it reads ahead.
            pulled = pull()
        batches = tf.nest.flatten(pulled, expand_composites=True)
        self._stamp(tf.raw_ops.AssignAddVariableOp, [begin, *batches])
        return pulled

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Context manager that adds a graph call's wait for input to the run's total input time."""
        if self._total is None:
            yield
            return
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


def _has_graph_clock() -> bool:
    try:
        tf.timestamp()
    except tf.errors.FailedPreconditionError:
        message = "With op determinism on, a graph's wait for input is timed as part of the step."
        logging.log_first_n(logging.INFO, message, 1)
        return False
    return True


def _new_total() -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(0.0, dtype=tf.float64, trainable=False, name="input_wait")
