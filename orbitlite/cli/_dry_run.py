"""`--dry_run`: prints what a run would need, without joining a cluster or allocating weights."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import resident_bytes
from orbitlite._compat import optimizers, patches
from orbitlite._compat.variables import parts_of, stored_variable, variables_of
from orbitlite._engine.objective.metrics import is_metric
from orbitlite._engine.trainer import Trainer
from orbitlite._placement import devices
from orbitlite._placement.placement import Placement
from orbitlite._placement.workers import OwnPlacement
from orbitlite._variables import lazy, paths, queries, split, table
from orbitlite.cli import _modes, _resolve
from orbitlite.cli._config import Config, RuntimeConfig
from orbitlite.cli._errors import UsageError, as_usage_error
from orbitlite.cli._registry import Experiment
from orbitlite.distribute import _strategies
from orbitlite.dtensor._rules import MeshRules

# Libraries read their counters, rates and seeds while they build, so those do get values.
_FEW_ELEMENTS = 4


def dry_run(experiment: Experiment, config: Config) -> None:
    """Prints the config, the devices, the parameter count, the plan and the memory it needs."""
    print(_resolve.to_yaml(config))
    runtime = config.runtime
    with as_usage_error(ValueError):
        replicas, host_devices = _count_devices(runtime)
    with contextlib.suppress(RuntimeError):  # Or building would take the memory of each GPU.
        tf.config.set_visible_devices([], "GPU")
    _modes.set_precision(runtime.mixed_precision_dtype)

    placement = _DryRunPlacement()
    try:
        with tf.variable_creator_scope(placement.create):
            trainer, _ = experiment.build(config, placement)
            trainer.build()
    except tf.errors.FailedPreconditionError as error:
        raise UsageError(
            "A dry run gives weights no values, but the experiment reads one while it builds. Give "
            "the model an `Input`, or leave building it to the Trainer, in place of calling it."
        ) from error
    parts = parts_of(trainer).items()
    models = {n: p for n, p in parts if not (is_metric(p) or optimizers.is_optimizer(p))}
    with as_usage_error(ValueError):
        batch_axis = runtime.batch_axis if runtime.mesh else None
        rules = MeshRules(runtime.mesh or {}, runtime.sharding_rules, batch_axis, runtime.fsdp)
        assignments = rules.assign(paths.named_variables(models.items()))
    if unused := rules.unused(assignments):
        raise UsageError(
            f"No variable is decided by the `sharding_rules` {', '.join(map(repr, unused))}: they "
            "match nothing, or an earlier rule wins."
        )
    pairs = ((stored_variable(one.variable), one) for one in assignments)
    weights = {id(v): one for v, one in pairs if not v.dtype.is_integer}  # No seeds or counters.
    trainable = [v for model in models.values() for v in variables_of(model, trainable_only=True)]
    trained = {id(stored_variable(variable)) for variable in trainable}
    sizes = {key: math.prod(layout.shape) for key, layout in weights.items()}
    num_trained = sum(size for key, size in sizes.items() if key in trained)
    print(f"Parameters: {sum(sizes.values()):,}, of which {num_trained:,} are trainable")

    def bytes_per_device(variable: tf.Variable, owner: table.VariableInfo | None) -> int:
        """Returns `variable`'s bytes on one device. For a slot, `owner` is the slot's weight."""
        weight = stored_variable(owner.variable) if owner else variable
        size = queries.bytes_of(variable)
        if not size or variable.shape != weight.shape or id(weight) not in weights:
            return size
        layout = weights[id(weight)]
        if not (config.trainer.shard_optimizer and owner):  # Else a slot is split further.
            return size // layout.num_shards
        if runtime.mesh is not None:
            return size // rules.num_shards(rules.with_batch_axis(layout.shape, layout.axes))
        share = split.Share.of(layout.shape, 0, replicas)
        return size * share.size // share.length if share else size

    placement.rows_multiple, placement.host_devices = replicas, host_devices
    for info in trainer.checkpointed_variables().entries():
        variable = stored_variable(info.variable)
        placement.bytes_by_id[id(variable)] = bytes_per_device(variable, info.owner)
    with as_usage_error(ValueError):
        memory = trainer.describe_memory()
    print(f"Plan: {_plan(trainer, config)}\n\n{memory}")


class _DryRunPlacement(Placement, OwnPlacement):
    """The strategy and placement of a dry run: one device, whose variables get no memory."""

    def __init__(self) -> None:
        super().__init__(tf.distribute.get_strategy())
        self.placement = self
        self.bytes_by_id: dict[int, int] = {}  # What a device of the real run would hold.
        self._is_slot = False

    def bytes_held(self, variable: tf.Variable) -> int:
        return self.bytes_by_id[id(variable)]

    def bytes_in_use(self, stored: int) -> int:
        return resident_bytes() + self.host_devices * stored if self.host_devices else stored

    def __getattr__(self, name: str) -> object:
        return getattr(self.strategy, name)

    @contextlib.contextmanager
    def colocate_with(self, variable: tf.Variable) -> Iterator[None]:
        # tf_keras computes a slot's zeros before it asks for the variable. Here it only traces.
        with patches.patched(self, _is_slot=True), lazy.tracing_only():
            yield

    def create(self, _: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        """A variable creator that leaves all slots, and all but tiny weights, uninitialized."""
        if tf.is_symbolic_tensor(value := arguments["initial_value"]):
            arguments |= {"shape": value.shape, "dtype": value.dtype}
            arguments["initial_value"] = lambda: tf.zeros(value.shape, value.dtype)
        variable = lazy.LazyInitVariable(**arguments)
        if not self._is_slot and (variable.shape.num_elements() or 0) <= _FEW_ELEMENTS:
            variable.initialize()
        return variable


def _plan(trainer: Trainer, config: Config) -> str:
    strategy = config.runtime.distribution_strategy
    if config.runtime.mesh is not None:
        return "graph, the only one there."
    if strategy == "parameter_server":
        return "graph, the only one there. The update is Keras's own."
    if config.trainer.plan == "auto" and (strategy == "tpu" or config.runtime.tpu):
        return "xla_loop, the usual one on a TPU."
    return trainer.describe_plan(config.trainer.train_steps)


def _count_devices(runtime: RuntimeConfig) -> tuple[int, int]:
    """Prints the devices. Returns the replica count, and how many local devices use host RAM."""
    kinds = collections.Counter(device.device_type for device in tf.config.list_physical_devices())
    print(f"This machine: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}")
    workers = 1
    if cluster := _strategies.find_cluster():
        jobs = ", ".join(f"{len(tasks)} {job}" for job, tasks in cluster.jobs.items())
        print(f"Cluster: {jobs} (not contacted)")
        workers = len(cluster.addresses)
    if (mesh := runtime.mesh) is not None:
        axes, count = ", ".join(f"{a}={size}" for a, size in mesh.items()), math.prod(mesh.values())
        print(f"Devices: a mesh of {count} ({axes})")
        return mesh.get(runtime.batch_axis or "", 1), 0 if kinds["GPU"] else count // workers
    name, local = runtime.distribution_strategy, devices.prepare_devices(runtime)
    name = _strategies.choose(runtime, cluster, local) if name == "auto" else name
    if name == "tpu":
        print("Devices: a TPU (not contacted, so counted as one core), with the strategy tpu")
        return 1, 0
    used = local[:1] if name in ("off", "one_device") else local
    names = ", ".join(device.removeprefix("/device:") for device in used)
    print(f"Devices: {names}, with the strategy {name}")
    replicas = len(used) * (workers if name == "multi_worker_mirrored" else 1)
    return replicas, len(used) if "CPU" in used[0] else 0
