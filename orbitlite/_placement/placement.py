"""Where a step runs. The loops talk to a `Placement`, and never ask which strategy is behind it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import tensorflow as tf

from orbitlite._base.runtime import graph_function, resident_bytes
from orbitlite._base.types import Nest, Strategy
from orbitlite._compat import tf_private
from orbitlite._compat.variables import components_of
from orbitlite._placement import devices, replicas
from orbitlite._placement.chunk_loop import ChunkLoop
from orbitlite._placement.workers import OwnPlacement, workers_of
from orbitlite._variables.layouts import layout_of
from orbitlite._variables.split import Share, split

T = TypeVar("T")
Scheduler: TypeAlias = tf.distribute.coordinator.ClusterCoordinator
_JOIN_TIMEOUT_SECS = 1800


class Placement:
    """Where variables and batches live. This base class serves a strategy of one device."""

    num_replicas = 1  # That share each global batch, on all workers.
    local_replicas = range(1)  # The ids of the replicas in this process.
    # The plans that can run here, the usual one first. `xla_loop` needs a step that XLA can
    # compile whole, all-reduces included.
    plans: tuple[str, ...] = ("graph", "xla_loop", "xla_step", "eager")
    tunable = True  # Whether `plan="auto"` may time the plans, or has to take the first.
    static_shapes = False  # Whether a replica's batch must be padded to one fixed shape.
    pads = True  # With static shapes, whether the shards that are being traced may have padding.
    rows_multiple = 1  # What the length of a padded batch must divide by.
    # Whether DTensor splits one program over the devices, as a single replica. Its graphs cannot
    # hold an iterator, so the host feeds them through `launcher`.
    is_mesh = False
    can_share = True  # Whether the optimizer can be sharded here; see `shard_variable`.
    is_on_cpu = False  # Whether all replicas are CPUs.
    host_devices = 0  # How many devices draw on the memory of this process: its CPUs, or none.
    scheduler: Scheduler | None = None  # Under parameter servers, sends steps to remote workers.
    chunk_loop = ChunkLoop()  # Runs a chunked loss's loop over tokens.

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy, self.workers = strategy, workers_of(strategy)
        self.num_replicas = strategy.num_replicas_in_sync
        index, count = self.workers.index, self.num_replicas // self.workers.count
        self.local_replicas = range(index * count, (index + 1) * count)
        self.is_on_cpu = _is_on_cpu(strategy)
        self.host_devices = count if self.is_on_cpu else 0

    # On the host.

    @property
    def input_context(self) -> tf.distribute.InputContext:
        """This process's input shard: one pipeline per worker, or one for a whole mesh."""
        local = len(self.local_replicas)
        return tf.distribute.InputContext(
            self.num_replicas // local, self.local_replicas[0] // local, self.num_replicas
        )

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context manager in which to create variables, such as `strategy.scope()`."""
        if self.strategy is tf.distribute.get_strategy():
            return contextlib.nullcontext()
        return self.strategy.scope()

    def colocate_with(self, variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that, on a mesh, gives new slots the layout of `variable`."""
        return contextlib.nullcontext()

    def shard_variable(self, variable: tf.Variable) -> None:
        """Shards an optimizer slot or a moving average over replicas. The host reads it whole."""

    def adopt(self, parts: Iterable[object] | Mapping[str, object]) -> None:
        """On a mesh, moves the variables of models, optimizers and metrics onto it. Else a no-op.

        If `parts` is a dict, its keys are checkpoint names, which sharding rules can match.
        """

    def holds(self, variable: tf.Variable) -> bool:
        """Whether `variable` lives on these devices: created in `scope`, or moved by `adopt`."""
        return self.strategy.extended.variable_created_in_scope(variable)

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        """Returns the variable's copy on each device of this process."""
        return components_of(variable)

    def bytes_held(self, variable: tf.Variable) -> int:
        layout = layout_of(variable)
        return layout.bytes_in(layout.regions()[0])

    def bytes_in_use(self, stored: int) -> int:
        """Estimates the memory used between steps, if one device's variables are `stored` bytes."""
        return max(resident_bytes(), self.host_devices * stored) if self.host_devices else stored

    def average_across_replicas(self, statistics: Sequence[tf.Variable]) -> None:
        """Sets all copies of each variable, such as a batch norm's moving mean, to their mean."""
        if self.num_replicas > 1:
            replicas.average(self.strategy, statistics)

    def call_alone(self, function: Callable[[], T], summed: Sequence[tf.Variable]) -> T:
        """Calls `function` eagerly as on one device. It sees the first copy of `summed`."""
        return replicas.call_alone(function, [(v, self.copies(v)[0]) for v in summed])

    def launcher(self, function: Callable[..., Nest], row_axis: int = 0) -> Callable[..., Nest]:
        """Wraps `function` in a `tf.function`. On a mesh, arguments are sharded on `row_axis`."""
        return graph_function(function)

    # Traced, across the replicas.

    def run(self, function: Callable[[T], Nest], inputs: Sequence[T]) -> Nest:
        """Calls `function` on each local replica with its input, and returns their results."""
        return self.strategy.run(function, args=(self._per_replica(inputs),))

    def _per_replica(self, values: Sequence[T]) -> Nest:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group - self.local_replicas[0]]
        )

    def first(self, results: Nest) -> Nest:
        """Returns the first local replica's part of the results of `run`."""
        if self.num_replicas == 1:
            return results
        return self.strategy.experimental_local_results(results)[0]

    def gather(self, results: Nest) -> Nest:
        """Concatenates the results of `run` from all replicas along the first axis."""
        if self.num_replicas == 1:
            return results
        if self.workers.count > 1:
            return self.strategy.gather(results, axis=0)
        # Within one process this needs no collective, which would have to keep one shape.
        local = self.strategy.experimental_local_results(results)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *local)

    # Traced, on one replica.

    def replica_id(self) -> tf.Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def all_sum(self, values: T) -> T:
        """All-reduces a structure of tensors by summing. Call it on each replica."""
        return values if self.num_replicas == 1 else replicas.all_sum(values)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        """Concatenates the tensors of all replicas along the first axis."""
        context = tf.distribute.get_replica_context()
        return context.merge_call(lambda _, values: self.gather(values), args=(value,))

    def all_stack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns, for each tensor, the values of all replicas along a new first axis."""
        gather = tf_private.gather_alike if self.workers.count > 1 else self.all_gather
        return replicas.all_stack(tensors, gather)

    def for_shares(self, gradient: T, weight: tf.Variable) -> T:
        """Gives `weight`'s gradient the layout of its sharded slots. A no-op except on a mesh."""
        return gradient

    def own_copy(self, variable: tf.Variable) -> tf.Variable:
        index = int(tf.get_static_value(self.replica_id())) - self.local_replicas[0]
        return self.copies(variable)[index]

    def update(
        self, function: Callable[..., T], *args: Nest, variables: list[tf.Variable], jit: bool
    ) -> T:
        """Calls `function(*args)` with each of `variables` replaced by this replica's copy."""
        if not tf.distribute.has_strategy():
            return (graph_function(function, jit_compile=True) if jit else function)(*args)
        copies = [(variable, self.own_copy(variable)) for variable in variables]
        return replicas.call_on_copies(function, args, copies, jit)


