"""Models larger than one device: lazy variables, and sharding on TensorFlow's DTensor.

Names load on first use, so that a config's rules can be checked without waiting for TensorFlow.
"""

from typing import TYPE_CHECKING

from orbitlite._base.imports import on_first_use as _on_first_use

if TYPE_CHECKING:
    from orbitlite._variables.lazy import (
        LazyInitVariable,
        disable_init_variable_creator,
        lazy_init_scope,
    )
    from orbitlite.dtensor._mesh import create_mesh
    from orbitlite.dtensor._sharding import Sharding, materialize
    from orbitlite.dtensor._variables import gathered

__all__ = [
    "LazyInitVariable",
    "Sharding",
    "create_mesh",
    "disable_init_variable_creator",
    "gathered",
    "lazy_init_scope",
    "materialize",
]

__getattr__, __dir__ = _on_first_use(
    __name__,
    {
        "_variables.lazy": "LazyInitVariable disable_init_variable_creator lazy_init_scope",
        "dtensor._mesh": "create_mesh",
        "dtensor._sharding": "Sharding materialize",
        "dtensor._variables": "gathered",
    },
)
