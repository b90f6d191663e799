"""Says what a run would need, without joining a cluster, filling a weight or writing a file."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.runtime import resident_bytes
from orbitlite._compat import optimizers
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import (
    bytes_of,
    parts_of,
    stored_variable,
    tracing_only,
    variables_of,
)
from orbitlite._engine.objective.metrics import is_metric
from orbitlite._engine.trainer import Trainer
from orbitlite._placement import devices
from orbitlite._placement.placement import OnStrategy
from orbitlite._placement.workers import OwnPlacement
from orbitlite._variables import lazy, table
from orbitlite._variables.paths import named_variables
from orbitlite._variables.split import Share
from orbitlite.cli import _modes
from orbitlite.cli._config import Config, RuntimeConfig
from orbitlite.cli._errors import UsageError
from orbitlite.cli._registry import Experiment
from orbitlite.cli._resolve import to_yaml
from orbitlite.distribute import _strategies
from orbitlite.dtensor._rules import Assignment, MeshRules

# Libraries read their counters, rates and seeds while they build, so those do get values.
_FEW_ELEMENTS = 4


def dry_run(experiment: Experiment, config: Config) -> None:
    """Prints the config, the devices, the parameter count, the plan and the memory it needs."""
    print(to_yaml(config))
    with _as_usage_error():
        site = _site(config.runtime)
    with contextlib.suppress(RuntimeError):  # Or building would take the memory of each GPU.
        tf.config.set_visible_devices([], "GPU")
    _modes.set_precision(config.runtime.mixed_precision_dtype)

    trainer = _built(experiment, config, nowhere := _Nowhere())
    parts = parts_of(trainer).items()
    models = {n: p for n, p in parts if not (is_metric(p) or optimizers.is_optimizer(p))}
    with _as_usage_error():
        weights = _layouts(models, config.runtime)
    trained = {
        id(stored_variable(v))
        for m in models.values()
        for v in variables_of(m, trainable_only=True)
    }
    counts = {key: math.prod(layout.shape) for key, layout in weights.items()}
    trainable = sum(count for key, count in counts.items() if key in trained)
    print(f"Parameters: {sum(counts.values()):,}, of which {trainable:,} are trainable")
    entries = trainer.checkpointed_variables().entries()
    nowhere.stand_for(
        site, {id(stored_variable(e.variable)): _held(e, weights, site, config) for e in entries}
    )
    with _as_usage_error():
        memory = trainer.describe_memory()
    print(f"Plan: {_plan(trainer, config)}\n\n{memory}")


class _Site(NamedTuple):
    """The devices of the real run: how many share a batch, and how many the host's memory."""

    replicas: int
    host_devices: int


