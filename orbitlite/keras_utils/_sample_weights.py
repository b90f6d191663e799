"""Makes sample weights: for the outputs that have none, and from a weight for each class."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest


def handle_partial_sample_weights(
    outputs: Nest, sample_weights: Nest, sample_weight_modes: Any, check_all_flat: bool = False
) -> tuple[Nest, bool, bool]:
    """Fills in ones for the outputs that have no sample weight.

    Args:
      outputs: The model's outputs or targets: one, a list or tuple, or a dict.
      sample_weights: A weight or None for each output. A dict may leave names out.
      sample_weight_modes: A mode for each output, or one for all. `"temporal"` makes the ones
        `(batch, time)` in shape, where otherwise they are `(batch,)`.
      check_all_flat: Whether to reject structures that are nested more than one level deep.

    Returns:
      `(weights, any_given, partial)`. The weights are None if none was given, and
      `sample_weights` itself if all were. Otherwise they are a tuple, or a dict for a dict of
      outputs, whose new entries are NumPy arrays for NumPy outputs and tensors for others.

    Raises:
      ValueError: The weights or modes do not match the outputs, or a temporal output has rank 1.
    """
    given = [weight for weight in tf.nest.flatten(sample_weights) if weight is not None]
    if not given:
        return None, False, False
    if check_all_flat:
        _check_flat("outputs", outputs)
        _check_flat("sample_weights", sample_weights)
        _check_flat("sample_weight_modes", sample_weight_modes)
    filled = _fill(outputs, sample_weights, sample_weight_modes, "outputs")
    partial = len(tf.nest.flatten(filled)) > len(given)
    return filled if partial else sample_weights, True, partial


def per_output(outputs: Nest, values: Any, setting: str) -> dict[Any, Any]:
    """Returns the entry of `values` for each name or position in `outputs`, None where left out.

    A `values` that is not nested applies to all outputs. `setting` names `values` in errors.
    """
    named = isinstance(outputs, Mapping)
    keys = list(outputs) if named else range(len(outputs))
    if not tf.nest.is_nested(values):
        return dict.fromkeys(keys, values)
    if named != isinstance(values, Mapping):
        wanted = f"a dict with names from {keys}" if named else f"a list of {len(keys)}"
        raise ValueError(
            f"{setting} is a {type(values).__name__}, but to match the outputs it must be {wanted}."
        )
    if not named:
        if len(values) != len(keys):
            raise ValueError(
                f"{setting} has {len(values)} entries for {len(keys)} outputs. Give one for each "
                "output, with None for those that have none."
            )
        return dict(enumerate(values))
    if unknown := [name for name in values if name not in outputs]:
        raise ValueError(f"{setting} names unknown outputs {unknown}. The outputs are {keys}.")
    return {name: values.get(name) for name in keys}


def _check_flat(setting: str, structure: Nest) -> None:
    entries = structure.values() if isinstance(structure, Mapping) else structure
    if tf.nest.is_nested(structure) and any(map(tf.nest.is_nested, entries)):
        raise ValueError(
            f"{setting} is nested, but check_all_flat=True allows only a flat list, tuple or dict. "
            "Flatten it with tf.nest.flatten."
        )


def _fill(outputs: Nest, weights: Nest, modes: Any, path: str) -> Nest:
    if weights is not None and not tf.nest.is_nested(weights):
        return weights
    if not tf.nest.is_nested(outputs):
        if weights is None:
            return _ones(outputs, "temporal" in tf.nest.flatten(modes), path)
        if outputs is None or all(np.isscalar(weight) for weight in tf.nest.flatten(weights)):
            return weights  # Nothing to match them with, or one array written as a list.
        outputs = [outputs]
    weights = per_output(outputs, weights, "sample_weights")
    modes = per_output(outputs, modes, "sample_weight_modes")
    filled = {k: _fill(outputs[k], weights[k], modes[k], f"{path}[{k!r}]") for k in weights}
    return filled if isinstance(outputs, Mapping) else tuple(filled.values())


def _ones(output: tf.Tensor | None, temporal: bool, path: str) -> np.ndarray | tf.Tensor:
    if output is None:
        raise ValueError(f"{path} is None, so its weights have no shape. Give them explicitly.")
    rank = 2 if temporal else 1
    shape = tf.TensorShape(output.shape)
    if shape.rank is not None and shape.rank < rank:
        axes = "a time axis, as its mode is 'temporal'" if temporal else "a batch axis"
        raise ValueError(f"{path} has shape {shape}, but needs rank {rank} or more to have {axes}.")
    if isinstance(output, np.ndarray):
        return np.ones(output.shape[:rank])
    if isinstance(output, tf.RaggedTensor):
        if temporal:
            return output.with_values(tf.ones([output.row_splits[-1]]))
        return tf.ones([output.nrows()])
    sizes = shape[:rank]
    if not sizes.is_fully_defined():
        sizes = tf.unstack(tf.shape(output)[:rank], num=rank)
    return tf.ones(sizes)


@tf.autograph.experimental.do_not_convert  # Converting it would take seconds, and change nothing.
def class_weights_to_sample_weights(
    labels: Nest,
    class_weights: Any,
    sample_weights: Nest = None,
    *,
    one_hot: Any = None,
    ignore_label: Any = None,
) -> Nest:
    """Returns the weight of each label's class, times its sample weight. Works in `Dataset.map`.

    Args:
      labels: The labels of one output, or a list, tuple or dict of those of several.
      class_weights: A dict from class to weight, in which a class left out weighs 1, or a sequence
        with a weight for every class. For several outputs, a list or dict of these, with None or
        no entry for an output that has none.
      sample_weights: Weights to multiply by, laid out like the outputs. Those of a lower rank
        apply to the leading axes: one for each example serves all of its pixels.
      one_hot: Whether the last axis holds a score for each class, of which the highest counts. If
        None, floats with a last axis wider than 1 are one-hot, and other labels are class numbers.
        Integers that could be either are refused: those that look one-hot or, in a graph, whose
        last axis is as wide as `class_weights`. For several outputs, one value or one for each.
      ignore_label: A class whose weight is 0, such as 255 or -1 for padding. For several outputs,
        one value or one for each.

    Returns:
      Weights in the shape of the labels, less a one-hot axis or a last axis of size 1: tensors if
      labels or sample weights are, else NumPy. For several outputs a dict or tuple, in which an
      output without class weights keeps its sample weight, or None.

    Raises:
      ValueError: The arguments do not fit each other, or a label is no class. In a graph, a bad
        label raises `tf.errors.InvalidArgumentError` when it is met.

    Examples:
      >>> weigh = orbitlite.keras_utils.class_weights_to_sample_weights
      >>> weigh(np.array([0, 1, 255]), {1: 5.0}, ignore_label=255)
      array([1., 5., 0.], dtype=float32)
    """
    if class_weights is None:
        return sample_weights
    if not tf.nest.is_nested(labels) or _is_numbers(labels):
        if isinstance(sample_weights, list | tuple) and not _is_numbers(sample_weights):
            sample_weights = per_output([labels], sample_weights, "sample_weights")[0]
        return _weigh(labels, class_weights, sample_weights, one_hot, ignore_label)
    if _is_table(class_weights):
        if len(labels) != 1:
            raise ValueError(
                f"class_weights is {class_weights}, but there are {len(labels)} outputs. Give a "
                "list or dict like the labels, with the class weights of each output or None."
            )
        named = isinstance(labels, Mapping)
        class_weights = dict.fromkeys(labels, class_weights) if named else [class_weights]
    tables = per_output(labels, class_weights, "class_weights")
    given = per_output(labels, sample_weights, "sample_weights")
    hot = per_output(labels, one_hot, "one_hot")
    ignored = per_output(labels, ignore_label, "ignore_label")
    weights = {
        key: class_weights_to_sample_weights(
            labels[key], table, given[key], one_hot=hot[key], ignore_label=ignored[key]
        )
        for key, table in tables.items()
    }
    return weights if isinstance(labels, Mapping) else tuple(weights.values())


def _is_numbers(values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(v, numbers.Real) for v in values)


def _is_table(weights: object) -> bool:
    """Whether `weights` are the class weights of one output, and not of several."""
    if isinstance(weights, Mapping):
        return bool(weights) and all(isinstance(key, numbers.Integral) for key in weights)
    return not tf.nest.is_nested(weights) or _is_numbers(weights)


def _weigh(
    labels: Nest, class_weights: Any, given: Nest, one_hot: bool | None, ignore_label: int | None
) -> Nest:
    table, complete = _table(class_weights)
    values = labels if tf.is_tensor(labels) else np.asarray(labels)
    if isinstance(values, tf.RaggedTensor):
        flat = _weigh(values.flat_values, class_weights, None, one_hot, ignore_label)
        weights = values.with_flat_values(flat)
    else:
        classes = _classes(tf.convert_to_tensor(values), one_hot, len(table), complete)
        weights = _look_up(classes, table, complete, ignore_label)
    if given is not None:
        weights = _multiply(weights, given if tf.is_tensor(given) else np.asarray(given))
    is_numpy = tf.executing_eagerly() and not (tf.is_tensor(labels) or tf.is_tensor(given))
    return weights.numpy() if is_numpy else weights


def _table(class_weights: Any) -> tuple[np.ndarray, bool]:
    """Returns an array of weights by class, and whether it has all classes (False for a dict)."""
    if isinstance(class_weights, Mapping):
        if bad := [k for k in class_weights if not isinstance(k, numbers.Integral) or k < 0]:
            raise ValueError(
                f"class_weights has the keys {bad}, but those of one output must be class numbers "
                "from 0 up. To give a negative label no weight, pass it as ignore_label."
            )
        table = np.ones(max(class_weights, default=0) + 1, np.float32)
        table[[int(key) for key in class_weights]] = list(class_weights.values())
    else:
        table = np.asarray(class_weights, np.float32)
    if table.ndim != 1 or not table.size or not (np.isfinite(table) & (table >= 0)).all():
        raise ValueError(
            f"class_weights is {class_weights}, but must give each class one finite number, 0 or "
            "more."
        )
    return table, not isinstance(class_weights, Mapping)


def _classes(labels: tf.Tensor, one_hot: bool | None, count: int, complete: bool) -> tf.Tensor:
    """Returns each label's class. `count` classes have weights, and no more exist if `complete`."""
    if labels.shape.rank is None or labels.dtype == tf.string:
        raise ValueError(
            f"labels must be numbers of a known rank, but are {labels.dtype.name} of shape "
            f"{labels.shape}. Use a lookup layer for strings, and tf.ensure_shape for the rank."
        )
    width = labels.shape[-1] if labels.shape.rank > 1 else 0
    if one_hot is None:
        one_hot = labels.dtype.is_floating and width not in (0, 1)
        if (one_hot and width is None) or (not one_hot and _could_be_one_hot(labels, count)):
            raise ValueError(
                f"labels of shape {labels.shape} and dtype {labels.dtype.name} could be one-hot, "
                "or a class for each position. Pass one_hot=True or one_hot=False."
            )
    if not one_hot:
        return tf.squeeze(labels, -1) if width == 1 else labels
    width = labels.shape[-1]
    if width is not None and (width < count or (complete and width > count)):
        raise ValueError(
            f"class_weights covers {count} classes, but one-hot labels of shape {labels.shape} "
            f"have {width}. If these are class numbers, pass one_hot=False."
        )
    return tf.argmax(labels, axis=-1)


