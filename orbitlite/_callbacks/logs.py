"""Converts the output of a loop to the `logs` that Keras callbacks expect."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.runner import Output
from orbitlite.utils import get_value


def as_logs(output: Mapping[str, Nest]) -> Output:
    """Returns a copy of `output` with Python numbers for scalars, and NumPy arrays for the rest."""

    def convert(value: object) -> object:
        value = get_value(value)
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            return value.item()
        return value

    return tf.nest.map_structure(convert, dict(output))


def unnested(logs: Mapping[str, Nest]) -> dict[str, Nest]:
    """Flattens `logs` as Keras 3 does: `{"a": {"b": 1}}` becomes `{"b": 1}`."""
    parts = (unnested(v) if isinstance(v, Mapping) else {name: v} for name, v in logs.items())
    return {name: value for part in parts for name, value in part.items()}
