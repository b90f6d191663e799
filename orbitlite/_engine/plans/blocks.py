"""Stacks the input of many steps, for a compiled loop that cannot read from an iterator."""

from collections.abc import Callable

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._engine.plans import shapes
from orbitlite._input.feed import Feed, Pulled
from orbitlite._input.shards import Shard

MAX_BYTES = 8 << 20
MAX_STEPS = 128


class Blocks:
    """Reads a feed in blocks: runs of equally shaped batches, stacked along a new first axis.

    A block's length depends on the shape of its batches alone, and what is not filled is zeros.
    So XLA compiles once for each shape of batch, however many steps a loop has. With `same_rows`,
    the steps of a block also have equal padding, so that `without_padding` can cut it off.
    """

    def __init__(self, feed: Feed, same_rows: bool = False) -> None:
        def fill_on_host(*args: Nest) -> Nest:
            with tf.device("CPU:0"):  # Else each batch would go to a GPU and back, then the block.
                return self._fill(*args)

        self._feed, self._same_rows, self._nothing = feed, same_rows, feed.nothing()
        self._take = graph_function(fill_on_host).get_concrete_function(
            tf.data.IteratorSpec(feed.element_spec), self._nothing, tf.TensorSpec([], tf.int32)
        )
        block = self._take.structured_outputs[0]
        specs = (tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in shapes.leaves(block))
        self.spec = shapes.packed_like(block, specs)  # Of the blocks that `take` returns.

    def take(
        self, iterator: tf.data.Iterator, held: Pulled | None, steps: int
    ) -> tuple[list[list[Shard]], int, Pulled]:
        """Reads one block of at most `steps` steps' batches, starting with `held` if given.

        Returns each local replica's stacked batches, their number of steps, and the next call's
        `held`: the batches of a step that was read but did not fit.
        """
        block, count, left = self._take(iterator, held or self._nothing, tf.constant(steps))
        return block, int(count), left

    def _fill(self, iterator: tf.data.Iterator, held: Pulled, steps: tf.Tensor) -> Nest:
        feed = self._feed
        pulled = tf.cond(held[0].has_value(), lambda: held, lambda: feed.pull(iterator))
        template = feed.shards(pulled, has_data=False)
        first = shapes.leaves(template)
        size = sum(tf.size(leaf, tf.int64) * leaf.dtype.size for leaf in first)
        capacity = tf.cast(tf.clip_by_value(MAX_BYTES // size, 1, MAX_STEPS), tf.int32)
        varying = [i for i, leaf in enumerate(first) if not leaf.shape.is_fully_defined()]

        def fits(count: tf.Tensor, pulled: Pulled, limit: tf.Tensor) -> tf.Tensor:
            is_fit = pulled[0].has_value() & (count < limit)
            cut = feed.shards(pulled, has_data=False) if varying or self._same_rows else []
            leaves = shapes.leaves(cut)
            for i in varying:
                is_fit &= tf.reduce_all(tf.shape(leaves[i]) == tf.shape(first[i]))
            for shard, like in zip(cut[0], template[0], strict=True) if self._same_rows else ():
                is_fit &= shard.rows == like.rows
            return is_fit

        def filled(state: Nest, limit: tf.Tensor, read: Callable[[], Pulled]) -> Nest:
            def append(count: tf.Tensor, pulled: Pulled, arrays: list[tf.TensorArray]) -> Nest:
                pairs = zip(arrays, shapes.leaves(feed.shards(pulled, has_data=True)), strict=True)
                return count + 1, read(), [array.write(count, leaf) for array, leaf in pairs]

            return tf.while_loop(lambda count, pulled, _: fits(count, pulled, limit), append, state)

        # Writing the first step tells an array its shape, even if the loop then never runs.
        arrays = [
            tf.TensorArray(leaf.dtype, capacity, element_shape=leaf.shape).write(0, leaf)
            for leaf in first
        ]
        # The last step reads no next one. A branch for that in the loop would treble its cost.
        all_but_last = tf.minimum(capacity, steps - 1)
        state = filled((0, pulled, arrays), all_but_last, lambda: feed.pull(iterator))
        count, held, arrays = filled(state, capacity, feed.nothing)
        return shapes.packed_like(template, [array.stack() for array in arrays]), count, held


def without_padding(block: list[Shard]) -> list[Shard]:
    """Drops the padded rows and missing batches of a block with `same_rows`."""
    rows = [int(shard.rows.numpy()[0]) for shard in block]
    # Axis 0 is the step, so a leaf without a second axis is a scalar of its batch.
    sizes = (leaf.shape[1] for leaf in shapes.leaves(block) if leaf.shape.rank > 1)
    if min(rows) == next(sizes, 1):
        return block

    def cut(shard: Shard, rows: int) -> Shard:
        leaves = (x[:, :rows] if x.shape.rank > 1 else x for x in shapes.leaves(shard))
        return shapes.packed_like(shard, leaves)

    return [cut(*pair) for pair in zip(block, rows, strict=True) if pair[1]] or block


def for_each_step(
    step: Callable[[list[Shard]], Nest], block: list[Shard], count: tf.Tensor
) -> tf.Tensor:
    """Builds a loop that calls `step` on the first `count` stacked batches. Returns `count`."""

    def body(index: tf.Tensor) -> tuple[tf.Tensor]:
        step(shapes.packed_like(block, [tf.gather(leaf, index) for leaf in shapes.leaves(block)]))
        return (index + 1,)

    # The count is a value, not a shape, so that one program serves loops of every length.
    return tf.while_loop(lambda index: index < count, body, (0,))[0]
