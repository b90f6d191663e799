"""The run's seed, from which all random numbers of a step derive, so that resumes are exact."""

from collections.abc import Callable

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.seeds import UNRECORDED, Seed
from orbitlite._graph.row_draws import SEED_RANGE
from orbitlite._placement.placement import Placement

_STREAMS_PER_SEED = 1_000_003
# The range over the golden ratio. Its multiples stay far from each other and from the seeds of the
# step's other batches and replicas, which are the next few numbers.
_STRIDE = 1_327_217_884
_BY_ROW = " by row"  # Follows the seed in a `tf.train.Checkpoint`.


class RunSeed(tf.train.experimental.PythonState):
    """A Trainer's seed, from which the seeds of its batches and stateful random ops derive.

    All workers must create it together, to agree on a drawn seed.

    Attributes:
        variable: Holds the seed, since a restore may come after the step was traced.
        op_counter: The step of the latest random op, and the number of such ops in that step.
        by_row: Whether an example's draws follow from its row in the step's batch. It is False in
            a run that release 0.3.0 or an earlier one began, where each shard has its own seeds.
        on_restore: Called after each restore, with whether that changed `by_row`.
    """

    def __init__(self, given: int | None, placement: Placement, global_step: tf.Variable) -> None:
        self._placement, self._global_step = placement, global_step
        self.on_restore: Callable[[bool], None] = lambda changed: None
        self.by_row = True
        self._seed = Seed(given)
        self._seed.agree(placement.workers.exchange)
        with placement.scope():
            self.variable = tf.Variable(self.value, False, dtype=tf.int64, name="seed")
            self.op_counter = tf.Variable([0, 0], False, dtype=tf.int64, name="draws")

    @property
    def value(self) -> int:
        return int(self._seed.value)

    def restore(self, saved: int, by_row: bool) -> None:
        """Adopts a checkpoint's `by_row`, and its seed `saved` unless the user passed a seed."""
        self._seed.restore(saved)
        self.variable.assign(self.value)
        self.op_counter.assign(tf.zeros([2], tf.int64))  # The latest step may run again.
        before, self.by_row = self.by_row, by_row
        self.on_restore(before != by_row)

    # Traced, on a replica.

    def for_batch(self, index: int | tf.Tensor = 0) -> tf.Tensor:
        """Returns the stateless seed of batch `index` of this step on this replica."""
        return self.for_stream(self._placement.replica_id() + index * self._placement.num_replicas)

    def for_stream(self, stream: int | tf.Tensor) -> tf.Tensor:
        """Returns this step's stateless seed number `stream`, which is equal on all replicas."""
        first = tf.convert_to_tensor(self.variable) * _STREAMS_PER_SEED + tf.cast(stream, tf.int64)
        step = tf.convert_to_tensor(self._global_step)
        return tf.cast(tf.stack([first, step]) % SEED_RANGE, tf.int32)

    def for_next_op(self, batch_seed: tf.Tensor) -> tf.Tensor:
        """Counts a `tf.random` op in `op_counter`, and returns its seed."""
        # As one op that writes, it is never copied by the passes that compute a tensor again.
        advance = self._advance if tf.executing_eagerly() else graph_function(self._advance)
        return advance(batch_seed)

    def _advance(self, batch_seed: tf.Tensor) -> tf.Tensor:
        first, step = tf.unstack(tf.cast(batch_seed, tf.int64))
        last_step, count = tf.unstack(self.op_counter.read_value())
        count = tf.where(last_step == step, count, tf.zeros_like(count)) + 1
        self.op_counter.assign(tf.stack([step, count]))
        return tf.cast(tf.stack([(first + count * _STRIDE) % SEED_RANGE, step]), tf.int32)

    # For `tf.train.Checkpoint`.

    def is_default(self) -> bool:
        return not self.by_row and (self._seed.is_given or self.value == UNRECORDED)

    def reset(self) -> None:
        self.restore(UNRECORDED, by_row=False)

    def serialize(self) -> str:
        return f"{self.value}{_BY_ROW if self.by_row else ''}"

    def deserialize(self, string_value: str | bytes) -> None:
        text = tf.compat.as_str(string_value)
        self.restore(int(text.removesuffix(_BY_ROW)), text.endswith(_BY_ROW))
