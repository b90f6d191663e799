"""Where Keras keeps each variable in its `.weights.h5` files, and what LoRA adds to a kernel."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from orbitlite._compat import models
from orbitlite._compat.detect import flavour_of, is_keras
from orbitlite._compat.variables import is_variable, stored_variable
from orbitlite.checkpoint import _private

_ADAPTED = ("kernel", "embeddings")
_IDF = "idf_weights"

# Layers, each with the HDF5 group that Keras saves it in, such as `"layers/dense"`.
Groups = Iterable[tuple[str, Any]]


class Adapter(NamedTuple):
    """With LoRA, a layer computes with `base + scale * a @ b`."""

    base: Any
    a: Any
    b: Any
    scale: float


def adapters_of(model: Any) -> Iterator[Adapter]:
    """Yields the adapter of each layer that has one."""
    return filter(None, map(_adapter_of, models.all_layers(model)))


def groups_of(model: Any) -> list[tuple[str, Any]]:
    """Returns each layer that `save_weights` reaches, with its group. tf_keras's metrics count."""
    if (flavour := flavour_of(model)) is None or not is_keras(model, "layers.Layer"):
        return []
    if is_metric(model):
        return []
    visited = _private.saved_objects_of(model, flavour)
    return [(group, found) for group, found in visited if is_keras(found, "layers.Layer")]


def is_metric(layer: Any) -> bool:
    """Whether an object is a Keras metric. In tf_keras a metric is also a layer."""
    return is_keras(layer, "metrics.Metric")


def address_of(group: str, key: str) -> str:
    """Returns the HDF5 address of the value that the layer in `group` saves under `key`."""
    return f"{group}/vars/{key}".lstrip("/")


def addresses_in(groups: Groups) -> list[tuple[str, Any]]:
    """Returns each address, such as `layers/dense/vars/0`, with its variable. One may have two."""
    return [
        (address_of(group, key), variable)
        for group, layer in groups
        for key, variable in (saved_variables_of(layer) or {}).items()
    ]


def saved_variables_of(layer: Any) -> dict[str, Any] | None:
    """Returns the variables that a layer saves, by key, or None if only its own code can tell."""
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


def loads_itself(layer: Any, listed: Container[int]) -> bool:
    """Whether a layer can only be loaded by calling its `load_own_variables`.

    Args:
        layer: A layer that `groups_of` returned.
        listed: The id of each stored variable of the model.
    """
    lookup = _lookup_in(layer)
    # Keras 3 makes that variable only when it gets a value.
    is_unadapted = lookup and lookup.output_mode == "tf_idf" and not hasattr(lookup, _IDF)
    return is_unadapted or _overrides(layer, "load_own_variables") or saves_itself(layer, listed)


def saves_itself(layer: Any, listed: Container[int]) -> bool:
    """Whether a layer saves anything other than the unchanged variables that the model lists."""
    saved = saved_variables_of(layer)
    return saved is None or any(id(stored_variable(v)) not in listed for v in saved.values())


def constants_of(layer: Any) -> dict[str, np.ndarray] | None:
    """Returns the arrays that a layer saves, if training cannot change them. Else None."""
    if (lookup := _lookup_in(layer)) is not None and not _overrides(layer, "save_own_variables"):
        return {_IDF: lookup.idf_weights_const.numpy()}
    return None


def refresh_lookups(model: Any) -> None:
    """Updates the copy that each `tf_idf` lookup layer keeps of its weights."""
    for layer in models.all_layers(model):
        if _lookup_in(layer) is layer and hasattr(layer, _IDF):
            layer.idf_weights_const = layer.idf_weights.value()


def _adapter_of(layer: Any) -> Adapter | None:
    for name in _ADAPTED if getattr(layer, "lora_enabled", False) else ():
        parts = [getattr(layer, n, None) for n in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b")]
        if all(map(is_variable, parts)):
            return Adapter(parts[0], parts[1], parts[2], layer.lora_alpha / layer.lora_rank)
    return None


def _lookup_in(layer: Any) -> Any:
    """Returns the layer itself if it is a lookup, the lookup in a TextVectorization, or None."""
    if is_keras(layer, "layers.TextVectorization"):
        return _private.lookup_layer_of(layer)
    is_lookup = is_keras(layer, "layers.StringLookup") or is_keras(layer, "layers.IntegerLookup")
    return layer if is_lookup else None


def _overrides(layer: Any, method: str) -> bool:
    return not getattr(type(layer), method).__module__.startswith(("keras.", "tf_keras."))
