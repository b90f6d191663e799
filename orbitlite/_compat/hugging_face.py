"""What Hugging Face's `datasets` keeps to itself. Nothing here imports that library."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def is_table(value: object) -> bool:
    """Whether `value` is a `datasets.Dataset`."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_stream(value: object) -> bool:
    """Whether `value` is a `datasets.IterableDataset`."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def row_numbers(table: Any) -> np.ndarray | None:
    """Returns the rows of `table.data` that `shuffle` or `select` picked, or None for all."""
    return None if table._indices is None else table._indices.column(0).to_numpy()


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether a stream shuffles through a buffer, which its `state_dict` omits."""
    stages = _stages(stream._ex_iterable)
    return any(type(stage).__name__.startswith("BufferShuffled") for stage in stages)


def is_cut_from_shuffle(stream: Any) -> bool:
    """Whether `take` or `skip` follows `shuffle`, so that another epoch has other examples."""
    stages = _stages(stream._ex_iterable)
    cuts = (stage for stage in stages if type(stage).__name__.startswith(("Take", "Skip")))
    return any(hasattr(stage, "generator") for cut in cuts for stage in _stages(cut))


def file_patterns(value: object) -> object | None:
    """Returns the arguments of the lazy list of files that a stream has for one shard, or None."""
    is_lazy = any(cls.__name__ == "TrackedIterableFromGenerator" for cls in type(value).__mro__)
    return vars(value)["args"] if is_lazy else None


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    inputs = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    for each in inputs + getattr(stage, "ex_iterables", []):
        yield from _stages(each)
