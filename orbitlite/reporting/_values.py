"""Converts the output of a loop to plain Python values, for reporters."""

from collections.abc import Mapping

import numpy as np

from orbitlite._base.types import Json, Nest


def flatten(output: Mapping[str, Nest], prefix: str = "") -> dict[str, Json]:
    """Joins nested names with "/", and turns NumPy values into numbers, strings and lists."""
    flat = {}
    for name, value in output.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}/"))
        else:
            flat[f"{prefix}{name}"] = _plain(value)
    return flat


def readings(diagnostics: Mapping[str, float]) -> dict[str, float]:
    """Returns the diagnostics that are neither rates nor times, such as the gradient norm."""
    return {
        name: value
        for name, value in diagnostics.items()
        if not name.endswith("_per_second") and not name.startswith("seconds/")
    }


def _plain(value: object) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, int | float | str) else str(value)
