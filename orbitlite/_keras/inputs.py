"""Makes the `Source` for the data arguments of `fit` and `evaluate`, with their sample weights."""

import dataclasses
import functools
import inspect
import math
import numbers
from typing import Any, cast

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._input import conversion, kinds, pipelines
from orbitlite._input.arrays import array_storage
from orbitlite._input.python import python_data
from orbitlite._input.python.python_data import LoaderOptions
from orbitlite._input.python.source import PythonSource
from orbitlite._input.source import ReadOptions, Source
from orbitlite._keras import weighting
from orbitlite._keras.refusals import Refusal
from orbitlite._placement.placement import Placement
from orbitlite.data import ArraySource, Batches


@dataclasses.dataclass
class Input:
    """Wraps the `Source` of `fit` or `evaluate` with Keras's per-epoch hooks and checks."""

    source: Source

    @property
    def restarts(self) -> bool:
        """Whether each epoch restarts the data even if unfinished, as for a tf_keras `Sequence`."""
        data = self.source.data
        return flavour_of(data) is Flavour.TF_KERAS and is_keras(data, "utils.Sequence")

    def notify(self, hook: str, epoch: int | None = None) -> None:
        self.source.notify(hook, epoch)

    def count_batches(self) -> int | float | None:
        """Returns the number of global batches in the data: `inf` if endless, None if unknown."""
        return self.source.length if self.source.is_global else None

    def get_state(self) -> Json:
        """Returns what a checkpoint holds of validation data: None, unless Python makes it."""
        source = self.source
        return source.get_validation_state() if isinstance(source, PythonSource) else None

    def set_state(self, state: Json) -> None:
        if state and isinstance(self.source, PythonSource):
            self.source.set_validation_state(state)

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
    is_saved: bool | None = False  # As in `ReadOptions`.
    is_repeatable: bool = False  # As for evaluation, which reads the same examples each time.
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
        seed=how.seed,
        is_repeatable=how.is_repeatable,
        is_saved=how.is_saved,
        floatx=_floatx(model),
        shuffle_seed=seed,
        loading=how.loading,
    )
    # A dataset function for Keras may call its parameter anything.
    data = x if kinds.kind_of(x) else lambda input_context: x(input_context)
    source = kinds.source_of(data, placement, None if how.is_preprocessed else model, options)
    source.add_stage(functools.partial(weighting.weighted, model, how.class_weight))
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
        batch = weighting.with_weights(model, x, y, weights, class_weight)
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
        source.add_stage(functools.partial(weighting.weighted, model, how.class_weight))
    return Input(source)


def _floatx(model: Model) -> str:
    return cast(Flavour, flavour_of(model)).module.backend.floatx()
