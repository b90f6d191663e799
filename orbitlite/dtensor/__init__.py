"""Models larger than one device: lazy variables, and sharding on TensorFlow's DTensor.

Names load on first use, so that a config's rules can be checked without waiting for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orbitlite.dtensor.lazy import (
        LazyInitVariable,
        disable_init_variable_creator,
        lazy_init_scope,
    )
    from orbitlite.dtensor.mesh import create_mesh
    from orbitlite.dtensor.sharding import Sharding, materialize
    from orbitlite.dtensor.variables import gathered

__all__ = [
    "LazyInitVariable",
    "Sharding",
    "create_mesh",
    "disable_init_variable_creator",
    "gathered",
    "lazy_init_scope",
    "materialize",
]

_HOMES = {
    "LazyInitVariable": "lazy",
    "Sharding": "sharding",
    "create_mesh": "mesh",
    "disable_init_variable_creator": "lazy",
    "gathered": "variables",
    "lazy_init_scope": "lazy",
    "materialize": "sharding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
