"""Turns the tensors that a step has recorded into NumPy arrays, sends them, and joins them."""

import base64
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json, Nest
from orbitlite._engine.objective.metrics import widened
from orbitlite._engine.over_all_examples.recording import Rows


def real_rows(name: str, rows: Rows) -> list[np.ndarray | None]:
    """Returns the flattened arguments of the metric `name`, without padding or masked positions."""
    is_real, mask = rows.is_real.numpy(), None if rows.mask is None else rows.mask.numpy()

    def unpadded(array: np.ndarray) -> np.ndarray:
        if is_real.all():
            return array
        if array.shape[:1] != is_real.shape:
            raise ValueError(
                f"The metric {name!r} got an array of shape {array.shape} for a batch that is "
                f"padded to {len(is_real)} rows. Give it one row for each example."
            )
        return array[is_real]

    def converted(leaf: Nest) -> np.ndarray:
        array = np.atleast_1d(widened(leaf).numpy())
        if mask is None or array.shape[: mask.ndim] != mask.shape:
            return unpadded(array)
        array, shown = unpadded(array), unpadded(mask).astype(bool)
        return (
            array[shown] if mask.ndim == 1 else _objects(map(np.ndarray.__getitem__, array, shown))
        )

    return [None if leaf is None else converted(leaf) for leaf in tf.nest.flatten(rows.arguments)]


def joined(parts: Sequence[Nest]) -> np.ndarray | None:
    """Concatenates arrays, or Nones. Rows that differ in shape give an array of objects."""
    if parts[0] is None:
        return None
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return _objects(row for part in parts for row in part)


def to_json(value: np.ndarray | bytes | None) -> Json:
    """Encodes an array of numbers, strings or arrays for another worker, with no pickle."""
    if not isinstance(value, np.ndarray):
        return None if value is None else base64.b64encode(value).decode()
    data = [*map(to_json, value.flat)] if value.dtype == object else to_json(value.tobytes())
    return [value.dtype.str, value.shape, data]


def from_json(value: Json) -> Nest:
    if not isinstance(value, list):
        return None if value is None else base64.b64decode(value)
    dtype, shape, data = value
    if isinstance(data, list):
        return _objects(map(from_json, data)).reshape(shape)
    return np.frombuffer(bytearray(from_json(data)), dtype).reshape(shape)


def _objects(items: Iterable[object]) -> np.ndarray:
    return np.fromiter(items, object)  # `np.array` would stack items of one shape.
