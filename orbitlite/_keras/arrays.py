"""Converts the arrays given to `fit` as Keras does, and splits off the validation data."""

import math
import numbers
from typing import Any, cast

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._input import conversion
from orbitlite.keras_utils import slice_arrays


def converted(value: Nest, model: Model) -> Nest:
    """Returns nested data as NumPy arrays and tensors, with floats in Keras's `floatx`."""
    floatx = floatx_of(model)
    return conversion.map_arrays(
        lambda array, _: conversion.to_array(array, floatx),
        value,
        lambda items, _: _is_one_array(items, model),
    )


def floatx_of(model: Model) -> str:
    """Returns the default float dtype of the model's Keras."""
    return cast(Flavour, flavour_of(model)).module.backend.floatx()


def of_data(value: Nest, model: Model) -> Nest:
    """Converts `(x, y, sample_weight)`; for a keras-hub task, by keras-hub's rules first."""
    is_raw = compiled.preprocessing_of(model) is not None
    return converted(conversion.like_keras_hub(value) if is_raw else value, model)


def count_rows(arrays: Nest) -> int:
    """Returns the length of converted arrays."""
    first = next((leaf for leaf in tf.nest.flatten(arrays) if leaf is not None), None)
    return first.shape[0] if first is not None and len(first.shape) else 0


def split(arrays: Nest, share: float) -> tuple[Nest, Nest]:
    """Splits converted arrays into the rows to train on, and the last `share` of the rows."""
    length = count_rows(arrays)
    cut = math.floor(length * (1 - share)) if isinstance(share, numbers.Real) else 0
    if not 0 < cut < length:
        raise ValueError(
            f"`validation_split` is {share!r}, for {length} examples. Use a share between 0 and 1 "
            "that leaves some on each side."
        )
    return slice_arrays(arrays, np.arange(cut)), slice_arrays(arrays, np.arange(cut, length))


def _is_one_array(items: list[Any] | tuple[Any, ...], model: Model) -> bool:
    """Whether a list is one array: scalars, or rows that cannot be the model's several inputs."""
    if all(map(np.isscalar, items)):
        return True
    is_rows = isinstance(items, list) and all(isinstance(item, list) for item in items)
    counts = [len(getattr(model, side, None) or ()) for side in ("inputs", "outputs")]
    is_nested = is_rows and all(map(np.isscalar, tf.nest.flatten(items)))
    return is_nested and (len(items) == 1 or len(items) not in counts)
