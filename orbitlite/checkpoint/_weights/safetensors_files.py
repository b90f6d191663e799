"""Reads and writes safetensors files."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.imports import import_extra
from orbitlite.checkpoint._weights.stored import LazyArray, StoredWeights

LIBRARY = "safetensors.numpy"
_LORA_SCALES = "lora_scales"  # A key of the metadata, whose values must be text.
_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_FLOAT8_TYPES = {"F8_E4M3": tf.experimental.float8_e4m3fn, "F8_E5M2": tf.experimental.float8_e5m2}


def write(path: str, arrays: dict[str, np.ndarray], lora_scales: Mapping[str, float]) -> None:
    scales = {name: scale for name, scale in lora_scales.items() if name in arrays}
    files.write(path, "")
    usual = os.stat(path).st_mode
    metadata = {_LORA_SCALES: json.dumps(scales)} if scales else None
    import_extra(LIBRARY).save_file(arrays, path, metadata)
    os.chmod(path, usual)  # The library's file is for its owner's eyes alone.


def open_weights(path: str, parts: Sequence[str], stack: contextlib.ExitStack) -> StoredWeights:
    """Indexes the weights in the local safetensors files `parts`. `path` is for messages."""
    library, offered = import_extra("safetensors"), StoredWeights(path, {})
    opened = {p: stack.enter_context(library.safe_open(p, framework="numpy")) for p in parts}
    names = (name for file in opened.values() for name in file.offset_keys())
    # The modules that have a tensor such as `weight_scale` or `weight_scale_inv`.
    scaled = {_module_of(name) for name in names if "scale" in name.removeprefix(_module_of(name))}
    for part, file in opened.items():
        metadata = file.metadata() or {}
        scales = json.loads(metadata.get(_LORA_SCALES, "{}"))
        offered.lora_scales |= {name: float(scale) for name, scale in scales.items()}
        for name in file.offset_keys():
            view = file.get_slice(name)
            code, shape = view.get_dtype(), view.get_shape()
            if code in _TYPES:
                read = functools.partial(_slice_of, file, name)
                array = LazyArray.of_slices(shape, _TYPES[code], read)
            elif code not in _FLOAT8_TYPES:
                array = LazyArray(shape, unreadable=code)
            elif _module_of(name) in scaled:
                array = LazyArray(shape, unreadable=f"{code}, quantised with a scale,")
            else:
                read = functools.partial(_slice_of_float8, part, name, _FLOAT8_TYPES[code])
                array = LazyArray.of_slices(shape, tf.float32, read)
            offered.arrays[name] = array
            # Only transformers writes the format. PyTorch itself calls every kernel `weight`.
            if metadata.get("format") == "pt" or name.endswith(".weight"):
                offered.from_torch.add(name)
    return offered


def _module_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def _slice_of(file: Any, name: str, where: tuple[slice, ...]) -> np.ndarray:
    return file.get_slice(name)[where] if where else file.get_tensor(name)


def _slice_of_float8(path: str, name: str, dtype: tf.DType, where: tuple[slice, ...]) -> np.ndarray:
    """Reads 8-bit floats directly: safetensors checks the header, but cannot give them to NumPy."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(length))[name]
    start, stop = (8 + length + offset for offset in entry["data_offsets"])
    values = np.memmap(path, dtype.as_numpy_dtype, "r")[start:stop].reshape(entry["shape"])
    return np.asarray(values[where], np.float32)
