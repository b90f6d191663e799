"""Packs plain Python values into a form that a checkpoint can hold, and unpacks them, types intact.

Plain values are None, numbers, strings, bytes, paths, arrays, tensors and standard containers of
plain values. A packed value is a JSON scalar, an array, a tensor, or a list whose first item names
the original type, such as `["tuple", 1, 2.5]`. Nothing is pickled.
"""

import collections
import dataclasses
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (list, set, dict, int, float)}
_LONG_LIST = 32  # From here on, floats are stored as one array and not as JSON.


@dataclasses.dataclass(frozen=True, eq=False)
class Unsavable:
    """The placeholder that `pack` leaves for an object it cannot store, such as an open file."""

    value: object


def pack(value: Any, *, copy_large: bool = True, _parents: tuple[int, ...] = ()) -> Any:
    """Encodes `value` for a checkpoint. Without `copy_large`, arrays over 1 MiB are not copied."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _pack_numpy(value, copy_large)
    if isinstance(value, tf.Tensor):
        is_stored = not tf.is_symbolic_tensor(value) and value.dtype.is_numpy_compatible
        return value if is_stored else Unsavable(value)
    if kind is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, pathlib.Path):
        return ["path", str(value)]
    if kind is list and len(value) >= _LONG_LIST and all(type(item) is float for item in value):
        return ["floats", np.array(value)]
    if id(value) in _parents or (head := _head_of(value)) is None:
        return Unsavable(value)
    items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
    parents = (*_parents, id(value))
    return [*head, *(pack(item, copy_large=copy_large, _parents=parents) for item in items)]


def unpack(packed: Any) -> Any:
    if isinstance(packed, Unsavable):
        return packed.value
    if not isinstance(packed, list):
        return packed.copy() if isinstance(packed, np.ndarray) else packed
    name, *items = packed[0], *map(unpack, packed[1:])
    match name:
        case "bytes":
            return bytes.fromhex(items[0])
        case "path":
            return pathlib.Path(items[0])
        case "floats":
            return items[0].tolist()
        case "numpy scalar":
            return np.array(items[1], items[0])[()]
        case "array":
            return np.array(items[2:], items[0]).reshape(items[1])
        case "deque":
            return collections.deque(items[1:], maxlen=items[0])
        case "namedtuple":
            return collections.namedtuple(items[0], items[1])(*items[2:])
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[items[0]], _pairs(items[1:]))
    return _MAPPINGS[name](_pairs(items)) if name in _MAPPINGS else _COLLECTIONS[name](items)


def leaves(packed: Any) -> Iterator[Any]:
    if isinstance(packed, list):
        for item in packed[1:]:
            yield from leaves(item)
    else:
        yield packed


def fingerprint(packed: Any) -> object:
    """Digests a result of `pack` to detect changes: arrays become checksums, and NaN equals NaN."""
    if isinstance(packed, list):
        return [fingerprint(item) for item in packed]
    if isinstance(packed, Unsavable):
        return "object", id(packed.value)
    if isinstance(packed, tf.Tensor | np.memmap):  # One cannot change, and the other is a file.
        return "object", id(packed)
    if isinstance(packed, np.ndarray):
        checksum = 0
        for chunk in np.nditer(packed, ["external_loop", "buffered", "zerosize_ok"], order="C"):
            checksum = zlib.crc32(np.asarray(chunk).tobytes(), checksum)
        return packed.dtype.name, packed.shape, checksum
    return packed if type(packed) is str else (repr(packed),)


def _head_of(value: Any) -> list[Any] | None:
    """Returns the prefix of a packed container, as in `["deque", maxlen]`; None if unsupported."""
    kind = type(value)
    if kind in _COLLECTIONS.values() or kind in _MAPPINGS.values():
        return [kind.__name__]
    if kind is collections.deque:
        return ["deque", value.maxlen]
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", value.default_factory.__name__]
    if kind.__bases__ == (tuple,) and hasattr(kind, "_fields"):
        return ["namedtuple", kind.__name__, " ".join(kind._fields)]
    return None


def _pack_numpy(value: Any, copy_large: bool) -> Any:
    dtype = value.dtype
    is_numeric = dtype.kind in "biufc" and dtype.name not in ("float128", "complex256")
    is_numeric = is_numeric or dtype == tf.bfloat16.as_numpy_dtype
    if not (is_numeric or dtype.kind in "US") or isinstance(value, np.ma.MaskedArray):
        return Unsavable(value)
    if isinstance(value, np.generic):
        item = np.array(value) if dtype.kind == "c" else pack(value.item())
        return ["numpy scalar", dtype.name if is_numeric else dtype.str, item]
    if not is_numeric:
        return ["array", dtype.str, pack(value.shape), *map(pack, value.ravel().tolist())]
    is_shared = not copy_large and value.nbytes > 2**20
    return value if is_shared else np.array(value)


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
