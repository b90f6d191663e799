"""What a Keras weights file holds beside a model's variables, and `load_weights` insists on.

These extras are the state of tf_keras's metrics, the weights of a `tf_idf` lookup, and whatever a
layer's own `save_own_variables` writes.
"""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from orbitlite._base.types import Json
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite.checkpoint._errors import Damaged
from orbitlite.checkpoint._weights import keras_layout
from orbitlite.dtensor._variables import gathered

# The arrays of each HDF5 group by their keys, or None for a group whose arrays are not known.
Extras = dict[str, dict[str, np.ndarray] | None]


def listed_ids(model: Any) -> set[int]:
    """Returns the id of each variable that a checkpoint of the model holds."""
    return {id(stored_variable(variable)) for variable in variables_of(model)}


def of_model(model: Any, groups: keras_layout.Groups) -> Extras:
    """Returns the extras of a live model, calling `save_own_variables` if needed. A collective."""
    return {
        group: _saved_by(layer) if (known := _constants_of(layer)) is None else known
        for group, layer in _with_extras(model, groups)
    }


def to_json(model: Any, groups: keras_layout.Groups) -> dict[str, Json]:
    """Returns the extras for a manifest. It runs none of the layers' own saving code."""
    found: dict[str, Any] = {g: _constants_of(layer) for g, layer in _with_extras(model, groups)}
    return {
        group: arrays and {key: _encoded(array) for key, array in arrays.items()}
        for group, arrays in found.items()
    }


def from_json(record: Mapping[str, Json], checkpoint: str) -> Extras:
    """Parses what `to_json` stored in a manifest, or raises Damaged."""
    try:
        return {
            group: arrays and {key: _decoded(**fields) for key, fields in arrays.items()}
            for group, arrays in record.items()
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise Damaged(f"{checkpoint} is damaged: `keras_extras` cannot be read: {error}.") from None


def _with_extras(model: Any, groups: keras_layout.Groups) -> keras_layout.Groups:
    listed = listed_ids(model)
    return [(group, layer) for group, layer in groups if keras_layout.saves_itself(layer, listed)]


def _constants_of(layer: Any) -> dict[str, np.ndarray] | None:
    """Returns a layer's fixed extras. A metric's are zeros, with no rows on an axis that grows."""
    if not keras_layout.is_metric(layer):
        return keras_layout.constants_of(layer)
    return {
        key: np.zeros([size or 0 for size in v.shape] if v.shape.rank else [], v.dtype.name)
        for key, v in (keras_layout.saved_variables_of(layer) or {}).items()
        if v.dtype.is_numeric or v.dtype.is_bool
    }


def _saved_by(layer: Any) -> dict[str, np.ndarray]:
    store: dict[str, object] = {}
    with gathered(layer):
        layer.save_own_variables(store)
        return {key: np.asarray(value) for key, value in store.items()}


def _encoded(array: np.ndarray) -> dict[str, Json]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": [*array.shape], "data": data}


def _decoded(dtype: str, shape: list[int], data: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
