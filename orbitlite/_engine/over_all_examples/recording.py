"""Notes, while an evaluation's step is traced, which of its tensors each metric needs.

XLA cannot grow a variable, and neither it nor a mesh can call Python, so the step returns them.
Outside `recording`, as in a training step, the functions here do nothing.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat.layer_calls import mask_of
from orbitlite._compat.patches import PerThread
from orbitlite._engine.over_all_examples.metric import OverAllExamples, check_takes_weights
from orbitlite._input.shards import Shard, count_rows


class Rows(NamedTuple):
    """What one update of a metric would get on one replica."""

    arguments: Nest  # The labels, the predictions, and the sample weights or None.
    mask: Nest  # The Keras mask of the predictions, or None.
    is_real: Nest  # For each row of the shard, whether it counts.


Recorded: TypeAlias = dict[str, list[Rows]]  # By the name of the metric's result.


@dataclasses.dataclass
class _Recording:
    metrics: dict[str, OverAllExamples]
    step_graph: tf.Graph
    rows: Recorded
    is_real: tf.Tensor | None = None
    graph: tf.Graph | None = None  # In which the metrics are updated.


_current = PerThread[_Recording | None](None)  # Each replica is traced in a thread of its own.


@contextlib.contextmanager
def recording(shard: Shard, metrics: dict[str, OverAllExamples]) -> Iterator[Recorded]:
    """Context manager for a replica's step. Fills the dict that it yields, and `metrics`."""
    rows: Recorded = {}
    with _current.set_to(_Recording(metrics, tf.compat.v1.get_default_graph(), rows)):
        start(shard)
        yield rows


def start(shard: Shard, is_on_all_replicas: bool = False) -> None:
    """Says that the metrics are about to see `shard`. If all replicas do, only the first counts."""
    if current := _current.value:
        current.rows.clear()  # Of a trace that was abandoned.
        current.graph = tf.compat.v1.get_default_graph()
        current.is_real = tf.range(count_rows(shard.batch)) < shard.rows
        if is_on_all_replicas:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            current.is_real &= tf.equal(replica, 0)


def record(name: str, metric: OverAllExamples, labels: Nest, output: Nest, weights: Nest) -> None:
    """Notes the arguments of `metric`, whose result is called `name`, for one shard."""
    if (current := _current.value) is None:
        return
    if tf.compat.v1.get_default_graph() is not current.graph:
        raise ValueError(
            f"The metric {name!r} is updated inside a `tf.function`, a branch or a graph loop, "
            "which its rows cannot leave. Update it in `test_step` itself, or in a plain method."
        )
    if weights is not None:
        check_takes_weights(metric)
    current.metrics[name] = metric
    rows = Rows((labels, output, weights), mask_of(output), current.is_real)
    current.rows.setdefault(name, []).append(tf.nest.map_structure(_read, rows))


def take() -> Recorded:
    """Removes and returns what a traced function or a branch has recorded, for it to return.

    In the step's own graph the rows stay. They may be those of the whole batch, which must not be
    zeroed with the results of an empty shard.
    """
    if (current := _current.value) is None or current.graph is current.step_graph:
        return {}
    taken = dict(current.rows)
    current.rows.clear()
    return taken


def put_back(rows: Recorded) -> None:
    """Undoes `take`, outside the function or branch that has returned `rows`."""
    if current := _current.value:
        current.rows.update(rows)


def _read(leaf: Nest) -> Nest:
    if isinstance(leaf, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(leaf))
    # A pass replaces a tensor for the ops that read it, so each result needs a reader.
    return None if leaf is None else tf.identity(leaf)
