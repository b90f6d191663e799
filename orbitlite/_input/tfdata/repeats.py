"""Finds and changes the `repeat` that decides how long training lasts, and not on what."""

from typing import Any

import tensorflow as tf

from orbitlite._input.tfdata import stages
from orbitlite._input.tfdata.stages import argument_of, kind_of


def outer(dataset: tf.data.Dataset) -> Any | None:
    """Returns the last `repeat` of all the data. One before a mixture sets its proportions."""
    stage = dataset
    while kind_of(stage) != "Repeat":
        if len(inputs := stages.inputs_of(stage)) != 1:
            return None
        (stage,) = inputs
    return stage


def count_of(dataset: tf.data.Dataset) -> int | None:
    """Returns the count of the `outer` repeat, which is negative if that has no end."""
    return None if (stage := outer(dataset)) is None else int(argument_of(stage, "count"))


def with_count(remake: tf.data.Dataset, original: tf.data.Dataset, count: int) -> tf.data.Dataset:
    """Returns `remake` with `count` for the stage that is the `outer` repeat of `original`."""
    repeat = outer(original)

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        is_outer = stages.original_of(stage) is repeat
        return stages.remade(stage, inputs, count=count) if is_outer else None

    return stages.rebuild(remake, edit)
