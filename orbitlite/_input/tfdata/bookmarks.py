"""The part of an input position that a `tf.data` pipeline saves, and its validation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json
from orbitlite._input.tfdata.batching import Offset
from orbitlite._input.tfdata.choices import Choices
from orbitlite._input.tfdata.identity import Description


@dataclasses.dataclass
class Bookmark:
    """Where a pipeline is in its pass, and all that another process needs to get there.

    A bookmark of an earlier release has no `description`, and none of the fields after it.
    """

    counts_at_start: list[int]  # The `EpochCounts` when the pass, or the epoch of `offset`, began.
    counts: list[int]  # Those that go with `iterator`, or with a pass that `is_spent`.
    iterator: tf.Tensor | None  # Its serialized state. Without it, the pass is read again.
    seeds: list[int] | None = None  # Those of the `ArraySource`s that the pipeline is built on.
    pipeline: str | None = None  # The hash by which earlier releases knew the pipeline.
    taken: int | None = None  # The batches used, if the user's own step reads them.
    description: Description | None = None
    seed: int = 0
    settings: list[dict[str, int]] = dataclasses.field(default_factory=list)
    orders: list[tf.Tensor | None] = dataclasses.field(default_factory=list)
    batch_sizes: list[list[int]] = dataclasses.field(default_factory=list)
    repeats: int | None = None  # The count of its last `repeat`.
    split_seeds: list[list[int]] = dataclasses.field(default_factory=list)  # See `held_out`.
    offset: Offset = dataclasses.field(default_factory=Offset)
    digest: int | None = None  # Of the batches used, if the iterator cannot be saved.
    sample: list[str] | None = None  # A `Sample` of what its Python code yields.
    is_spent: bool = False  # Whether the pass is known to have no more batches.
    workers: int = 1  # How many read a share each.
    is_comparable: bool = True  # Whether it would have this description at any number of workers.
    is_plain: bool = False  # Whether the run began in an earlier release, and keeps its stages.

    @property
    def choices(self) -> Choices:
        return Choices(self.settings, self.orders)

    def to_json(self) -> dict[str, Json]:
        return {**vars(self), "offset": list(self.offset)}


def bookmark_in(position: Mapping[str, Json]) -> Bookmark | None:
    """Returns the bookmark of a position, or None if that is of another kind of input.

    Raises:
        TypeError: If it is malformed.
    """
    stored = position.get("bookmark")
    if not isinstance(stored, Mapping) or "counts_at_start" not in stored:
        return None
    fields = {name: stored[name] for name in _IS_VALID if name in stored}
    if wrong := [name for name, value in fields.items() if not _IS_VALID[name](value)]:
        raise TypeError(f"the input position's `{wrong[0]}` is malformed")
    fields["offset"] = Offset(*fields.get("offset", ()))
    return Bookmark(**{"is_plain": "description" not in fields, **fields})


_Check = Callable[[Any], bool]


def _is(kind: type) -> _Check:
    return lambda value: isinstance(value, kind)


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list | tuple) and all(map(check, value))


def _dict_of(check: _Check, *keys: str) -> _Check:
    def holds(value: Any) -> bool:
        return (
            isinstance(value, Mapping) and {*keys} <= {*value} and all(map(check, value.values()))
        )

    return holds


def _is_int(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_count(value: Any) -> bool:
    return _is_int(value) and value >= 0


def _is_order(value: Any) -> bool:
    is_vector = tf.is_tensor(value) and value.dtype.is_integer and value.shape.rank == 1
    return is_vector and np.array_equal(np.sort(value), np.arange(len(value)))


def _is_description(value: Any) -> bool:
    is_summary = _dict_of(lambda part: isinstance(part, str | int), *_SUMMARY)
    are_stages = _list_of(_dict_of(_is(str), "name"))
    is_dict = isinstance(value, Mapping) and _dict_of(_is(str))(value.get("named", {}))
    return is_dict and is_summary(value.get("files")) and are_stages(value.get("stages"))


_SUMMARY = ("count", "names", "sizes", "contents")
_IS_VALID: dict[str, _Check] = {
    "counts_at_start": _list_of(_is_int),
    "counts": _list_of(_is_int),
    "iterator": _optional(tf.is_tensor),
    "seeds": _optional(_list_of(_is_int)),
    "pipeline": _optional(_is(str)),
    "taken": _optional(_is_count),
    "description": _is_description,
    "seed": _is_int,
    "settings": _list_of(_dict_of(_is_int)),
    "orders": _list_of(_optional(_is_order)),
    "batch_sizes": _list_of(_list_of(_is_int)),
    "repeats": _optional(_is_int),
    "split_seeds": _list_of(lambda pair: _list_of(_is_int)(pair) and len(pair) == 2),
    "offset": lambda value: _list_of(_is_count)(value) and len(value) == len(Offset._fields),
    "digest": _optional(_is_int),
    "sample": _optional(lambda pair: _list_of(_is(str))(pair) and len(pair) == 2),
    "is_spent": _is(bool),
    "workers": _is_count,
    "is_comparable": _is(bool),
    "is_plain": _is(bool),
}