class Mirrored(Placement):
    """Several synchronous replicas, each with its own copy of the variables."""

    plans = ("graph", "xla_step", "eager")

    def shard_variable(self, variable: tf.Variable) -> None:
        shape, count = variable.shape.as_list(), self.num_replicas
        shares = [Share.of(shape, replica, count) for replica in self.local_replicas]
        if (share := shares[0]) is None:  # Too small to split, for every replica alike.
            return

        def join(parts: list[tf.Tensor]) -> tf.Tensor:
            return share.joined(self._stack.get_concrete_function(parts)(parts))

        split(variable, [*filter(None, shares)], join)

    @functools.cached_property
    def _stack(self) -> tf.types.experimental.PolymorphicFunction:
        """All-gathers local replicas' tensors on a new axis. An eager gather retraces each call."""
        return graph_function(
            lambda parts: self.gather(self._per_replica([p[None] for p in parts]))
        )


class Tpu(Placement):
    """The placement of a `TPUStrategy`. XLA compiles all that `run` gets, all-reduces included."""

    plans = ("xla_loop", "xla_step", "graph")
    tunable = False
    static_shapes = True
    can_share = False

    def own_copy(self, variable: tf.Variable) -> tf.Variable:
        return variable  # Inside `run`, a TPU variable already is this core's copy.

    def update(self, function: Callable[..., T], *args: Nest, **_: object) -> T:
        return function(*args)

    def all_gather(self, value: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_gather(value, axis=0)


class ParameterServers(Placement):
    """Workers that each run whole steps, on variables that servers hold.

    This process coordinates: it reads the data, hands out the steps, and evaluates by itself.
    """

    plans = ("graph",)
    tunable = False
    can_share = False

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        if strategy.num_replicas_in_sync > 1:
            raise ValueError(
                f"`strategy` has {strategy.num_replicas_in_sync} GPUs on each worker, but a worker "
                "of parameter servers runs a step on one. Start a worker task for each GPU, with "
                "`orbitlite.distribute.get_strategy`, which gives each its own."
            )
        super().__init__(strategy)
        self.scheduler = Scheduler(strategy)
        self.host_devices = 0  # The steps run in other processes.


def join_scheduled(scheduler: Scheduler) -> None:
    """Waits for the steps scheduled on remote workers. Raises their first error, or times out."""
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECS
    while not scheduler.done():  # Its own `join` would wait for ever for lost workers.
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"The workers did not finish their steps in {_JOIN_TIMEOUT_SECS} s. Check that "
                "they are running."
            )
        time.sleep(0.001)


def placement_of(strategy: Strategy | None) -> Placement:
    """Returns the placement for a strategy or a `Sharding`. None means the strategy in scope."""
    if isinstance(strategy, OwnPlacement):
        return strategy.placement
    if strategy is None:
        strategy = tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy):
        return Tpu(strategy)
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return ParameterServers(strategy)
    if isinstance(strategy, tf.distribute.Strategy) and strategy.num_replicas_in_sync == 1:
        return Placement(strategy)
    if isinstance(strategy, tf.distribute.MirroredStrategy) or workers_of(strategy).count > 1:
        devices.check_all_reduce(strategy)
        return Mirrored(strategy)
    raise ValueError(
        f"`strategy` is {strategy!r}, which the engine cannot run on. Use one from "
        "`orbitlite.distribute.get_strategy`."
    )


def _is_on_cpu(strategy: tf.distribute.Strategy) -> bool:
    try:
        names = strategy.extended.worker_devices
    except RuntimeError:  # The default strategy names no device, and takes a GPU if there is one.
        return not tf.config.list_logical_devices("GPU")
    return all(tf.DeviceSpec.from_string(name).device_type == "CPU" for name in names)
