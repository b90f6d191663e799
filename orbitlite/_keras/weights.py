"""Turns `sample_weight` and `class_weight` into weights that are nested like the labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite.keras_utils import class_weights_to_sample_weights, handle_partial_sample_weights
from orbitlite.keras_utils._sample_weights import per_output


@tf.autograph.experimental.do_not_convert
def with_weights(
    model: Model, x: Nest, y: Nest, weights: Nest, class_weight: Any
) -> tuple[Nest, ...]:
    """Returns `(x, y)`, with weights laid out like `y` if there are any. Works in `Dataset.map`."""
    weights = _like_labels(model, y, weights, "sample_weight")
    if class_weight is not None:
        if _is_by_name(class_weight):
            class_weight = _like_labels(model, y, class_weight, "class_weight")
        losses = _like_labels(model, y, getattr(model, "loss", None), "loss")
        weights = _by_class(y, class_weight, weights, losses)
    weights, _, _ = handle_partial_sample_weights(y, weights, None)
    return (x, y) if weights is None else (x, y, weights)


def _like_labels(model: Model, y: Nest, values: Nest, setting: str) -> Nest:
    """Converts per-output values between a dict and a list, to match the labels `y`."""
    names = getattr(model, "output_names", None)
    if not names or not tf.nest.is_nested(values):
        return values
    if isinstance(values, Mapping) and not isinstance(y, Mapping):
        listed = tuple(per_output(dict.fromkeys(names), values, setting).values())
        return listed if tf.nest.is_nested(y) else listed[0]
    if isinstance(y, Mapping) and not isinstance(values, Mapping) and set(y) == set(names):
        return dict(zip(names, per_output(list(names), values, setting).values(), strict=True))
    return values


def _is_by_name(class_weight: Any) -> bool:
    """Whether `class_weight` is keyed by output. Class keys may be strings too, from JSON."""
    values = class_weight.values() if isinstance(class_weight, Mapping) else ()
    return any(value is None or tf.nest.is_nested(value) or np.ndim(value) for value in values)


def _by_class(y: Nest, table: Any, weights: Nest, losses: Nest) -> Nest:
    """Multiplies the weights by that of each label's class. A class that is left out weighs 1."""
    if table is None:
        return weights
    if tf.nest.is_nested(y):
        if isinstance(table, Mapping) and not _is_by_name(table):
            if len(y) > 1:
                raise ValueError(
                    f"`class_weight` is {table}, but there are {len(y)} outputs. Give a dict or a "
                    "list like the labels, with the class weights of each output or None."
                )
            table = dict.fromkeys(y, table) if isinstance(y, Mapping) else [table]
        tables = per_output(y, table, "class_weight")
        given = per_output(y, weights, "sample_weight")
        own = per_output(y, losses, "loss")
        each = {key: _by_class(y[key], tables[key], given[key], own[key]) for key in tables}
        return each if isinstance(y, Mapping) else tuple(each.values())
    leaves = tf.nest.flatten(losses)
    names = (x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in leaves)
    # Such a loss takes class numbers as labels, and not a score for each class.
    is_sparse = any(word in name.lower() for name in names for word in ("sparse", "chunked"))
    if isinstance(y, tf.RaggedTensor) or not isinstance(table, Mapping):
        is_hot = None if isinstance(y, tf.RaggedTensor) else _has_scores(y, is_sparse)
        return class_weights_to_sample_weights(y, table, weights, one_hot=is_hot)
    try:
        table = {int(key): weight for key, weight in table.items()}
    except (TypeError, ValueError):
        raise ValueError(f"`class_weight` is {table}. Use class numbers as its keys.") from None
    labels = tf.cast(tf.sparse.to_dense(y) if isinstance(y, tf.SparseTensor) else y, tf.float64)
    if _has_scores(y, is_sparse):
        classes = tf.argmax(labels, axis=-1)
    else:
        is_column = labels.shape.rank > 1 and labels.shape[-1] == 1
        classes = tf.cast(tf.round(labels[..., 0] if is_column else labels), tf.int64)
    # Counted from just below the lowest key, no class is negative, not even an ignored one.
    below = min([0, *table]) - 1
    classes = tf.maximum(classes - below, 0)[..., None]
    table = {key - below: weight for key, weight in table.items()}
    return class_weights_to_sample_weights(classes, table, weights, one_hot=False)


def _has_scores(y: Nest, is_sparse: bool) -> bool:
    """Whether the labels' last axis has a score for each class, not a class for each position."""
    if len(y.shape) < 2 or y.shape[-1] == 1:
        return False
    if tf.as_dtype(y.dtype).is_floating and not is_sparse:
        return True
    if (values := tf.get_static_value(y) if tf.is_tensor(y) else y) is None:
        return not is_sparse
    is_binary = bool(values.min() >= 0 and values.max() <= 1)
    return is_binary and (not is_sparse or bool(np.all(values.sum(axis=-1) == 1)))
