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
        self.placement: MeshPlacement = MeshPlacement(self, mesh, checked, strict)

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
            rows.append((one.path, str(one.shape), layout, f"{bytes_a_device(one):,}"))
        rows.append(("total", "", "", f"{sum(map(bytes_a_device, assignments)):,}"))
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
