"""What only a trace on the real replicas shows of the user's code: its collectives and writes."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat.patches import override_attributes, override_property
from orbitlite._engine.coupling import sandbox
from orbitlite._graph import graphs
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._placement import gathering
from orbitlite._placement.placement import Placement

# What `noting_collectives` calls orbitlite's gather, and a use of the replica's number.
OWN_GATHER, REPLICA_ID = "orbitlite.distribute.all_gather", "replica_id_in_sync_group"


def trace_on_replicas(
    function: Callable[[Shard], object], feed: Feed, placement: Placement
) -> tf.types.experimental.ConcreteFunction:
    """Traces `function` on each replica's first shard, which creates the variables it needs."""

    def on_replica(local: list[Shard]) -> None:
        with sandbox.inlining_functions():
            function(feed.window(local).shard(0))

    def run(iterator: tf.data.Iterator) -> None:
        placement.run(on_replica, feed.shards_to_inspect(iterator))

    with placement.scope() if placement.is_mesh else contextlib.nullcontext():
        return graph_function(run).get_concrete_function(tf.data.IteratorSpec(feed.element_spec))


def exchanges_in(function: Callable[[Shard], object], feed: Feed, placement: Placement) -> set[str]:
    """Returns the collectives that `function` calls, with REPLICA_ID if it also uses that."""
    found: list[str] = []

    def noting(shard: Shard) -> None:
        context = tf.distribute.get_replica_context()
        number = tf.identity(context.replica_id_in_sync_group)
        with noting_collectives(found), override_property(context, REPLICA_ID, number):
            function(shard)
        found.extend([REPLICA_ID] * bool(found and number.consumers()))

    if placement.num_replicas > 1:
        with contextlib.suppress(Exception):  # A loss that is made for whole batches may fail.
            trace_on_replicas(noting, feed, placement)
    return set(found)


def written_statistic(function: Callable[[Shard], object], feed: Feed, placement: Placement) -> str:
    """Names where `function` writes a float variable, as BatchNorm does, or returns ""."""
    ops = graphs.ops_in(trace_on_replicas(function, feed, placement).graph)
    writes = (op for op in ops if op.type.startswith(graphs.WRITING_OPS))
    scopes = (op.name.rpartition("/")[0] for op in writes if op.inputs[-1].dtype.is_floating)
    return next((f"the statistics of {scope or 'a layer'!r}" for scope in scopes), "")


@contextlib.contextmanager
def noting_collectives(found: list[str]) -> Iterator[None]:
    """Context manager that adds to `found` each way in which this replica exchanges tensors."""
    context = tf.distribute.get_replica_context()

    def noting(name: str) -> Callable[..., Nest]:
        own = getattr(context, name)

        @tf.autograph.experimental.do_not_convert
        def call(*args: Nest, **kwargs: Nest) -> Nest:
            found.append(name)
            return own(*args, **kwargs)

        return call

    methods = {name: noting(name) for name in ("all_gather", "all_reduce")}
    with override_attributes(context, **methods), gathering.is_called.set_to(False):
        try:
            yield
        finally:
            found += [OWN_GATHER] * gathering.is_called.value
