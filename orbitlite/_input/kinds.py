"""The one place that tells kinds of input apart, and makes the `Source` for the user's data."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import compiled
from orbitlite._input.arrays.source import InMemorySource
from orbitlite._input.python import python_data
from orbitlite._input.python.source import PythonSource
from orbitlite._input.records.source import RecordSource
from orbitlite._input.source import ReadOptions, Source
from orbitlite._input.tfdata.file_shards import FileShardedSource
from orbitlite._input.tfdata.source import DatasetSource
from orbitlite._input.user_step.iterator_source import IteratorSource
from orbitlite._placement.placement import Placement
from orbitlite.data import ArraySource, Batches, RecordFiles
from orbitlite.utils import common

# The first class that accepts the data reads it. `PythonSource` takes almost any iterable.
KINDS: list[type[Source]] = [
    InMemorySource,
    RecordSource,
    FileShardedSource,
    DatasetSource,
    IteratorSource,
    PythonSource,
]

_Batched: TypeAlias = tf.data.Dataset | Batches | Iterable[Nest]
# What a Trainer or an Evaluator takes as its input.
Data: TypeAlias = _Batched | ArraySource | RecordFiles | Source | Callable[..., _Batched]
_DEFAULTS = ReadOptions()


def kind_of(data: object, options: ReadOptions = _DEFAULTS) -> type[Source] | None:
    """Returns the `Source` subclass that reads `data`; None for arrays, lists and functions."""
    return next((kind for kind in KINDS if kind.accepts(data, options)), None)


def source_of(
    data: Any, placement: Placement, model: Model | None = None, options: ReadOptions = _DEFAULTS
) -> Source:
    """Returns the source that this worker reads `data` through. All workers must call this.

    A dataset function is called here. The batches go through `model`'s preprocessor, if it has one.
    """
    if isinstance(data, Source):
        return data
    if callable(data) and not kind_of(data, options):
        options = options._replace(context=placement.input_context)
        context = {"input_context": options.context} if common.takes_input_context(data) else {}
        make = functools.partial(data, **context)
        if python_data.is_iterator(data := make()):
            unread = [data]  # An iterator has one pass, so later passes call the function again.
            data = Batches(lambda: unread.pop() if unread else make())
    if python_data.is_list_of_batches(data):
        data = Batches(data)
    if (kind := kind_of(data, options)) is None:
        raise ValueError(
            f"`data` is of type {type(data).__name__}. Pass a batched `tf.data.Dataset` (not yet "
            "distributed), an iterable of batches, a function that returns either, or "
            "`orbitlite.data.ArraySource(arrays, batch_size)`. A list of bare arrays goes in "
            "`orbitlite.data.Batches`."
            if options.context is None
            else f"The function given as `data` returned a {type(data).__name__}. Return a "
            "`tf.data.Dataset`, or an iterable of batches."
        )
    source = kind(data, options)
    if model is not None and compiled.preprocessing_of(model):
        source.add_preprocessor(model)
    # The processes of a mesh each run a copy of one pipeline, even of a dataset function's.
    if options.context is None or options.context.num_input_pipelines == 1:
        source.synchronize(placement.workers)
    else:
        source.synchronize_shares(placement.workers)
    return source
