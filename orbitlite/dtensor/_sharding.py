"""A mesh with its rules, and the step that gives a model's variables their values and places."""

import contextlib
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Model, Nest
from orbitlite._compat import models, optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import (
    bytes_of,
    is_seed,
    needs_no_values,
    stored_variable,
    variables_of,
)
from orbitlite._graph import rewriting
from orbitlite._placement.placement import Placement
from orbitlite._placement.workers import OwnPlacement, Workers
from orbitlite._variables import lazy
from orbitlite._variables.paths import named_variables
from orbitlite.dtensor import _function_names, _private, _recurrence, _refusals, _variables
from orbitlite.dtensor._chunk_loop import MeshChunkLoop
from orbitlite.dtensor._first_values import FirstValues, Waiting
from orbitlite.dtensor._layouts import Layouts
from orbitlite.dtensor._mesh import keep_all_reduces_apart
from orbitlite.dtensor._rules import Assignment, Axes, MeshRules, RuleError
from orbitlite.dtensor._variables import ShardedVariable, reads_as_stored, shard, sparing_kernels
from orbitlite.state._private import copies_of

T = TypeVar("T")
_PATHS_SHOWN = 6
# What a count travels as. DTensor compiles an int32 in as a constant, and anew when that changes.
_COUNT = tf.uint32


