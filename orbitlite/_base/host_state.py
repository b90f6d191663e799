"""Encodes Python objects' state (`get_state`) for checkpoints as JSON and tensors, not pickles."""

import base64
import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeGuard, TypeVar

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json

_TENSOR = "__tensor__"
_T = TypeVar("_T")


class Stateful(Protocol):
    """An object with state on the host: JSON values, which may contain arrays and tensors."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> None: ...


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return all(callable(getattr(value, name, None)) for name in ("get_state", "set_state"))


def by_class(objects: Iterable[_T]) -> dict[str, _T]:
    """Keys objects as `ClassName/0`, `ClassName/1`..., so adding another class changes no key."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for value in {id(value): value for value in objects}.values():
        kind = type(value).__name__
        named[f"{kind}/{counts[kind]}"] = value
        counts[kind] += 1
    return named


def encode(value: object, key: str, tensors: dict[str, tf.Tensor]) -> Json:
    """Returns `value` as JSON, and adds its arrays to `tensors` under names starting with `key`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [encode(item, f"{key}/{i}", tensors) for i, item in enumerate(value)]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: encode(item, f"{key}/{name}", tensors) for name, item in value.items()}
    is_array = isinstance(value, np.ndarray) and value.dtype != object
    if not (is_array or isinstance(value, tf.Tensor)):
        raise TypeError(
            f"`{key}` is {value!r:.80}, which a checkpoint cannot hold. Use numbers, strings, "
            "None, arrays, and lists and dicts of those, with strings for keys."
        )
    while key in tensors:
        key += "'"
    with tf.device("CPU:0"):
        tensors[key] = tf.convert_to_tensor(np.array(value)) if is_array else value
    return {_TENSOR: key, "dtype": tensors[key].dtype.name, "numpy": is_array}


def decode(
    value: Json,
    load: Callable[[str, tf.DType], tf.Tensor],
    *,
    arrays: bool = True,
    tensors: bool = True,
) -> Any:
    """Undoes `encode`, reading each tensor with `load(name, dtype)`. Tuples come back as lists.

    Without `arrays` or `tensors`, those are not read, and come back as None.
    """
    again = functools.partial(decode, load=load, arrays=arrays, tensors=tensors)
    if isinstance(value, list):
        return [*map(again, value)]
    if not isinstance(value, dict):
        return value
    if _TENSOR not in value:
        return {name: again(item) for name, item in value.items()}
    if not (arrays if value["numpy"] else tensors):
        return None
    tensor = load(value[_TENSOR], tf.as_dtype(value["dtype"]))
    return np.asarray(tensor.numpy()) if value["numpy"] else tensor


def with_types(value: Any) -> Json:
    """Copies another library's state so that it survives `encode` and `decode` with exact types.

    Each container is tagged with its type, since JSON loses tuples, bytes and numeric keys.
    Raises TypeError for a value that `encode` would refuse.
    """
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return {"dict": [[with_types(key), with_types(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [*map(with_types, value)]}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    return value if isinstance(value, tf.Tensor) else encode(value, "state", {})


def from_types(value: Json) -> Any:
    match value:
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"dict": pairs}:
            return {from_types(key): from_types(item) for key, item in pairs}
        case {"list": items}:
            return [*map(from_types, items)]
        case {"tuple": items}:
            return tuple(map(from_types, items))
    return value.copy() if isinstance(value, np.ndarray) else value
