"""Puts variables and batches on a mesh, and runs steps there."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from absl import logging
from tensorflow.experimental import dtensor

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Model, Nest, Strategy
from orbitlite._compat import models, optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite._graph import rewriting
from orbitlite._placement.placement import Placement
from orbitlite._placement.workers import Workers
from orbitlite._variables import lazy
from orbitlite._variables.paths import named_variables
from orbitlite._variables.queries import bytes_of, is_seed
from orbitlite.dtensor import _loops, _private, _refusals, _variables
from orbitlite.dtensor._layouts import TensorLayouts, exchange, gather, packed, regions_of, scatter
from orbitlite.dtensor._rules import Assignment, MeshRules, RuleError
from orbitlite.dtensor._variables import DeferredVariable, MeshVariable, shard

T = TypeVar("T")
_PATHS_SHOWN = 6
# Counts are sent as this dtype: DTensor compiles an int32 in, and anew whenever it changes.
_COUNT = tf.uint32
_MANY_SHAPES = 16
_COMPILES_OFTEN = (
    "Batches have come in over %d shapes, and DTensor compiles the step for each. To save that "
    "time and memory, use a few batch sizes and sequence lengths."
)


class MeshPlacement(Placement):
    """The placement of a `Sharding`: one replica that spans the mesh, with no strategy in scope.

    Every process reads each global batch, and keeps its rows.
    """

    plans = ("graph",)
    tunable = False
    static_shapes = True
    pads = False  # Except in the trace for padded batches.
    is_mesh = True

    def __init__(self, owner: Strategy, mesh: dtensor.Mesh, rules: MeshRules, strict: bool) -> None:
        self.strategy, self._mesh, self._rules, self._strict = owner, mesh, rules, strict
        local = mesh.num_local_devices()
        index, count = min(mesh.local_device_ids()) // local, mesh.size // local
        self.workers = Workers(index, count, functools.partial(exchange, mesh))
        self.initializers = _variables.DeferredInitializers(self.workers)
        _refusals.run_own_ops_unsplit()
        self._batch_axis = rules.batch_axis
        self._layouts = TensorLayouts(mesh, self._batch_axis)
        self.chunk_loop = _loops.MeshChunkLoop(self._layouts)
        self._colocated_with: tf.Variable | None = None
        self._layers: MutableMapping[int, Model] = weakref.WeakValueDictionary()
        # Each model, keyed by the name that starts its paths in a checkpoint and by its id.
        self._names = weakref.WeakValueDictionary[tuple[str, int], object]()
        self.rows_multiple = mesh.dim_size(self._batch_axis) if self._batch_axis else 1
        self.host_devices = local if mesh.device_type() == "CPU" else 0

    # On the host.

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return tf.variable_creator_scope(self._create)

    def colocate_with(self, variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
        return override_attributes(self, _colocated_with=stored_variable(variable))

    def _create(self, _: object, **arguments: Any) -> tf.Variable:
        variable = lazy.LazyInitVariable(**arguments)
        with tf.init_scope():
            layout = dtensor.Layout.replicated(self._mesh, variable.shape.rank)
            if self._colocated_with is not None and self._colocated_with.shape == variable.shape:
                layout = self._colocated_with.layout
                if self.initializers.deferred:
                    self._move(variable, layout)
                    return variable
            if dtensor.is_dtensor(value := lazy.value_of(variable)):
                layout = dtensor.fetch_layout(value)
            shard(variable, value, layout, self)
        return variable

    def shard_variable(self, variable: tf.Variable) -> None:
        """Shards an optimizer slot over the batch axis. DTensor all-gathers the updated weight."""
        if (layout := self._slot_layout(variable)) != variable.layout:
            self._move(variable, layout)

    def _slot_layout(self, variable: tf.Variable) -> dtensor.Layout:
        given = [None if a == dtensor.UNSHARDED else a for a in variable.layout.sharding_specs]
        return self._layout_of(self._rules.with_batch_axis(variable.shape.as_list(), tuple(given)))

    def _layout_of(self, axes: Iterable[str | None]) -> dtensor.Layout:
        return dtensor.Layout([axis or dtensor.UNSHARDED for axis in axes], self._mesh)

    def adopt(self, parts: Iterable[object] | Mapping[str, object]) -> None:
        if isinstance(parts, Mapping):
            self._names |= {(name, id(p)): p for name, p in parts.items() if _is_model(p)}
            parts = parts.values()
        parts = list(parts)
        self.place(*filter(_is_model, parts))
        self._layers.update({id(layer): layer for layer in models.all_layers(*parts)})
        for part in itertools.filterfalse(_is_model, parts):
            variables = map(stored_variable, variables_of(part))
            for variable in itertools.filterfalse(self.holds, variables):
                if optimizers.is_optimizer(part) and variable.shape.rank:
                    raise ValueError(
                        f"The optimizer {type(part).__name__} already has slots, such as "
                        f"{variable.name!r}, that are not on this mesh. Pass one that is not "
                        "built, and carry its state over in a checkpoint."
                    )
                layout = dtensor.Layout.replicated(self._mesh, variable.shape.rank)
                shard(variable, lazy.value_of(variable), layout, self)

    def assignments(self, *owners: object) -> list[Assignment]:
        """Returns the mesh axes that the sharding rules give each variable of the models `owners`.

        For matching, a lone model that no Trainer or checkpoint has named yet is called `model`.
        """
        default = ["model" if len(owners) == 1 else "unnamed"]
        variables = named_variables(
            (name, owner)
            for owner in owners
            for name in [n for (n, _), o in self._names.items() if o is owner] or default
        )
        for named in variables:
            if isinstance(stored_variable(named.value), tf.distribute.DistributedValues):
                raise ValueError(
                    f"The variable {named.live_paths[0]!r} belongs to a strategy, so it cannot go "
                    "on a mesh. Build the model outside any `tf.distribute` scope."
                )
        return self._rules.assign(variables)

    def place(self, *owners: object, is_whole: bool = True) -> None:
        """Shards these models' variables by the rules. If `is_whole`, reports unused rules."""
        assignments, moves = self.assignments(*owners), []
        for assignment in assignments:
            variable = stored_variable(assignment.variable)
            layout = self._layout_of(assignment.axes)
            if not isinstance(variable, MeshVariable) or variable.layout != layout:
                moves.append((assignment.path, variable, layout))
        if not moves:
            return
        if is_whole and (unused := self._rules.unused(assignments)):
            largest = sorted(assignments, key=bytes_a_device, reverse=True)[:_PATHS_SHOWN]
            message = (
                f"No variable is decided by the rules {', '.join(map(repr, unused))}: they match "
                "nothing, or an earlier rule wins. The largest variables have the paths "
                f"{', '.join(assignment.path for assignment in largest)}."
            )
            if self._strict:
                raise RuleError(message)
            warnings.warn(message, stacklevel=3)
        models.unfuse_normalization(*owners)  # DTensor lacks the fused op.
        for path, variable, layout in sorted(moves, key=lambda move: lazy.creation_order(move[1])):
            self._move(variable, layout, path)
        self.initializers.compare_checksums({id(variable) for _, variable, _ in moves})

    def _move(self, variable: tf.Variable, layout: dtensor.Layout, path: str = "") -> None:
        """Shards a variable. A lazy one's initializer is deferred, as a restore may come first."""
        deferred = self.initializers.deferred.get(id(variable))
        if not is_seed(variable) and (initializer := lazy.initializer_of(variable)):
            deferred = DeferredVariable(lazy.creation_order(variable), path, variable, initializer)
        if deferred:
            # Zeros for now, shard by shard, since the whole array may not fit.
            shapes = ([*map(len, r)] or variable.shape for r in regions_of(layout, variable.shape))
            zeros = packed([tf.zeros(shape, variable.dtype) for shape in shapes], layout)
            shard(variable, zeros, layout, self)
            self.initializers.deferred[id(variable)] = deferred
        else:
            self.initializers.record_checksum(variable, path, value := lazy.value_of(variable))
            shard(variable, value, layout, self)

    def initialize_deferred(self) -> None:
        """Runs the pending initializers of lazy variables. All processes must call this."""
        self.initializers.run()
        self.initializers.compare_checksums()

    def holds(self, variable: tf.Variable) -> bool:
        variable = stored_variable(variable)
        return isinstance(variable, MeshVariable) and variable.layout.mesh == self._mesh

    def call_alone(self, function: Callable[[], T], summed: Sequence[tf.Variable]) -> T:
        """Calls `function` on plain tensors, gathering each weight only while it is in use."""
        self.initialize_deferred()
        reading = _private.reading_through_python(MeshVariable)
        with self.scope(), _variables.reads_plain.set_to(True), reading:
            return function()

    def launcher(self, function: Callable[..., Nest], row_axis: int = 0) -> Callable[..., Nest]:
        def on_mesh(*args: Nest) -> Nest:
            return function(*_map_tensors(lambda leaf: _recast(leaf, _COUNT, tf.int32), args))

        traced = graph_function(on_mesh)

        def sent(leaf: tf.Tensor) -> tf.Tensor:
            layout = self._layouts.row_layout(leaf.shape, row_axis)
            return scatter(_recast(leaf, tf.int32, _COUNT), layout)

        @functools.cache
        def retrying(concrete: tf.types.experimental.ConcreteFunction) -> Callable[..., Nest]:
            if retrying.cache_info().currsize == _MANY_SHAPES:
                logging.warning(_COMPILES_OFTEN, _MANY_SHAPES)
            return _refusals.RetryingFunction(concrete)

        def launch(*args: Nest) -> Nest:
            args = _map_tensors(sent, args)
            with self.scope():
                concrete = traced.get_concrete_function(*args)
            self.initialize_deferred()
            with _private.renaming_new_loops():
                results = retrying(concrete)(args, list(self._layers.values()))
                return _map_tensors(lambda leaf: tf.constant(gather(leaf)), results)

        return launch

    # Traced.

    def run(self, function: Callable[[T], Nest], inputs: Sequence[T]) -> Nest:
        layouts, layers = self._layouts, list(self._layers.values())

        def pinned(leaf: Nest) -> Nest:  # Or DTensor would split labels as it splits the outputs.
            is_matrix = tf.is_symbolic_tensor(leaf) and (leaf.shape.rank or 0) > 1
            return layouts.by_rows(leaf) if is_matrix else leaf

        # A first trace builds a model lazily, for `adopt`. Under `launcher`, `scope` comes first.
        with (
            lazy.lazy_init_scope(),
            lazy.needs_no_values.set_to(True),
            rewriting.scope(layouts=layouts),
            _private.looping_with(functools.partial(_loops.rnn, layouts), layers),
            _variables.sparing_kernels(layers, self._batch_axis),
        ):
            return function(tf.nest.map_structure(pinned, inputs[0]))

    def for_shares(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        """Shards a gradient like `weight`'s slots, via `weight`'s own layout, or backprop fails."""
        own = dtensor.relayout(tf.identity(gradient), weight.layout)
        return dtensor.relayout(tf.identity(own), self._slot_layout(weight))

    def update(self, function: Callable[..., T], *args: Nest, **_: object) -> T:
        with _variables.reads_as_stored.set_to(True), _private.dividing_slices_statically():
            return function(*args)


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def _recast(leaf: tf.Tensor, old: tf.DType, new: tf.DType) -> tf.Tensor:
    return tf.cast(leaf, new) if leaf.shape.rank == 0 and leaf.dtype == old else leaf


def _is_model(part: object) -> bool:
    """Whether sharding rules apply: to layers and modules, but not to optimizers or metrics."""
    if optimizers.is_optimizer(part) or is_keras(part, "metrics.Metric"):
        return False
    return isinstance(part, tf.Module) or is_keras(part, "layers.Layer")


def bytes_a_device(assignment: Assignment) -> int:
    return bytes_of(stored_variable(assignment.variable)) // assignment.num_shards