class _Nowhere(OnStrategy, OwnPlacement):
    """Takes the strategy's place. It is one device, on which weights and slots stay empty."""

    def __init__(self) -> None:
        super().__init__(tf.distribute.get_strategy())
        self.placement = self
        self._is_slot = False

    def stand_for(self, site: _Site, sizes: Mapping[int, int]) -> None:
        """Answers for memory as the site would, where a device has `sizes` of each variable."""
        self.rows_multiple, self.host_devices, self._sizes = site.replicas, site.host_devices, sizes

    def bytes_held(self, variable: tf.Variable) -> int:
        return self._sizes[id(variable)]

    def bytes_in_use(self, stored: int) -> int:
        return resident_bytes() + self.host_devices * stored if self.host_devices else stored

    def __getattr__(self, name: str) -> object:
        return getattr(self.strategy, name)

    @contextlib.contextmanager
    def colocate_with(self, variable: tf.Variable) -> Iterator[None]:
        # tf_keras computes a slot's zeros before it asks for the variable. Here it only traces.
        with patched(self, _is_slot=True), tracing_only():
            yield

    def create(self, _: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        """A variable creator."""
        if tf.is_symbolic_tensor(value := arguments["initial_value"]):
            arguments |= {"shape": value.shape, "dtype": value.dtype}
            arguments["initial_value"] = lambda: tf.zeros(value.shape, value.dtype)
        variable = lazy.LazyInitVariable(**arguments)
        if not self._is_slot and (variable.shape.num_elements() or 0) <= _FEW_ELEMENTS:
            variable.initialize()
        return variable


def _built(experiment: Experiment, config: Config, nowhere: _Nowhere) -> Trainer:
    try:
        with tf.variable_creator_scope(nowhere.create):
            trainer, _ = experiment.build(config, nowhere)
            trainer.build()
    except tf.errors.FailedPreconditionError as error:
        raise UsageError(
            "A dry run gives weights no values, but the experiment reads one while it builds. Give "
            "the model an `Input`, or leave building it to the Trainer, in place of calling it."
        ) from error
    return trainer


def _plan(trainer: Trainer, config: Config) -> str:
    strategy = config.runtime.distribution_strategy
    if config.runtime.mesh is not None:
        return "graph, the only one there."
    if strategy == "parameter_server":
        return "graph, the only one there. The update is Keras's own."
    if config.trainer.plan == "auto" and (strategy == "tpu" or config.runtime.tpu):
        return "xla_loop, the usual one on a TPU."
    return trainer.describe_plan(config.trainer.train_steps)


def _site(runtime: RuntimeConfig) -> _Site:
    """Prints the devices too."""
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
        return _Site(mesh.get(runtime.batch_axis or "", 1), 0 if kinds["GPU"] else count // workers)
    name, local = runtime.distribution_strategy, devices.prepare_devices(runtime)
    name = _strategies.choose(runtime, cluster, local) if name == "auto" else name
    if name == "tpu":
        print("Devices: a TPU (not contacted, so counted as one core), with the strategy tpu")
        return _Site(1, 0)
    used = local[:1] if name in ("off", "one_device") else local
    names = ", ".join(device.removeprefix("/device:") for device in used)
    print(f"Devices: {names}, with the strategy {name}")
    replicas = len(used) * (workers if name == "multi_worker_mirrored" else 1)
    return _Site(replicas, len(used) if "CPU" in used[0] else 0)


def _layouts(models: Mapping[str, object], runtime: RuntimeConfig) -> dict[int, Assignment]:
    """Returns the layout of each weight, by its id. Seeds and counters are no weights."""
    rules = _rules(runtime)
    assignments = rules.assign(named_variables(models.items()))
    if unused := rules.unused(assignments):
        raise ValueError(
            f"No variable is decided by the `sharding_rules` {', '.join(map(repr, unused))}: they "
            "match nothing, or an earlier rule wins."
        )
    pairs = ((stored_variable(one.variable), one) for one in assignments)
    return {id(variable): one for variable, one in pairs if not variable.dtype.is_integer}


def _held(
    entry: table.VariableInfo,
    weights: dict[int, Assignment],
    site: _Site,
    config: Config,
) -> int:
    """Returns a variable's bytes on a device. One with its weight's shape is split as that is."""
    variable, weight = (stored_variable(each.variable) for each in (entry, entry.owner or entry))
    size = bytes_of(variable)
    if not size or variable.shape != weight.shape or id(weight) not in weights:
        return size
    layout, rules = weights[id(weight)], _rules(config.runtime)
    if not (config.trainer.shard_optimizer and entry.owner):
        return size // layout.num_shards
    if config.runtime.mesh is not None:
        return size // rules.num_shards(rules.with_batch_axis(layout.shape, layout.axes))
    share = Share.of(layout.shape, 0, site.replicas)
    return size * share.size // share.length if share else size


def _rules(runtime: RuntimeConfig) -> MeshRules:
    batch_axis = runtime.batch_axis if runtime.mesh else None
    return MeshRules(runtime.mesh or {}, runtime.sharding_rules, batch_axis, runtime.fsdp)


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error
