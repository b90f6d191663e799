"""Strategies, clusters and agreement between workers.

Names load on first use, so that a config can be checked without waiting for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orbitlite.distribute.strategies import get_strategy
    from orbitlite.distribute.workers import is_chief

__all__ = ["get_strategy", "is_chief"]

_HOMES = {"get_strategy": "strategies", "is_chief": "workers"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
