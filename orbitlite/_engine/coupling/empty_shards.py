"""Runs a model on a shard that has no rows, where no branch of a graph can skip it.

Some layers fail on an empty array, so the shard gets a row of zeros that nothing else sees.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import tensorflow as tf

from orbitlite._engine.coupling import sandbox
from orbitlite._engine.tracing import rollback_unless
from orbitlite._input.shards import Shard, one_blank_row, trimmed
from orbitlite._placement import gathering


@dataclasses.dataclass(frozen=True)
class EmptyShards:
    """Where a row of zeros is safe. It is not if a collective of TensorFlow's would send it on.

    Attributes:
        eagerly: Whether it is safe in an eager step.
        in_graph: Whether it is in a graph, which needs it only around a collective.
        metric_state: Returns the variables that the row must not reach.
    """

    eagerly: bool = False
    in_graph: bool = False
    metric_state: Callable[[], list[tf.Variable]] = dataclasses.field(default=list, compare=False)

    @contextlib.contextmanager
    def filling(self, shard: Shard) -> Iterator[Shard]:
        """Yields `shard` without padding, or a row of zeros for an empty one, if that is safe."""
        is_eager, shard = tf.executing_eagerly(), trimmed(shard)
        if not (self.eagerly if is_eager else self.in_graph) or tf.get_static_value(shard.rows):
            yield shard
            return
        has_rows = shard.rows > 0
        undoing = (
            sandbox.undoing_writes() if is_eager else rollback_unless(has_rows, self.metric_state())
        )
        with undoing, gathering.has_rows.set_to(has_rows):
            yield never_empty(shard)


def never_empty(shard: Shard) -> Shard:
    """Returns `shard`, with a row of zeros for its batch if it is empty."""
    batch = tf.cond(shard.rows > 0, lambda: shard.batch, lambda: one_blank_row(shard.batch))
    return shard._replace(batch=batch)