class Sharding(OwnPlacement):
    """How a model and its batches are split over a mesh. It goes wherever a strategy goes.

    Args:
        mesh: From `create_mesh`, or any other `tf.experimental.dtensor.Mesh`.
        rules: Maps regular expressions, searched in a variable's path, to a mesh axis or None for
            each dimension. The first match wins, and a variable without one is replicated.
        batch_axis: The mesh axis along which batches are split; None for none.
        fsdp: Whether weights without a rule are split along the batch axis too, on their last
            dimension that divides.
        strict: Whether a rule that decides no variable is an error, or only a warning.
    """

    def __init__(
        self,
        mesh: dtensor.Mesh,
        rules: Mapping[str, Sequence[str | None]] | None = None,
        *,
        batch_axis: str | None = "batch",
        fsdp: bool = False,
        strict: bool = False,
    ) -> None:
        if not isinstance(mesh, dtensor.Mesh):
            raise ValueError(
                f"`mesh` is {mesh!r}. Use `orbitlite.dtensor.create_mesh({{'batch': 2}})`, say."
            )
        sizes = {axis: mesh.dim_size(axis) for axis in mesh.dim_names}
        checked = MeshRules(sizes, rules, batch_axis, fsdp)
        keep_all_reduces_apart()
        self.mesh = mesh
        self.batch_axis = batch_axis
        self.placement: Sharded = Sharded(self, checked, strict)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """A lazy scope. A Trainer, an Evaluator and `warm_start` put its variables on the mesh."""

        def marked(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            variable = create(**arguments)
            variable.meant_for = self
            return variable

        with lazy.lazy_init_scope(), tf.variable_creator_scope(marked):
            yield

    def table(self, model: Model) -> str:
        """Returns each variable's path, shape, layout and bytes a device. It allocates nothing."""
        assignments = self.placement.assignments(model)
        rows = [("variable", "shape", "layout", "bytes a device")]
        for one in assignments:
            layout = f"({', '.join(map(str, one.axes))})" if any(one.axes) else "replicated"
            rows.append((one.path, str(one.shape), layout, f"{_bytes_a_device(one):,}"))
        rows.append(("total", "", "", f"{sum(map(_bytes_a_device, assignments)):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in rows
        )


def materialize(model: Model, sharding: Sharding | None = None) -> None:
    """Gives each lazy variable of `model` that has no value its first, one variable at a time.

    Args:
        model: A model or a layer of either Keras, or a `tf.Module`.
        sharding: With it, every variable also moves onto the mesh, whether it is lazy or not. All
            the processes of the mesh must then call this.

    Raises:
        ValueError: If a rule does not fit its variable. No variable has changed then.
    """
    if not isinstance(sharding, Sharding | None):
        raise ValueError(f"`sharding` is {sharding!r}. Use a `Sharding`, or None.")
    if sharding is not None:
        sharding.placement.place(model)
        sharding.placement.settle()
        return
    copies = [copy for v in variables_of(model) for copy in copies_of(stored_variable(v))]
    for copy in sorted(filter(lazy.is_empty, copies), key=lazy.creation_order):
        copy.initialize()


def place_as_meant(model: object) -> None:
    """Moves a model from `Sharding.scope` onto that mesh, unless it is there. It stays lazy."""
    for variable in filter(lazy.is_empty, map(stored_variable, variables_of(model))):
        if sharding := getattr(variable, "meant_for", None):
            sharding.placement.place(model, is_whole=False)
            return


class Sharded(Placement):
    """The placement of a `Sharding`. Every process reads each global batch, and keeps its rows."""

    static_shapes = True
    is_fed_by_host = True
    is_mesh = True

    def __init__(self, sharding: Sharding, rules: MeshRules, strict: bool) -> None:
        self._rules, self._strict = rules, strict
        self._mesh = mesh = sharding.mesh
        local, exchange = mesh.num_local_devices(), functools.partial(_variables.exchange, mesh)
        workers = Workers(min(mesh.local_device_ids()) // local, mesh.size // local, exchange)
        super().__init__(sharding, workers)
        self.first_values = FirstValues(workers)
        self._batch_axis = sharding.batch_axis
        self._layouts = Layouts(mesh, self._batch_axis)
        self.chunk_loop = MeshChunkLoop(self._layouts)
        self._beside: tf.Variable | None = None
        self._layers: MutableMapping[int, Model] = weakref.WeakValueDictionary()
        # Each model, by a name that starts its paths in a checkpoint, and its id.
        self._names: MutableMapping[tuple[str, int], object] = weakref.WeakValueDictionary()
        self.rows_multiple = mesh.dim_size(self._batch_axis) if self._batch_axis else 1
        self.host_devices = local if mesh.device_type() == "CPU" else 0

    # On the host.

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return tf.variable_creator_scope(self._create)

    def colocate_with(self, variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
        return override_attributes(self, _beside=stored_variable(variable))

    def _create(self, _: object, **arguments: Any) -> tf.Variable:
        variable = lazy.LazyInitVariable(**arguments)
        with tf.init_scope():
            like = None
            if self._beside is not None and self._beside.shape == variable.shape:
                like = self._beside.layout
            if like is not None and self.first_values.waiting:
                self._move(variable, like)
                return variable
            value = lazy.value_of(variable)
            layout = dtensor.Layout.replicated(self._mesh, variable.shape.rank)
            if dtensor.is_dtensor(value):
                layout = dtensor.fetch_layout(value)
            elif like is not None:
                layout = like
            shard(variable, value, layout, self)
        return variable

    def shard_variable(self, variable: tf.Variable) -> None:
        """DTensor then updates each share where it is, and gathers the new weight."""
        if (layout := self._shared_layout(variable)) != variable.layout:
            self._move(variable, layout)

    def _shared_layout(self, variable: tf.Variable) -> dtensor.Layout:
        given = [None if a == dtensor.UNSHARDED else a for a in variable.layout.sharding_specs]
        return self._layout_of(self._rules.with_batch_axis(variable.shape.as_list(), tuple(given)))

    def _layout_of(self, axes: Axes) -> dtensor.Layout:
        return dtensor.Layout([axis or dtensor.UNSHARDED for axis in axes], self._mesh)

    def bytes_held(self, variable: tf.Variable) -> int:
        shards = math.prod(map(variable.layout.num_shards, range(variable.shape.rank)))
        return super().bytes_held(variable) // shards

    def adopt(self, parts: Iterable[object] | Mapping[str, object]) -> None:
        if isinstance(parts, Mapping):
            self._names.update(
                {(n, id(part)): part for n, part in parts.items() if _is_model(part)}
            )
        parts = list(parts.values() if isinstance(parts, Mapping) else parts)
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
        """Returns how the rules lay out each variable of some models.

        A model that no Trainer or checkpoint has named yet is called `model`, if it comes alone.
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
        """Moves the variables of these models to where the rules want them, one at a time.

        Without `is_whole`, some rules may be meant for other models.
        """
        assignments, moves = self.assignments(*owners), []
        for assignment in assignments:
            variable, layout = (
                stored_variable(assignment.variable),
                self._layout_of(assignment.axes),
            )
            if not isinstance(variable, ShardedVariable) or variable.layout != layout:
                moves.append((assignment.path, variable, layout))
        if not moves:
            return
        if is_whole and (unused := self._rules.unused(assignments)):
            largest = sorted(assignments, key=_bytes_a_device, reverse=True)[:_PATHS_SHOWN]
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
        self.first_values.check({path for path, _, _ in moves})

    def _move(self, variable: tf.Variable, layout: dtensor.Layout, path: str = "") -> None:
        """Lays a variable out. If it has no value yet, it waits for one, as a restore may come."""
        waiting = self.first_values.waiting.get(id(variable))
        if not is_seed(variable) and (initializer := lazy.initializer_of(variable)):
            waiting = Waiting(lazy.creation_order(variable), path, variable, initializer)
        if waiting:
            shard(variable, _variables.zeros_like(variable, layout), layout, self)
            self.first_values.waiting[id(variable)] = waiting
        else:
            self.first_values.note(path, value := lazy.value_of(variable))
            shard(variable, value, layout, self)

    def settle(self) -> None:
        """Gives each variable that still waits its first value. All processes must call this."""
        self.first_values.compute()
        self.first_values.check()

    def holds(self, variable: tf.Variable) -> bool:
        variable = stored_variable(variable)
        return isinstance(variable, ShardedVariable) and variable.layout.mesh == self._mesh

    def launcher(self, function: Callable[..., Nest], row_axis: int = 0) -> Callable[..., Nest]:
        def on_mesh(*args: Nest) -> Nest:
            return function(*tf.nest.map_structure(_as_it_was, args))

        traced, persistent = graph_function(on_mesh), functools.cache(_refusals.Persistent)

        def sent(leaf: tf.Tensor | None) -> tf.Tensor | None:
            if leaf is None:
                return None
            if leaf.shape.rank == 0 and leaf.dtype == tf.int32:
                leaf = tf.cast(leaf, _COUNT)
            axes = [dtensor.UNSHARDED] * leaf.shape.rank
            if self._batch_axis and leaf.shape.rank > row_axis:
                axes[row_axis] = self._batch_axis
            return _variables.scatter(leaf, dtensor.Layout(axes, self._mesh))

        def received(leaf: tf.Tensor | None) -> tf.Tensor | None:
            return None if leaf is None else tf.constant(_variables.gather(leaf))

        def launch(*args: Nest) -> Nest:
            args = tf.nest.map_structure(sent, args)
            with self.scope():
                concrete = traced.get_concrete_function(*args)
            self.settle()
            with _function_names.renaming_new_loops():
                results = persistent(concrete)(args, list(self._layers.values()))
                return tf.nest.map_structure(received, results)

        return launch

    # Traced.

    def run(self, function: Callable[[T], Nest], inputs: Sequence[T]) -> Nest:
        layouts, layers = self._layouts, list(self._layers.values())
        # A rehearsal builds a model lazily, to be adopted. Under `launcher`, `scope` comes first.
        with (
            lazy.lazy_init_scope(),
            needs_no_values.set_to(True),
            rewriting.scope(layouts=layouts),
            _private.looping_with(functools.partial(_recurrence.rnn, layouts), layers),
            sparing_kernels(layers, self._batch_axis),
        ):
            return function(inputs[0])

    def for_shares(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        """Else DTensor would take the slots' layout for that of the backward pass, and fail."""
        own = dtensor.relayout(tf.identity(gradient), weight.layout)
        return dtensor.relayout(tf.identity(own), self._shared_layout(weight))

    def update(self, function: Callable[..., T], *args: Nest, **_: object) -> T:
        with reads_as_stored.set_to(True):
            return function(*args)


def _as_it_was(leaf: tf.Tensor | None) -> tf.Tensor | None:
    is_count = leaf is not None and leaf.shape.rank == 0 and leaf.dtype == _COUNT
    return tf.cast(leaf, tf.int32) if is_count else leaf


def _is_model(part: object) -> bool:
    """Whether the rules apply to its variables. A tf_keras metric is a layer too."""
    if optimizers.is_optimizer(part) or is_keras(part, "metrics.Metric"):
        return False
    return isinstance(part, tf.Module) or is_keras(part, "layers.Layer")


def _bytes_a_device(assignment: Assignment) -> int:
    return bytes_of(stored_variable(assignment.variable)) // assignment.num_shards