def _could_be_one_hot(labels: tf.Tensor, count: int) -> bool:
    if labels.shape.rank < 2 or (labels.shape[-1] or 0) < max(count, 2):
        return False
    if not tf.executing_eagerly():
        return labels.shape[-1] == count
    values = labels.numpy()
    return bool(values.size and values.min() == 0 and (values.sum(axis=-1) == 1).all())


def _look_up(
    labels: tf.Tensor, table: np.ndarray, complete: bool, ignore_label: int | None
) -> tf.Tensor:
    classes = tf.cast(labels, tf.int64)
    valid = (classes >= 0) & tf.equal(tf.cast(classes, labels.dtype), labels)
    if complete:
        valid &= classes < len(table)
    # The extra last entry is the weight of the classes that a dict leaves out.
    weights = tf.gather(np.append(table, np.float32(1)), tf.clip_by_value(classes, 0, len(table)))
    if ignore_label is not None:
        ignored = tf.equal(classes, ignore_label)
        valid, weights = valid | ignored, tf.where(ignored, 0.0, weights)

    limit = f"to {len(table) - 1}" if complete else "up"
    problem = f"Labels must be whole numbers from 0 {limit}, or the ignore_label, but include"
    if tf.executing_eagerly():
        if (bad := labels.numpy()[~valid.numpy()]).size:
            raise ValueError(f"{problem} {bad[0]}.")
        return weights
    bad = tf.reshape(labels, [-1])[tf.reshape(~valid, [-1])]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(valid), [problem, bad])]):
        return tf.identity(weights)


def _multiply(weights: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
    given = tf.cast(given, weights.dtype)
    if given.shape.rank == weights.shape.rank + 1 and given.shape[-1] == 1:
        given = tf.squeeze(given, -1)
    # Sample weights line up from the batch axis, where broadcasting would start from the last.
    rank = max(weights.shape.rank, given.shape.rank)
    left, right = (x[(..., *[None] * (rank - x.shape.rank))] for x in (weights, given))
    if any(len({a, b} - {1, None}) > 1 for a, b in zip(left.shape, right.shape, strict=True)):
        raise ValueError(
            f"sample_weights has shape {given.shape}, which does not match the {weights.shape} of "
            "the labels. Give one weight for each example, or one for each label."
        )
    return left * right
