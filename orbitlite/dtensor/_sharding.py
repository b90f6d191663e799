"""`Sharding`, a mesh with its rules, and `materialize`, which gives lazy variables values."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._base.types import Model
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite._placement.workers import OwnPlacement
from orbitlite._variables import lazy
from orbitlite.dtensor._mesh import keep_all_reduces_apart
from orbitlite.dtensor._placement import MeshPlacement, bytes_a_device
from orbitlite.dtensor._rules import MeshRules
from orbitlite.state._private import copies_of


class Sharding(OwnPlacement):
    """How a model and its batches are split over a mesh. Pass it wherever a strategy goes.

    `Trainer`, `Evaluator`, `predict`, `fit` and `CheckpointManager` put a model on the mesh if it
    is not there yet. A lazy variable's initializer then waits for the first step or read, and
    never runs if a restore comes first. Slots and averages take their variable's layout.

    Args:
        mesh: From `create_mesh`, or any other `tf.experimental.dtensor.Mesh`.
        rules: Maps patterns to a mesh axis or None for each dimension. A pattern is a regular
            expression that is searched for in the names of layers, as in `block/up/kernel`, or a
            path as `orbitlite list` prints it, such as `model/dense_1/kernel`. The first match
            wins, and a variable without one is replicated.
        batch_axis: The mesh axis along which batches are split. With None, each device gets the
            whole batch.
        fsdp: Whether trainable weights without a rule are split along the batch axis too, on their
            last dimension that divides.
        strict: Whether a rule that decides no variable is an error, or only a warning.

    Raises:
        ValueError: If `batch_axis` is no axis of the mesh, or a rule is malformed.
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
        self.placement: MeshPlacement = MeshPlacement(self, mesh, checked, strict)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Context manager: new variables are lazy, for a Trainer or `warm_start` to shard."""

        def marked(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            variable = create(**arguments)
            variable.meant_for = self
            return variable

        with lazy.lazy_init_scope(), tf.variable_creator_scope(marked):
            yield

    def table(self, model: Model) -> str:
        """Tabulates each variable's path, shape, layout and per-device bytes, allocating none."""
        order = {id(stored_variable(v)): index for index, v in enumerate(variables_of(model))}
        assignments = self.placement.assignments(model)
        assignments.sort(key=lambda one: order.get(id(stored_variable(one.variable)), len(order)))
        rows = [("variable", "shape", "layout", "bytes a device")]
        for one in assignments:
            layout = f"({', '.join(map(str, one.axes))})" if any(one.axes) else "replicated"
            rows.append((one.path, str(one.shape), layout, f"{bytes_a_device(one):,}"))
        rows.append(("total", "", "", f"{sum(map(bytes_a_device, assignments)):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in rows
        )


def materialize(model: Model, sharding: Sharding | None = None) -> None:
    """Initializes the empty lazy variables of `model`, one at a time, in order of creation.

    Each process computes a whole variable and keeps its own shards of it. So the largest variable
    must fit on the host, and for one seed the values are those of the unsharded model.

    Args:
        model: A model or a layer of either Keras, or a `tf.Module`.
        sharding: With it, every variable also moves onto the mesh, whether it is lazy or not. All
            the processes of the mesh must then call this.

    Raises:
        ValueError: If a rule has the wrong rank, an unknown axis or a size that does not divide.
            No variable has changed then.
    """
    if not isinstance(sharding, Sharding | None):
        raise ValueError(f"`sharding` is {sharding!r}. Use a `Sharding`, or None.")
    if sharding is not None:
        sharding.placement.place(model)
        sharding.placement.initialize_deferred()
        return
    copies = [copy for v in variables_of(model) for copy in copies_of(stored_variable(v))]
    for copy in sorted(filter(lazy.is_empty, copies), key=lazy.creation_order):
        copy.initialize()


def place_as_meant(model: object) -> None:
    """Shards a model built in `Sharding.scope` onto that mesh, without running its initializers."""
    for variable in filter(lazy.is_empty, map(stored_variable, variables_of(model))):
        if sharding := getattr(variable, "meant_for", None):
            sharding.placement.place(model, is_whole=False)
            return
