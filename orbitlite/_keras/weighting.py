"""Turns Keras's `class_weight` and `sample_weight` into the sample weights of each batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite import keras_utils
from orbitlite._base.types import Model, Nest
from orbitlite._input import conversion, shards
from orbitlite._input.arrays import array_storage, lazy_arrays
from orbitlite.keras_utils._sample_weights import per_output


def weighted(model: Model, class_weight: Any, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Applies `with_weights` to each batch, unless that would change none."""
    _, y, weights = conversion.unpacked(shards.unwrapped(dataset.element_spec))
    if class_weight is None and (y is None or not tf.nest.is_nested(weights)):
        return dataset
    if y is None:
        raise ValueError("`class_weight` needs labels. Give batches of `(x, y)`.")

    @tf.autograph.experimental.do_not_convert
    def weigh(*parts: Nest) -> Nest:
        batch = parts[0] if len(parts) == 1 else parts  # `map` does not unpack a named tuple.
        if isinstance(batch, shards.OwnRows):
            return batch._replace(batch=weigh(batch.batch))
        return with_weights(model, *conversion.unpacked(batch), class_weight)

    return dataset.map(weigh)


@tf.autograph.experimental.do_not_convert
def with_weights(
    model: Model, x: Nest, y: Nest, weights: Nest, class_weight: Any
) -> tuple[Nest, ...]:
    """Returns `(x, y)`, or `(x, y, weights)` with class weights multiplied in. It can be traced."""
    weights = _like_labels(model, y, weights, "sample_weight")
    if class_weight is not None:
        if _is_by_name(class_weight):
            class_weight = _like_labels(model, y, class_weight, "class_weight")
        losses = _like_labels(model, y, getattr(model, "loss", None), "loss")
        weights = _by_class(y, class_weight, weights, losses)
    weights, _, _ = keras_utils.handle_partial_sample_weights(y, weights, None)
    return (x, y) if weights is None else (x, y, weights)


def _like_labels(model: Model, y: Nest, values: Nest, setting: str) -> Nest:
    """Makes per-output `values` a dict or a tuple, like `y`. `setting` names them in errors."""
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
    """Whether `class_weight` has a table per output. Keys cannot tell: classes may be strings."""
    values = class_weight.values() if isinstance(class_weight, Mapping) else ()
    return any(value is None or tf.nest.is_nested(value) or np.ndim(value) for value in values)


def _by_class(y: Nest, table: Any, weights: Nest, losses: Nest) -> Nest:
    """Multiplies sample `weights` by each label's class weight in `table`, or by 1 if unlisted."""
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
    if isinstance(y, array_storage.SparseRows):
        y = lazy_arrays.LazyArray(tf.sparse.to_dense, y)
    is_hot = None if isinstance(y, tf.RaggedTensor) else _has_scores(y, is_sparse)
    weigh = functools.partial(_weigh, table, is_hot)
    arrays = [y] if weights is None else [y, weights]
    if all(map(lazy_arrays.has_plain_rows, arrays)) and any(map(lazy_arrays.is_large, arrays)):
        return _in_chunks(weigh, arrays, checks_labels=not isinstance(table, Mapping))
    return weigh(*arrays)


def _in_chunks(weigh: Callable[..., Nest], arrays: list[Any], checks_labels: bool) -> Nest:
    """Returns `weigh(labels, ...)` of large `arrays`, without ever holding a copy of them."""
    conversion.count_examples(arrays)
    weights = lazy_arrays.LazyArray(weigh, *arrays)
    if len(weights.shape) == 1:  # So few take little room, and would be slow to make per batch.
        with tf.device("CPU:0"):
            return array_storage.copied(weights)
    if checks_labels and lazy_arrays.is_on_disk(weights):
        for labels in lazy_arrays.read_in_chunks(arrays[0]):
            weigh(labels)  # A bad label must stop the run before it trains.
    return weights


def _weigh(table: Any, is_hot: bool | None, y: Nest, weights: Nest = None) -> Nest:
    """Multiplies `weights` by the class weights of one output. `is_hot`: its labels are scores."""
    if isinstance(y, tf.RaggedTensor) or not isinstance(table, Mapping):
        return keras_utils.class_weights_to_sample_weights(y, table, weights, one_hot=is_hot)
    try:
        table = {int(key): weight for key, weight in table.items()}
    except (TypeError, ValueError):
        raise ValueError(f"`class_weight` is {table}. Use class numbers as its keys.") from None
    labels = tf.cast(tf.sparse.to_dense(y) if isinstance(y, tf.SparseTensor) else y, tf.float64)
    if is_hot:
        classes = tf.argmax(labels, axis=-1)
    else:
        is_column = labels.shape.rank > 1 and labels.shape[-1] == 1
        classes = tf.cast(tf.round(labels[..., 0] if is_column else labels), tf.int64)
    # Counted from just below the lowest key, no class is negative, not even an ignored one.
    below = min([0, *table]) - 1
    classes = tf.maximum(classes - below, 0)[..., None]
    table = {key - below: weight for key, weight in table.items()}
    return keras_utils.class_weights_to_sample_weights(classes, table, weights, one_hot=False)


def _has_scores(y: Nest, is_sparse: bool) -> bool:
    """Whether labels are one-hot or soft, not class ids. `is_sparse`: the loss expects ids."""
    if len(y.shape) < 2 or y.shape[-1] == 1:
        return False
    if tf.as_dtype(y.dtype).is_floating and not is_sparse:
        return True
    if (values := tf.get_static_value(y) if tf.is_tensor(y) else y) is None:
        return not is_sparse

    def is_hot(chunk: np.ndarray) -> bool:
        is_binary = bool(chunk.min() >= 0 and chunk.max() <= 1)
        return is_binary and (not is_sparse or bool(np.all(chunk.sum(axis=-1) == 1)))

    return all(map(is_hot, lazy_arrays.read_in_chunks(values)))
