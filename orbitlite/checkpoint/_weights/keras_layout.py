"""Finds where Keras keeps a model's values in a `.weights.h5` file, and its LoRA adapters.

Beside variables, such a file has extras that `load_weights` insists on: the state of tf_keras's
metrics, the weights of a `tf_idf` lookup, and whatever a layer's own `save_own_variables` writes.
"""

import base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from orbitlite._base.types import Json
from orbitlite._compat import models
from orbitlite._compat.detect import flavour_of, is_keras
from orbitlite._compat.variables import is_variable, stored_variable, variables_of
from orbitlite.checkpoint import _private
from orbitlite.checkpoint._errors import Damaged
from orbitlite.dtensor._variables import gathered

_ADAPTED = ("kernel", "embeddings")
_IDF = "idf_weights"

# Layers, each with the HDF5 group that Keras saves it in, such as `"layers/dense"`.
Groups = Iterable[tuple[str, Any]]
# The arrays of each HDF5 group by their keys, or None for a group whose arrays are not known.
Extras = dict[str, dict[str, np.ndarray] | None]
# `(base, a, b, scale)`: with LoRA, a layer computes with `base + scale * a @ b`.
Adapter = tuple[Any, Any, Any, float]


def adapters_of(model: Any) -> Iterator[Adapter]:
    return filter(None, map(_adapter_of, models.all_layers(model)))


def groups_of(model: Any) -> list[tuple[str, Any]]:
    """Returns `(HDF5 group, layer)` for each layer or tf_keras metric `save_weights` writes."""
    flavour = flavour_of(model)
    if flavour is None or not is_keras(model, "layers.Layer") or is_metric(model):
        return []
    visited = _private.saved_objects_of(model, flavour)
    return [(group, found) for group, found in visited if is_keras(found, "layers.Layer")]


def is_metric(layer: Any) -> bool:
    """Whether an object is a Keras metric. In tf_keras a metric is also a layer."""
    return is_keras(layer, "metrics.Metric")


def address_of(group: str, key: str) -> str:
    return f"{group}/vars/{key}".lstrip("/")


def saved_variables_of(layer: Any) -> dict[str, Any] | None:
    """Returns a layer's variables by their HDF5 keys, or None if it has custom saving code."""
    if _overrides(layer, "save_own_variables"):
        return None
    if (lookup := _lookup_in(layer)) is not None:
        return {_IDF: lookup.idf_weights} if hasattr(lookup, _IDF) else {}
    orders = getattr(layer, "variable_serialization_spec", None) or {}
    if names := orders.get(getattr(layer, "quantization_mode", None)):
        found = [getattr(layer, f"_{n}" if n in _ADAPTED else n, None) for n in names]
    else:
        merged = [*map(id, (_adapter_of(layer) or ())[1:3])]
        found = [v for v in _private.own_variables_of(layer) if id(v) not in merged]
    return {str(index): variable for index, variable in enumerate(filter(is_variable, found))}


def loads_itself(layer: Any) -> bool:
    """Whether a layer must be loaded by its `load_own_variables`, not by assigning variables."""
    lookup = _lookup_in(layer)
    # Keras 3 makes that variable only when it gets a value.
    is_unadapted = lookup and lookup.output_mode == "tf_idf" and not hasattr(lookup, _IDF)
    return is_unadapted or _overrides(layer, "load_own_variables")


def with_extras(model: Any, groups: Groups) -> dict[str, Any]:
    """Returns the layers, by HDF5 group, that save more than the variables that `model` lists."""
    listed = {id(stored_variable(variable)) for variable in variables_of(model)}
    return {
        group: layer
        for group, layer in groups
        if (saved := saved_variables_of(layer)) is None
        or any(id(stored_variable(variable)) not in listed for variable in saved.values())
    }


def extras_of(layer: Any) -> dict[str, np.ndarray]:
    """Returns a layer's arrays for a Keras file. May run `save_own_variables`. A collective."""
    if (known := _constants_of(layer)) is not None:
        return known
    store: dict[str, object] = {}
    with gathered(layer):
        layer.save_own_variables(store)
        return {key: np.asarray(value) for key, value in store.items()}


def extras_to_json(model: Any, groups: Groups) -> dict[str, Json]:
    """Encodes the non-variable arrays of a model's Keras file. Runs no custom saving code."""

    def encoded(array: np.ndarray) -> Json:
        data = base64.b64encode(array.tobytes()).decode()
        return {"dtype": array.dtype.name, "shape": [*array.shape], "data": data}

    found = {group: _constants_of(layer) for group, layer in with_extras(model, groups).items()}
    return {group: of and {key: encoded(of[key]) for key in of} for group, of in found.items()}


def extras_from_json(record: Mapping[str, Json], checkpoint: str) -> Extras:
    """Parses what `extras_to_json` stored in a manifest, or raises Damaged."""

    def decoded(dtype: str, shape: list[int], data: str) -> np.ndarray:
        return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)

    try:
        return {group: of and {k: decoded(**of[k]) for k in of} for group, of in record.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise Damaged(f"{checkpoint} is damaged: `keras_extras` cannot be read: {error}.") from None


def refresh_lookups(model: Any) -> None:
    """Updates the copy that each `tf_idf` lookup layer keeps of its weights."""
    for layer in models.all_layers(model):
        if _lookup_in(layer) is layer and hasattr(layer, _IDF):
            layer.idf_weights_const = layer.idf_weights.value()


def _constants_of(layer: Any) -> dict[str, np.ndarray] | None:
    """Returns zeros for a metric's state, or a `tf_idf` lookup's weights, or else None."""
    if is_metric(layer):
        return {
            key: np.zeros([size or 0 for size in v.shape] if v.shape.rank else [], v.dtype.name)
            for key, v in (saved_variables_of(layer) or {}).items()
            if v.dtype.is_numeric or v.dtype.is_bool
        }
    if (lookup := _lookup_in(layer)) is not None and not _overrides(layer, "save_own_variables"):
        return {_IDF: lookup.idf_weights_const.numpy()}
    return None


def _adapter_of(layer: Any) -> Adapter | None:
    for name in _ADAPTED if getattr(layer, "lora_enabled", False) else ():
        parts = [getattr(layer, n, None) for n in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b")]
        if all(map(is_variable, parts)):
            return parts[0], parts[1], parts[2], layer.lora_alpha / layer.lora_rank
    return None


def _lookup_in(layer: Any) -> Any:
    if is_keras(layer, "layers.TextVectorization"):
        return _private.lookup_layer_of(layer)
    is_lookup = is_keras(layer, "layers.StringLookup") or is_keras(layer, "layers.IntegerLookup")
    return layer if is_lookup else None


def _overrides(layer: Any, method: str) -> bool:
    return not getattr(type(layer), method).__module__.startswith(("keras.", "tf_keras."))
