"""Makes the `Source` for the data arguments of `fit` and `evaluate`, with their sample weights."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite import keras_utils
from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._input import (
    array_storage,
    conversion,
    kinds,
    lazy_arrays,
    pipelines,
    python_data,
    shards,
)
from orbitlite._input.python_data import LoaderOptions
from orbitlite._input.source import PassProgress, ReadOptions, Source
from orbitlite._keras.refusals import Refusal
from orbitlite._placement.placement import Placement
from orbitlite.data import ArraySource, Batches
from orbitlite.keras_utils._sample_weights import per_output


@dataclasses.dataclass
class Input:
    """Wraps the `Source` of `fit` or `evaluate` with Keras's per-epoch hooks and checks."""

    source: Source

    @property
    def restarts(self) -> bool:
        """Whether each epoch restarts the data even if unfinished, as for a tf_keras `Sequence`."""
        data = self.source.data
        return flavour_of(data) is Flavour.TF_KERAS and is_keras(data, "utils.Sequence")

    def notify(self, hook: str) -> None:
        """Calls the user's data's `on_epoch_begin` or `on_epoch_end`, if it has that method."""
        getattr(self.source.data, hook, lambda: None)()

    def count_batches(self) -> int | float | None:
        """Returns the number of global batches in the data: `inf` if endless, None if unknown."""
        return self.source.length if self.source.is_global else None

    def get_state(self) -> Json:
        """Returns the position in the validation data if it is a Python iterator, else None."""
        is_iterator = python_data.is_iterator(self.source.data)
        return self.source.position(PassProgress())["bookmark"] if is_iterator else None

    def set_state(self, state: Json) -> None:
        if state and python_data.is_iterator(self.source.data):
            self.source.open({"bookmark": state}, tf.distribute.InputContext())

    def check_ends(self, setting: str, steps: int | None) -> None:
        """Raises ValueError for endless data without `steps`. `setting` is that argument's name."""
        if steps is None and self.count_batches() == math.inf:
            raise Refusal.ENDLESS.error(f"The data has no end, and `{setting}` is None")

    def check_lasts(self, setting: str, steps: int | None, *, repeats: bool) -> None:
        """Raises ValueError if a generator must last several epochs (`repeats`) without `steps`."""
        if inspect.isgenerator(self.source.data) and repeats and steps in (None, -1):
            raise Refusal.ONE_PASS.error(f"The data is a generator, and `{setting}` is {steps}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
    """The arguments of `fit` that say how data is read. `steps` is -1 or None for all of it."""

    batch_size: int | None = None
    steps: int | None = None
    class_weight: Any = None
    shuffle: bool | None = False
    seed: int = 0
    loading: LoaderOptions | None = None
    is_preprocessed: bool = False  # Whether a keras-hub task has mapped the batches already.


def is_batched(x: object) -> bool:
    """Whether `x` gives batches, as opposed to being arrays."""
    is_creator = flavour_of(x) is Flavour.TF_KERAS and hasattr(x, "dataset_fn")  # `DatasetCreator`
    if kinds.kind_of(x) or isinstance(x, tf.distribute.DistributedDataset) or is_creator:
        return True
    if callable(x):
        raise ValueError(
            f"The data is a {type(x).__name__}. Pass the `tf.data.Dataset` itself, in global "
            "batches: the engine distributes it. A generator function goes in "
            "`orbitlite.data.Batches`."
        )
    return False


def is_listed(model: Model, x: Any, y: Nest) -> bool:
    """Whether `x` is a list of batches that must hold the labels, as there is a loss but no `y`."""
    lacks_labels = y is None and any(loss is not None for loss in compiled.losses_of(model))
    return lacks_labels and python_data.is_list_of_batches(x)


def input_of(model: Model, data: Nest, how: Batching, placement: Placement) -> Input:
    """Builds the `Input` for `data`, Keras's `(x, y, sample_weight)`, preprocessed and weighted."""
    x, y, sample_weight = data
    if not is_batched(x):
        return _from_arrays(model, as_arrays(model, data), how, placement)
    for name, value in {"y": y, "sample_weight": sample_weight}.items():
        if value is not None:
            raise ValueError(
                f"`{name}` is given, but the data is a {type(x).__name__}, which makes its own "
                "batches. Put it into those."
            )
    given = x.source if isinstance(x, Batches) else x
    if how.shuffle and not python_data.is_indexed(given):
        logging.warning("`shuffle` is not used: a %s has its own order.", type(given).__name__)
    if isinstance(x, tf.distribute.DistributedDataset):
        x = pipelines.undistributed(x)
    shuffles = is_keras(given, "utils.Sequence") if how.shuffle is None else how.shuffle
    seed = how.seed if shuffles else None
    options = ReadOptions(
        seed=how.seed, floatx=_floatx(model), shuffle_seed=seed, loading=how.loading
    )
    # A dataset function for Keras may call its parameter anything.
    data = x if kinds.kind_of(x) else lambda input_context: x(input_context)
    source = kinds.source_of(data, placement, None if how.is_preprocessed else model, options)
    source.add_stage(functools.partial(_weighted, model, how.class_weight))
    return Input(source)


def as_arrays(model: Model, value: Nest) -> Nest:
    """Returns nested data as arrays with floats in Keras's `floatx`. Large ones are not copied."""

    def is_one_array(items: Any, path: str) -> bool:
        if all(map(np.isscalar, items)):
            return True
        is_rows = isinstance(items, list) and all(isinstance(item, list) for item in items)
        counts = [len(getattr(model, side, None) or ()) for side in ("inputs", "outputs")]
        is_nested = is_rows and all(map(np.isscalar, tf.nest.flatten(items)))
        return is_nested and (len(items) == 1 or len(items) not in counts)

    if compiled.preprocessing_of(model) is not None:
        value = conversion.like_keras_hub(value)
    convert = functools.partial(conversion.to_lazy_array, floatx=_floatx(model))
    return conversion.map_arrays(lambda array, _: convert(array), value, is_one_array)


def split(model: Model, data: Nest, share: float) -> tuple[Nest, Nest]:
    """Applies `validation_split`: returns (training rows, the last fraction `share` of rows)."""
    length = conversion.count_examples(arrays := as_arrays(model, data))
    cut = math.floor(length * (1 - share)) if isinstance(share, numbers.Real) else 0
    if not 0 < cut < length:
        raise ValueError(
            f"`validation_split` is {share!r}, for {length} examples. Use a share between 0 and 1 "
            "that leaves some on each side."
        )

    def between(start: int, stop: int) -> Nest:
        return conversion.map_arrays(lambda x, _: array_storage.between(x, start, stop), arrays)

    return between(0, cut), between(cut, length)


class _KerasArrays(ArraySource):
    """Arrays laid out as `(x, y, sample_weight)`. Weights are a setting, not part of the data."""

    def _examples(self) -> dict[str, object]:
        x, y, _ = conversion.unpacked(self.batches.arrays)
        return conversion.by_path(x, "x") | conversion.by_path(y, "y")


def _from_arrays(model: Model, parts: Nest, how: Batching, placement: Placement) -> Input:
    x, y, weights = parts
    is_raw = compiled.preprocessing_of(model) is not None
    # A task's classes are weighted last, since it may be the preprocessor that makes the labels.
    class_weight = None if is_raw else how.class_weight
    if y is not None:
        batch = with_weights(model, x, y, weights, class_weight)
    elif class_weight is not None:
        raise ValueError("`class_weight` needs labels. Pass `y`.")
    elif weights is not None:
        batch = x, None, weights
    else:
        batch = (x,) if isinstance(x, tuple) else x  # Or several inputs would pass for `(x, y)`.
    size = how.batch_size or 32  # Keras's default.
    if not how.batch_size and how.steps not in (None, -1):  # Then that many steps make one pass.
        size = max(math.ceil(conversion.count_examples(x) / (how.steps or 1)), 1)
    data = _KerasArrays(batch, size, shuffle=how.shuffle is not False, seed=how.seed)
    source = kinds.source_of(data, placement, model, ReadOptions(seed=how.seed))
    if is_raw:
        source.add_stage(functools.partial(_weighted, model, how.class_weight))
    return Input(source)


def _floatx(model: Model) -> str:
    return cast(Flavour, flavour_of(model)).module.backend.floatx()


def _weighted(model: Model, class_weight: Any, dataset: tf.data.Dataset) -> tf.data.Dataset:
    _, y, weights = conversion.unpacked(shards.unwrapped(dataset.element_spec))
    if class_weight is None and (y is None or not tf.nest.is_nested(weights)):
        return dataset
    if y is None:
        raise ValueError("`class_weight` needs labels. Give batches of `(x, y)`.")

    @tf.autograph.experimental.do_not_convert
    def weigh(*batch: Nest) -> Nest:
        if len(batch) == 1:  # `map` does not unpack a named tuple.
            (own,) = batch
            return own._replace(batch=weigh(*own.batch))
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
    if not all(map(lazy_arrays.has_plain_rows, arrays)) or not any(
        map(lazy_arrays.is_large, arrays)
    ):
        return weigh(*arrays)
    conversion.count_examples(arrays)
    if lazy_arrays.is_on_disk(y) and not isinstance(table, Mapping):
        for labels in lazy_arrays.read_in_chunks(y):
            weigh(labels)  # A label that the list lacks must stop the run now.
    return lazy_arrays.LazyArray(weigh, *arrays)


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
