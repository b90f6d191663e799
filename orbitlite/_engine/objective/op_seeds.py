"""Derives the seeds of stateful ops such as `tf.random.normal` from the run's seed and step."""

import contextlib
from collections.abc import Callable

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._engine.objective import random_ops
from orbitlite._placement.placement import Placement

# XLA keeps only 32 bits of each half of a seed.
SEED_RANGE = 2**31 - 1
# The range over the golden ratio. Its multiples stay far from each other and from the seeds of the
# step's other batches and replicas, which are the next few numbers.
_STRIDE = 1_327_217_884


class OpSeeds:
    """Gives each stateful random op of a step a seed, from the step's seed and a draw counter.

    Args:
        step_seed: Returns the seed of this step on this replica, whose second half is the step.
        placement: Where the steps run.

    Attributes:
        counter: The step of the latest draw, and the number of draws in that step.
    """

    def __init__(self, step_seed: Callable[[], tf.Tensor], placement: Placement) -> None:
        self._step_seed = step_seed
        self._is_used = placement.scheduler is None  # Asynchronous steps never repeat anyway.
        with placement.scope():
            self.counter = tf.Variable([0, 0], False, dtype=tf.int64, name="draws")

    def reset(self) -> None:
        """Resets the counter after a restore, since the latest step may run again."""
        self.counter.assign(tf.zeros([2], tf.int64))

    def in_use(self, graph: tf.Graph | None) -> contextlib.AbstractContextManager[None]:
        """Returns a context that seeds the random ops traced into `graph`, or eager ones."""
        given: dict[tuple[tf.Graph, int], tf.Tensor] = {}

        def draw(op_seed: int | None) -> tf.Tensor | None:
            if not (self._is_used and random_ops.is_inline_in(graph)):
                return None
            if op_seed is None or graph is None:
                return self._next()
            # Ops of one graph with equal seeds draw equal numbers, as paired augmentations need.
            key = tf.compat.v1.get_default_graph(), op_seed
            if key not in given:
                given[key] = self._next()
            return given[key]

        return random_ops.drawing_from(draw)

    def _next(self) -> tf.Tensor:
        # As one op that writes, it is never copied by the passes that compute a tensor again.
        advance = self._advance if tf.executing_eagerly() else graph_function(self._advance)
        return advance(self._step_seed())

    def _advance(self, step_seed: tf.Tensor) -> tf.Tensor:
        first, step = tf.unstack(tf.cast(step_seed, tf.int64))
        last_step, count = tf.unstack(self.counter.read_value())
        count = tf.where(last_step == step, count, tf.zeros_like(count)) + 1
        self.counter.assign(tf.stack([step, count]))
        return tf.cast(tf.stack([(first + count * _STRIDE) % SEED_RANGE, step]), tf.int32)
