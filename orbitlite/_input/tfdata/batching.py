"""Keeps a pipeline's place, in examples, when its batch size changes in the middle of a pass.

The rest of that pass is the same pipeline with a `skip` before its `batch`. Its iterator can be
saved as any other, so only the resume that changes the size has to read what it skips.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._input.tfdata import stages
from orbitlite._input.tfdata.epochs import EpochCounts
from orbitlite._input.tfdata.stages import argument_of, kind_of

# The arguments of a stage that say how large its batches are.
ARGUMENTS: Sequence[str] = (
    "batch_size",
    "batch_sizes",
    "batch_size_t",
    "drop_remainder",
    "drop_remainder_t",
)
_BATCHES = ("Batch", "ParallelBatch", "PaddedBatch")
_OTHER_BATCHES = ("DenseToSparseBatch", "MapAndBatch", "Rebatch", "GroupByWindow")
_ONE_FOR_ONE = ["Map", "ParallelMap", "ParseExample", "Prefetch", "Options", "Cache", "Zip"]
_ONE_FOR_ONE += ["AssertCardinality", "CopyToDevice", "Restructured"]
_LONGEST_SKIP = 2**31 - 1  # `skip` wraps its count at 32 bits.


class Offset(NamedTuple):
    """Where in a pass the present batch size began."""

    epochs: int = 0  # The rounds of a `repeat` after the batches that were complete by then.
    examples: int = 0  # Those used of the next round, or of the pass if there is no such `repeat`.
    batches: int = 0  # How many batches of the present size all of these count as.


class Layout(NamedTuple):
    """The stages that decide which examples are in the n-th batch of a pipeline."""

    batches: list[Any]  # Several, if they are zipped.
    repeat: Any | None  # The one that follows them.


def last_batch_stages(dataset: tf.data.Dataset) -> list[Any]:
    """Returns the stages that make the batches: their sizes do not decide what the examples are."""
    every, kinds = stages.walk(dataset), _BATCHES + _OTHER_BATCHES
    counting = (s for s in every if kind_of(s) in (*kinds, "Take", "Skip"))
    inner = set(map(id, stages.walk(*(each for s in counting for each in stages.inputs_of(s)))))
    return [stage for stage in every if kind_of(stage) in kinds and id(stage) not in inner]


def sizes_of(dataset: tf.data.Dataset) -> list[list[int]]:
    """Returns the batch size of each of `last_batch_stages`, and then whether it drops a rest."""

    def numbers(stage: Any) -> list[int]:
        given = stages.arguments_of(stage)
        values = [given[name] for name in ARGUMENTS if name in given]
        if sizes := stages.functions_of(stage).get("window_size_func"):  # Of buckets.
            constants = (op for op in sizes.graph.get_operations() if op.type == "Const")
            tensors = (op.outputs[0] for op in constants)
            values = [tf.get_static_value(each) for each in tensors if each.dtype.is_integer]
        return [int(number) for value in values for number in tf.reshape(value, [-1])]

    return [*map(numbers, last_batch_stages(dataset))]


def layout_of(dataset: tf.data.Dataset) -> Layout | None:
    """Returns None unless the batches are cut from the examples in order, and stay in order."""
    batches, repeats, unseen, is_zipped = {}, list[Any](), [dataset], False
    while unseen:
        kind = kind_of(stage := unseen.pop())
        is_zipped |= kind == "Zip"
        if kind in _BATCHES:
            batches[id(stage)] = stage
            continue
        if kind == "Repeat" and not (repeats or is_zipped):
            repeats.append(stage)
        elif kind not in _ONE_FOR_ONE and not stages.is_facade(stage):
            return None
        unseen += stages.inputs_of(stage)
    return Layout(list(batches.values()), repeats[0] if repeats else None)


def found_in(dataset: tf.data.Dataset, layout: Layout) -> Layout:
    """Returns the stages of `dataset` that are those of `layout`, or remakes of them."""
    remakes = {id(stages.original_of(stage)): stage for stage in stages.walk(dataset)}
    batches = [remakes[id(stage)] for stage in layout.batches]
    return Layout(batches, None if layout.repeat is None else remakes[id(layout.repeat)])


def resized(dataset: tf.data.Dataset, layout: Layout, size: Sequence[int]) -> tf.data.Dataset:
    """Returns `dataset` with batches of `size`, which is an item of `sizes_of`."""

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if any(stage is each for each in layout.batches):
            return stages.remade(stage, inputs, batch_size=size[0], drop_remainder=bool(size[1]))
        return _unchecked(stage, inputs, layout)

    return stages.rebuild(dataset, edit)


def from_offset(dataset: tf.data.Dataset, layout: Layout, offset: Offset) -> tf.data.Dataset:
    """Returns the rest of a pass over `dataset`, after the epochs and examples of `offset`."""

    def skip(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if not any(stage is each for each in layout.batches):
            return _unchecked(stage, inputs, layout)
        (examples,) = inputs
        for start in range(0, offset.examples, _LONGEST_SKIP):
            examples = examples.skip(min(offset.examples - start, _LONGEST_SKIP))
        return stages.remade(stage, [examples])

    def go_on(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stage is not layout.repeat:
            return _unchecked(stage, inputs, Layout([layout.repeat], None))
        (epoch,), count = inputs, int(argument_of(stage, "count"))
        if 0 <= count <= offset.epochs:
            return epoch.take(0)
        later = stages.remade(stage, inputs, count=-1 if count < 0 else count - offset.epochs - 1)
        return stages.rebuild(epoch, skip).concatenate(later)

    return stages.rebuild(dataset, skip if layout.repeat is None else go_on)


def advanced(
    offset: Offset, batches: int, size: Sequence[int], layout: Layout, counts: EpochCounts
) -> Offset:
    """Returns the epochs and examples that are used `batches` batches of `size` after `offset`.

    `counts` must be as they were when the epoch of `offset` began. They are left as they were when
    that of the result began. The length of an epoch may have to be found by reading one.
    """
    (epochs, used, _), (rows, drops_rest) = offset, size
    examples = tf.data.Dataset.zip(tuple(stages.inputs_of(s)[0] for s in layout.batches))
    may_vary = any("predicate" in stages.functions_of(stage) for stage in stages.walk(examples))
    while layout.repeat is not None and batches:
        before, limit = counts.get(), used + batches * rows
        if examples.cardinality() > limit or (length := _count(examples.take(limit + 1))) > limit:
            counts.set(before)
            break
        if not (full := (length - used + (0 if drops_rest else rows - 1)) // rows) and not used:
            break
        rounds = 1 if used or may_vary else batches // full
        counts.set([a + rounds * (b - a) for a, b in zip(before, counts.get(), strict=True)])
        epochs, used, batches = epochs + rounds, 0, batches - rounds * full
    return Offset(epochs, used + batches * rows)


def _unchecked(stage: Any, inputs: list[tf.data.Dataset], layout: Layout) -> Any | None:
    """Drops `stage` if it follows the batches of `layout`, and expects or stores a whole pass."""
    if kind_of(stage) not in ("Cache", "AssertCardinality"):
        return None
    follows = any(each is batch for each in stages.walk(stage) for batch in layout.batches)
    return inputs[0] if follows else None


def _count(dataset: tf.data.Dataset) -> int:
    add_one = tf.autograph.experimental.do_not_convert(lambda count, _: count + 1)
    return int(dataset.reduce(tf.constant(0, tf.int64), add_one))
