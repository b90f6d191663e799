"""Strategies, clusters and agreement between workers.

Names load on first use, so that a config can be checked without waiting for TensorFlow.
"""

from typing import TYPE_CHECKING

from orbitlite._base.imports import on_first_use as _on_first_use

if TYPE_CHECKING:
    from orbitlite._placement.gathering import all_gather
    from orbitlite._placement.workers import is_chief
    from orbitlite.distribute._strategies import get_strategy

__all__ = ["all_gather", "get_strategy", "is_chief"]

__getattr__, __dir__ = _on_first_use(
    __name__,
    {
        "distribute._strategies": "get_strategy",
        "_placement.workers": "is_chief",
        "_placement.gathering": "all_gather",
    },
)
